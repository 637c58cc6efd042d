"""The allow-list of what model cards and reports show of a run's config.yaml."""

import re
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

NOT_SHARED = "(not shared)"
# Numbers, booleans and nulls are always shared. Text and mappings are shared only if they are listed here.
SHARED_FIELDS = (
    "method",
    "started",
    "model_revision",
    "versions",
    "algorithm.advantage",
    "algorithm.averaging",
    "algorithm.kl_in",
    "algorithm.loss",
    "algorithm.missing_eos",
    "algorithm.ratio",
    "generation.engine",
    "generation.offload",
    "judge.calibration",
    "*judge.score",
    "model.lora_targets",
    "optim.schedule",
    "trainer.max_time",
    "trainer.precision",
    "trainer.select_by",
)
REWARD_FIELDS = ("rewards", "validation.rewards", "validation.reward", "judge.verifier", "*judge.parser")
BUILT_IN_REWARDS = (
    "math_answer",
    "think_format",
    "follows_instructions",
    "judge",
    "pointwise_judge",
    "pairwise_judge",
    "reference_judge",
)
WEIGHTED_REWARD = re.compile(r"(?P<weight>[-+.e\d ]+\*)? *(?P<name>.*?) *", re.DOTALL)


def for_sharing(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return `description` without `exp_manager`, and with `NOT_SHARED` for every path, address and free text."""
    shared: dict[str, Any] = {}
    for key, value in description.items():
        if key == "sha256":
            shared[key] = _filter_hashes(value)
        elif key == "changes":
            shared[key] = value  # only numbers and hashes may change
        elif key != "exp_manager":
            shared[key] = _filter_group(key, value, description)
    return shared


def _filter_group(key: str, value: Any, description: Mapping[str, Any]) -> Any:
    if not isinstance(value, Mapping) or key in SHARED_FIELDS:
        return _filter_value(key, value)
    group = {name: _filter_value(f"{key}.{name}", setting) for name, setting in value.items()}
    if key == "model" and description.get("model_revision"):  # only a Hub model has one
        group["path"] = value["path"]
    if value.get("server") and re.fullmatch(r"[\w.:-]+", value.get("model") or ""):  # a served model's name
        group["model"] = value["model"]
    return group


def _filter_value(field: str, value: Any) -> Any:
    if value is None or isinstance(value, int | float) or _matches_any(field, SHARED_FIELDS):
        return value
    if isinstance(value, list):
        return [_filter_value(field, element) for element in value]
    if isinstance(value, str) and _matches_any(field, REWARD_FIELDS):
        return _filter_reward(value)
    return NOT_SHARED if value else value


def _filter_reward(entry: str) -> str:
    """Keep the weight, and the name of a built-in reward or of a function without its file."""
    match = WEIGHTED_REWARD.fullmatch(entry)
    assert match
    weight = match["weight"] or ""
    if match["name"] in BUILT_IN_REWARDS:
        return weight + match["name"]
    if function := re.search(r"\.py:(\w+)$", match["name"]):
        return f"{weight}{NOT_SHARED}:{function[1]}"
    return weight + NOT_SHARED


def _filter_hashes(hashes: Mapping[str, str]) -> dict[str, str]:
    """Number the reward models, whose keys hold the names of their directories."""
    reward_models = [key for key in hashes if key.startswith("rewards.")]
    names = {key: f"rewards.model_{index}" for index, key in enumerate(reward_models, start=1)}
    return {names.get(key, key): value for key, value in hashes.items()}


def _matches_any(field: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(field, pattern) for pattern in patterns)

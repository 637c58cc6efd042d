"""What model cards and reports show of a run's settings."""

import json
from typing import Literal, get_args, get_origin

import pytest

from nemo_rlhf.cli.config import as_plain, load_config, settings_of
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.rewards.names import BUILT_IN_FUNCTIONS, JUDGES
from nemo_rlhf.training.model_card import model_card
from nemo_rlhf.training.sharing import BUILT_IN_REWARDS, NOT_SHARED, for_sharing

PRIVATE_VALUES = ["/home/carol/model", "carol/model", "../carol.jsonl", ["Carol's text"], {"carol": "carol"}]


def build_description(method, overrides=()):
    required = ["model.path=m", "data.train=t"] + (["rewards=[math_answer]"] if method in ("grpo", "ppo") else [])
    settings = as_plain(load_config(METHODS[method], [*required, *overrides]))
    return {"method": method, **settings, "model_revision": None, "sha256": {"rewards.carol": "5e"}}


@pytest.mark.parametrize("method", ["meta_rewarding", "grpo", "ppo", "sft"])
def test_only_enumerations_and_numbers_are_shared(method):
    description = build_description(method)
    shared = for_sharing(description)
    free_text_names = ["data.future_setting"]
    for name, setting in settings_of(METHODS[method]).items():
        group, _, key = name.partition(".")
        if group == "exp_manager" or name in ("trainer.max_time", "trainer.select_by"):
            continue
        if get_origin(setting.annotation) is Literal:
            assert shared[group][key] in get_args(setting.annotation), name
        elif "Literal" not in str(setting.annotation):
            free_text_names.append(name)
    for value in PRIVATE_VALUES:
        for name in free_text_names:
            group, _, key = name.partition(".")
            private = description | {group: description[group] | {key: value} if key else [value]}
            assert "carol" not in json.dumps(for_sharing(private)).lower(), name
    assert shared["optim"] == description["optim"]


def test_rewards_keep_weights_and_function_names():
    rewards = ["math_answer", "0.5*carol/checks.py:is_polite", "-2*/home/carol/model", "judge"]
    expected = ["math_answer", f"0.5*{NOT_SHARED}:is_polite", f"-2*{NOT_SHARED}", "judge"]
    assert for_sharing({"rewards": rewards}) == {"rewards": expected}
    assert set(BUILT_IN_REWARDS) == {*BUILT_IN_FUNCTIONS, *JUDGES}


def test_model_card_names_only_hub_models():
    overrides = ["model.path=/home/carol/model", "data.system=Carol's secret", "judge.model=carol/judge"]
    description = build_description("self_rewarding", [*overrides, "branch.run=carol/run", "branch.iteration=1"])
    card = model_card(description, 2, 10)
    assert "carol" not in card.lower()
    assert "This is a local model after 10 steps" in card
    description |= {"model": description["model"] | {"path": "org/base"}, "model_revision": "abc123"}
    assert "base_model: org/base" in model_card(description, 2, 10)

"""A run's folder, and whether a command may continue the run in it."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from nemo_rlhf.errors import UserError
from nemo_rlhf.training.atomic import remove_leftovers, writing
from nemo_rlhf.training.lock import LOCK, locked

FORMAT_VERSION = 1
RECORDS = ("format_version", "method", "started", "model_revision", "sha256", "versions", "changes")
"""What config.yaml holds beside the settings."""
ELSEWHERE = "Set exp_manager.explicit_log_dir to a new folder"
RESTORE = "Restore it from a backup, or start a new run from the last iteration_N/model."
# What a job, a run that never began, or the system may have put in a folder that is still new.
HARMLESS = ("*.log", "*.out", "*.err", LOCK, ".config.yaml.partial", ".gitignore", ".gitkeep", ".DS_Store", ".nfs*")
# These say how far a run goes and on what, or change it by rounding at most.
MAY_CHANGE = (
    "versions.*",
    "model_revision",
    "model.revision",  # sha256.model.path identifies the contents
    "exp_manager.*",
    "trainer.max_iterations",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.max_skipped_steps",
    "*judge.min_accuracy",
    "judge.calibration",
    "trainer.save_interval",
    "model.*_parallel*",
    "model.recompute_activations",
    "model.chat_template",  # its text may not
    "*.token_budget",
    "generation.prompts_per_chunk",
    "generation.kv_cache_gib",
    "generation.engine*",
    "generation.tensor_parallel_size",
    "generation.offload",
    "generation.resident",
    "trainer.device_memory_gib",
    *(f"*judge.{name}" for name in ("server", "key_variable", "concurrency", "timeout", "retries")),
)
# Only after a step has been skipped. In a healthy run, a lower value is another experiment.
MAY_DECREASE = ("optim.lr", "optim.clip_grad", "critic.lr", "seed_stage.lr", "calibration.lr")
CODE_HASH_PREFIX = "sha256.code."
# Files in iteration_N/ that a launch can compute again from the config alone.
DERIVED_FILES = ("judge_check*", "calibration*", "reference_logprobs*", ".*.partial", ".*.removed")


class NotARun(UserError):
    pass


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def iteration(self, number: int) -> Path:
        return self.path / f"iteration_{number}"

    def finished_iterations(self) -> list[int]:
        return sorted(int(path.parent.name.partition("_")[2]) for path in self.path.glob("iteration_[0-9]*/model"))

    def validation(self, step: int, name: str) -> Path:
        return self.path / "validation" / f"step_{step}_{name}.jsonl"

    def rollouts(self, step: int) -> Path:
        """Of the model after so many steps."""
        return self.path / "rollouts" / f"step_{step}.jsonl"

    def description(self) -> dict[str, Any]:
        """Its config.yaml."""
        try:
            description = yaml.load((self.path / "config.yaml").read_bytes(), yaml.CSafeLoader)
            found = description["format_version"]
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            raise NotARun(f"{self.path} is not a run's folder: it has no config.yaml that a run wrote.") from None
        if found != FORMAT_VERSION:
            raise UserError(f"{self.path} has format {found}, and this version reads format {FORMAT_VERSION}.")
        return description

    def start_date(self) -> date:
        return date.fromisoformat(self.read_previous_description().get("started", date.today().isoformat()))

    def has_checkpoint(self) -> bool:
        """Count one that an interrupted `atomic.publish` has renamed, since `claimed` restores it."""
        return any(self.path.glob("checkpoints/iteration_*")) or any(self.path.glob("checkpoints/.*.replaced"))

    def list_iterations_with_output(self) -> set[Path]:
        """Return the iteration directories that hold prompts, samples or a model."""
        return {path.parent for path in self.path.glob("iteration_*/*") if not any(map(path.match, DERIVED_FILES))}

    def check(self, description: Mapping[str, Any], at_default: Collection[str] = ()) -> None:
        """Refuse a directory that holds a different run, unless that run has produced no step and no sample."""
        if not (earlier := self.read_previous_description()):
            return
        if not self.has_checkpoint():
            iterations = self.list_iterations_with_output()
            if (self.path / "model").exists() or len(iterations) > 1:
                raise UserError(f"{self.path} holds trained models but no checkpoint to go on from. {ELSEWHERE}.")
            has_steps = any(row["step"] for row in self._read_metrics())
            if not (iterations or has_steps or any(self.path.glob("rollouts/*"))):
                return

        changes = differences(earlier, description, at_default)
        refused = [text for key, text in changes.items() if not self._is_correction(key, earlier, description)]
        if refused:
            raise UserError("\n".join([f"{self.path} holds a run that differs in:", *refused, f"{ELSEWHERE}."]))

    def _is_correction(self, key: str, earlier: Mapping[str, Any], description: Mapping[str, Any]) -> bool:
        """Return whether the change of `key` is one that an error message asks for: new code, or a smaller update."""
        if key.startswith(CODE_HASH_PREFIX):
            return True
        if key not in MAY_DECREASE:
            return False
        previous_value = dict(flatten(earlier)).get(key) or math.inf  # optim.clip_grad=0 is no limit
        if (dict(flatten(description))[key] or math.inf) >= previous_value:
            return False
        return any(name.endswith("/skipped") and row[name] for row in self._read_metrics() for name in row)

    def _read_metrics(self) -> Iterator[dict[str, Any]]:
        """Stop at a line that a crash has truncated."""
        with suppress(FileNotFoundError, ValueError), (self.path / "metrics.jsonl").open("rb") as file:
            yield from map(json.loads, file)

    @contextmanager
    def claimed(self, description: Mapping[str, Any], at_default: Collection[str]) -> Iterator[None]:
        """The folder for this job alone, if it is this run's."""
        self.check(description, at_default)  # a refusal leaves not even a lock
        with locked(self.path):
            self.check(description, at_default)  # another job may have come and gone since
            self._remove_leftovers()
            try:
                yield
            finally:
                self._remove_leftovers()

    def start(self, description: Mapping[str, Any], templates: Mapping[str, str]) -> None:
        with writing(self.path / "config.yaml") as file:
            yaml.safe_dump(dict(description), file, sort_keys=False, allow_unicode=True)
        for name, source in templates.items():
            with writing(self.path / "templates" / f"{name}.jinja") as file:
                file.write(source)

    def forget_after(self, step: int, validated_step: int | None) -> None:
        """Remove the replies of steps that were not saved. The run may not come by the same ones again."""
        for name, first_lost in [
            ("rollouts", step),
            ("validation", 0 if validated_step is None else validated_step + 1),
        ]:
            for path in self.path.glob(f"{name}/step_*.jsonl"):
                if (number := re.match(r"step_(\d+)", path.name)) and int(number[1]) >= first_lost:
                    path.unlink()

    def _remove_leftovers(self) -> None:
        for folder in [self.path, self.path / "checkpoints", *self.path.glob("iteration_*"), *self.path.glob("code/*")]:
            remove_leftovers(folder)

    def read_previous_description(self) -> dict[str, Any]:
        """Its config.yaml, or nothing if the folder is new."""
        if not self.path.is_file() and all(any(map(path.match, HARMLESS)) for path in self.path.glob("*")):
            return {}
        try:
            return self.description()
        except NotARun:
            raise UserError(f"{self.path} holds files that are not a run's. {ELSEWHERE}.") from None


def differences(
    earlier: Mapping[str, Any],
    description: Mapping[str, Any],
    at_default: Collection[str] = (),
    ignored: Collection[str] = MAY_CHANGE,
) -> dict[str, str]:
    """By its key, each thing in which a run would be another than the earlier one.

    A setting that the earlier run's version did not have is no difference while it is `at_default`.
    """
    before, now = dict(flatten(earlier)), dict(flatten(description))
    now = dict.fromkeys(key for key in before if key.startswith("sha256.data.validation.")) | now  # a set that is gone

    def is_new_default(key: str) -> bool:
        settings = (name for name in at_default if _is_within(key.removeprefix("sha256."), name))
        return key not in before and any(not any(_is_within(old, name) for old in before) for name in settings)

    return {
        key: f"  {_describe_difference(key, before.get(key), value)}"
        for key, value in now.items()
        if before.get(key) != value
        and not any(fnmatch(key, pattern) for pattern in ignored)
        and (key in before or not key.startswith(CODE_HASH_PREFIX))  # earlier versions did not hash code
        and not is_new_default(key)
        and not (f"sha256.{key}" in before and f"sha256.{key}" in now)  # a file may move
    }


def _describe_difference(key: str, previous_value: Any, value: Any) -> str:
    if key.startswith(CODE_HASH_PREFIX):
        return f"the source code of {key.removeprefix(CODE_HASH_PREFIX)}"
    if key.startswith("sha256."):
        return f"the contents of {key.removeprefix('sha256.')}"
    return f"{key}: {previous_value!r} then, {value!r} now"


def _is_within(key: str, setting: str) -> bool:
    return f"{key}.".startswith(f"{setting}.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

"""What the settings of all commands have in common."""

from collections.abc import Collection, Iterator
from typing import ClassVar

from pydantic import ConfigDict

from nemo_rlhf.algorithms.settings import PreferenceSettings, all_values
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Sampling
from nemo_rlhf.rewards.names import JUDGES
from nemo_rlhf.rewards.settings import GraderSettings

NoEffect = Iterator[tuple[tuple[str, ...], str]]
"""Settings that would change nothing as things stand, and why."""


class Command:
    __pydantic_config__: ClassVar = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def without_effect(self) -> NoEffect:
        yield from ()

    def names_in(self, group: str) -> tuple[str, ...]:
        return tuple(f"{group}.{name}" for name in vars(getattr(self, group)))


def unused_by_grader(group: str, grader: GraderSettings) -> NoEffect:
    if grader.samples_nothing:
        unused = ["temperature", "top_p", "top_k", "repetition_penalty", "stop", "ignore_eos", "parser"]
        unused += ["num_judgments"] * (grader.num_judgments > 1)
        yield tuple(f"{group}.{name}" for name in unused), f"on an expected score with {group}.max_new_tokens=0"
    elif grader.is_greedy:
        yield from unused_if_greedy(group, grader)
        if grader.num_judgments > 1:
            raise UserError(f"A greedy judge would write the same judgment each time. Set {group}.num_judgments=1.")


def unused_by_judges(config: Command, used: Collection[str]) -> NoEffect:
    """Of the groups of settings that a reward of the same name would use."""
    for group in (name for name in JUDGES if hasattr(config, name)):
        judge = getattr(config, group)
        if group not in used:
            yield config.names_in(group), f"unless {group} is among the rewards"
            continue
        yield from unused_by_grader(group, judge)
        if not judge.server:
            names, why = ["key_variable", "concurrency", "timeout", "retries", "extra_body"], f"without {group}.server"
        elif judge.model and judge.max_new_tokens:
            names, why = ["top_k", "repetition_penalty", "ignore_eos"], "on a server"
        else:
            raise UserError(
                f"{group}.server needs the model's name there as {group}.model, and max_new_tokens above 0."
            )
        yield tuple(f"{group}.{name}" for name in names), why


def unused_by_pair_loss(algorithm: PreferenceSettings) -> NoEffect:
    if not any(loss.startswith("rpo") for loss in all_values(algorithm.loss)):
        yield ("algorithm.reward_scale",), "unless algorithm.loss is one of rpo_*"


def unused_if_greedy(group: str, sampling: Sampling) -> NoEffect:
    """`top_p=1` is let through: it asks for nothing."""
    if sampling.is_greedy:
        unused = ["top_p"] * (sampling.top_p < 1) + ["top_k"] * (sampling.top_k > 1)
        yield tuple(f"{group}.{name}" for name in unused), "on greedy decoding"

"""What online DPO, GRPO and PPO share: a round samples a few batches of prompts, scores them, and learns at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from random import Random
from statistics import fmean
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from nemo_rlhf.algorithms.online_settings import OnlineSettings
from nemo_rlhf.objectives.advantages import is_tied
from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.protocols import Actor, Loss, Policy, Sampler
from nemo_rlhf.records import Example, Metrics, Prompt, Request, Sample, Sampling, Score, Work, get_template_fields
from nemo_rlhf.rewards.weighted import WeightedRewards
from nemo_rlhf.seeds import derive_seed

Group = list[Sample]
"""The replies to one prompt that have a reward."""


class Models(NamedTuple):
    actor: Actor
    reference: Policy | None = None
    critic: Actor | None = None


class Turn(NamedTuple):
    """A round's place in the run. `batches` hold indices of the prompts. A start counts the earlier batches."""

    epoch: int
    start: int
    previous_start: int
    batches: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class OnlineRound[Settings: OnlineSettings](ABC):
    turn: Turn
    all_prompts: Sequence[Prompt]
    sampler: Sampler
    sampling: Sampling
    num_responses: int
    rewards: WeightedRewards
    models: Models
    settings: Settings
    seed: int
    stopwatch: Stopwatch

    @property
    @abstractmethod
    def loss(self) -> Loss: ...

    @abstractmethod
    def examples(self, groups: Sequence[Group]) -> list[tuple[int, Example]]:
        """What to learn from, each with the place of its prompt."""

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [self.all_prompts[index] for batch in self.turn.batches for index in batch]

    def collect(self, prompt_indices: range) -> list[Sample]:
        slots = [(index, n) for index in prompt_indices for n in range(self.num_responses)]
        prompts = [self.prompts[index] for index, _ in slots]
        with self.stopwatch.phase("replies"):
            seeds = [self._seed("reply", *slot) for slot in slots]
            replies = self.sampler.generate(list(map(Request, (one.tokens for one in prompts), seeds)), self.sampling)
        with self.stopwatch.phase("rewards"):
            scores = self.rewards(prompts, replies, [self._seed("reward", *slot) for slot in slots])
        return [
            Sample(index, reply, self._penalised(score) if reply.finish_reason == "length" else score)
            for (index, _), reply, score in zip(slots, replies, scores, strict=True)
        ]

    def prepare(self, samples: Sequence[Sample]) -> Work:
        self._refresh_reference()
        scored = [sample for sample in samples if sample.score.value is not None]
        groups = [list(group) for _, group in groupby(scored, key=lambda sample: sample.prompt_index)]
        with self.stopwatch.phase("reference"):
            placed = self.examples(groups) if groups else []
        steps = [[n for n, (place, _) in enumerate(placed) if place in prompts] for prompts in self._steps()]
        examples, rows = [example for _, example in placed], [self._row(sample) for sample in samples]
        return Work(examples, steps, not scored, self._metrics(samples, groups), rows)

    def read(self, model: Policy, examples: Sequence[Example]) -> list[list[NDArray[np.float64]]]:
        """A policy's log-probs at the sampling temperature, or a critic's values."""
        outputs = model.logprobs(examples, self.sampling.temperature)
        return [[reply.double().numpy() for reply in replies] for replies in outputs]

    def _penalised(self, score: Score) -> Score:
        if (penalty := self.settings.missing_eos_penalty) is None:
            return score
        if self.settings.missing_eos == "replace":
            return replace(score, value=-penalty, missing_because=None)
        return score if score.value is None else replace(score, value=score.value - penalty)

    def _refresh_reference(self) -> None:
        """With the policy that has just sampled, if an interval has ended since the last round began."""
        interval, (actor, reference, _) = self.settings.reference_interval, self.models
        if reference and interval and self.turn.start // interval > self.turn.previous_start // interval:
            cast(Actor, reference).set_weights(actor.weights())

    def _steps(self) -> list[set[int]]:
        """For each optimizer step, the places of its prompts."""
        steps, start = [], 0
        for batch in self.turn.batches:
            places = list(range(start, start := start + len(batch)))
            parts = min(self.settings.mini_batches, len(places))
            for number in range(self.settings.passes):
                Random(self._seed("pass", start, number)).shuffle(places)
                steps += [set(places[part::parts]) for part in range(parts)]
        return steps

    def _metrics(self, samples: Sequence[Sample], groups: Sequence[Group]) -> Metrics:
        observed: dict[str, Sequence[float]] = {
            "reward": [reward for group in groups for reward in rewards_of(group)],
            "unscored": [sample.score.value is None for sample in samples],
            "unreadable_judgments": [one.score is None for sample in samples for one in sample.score.judgments],
            "length": [len(sample.reply.tokens) for sample in samples],
            "eos": [sample.reply.finish_reason == "stop" for sample in samples],
            "tied": [is_tied(rewards_of(group)) for group in groups if self.num_responses > 1],
        }
        means = {f"rollouts/{name}": fmean(values) for name, values in observed.items() if values}
        return means | self.rewards.metrics(sample.score for sample in samples)

    def _row(self, sample: Sample) -> dict[str, Any]:
        return {
            "prompt": self.prompts[sample.prompt_index].conversation,
            **get_template_fields(self.prompts[sample.prompt_index].columns),
            "completion": sample.reply.text,
            "finish_reason": sample.reply.finish_reason,
            "reward": sample.score.value,
            "rewards": dict(sample.score.parts),
            "judgments": [judgment.text for judgment in sample.score.judgments],
            **({"extras": dict(sample.score.extras)} if sample.score.extras else {}),
        }

    def _seed(self, purpose: str, *identity: int) -> int:
        return derive_seed(self.seed, purpose, self.turn.start, *identity)


def rewards_of(group: Group) -> list[float]:
    return [sample.score.value for sample in group if sample.score.value is not None]


def turns(epochs: Sequence[list[list[int]]], settings: OnlineSettings) -> list[Turn]:
    """From each epoch's batches. A round never spans two epochs."""
    found: list[Turn] = []
    for epoch, batches in enumerate(epochs, 1):
        for first in range(0, len(batches), settings.refit_interval):
            last = found[-1] if found else Turn(0, 0, 0, [])
            own = batches[first : first + settings.refit_interval]
            found.append(Turn(epoch, last.start + len(last.batches), last.start, own))
    return found


def steps_in(turn: Turn, settings: OnlineSettings) -> int:
    return sum(settings.passes * min(settings.mini_batches, len(batch)) for batch in turn.batches)

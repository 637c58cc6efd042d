"""Self-Rewarding Language Models (Yuan et al., arXiv 2401.10020).

In each iteration the model answers some prompts, judges its own replies, and learns to prefer the best to the worst.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from random import Random

from nemo_rlhf.algorithms.offline import preference_loss
from nemo_rlhf.algorithms.pair_ledger import PairLedger
from nemo_rlhf.algorithms.settings import SelfRewardingSettings, at_iteration
from nemo_rlhf.objectives.pairing import Candidate, choose_pair
from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.protocols import Loss, Reward
from nemo_rlhf.records import Completion, Metrics, Prompt, Request, Sample, Score, Selection
from nemo_rlhf.seeds import derive_seed


@dataclass(frozen=True)
class SelfRewardingIteration:
    number: int
    prompts: Sequence[Prompt]
    generate: Callable[[Sequence[Request]], list[Completion]]
    num_responses: int
    judge: Reward
    settings: SelfRewardingSettings
    seed: int
    stopwatch: Stopwatch
    reward_metrics: Callable[[Iterable[Score]], Metrics] = lambda _: {}
    judge_noise: float = 0.0
    """The standard error that the judge contributes to a response's score."""

    @property
    def loss(self) -> Loss:
        return preference_loss(self.settings, self.number)

    def collect(self, prompt_indices: range) -> list[Sample]:
        slots = [(index, n) for index in prompt_indices for n in range(self.num_responses)]
        with self.stopwatch.phase("replies"):
            requests = [Request(self.prompts[i].tokens, self.seed_of("reply", i, n)) for i, n in slots]
            replies = dict(zip(slots, self.generate(requests), strict=True))

        scores: dict[tuple[int, int], Score] = {}
        eligible: dict[tuple[int, str], tuple[int, int]] = {}
        for (index, n), reply in replies.items():
            if reply.finish_reason == "length" and at_iteration(self.settings.drop_cut_off, self.number):
                scores[index, n] = Score(None, missing_because="cut_off")
            elif eligible.setdefault((index, reply.text), (index, n)) != (index, n):
                scores[index, n] = Score(None, missing_because="duplicate")

        with self.stopwatch.phase("judging"):
            judged = self.judge(
                [self.prompts[index] for index, _ in eligible],
                [replies[slot] for slot in eligible.values()],
                [self.seed_of("judge", *slot) for slot in eligible.values()],
            )
        scores.update(zip(eligible.values(), judged, strict=True))
        return [Sample(slot[0], reply, scores[slot]) for slot, reply in replies.items()]

    def select(self, samples: Iterable[Sample]) -> Selection:
        length_control = at_iteration(self.settings.length_control, self.number)
        min_margin = at_iteration(self.settings.min_margin, self.number)
        ledger, parts = PairLedger(), []
        for index, members in groupby(samples, key=lambda sample: sample.prompt_index):
            group = list(members)
            parts += [replace(sample.score, judgments=(), extras={}) for sample in group]
            if at_iteration(self.settings.shuffle_scores, self.number):
                group = _with_scores_shuffled(group, Random(self.seed_of("shuffle", index)))
            candidates = {
                sample: Candidate(sample.score.value, len(sample.reply.tokens), sample.score.variance)
                for sample in group
                if sample.score.value is not None
            }
            pair = choose_pair(list(candidates.values()), length_control, min_margin)
            if isinstance(pair, str):
                ledger.drop(group, because=pair)
                continue
            chosen, rejected = (list(candidates)[place] for place in pair)
            if self._is_within_noise(chosen.score, rejected.score):
                ledger.drop(group, because="within_noise")
            else:
                ledger.keep(self.prompts[index], group, chosen, rejected)
        selection = ledger.selection()
        return replace(selection, metrics=selection.metrics | self.reward_metrics(parts))

    def _is_within_noise(self, chosen: Score, rejected: Score) -> bool:
        assert chosen.value is not None and rejected.value is not None
        noise_margin = at_iteration(self.settings.noise_margin, self.number)
        # A verifier's score has no judgments, and no noise.
        standard_error = math.hypot(*(self.judge_noise for score in (chosen, rejected) if score.judgments))
        return noise_margin > 0 and chosen.value - rejected.value <= noise_margin * standard_error

    def seed_of(self, purpose: str, *identity: int) -> int:
        return derive_seed(self.seed, purpose, self.number, *identity)


def _with_scores_shuffled(group: list[Sample], random: Random) -> list[Sample]:
    scores = [sample.score for sample in group if sample.score.value is not None]
    random.shuffle(scores)
    return [sample if sample.score.value is None else replace(sample, score=scores.pop()) for sample in group]


def share_of_prompts(prompts: Sequence[Prompt], size: int | None, iteration: int) -> list[Prompt]:
    """The next `size` prompts of the file, which starts again at its end."""
    size = min(size or len(prompts), len(prompts))
    return [prompts[index % len(prompts)] for index in range((iteration - 1) * size, iteration * size)]

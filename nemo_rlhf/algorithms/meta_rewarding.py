"""Meta-Rewarding Language Models (Wu et al., arXiv 2407.19594).

Self-Rewarding, in which the model also compares its own judgments, and learns to prefer the best of those to the worst.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import pvariance

from nemo_rlhf.algorithms.judge_pair_ledger import JudgePairLedger
from nemo_rlhf.algorithms.self_rewarding import SelfRewardingIteration
from nemo_rlhf.algorithms.settings import MetaRewardingSettings, at_iteration
from nemo_rlhf.objectives.elo import position_weights
from nemo_rlhf.objectives.judge_pairing import choose_judge_pair, keep_varied, room_for_judge_pairs
from nemo_rlhf.protocols import Loss
from nemo_rlhf.records import Prompt, Sample, Selection
from nemo_rlhf.rewards.meta_judge import MetaJudge


@dataclass(frozen=True)
class MetaRewardingIteration:
    base: SelfRewardingIteration
    meta_judge: MetaJudge
    settings: MetaRewardingSettings

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self.base.prompts

    @property
    def loss(self) -> Loss:
        return self.base.loss

    def collect(self, prompt_indices: range) -> list[Sample]:
        samples = self.base.collect(prompt_indices)
        groups = (list(group) for _, group in groupby(samples, key=lambda sample: sample.prompt_index))
        disputed = [most for group in groups if _disagreement(most := max(group, key=_disagreement)) > 0]
        with self.base.stopwatch.phase("meta-judging"):
            verdicts = self.meta_judge(
                [self.prompts[sample.prompt_index] for sample in disputed],
                disputed,
                [self.base.seed_of("meta-judge", sample.prompt_index) for sample in disputed],
            )
        verdicts_of = dict(zip(disputed, verdicts, strict=True))
        return [replace(sample, verdicts=verdicts_of.get(sample, ())) for sample in samples]

    def select(self, samples: Iterable[Sample]) -> Selection:
        disputed: dict[Sample, int] = {}

        def noting_disputes() -> Iterator[Sample]:
            for place, sample in enumerate(samples):
                if sample.verdicts:
                    disputed[sample] = place
                yield sample

        reply_pairs = self.base.select(noting_disputes())
        ledger = JudgePairLedger(disputed, len(self.prompts))
        first_wins = [one.first_wins for sample in disputed for one in sample.verdicts if one.first_wins is not None]
        if not first_wins or min(first_wins) > 0.5 or max(first_wins) < 0.5:
            ledger.drop(disputed, because="one_slot" if first_wins else "no_verdict")
            return ledger.added_to(reply_pairs)

        weights, candidates = position_weights(first_wins), []
        for sample in disputed:
            pair = choose_judge_pair(sample, weights, at_iteration(self.settings.max_judgment_chars, self.base.number))
            if isinstance(pair, str):
                ledger.drop([sample], because=pair)
            else:
                candidates.append(pair)

        share = at_iteration(self.settings.judge_pair_share, self.base.number)
        room = room_for_judge_pairs(len(reply_pairs.examples), share)
        kept = keep_varied(candidates, room)
        ledger.drop((pair.sample for pair in candidates), because="over_share" if len(kept) == room else "common_score")
        for pair in kept:
            messages, tokens = self.meta_judge.judge_prompt(self.prompts[pair.sample.prompt_index], pair.sample)
            ledger.keep(pair, messages, tokens, self.meta_judge.stop_ids)
        return ledger.added_to(reply_pairs)


def _disagreement(sample: Sample) -> float:
    """Judgments that all wrote the same score could give no pair, so the meta-judge is spared them."""
    return pvariance([one.written_score for one in sample.score.judgments if one.written_score is not None] or [0])

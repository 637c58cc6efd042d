"""Runs one judge on the responses that test it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from random import Random
from typing import Any, Literal

from nemo_rlhf.cli.response_pool import ResponsePool
from nemo_rlhf.evaluation import judge_check
from nemo_rlhf.evaluation.agreement import score_rankings
from nemo_rlhf.evaluation.judge_check import Finding, ScoreGroups
from nemo_rlhf.protocols import Reward
from nemo_rlhf.records import Ranking, Score
from nemo_rlhf.rewards.settings import GraderSettings, PairwiseSettings
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.training.plan import JudgeCheckResult

DEFAULT_MIN_ACCURACY = {"labelled": 0.6, "corrupted": 0.8}  # people agree with each other on about 70% of pairs
MAX_PROMPTS = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class JudgeCheck:
    """Tests a judge's accuracy if there are pairs with a known order, and otherwise its consistency."""

    group: str
    """The judge's group of settings."""
    judge: Reward
    settings: GraderSettings
    min_accuracy: float | None
    pool: ResponsePool
    get_pairs: Callable[[int], Sequence[Ranking]] | None
    """Takes the step. None for a user's rubric without labels: it may ask about anything, so no order is known."""
    pair_kind: Literal["labelled", "corrupted"] = "corrupted"
    required_column: str | None = None
    verifier: Reward | None = None
    advice: Sequence[str] = ()

    def __call__(self, step: int) -> JudgeCheckResult:
        if self.verifier and self._is_covered_by_verifier(step):
            summary = "skipped, since judge.verifier scored every sample. Pairs that need the judge are dropped."
            return JudgeCheckResult(True, None, summary)
        if self.get_pairs:
            rankings, groups, finding = self._check_accuracy(self.get_pairs(step))
        else:
            prompts, responses = self.pool.get_full_responses(step, self.required_column)
            response_pairs = batched((response.text for response in responses), 2)
            rankings = list(map(Ranking, prompts[::2], response_pairs))
            groups = list(self._score(rankings))
            finding = judge_check.check_consistency(groups, self._estimate_sampling_noise(rankings, groups))
        verdict = "passed" if finding.passed else "failed"
        metrics = finding.metrics | {"noise": finding.noise, "passed": float(finding.passed)}
        advice = [*self.advice, f"To train on this judge regardless, set {self.group}.min_accuracy=0."]
        return JudgeCheckResult(
            passed=finding.passed,
            noise=finding.noise,
            summary=f"{self.group} {verdict}: {finding.summary}. The noise of a score is {finding.noise:.2f}.",
            metrics={f"{self.group}_check/{name}": value for name, value in metrics.items()},
            advice="\n".join(["What would help:", *(f"  {line}" for line in advice)]),
            rows=list(map(self._to_row, rankings, groups)),
        )

    def _check_accuracy(self, rankings: Sequence[Ranking]) -> tuple[Sequence[Ranking], ScoreGroups, Finding]:
        if not rankings:
            return [], [], Finding(False, 0.0, "no pair could be built to test it", {})
        # In random order, since scoring may stop early and a file may be sorted.
        rankings = Random(0).sample(list(rankings), min(len(rankings), MAX_PROMPTS))
        min_accuracy = DEFAULT_MIN_ACCURACY[self.pair_kind] if self.min_accuracy is None else self.min_accuracy
        groups = judge_check.collect_until_failure(self._score(rankings), min_accuracy)
        rankings = rankings[: len(groups)]
        noise = self._estimate_sampling_noise(rankings, groups)
        if self.pair_kind == "corrupted":
            noise = max(noise, judge_check.estimate_label_noise(groups))
        return rankings, groups, judge_check.check_accuracy(groups, min_accuracy, f"{self.pair_kind} pairs", noise)

    def _score(self, rankings: Sequence[Ranking], repeat: int = 0) -> Iterator[list[Score]]:
        seed = derive_seed(self.pool.seed, "judge_check", repeat)
        return score_rankings(self.pool.sampler, self.judge, rankings, seed, self.pool.prompts_per_chunk)

    def _estimate_sampling_noise(self, rankings: Sequence[Ranking], groups: ScoreGroups) -> float:
        if self.settings.samples_nothing or self.settings.is_greedy:
            return 0.0
        scores = [score for group in groups for score in group]
        if self.settings.num_judgments > 1 and not isinstance(self.settings, PairwiseSettings):
            repeats = [[judgment.score for judgment in score.judgments] for score in scores]
            judgments_per_score = self.settings.num_judgments
        else:
            second_scores = [score for group in self._score(rankings, repeat=1) for score in group]
            repeats = [[first.value, second.value] for first, second in zip(scores, second_scores, strict=True)]
            judgments_per_score = 1
        readable = ([value for value in values if value is not None] for values in repeats)
        return judge_check.estimate_sampling_noise(readable, judgments_per_score)

    def _is_covered_by_verifier(self, step: int) -> bool:
        assert self.verifier
        prompts, responses = self.pool.get_full_responses(step)
        return all(score.value is not None for score in self.verifier(prompts, responses, [0] * len(prompts)))

    def _to_row(self, ranking: Ranking, scores: Sequence[Score]) -> dict[str, Any]:
        return {
            "judge": self.group,
            "prompt": ranking.prompt.conversation,
            "responses": list(ranking.replies),
            "scores": [score.value for score in scores],
            "judgments": [[judgment.text for judgment in score.judgments] for score in scores],
        }

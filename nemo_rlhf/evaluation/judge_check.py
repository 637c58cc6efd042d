"""Statistics that decide whether a judge is good enough to train on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from scipy.stats import iqr

from nemo_rlhf.evaluation.agreement import credits
from nemo_rlhf.evaluation.intervals import Estimate
from nemo_rlhf.records import Metrics, Score

Z_95 = 1.96
EARLY_STOP_INTERVAL = 16  # prompts
MIN_IN_RANGE_PROBABILITY = 0.5
MIN_SCORE_SPREAD = 1e-6

type ScoreGroups = Sequence[Sequence[Score]]
"""For each prompt, the scores of its responses. Where the responses are ranked, the best comes first."""


@dataclass(frozen=True)
class Finding:
    passed: bool
    noise: float
    summary: str
    metrics: Metrics


def collect_until_failure(groups: Iterable[Sequence[Score]], min_accuracy: float) -> ScoreGroups:
    """Stop scoring once the accuracy's whole interval lies below `min_accuracy`. A bad judge is also a slow one."""
    collected = []
    for group in groups:
        collected.append(group)
        if len(collected) % EARLY_STOP_INTERVAL == 0 and estimate_accuracy(collected).high < min_accuracy:
            break
    return collected


def check_accuracy(groups: ScoreGroups, min_accuracy: float, pair_description: str, noise: float) -> Finding:
    """Pass if the accuracy reaches `min_accuracy` and its 95% interval excludes chance."""
    accuracy = estimate_accuracy(groups)
    pair_count = sum(math.comb(len(group), 2) for group in groups)
    summary = f"it prefers the better response in {accuracy:.0%} of {pair_count} {pair_description}"
    if accuracy.value < min_accuracy:
        summary += f", and needs {min_accuracy:.0%}"
    elif accuracy.low <= 0.5:
        summary += ", which is not distinguishable from chance"
    passed = accuracy.value >= min_accuracy and accuracy.low > 0.5
    metrics = {"accuracy": accuracy.value, "accuracy_low": accuracy.low, "accuracy_high": accuracy.high}
    return Finding(passed, noise, summary, metrics)


def check_consistency(groups: ScoreGroups, noise: float) -> Finding:
    """Test what holds for every rubric: scores lie in range, and vary more between responses than from noise."""
    scores = [score for group in groups for score in group]
    judgments = [judgment for score in scores for judgment in score.judgments]
    in_range = [judgment.written == "in_range" if judgment.mass is None else judgment.mass for judgment in judgments]
    in_range_probability = fmean(in_range or [0])
    values = [score.value for score in scores if score.value is not None]
    # The observed variance is the sum of the responses' and the noise's.
    spread = math.sqrt(max(0, variance(values) - noise**2)) if len(values) > 1 else 0.0
    summary = (
        f"on {len(scores)} responses, {in_range_probability:.0%} of its probability is on scores in range "
        f"({MIN_IN_RANGE_PROBABILITY:.0%} is needed), and the standard deviation between responses is {spread:.2f} "
        "(it must exceed the noise)"
    )
    passed = in_range_probability >= MIN_IN_RANGE_PROBABILITY and spread > max(noise, MIN_SCORE_SPREAD)
    return Finding(passed, noise, summary, {"in_range": in_range_probability, "spread": spread})


def estimate_accuracy(groups: ScoreGroups) -> Estimate:
    """Return the pairwise accuracy with Wilson's interval. A prompt is one trial, since its pairs are correlated."""
    accuracy = fmean(credit for group in groups for credit in credits([score.value for score in group]))
    trial_count = len(groups)
    shrinkage = Z_95**2 / trial_count
    center = (accuracy + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * (accuracy * (1 - accuracy) + shrinkage / 4)) / (1 + shrinkage)
    return Estimate(accuracy, center - half_width, center + half_width)


def estimate_sampling_noise(repeats: Iterable[Sequence[float]], judgments_per_score: int) -> float:
    """Return a score's standard error, from the pooled variance of repeated judgments of the same response."""
    variances = [variance(values) for values in repeats if len(values) > 1]
    return math.sqrt(fmean(variances) / judgments_per_score) if variances else 0.0


def estimate_label_noise(groups: ScoreGroups) -> float:
    """Return the spread of the corrupted responses' scores. They all deserve the lowest, so their spread is error.

    It comes from the interquartile range, since a few corrupted responses are valid answers by chance.
    """
    values = [group[-1].value for group in groups if group[-1].value is not None]
    return float(iqr(values, scale="normal")) if values else 0.0

"""Which two of a prompt's replies make its pair."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

NoPair = Literal["too_few_scores", "tie", "small_margin"]

ROUNDING = 1e-9  # so that 0.3 - 0.2 meets a margin of 0.1


class Candidate(NamedTuple):
    score: float
    length: int
    variance: float


def choose_pair(candidates: Sequence[Candidate], length_control: float, min_margin: float) -> tuple[int, int] | NoPair:
    """The indices of the chosen and the rejected reply, or why there are none.

    With length control ρ > 0 (arXiv 2407.19594), the shortest of the top band meets the longest of the bottom band.
    At ρ = 0 the best meets the worst, and among equals the one on which the judgments agree most.
    """
    if len(candidates) < 2:
        return "too_few_scores"
    scores, lengths, variances = zip(*candidates, strict=True)
    highest, lowest = max(scores), min(scores)
    if highest - lowest <= ROUNDING:
        return "tie"

    band = (length_control + ROUNDING) * (highest - lowest)
    top = [i for i, score in enumerate(scores) if score >= highest - band]
    bottom = [i for i, score in enumerate(scores) if score <= lowest + band]
    if length_control > 0:
        chosen = min(top, key=lambda i: (lengths[i], -scores[i]))
        rejected = max(bottom, key=lambda i: (lengths[i], -scores[i]))
    else:
        chosen, rejected = (min(group, key=lambda i: variances[i]) for group in (top, bottom))
    return (chosen, rejected) if scores[chosen] - scores[rejected] >= min_margin - ROUNDING else "small_margin"

"""How much better than expected a reply was, or each of its tokens."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nemo_rlhf.objectives.pairing import ROUNDING

Array = NDArray[np.float64]
Baseline = Literal["standardised", "centred", "leave_one_out"]

EPSILON = 1e-6


def is_tied(rewards: Sequence[float]) -> bool:
    return max(rewards) - min(rewards) <= ROUNDING


def group_advantages(rewards: Sequence[float], baseline: Baseline) -> Array:
    """GRPO (arXiv 2402.03300), Dr. GRPO (arXiv 2503.20783) or RLOO (arXiv 2402.14740). A tied group gets exactly 0."""
    if is_tied(rewards):
        return np.zeros(len(rewards))
    centred = np.array(rewards) - np.mean(rewards)
    if baseline == "standardised":
        return centred / (centred.std(ddof=1) + EPSILON)
    # A reward less the mean of the others.
    return centred * len(rewards) / (len(rewards) - 1) if baseline == "leave_one_out" else centred


def generalised_advantages(rewards: Array, values: Array, gamma: float, lam: float) -> Array:
    """GAE (arXiv 1506.02438) over one reply's tokens. After the last one, the value is 0."""
    deltas = rewards + gamma * np.append(values[1:], 0) - values
    advantages, later = np.empty_like(deltas), 0.0
    for place in reversed(range(len(deltas))):
        advantages[place] = later = deltas[place] + gamma * lam * later
    return advantages


def whiten(advantages: Sequence[Array]) -> list[Array]:
    """Over all the replies' tokens together, which keeps the differences between replies."""
    every = np.concatenate(advantages)
    spread = every.std(ddof=1) if len(every) > 1 else 0.0
    return [(one - every.mean()) / (spread + EPSILON) for one in advantages]

"""The probability mass that top-p sampling keeps, computed without sorting the vocabulary."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from nemo_rlhf.kernels.compiling import helper, kernel
from nemo_rlhf.kernels.numbers import summed

INFINITY_BITS = 0x7F800000


def compute_nucleus_mass(probabilities: Tensor, top_p: float) -> Tensor:
    """Return each row's total over the fewest top tokens that reach `top_p`, ties included."""
    masses = torch.empty(len(probabilities), dtype=torch.float32)
    _compute_nucleus_mass(probabilities, float(top_p), masses)
    return masses


@kernel
def _compute_nucleus_mass(probabilities: Any, top_p: float, masses: Any) -> None:
    for row_index in prange(len(probabilities)):
        row = probabilities[row_index]
        # The tokens below this bound total less than 1 - top_p, so none of them is in the nucleus.
        lower_bound = float32(0.5 * (1 - top_p) / len(row))
        candidates = np.empty_like(row)
        candidate_count = 0
        for probability in row:
            if probability >= lower_bound:
                candidates[candidate_count] = probability
                candidate_count += 1
        masses[row_index] = _bisect_mass(candidates[:candidate_count], top_p)


@helper
def _bisect_mass(candidates: Any, top_p: float) -> float32:
    """Bisect the threshold over float32 bit patterns, which sort like the non-negative values that they encode."""
    low = 0
    high = INFINITY_BITS
    while high - low > 1:
        middle = (low + high) // 2
        if _sum_from_threshold(candidates, middle) >= top_p:
            low = middle
        else:
            high = middle
    return _sum_from_threshold(candidates, low)


@helper
def _sum_from_threshold(candidates: Any, threshold_bits: int) -> float32:
    threshold = np.int32(threshold_bits).view(np.float32)
    total = float32(0)
    for index in range(len(candidates)):
        total = summed(total, candidates[index] if candidates[index] >= threshold else float32(0))
    return total

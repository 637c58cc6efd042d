"""A permutation test of a change in a mean. Unlike a bootstrap interval, it stays valid with very few prompts."""

from collections.abc import Hashable, Mapping

import numpy as np

PERMUTATION_COUNT = 2000
SIGNIFICANCE_LEVEL = 0.05


def is_significant_change(after: Mapping[Hashable, list[float]], before: Mapping[Hashable, list[float]]) -> bool:
    """Run a two-sided test on each key's mean, paired if `after` and `before` share most of their keys."""
    if not after or not before:
        return False
    random = np.random.default_rng(0)
    shared_keys = [key for key in after if key in before]
    if 2 * len(shared_keys) > max(len(after), len(before)):
        values = np.array([np.mean(after[key]) - np.mean(before[key]) for key in shared_keys])
        weights = np.ones(len(values))
        random_weights = (random.choice([-1, 1], len(values)) for _ in range(PERMUTATION_COUNT))
    else:
        values = np.array([np.mean(group) for group in (*after.values(), *before.values())])
        weights = np.repeat([1 / len(after), -1 / len(before)], [len(after), len(before)])
        random_weights = (random.permutation(weights) for _ in range(PERMUTATION_COUNT))
    # The tolerance keeps floating-point error from breaking ties with the observed statistic.
    threshold = abs(weights @ values) - 1e-9 * (np.abs(weights) @ np.abs(values))
    extreme_count = sum(abs(permuted @ values) >= threshold for permuted in random_weights)
    return bool((extreme_count + 1) / (PERMUTATION_COUNT + 1) <= SIGNIFICANCE_LEVEL)

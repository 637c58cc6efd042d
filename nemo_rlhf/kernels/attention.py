"""Attention that reads each token's keys where they lie. The query heads that share a key head form one tile.

Keys that many tokens share are read from memory once, because they are still in the CPU's cache for the next token.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange
from numpy import float32

from nemo_rlhf.kernels.compiling import helper, kernel
from nemo_rlhf.kernels.numbers import summed, to_softmax
from nemo_rlhf.kernels.tiles import add_mixture, load, plus_outer, prefetch, store, width, write_dots, zeros
from nemo_rlhf.kernels.vector_code import LANES, has_wide_registers

SLOTS_READ_AHEAD = LANES  # so many valid slots must follow the last token's


@functools.cache
def forward(group: int, dim: int) -> Callable[..., None]:
    """Token `t` sees `slots[starts[t] :][: counts[t]]`. Each part, between two `bounds`, goes to one thread."""
    strip = _strip_width(group, dim)

    def attend(query: Any, key: Any, value: Any, slots: Any, starts: Any, counts: Any, bounds: Any, out: Any) -> None:
        heads, parts = len(key), len(bounds) - 1
        for task in prange(heads * parts):
            head, part = task // parts, task % parts
            keys, values, shares = key[head], value[head], _scratch(group, counts)
            unread = _seen_by(min(bounds[part], len(starts) - 1), slots, starts, counts)
            for token in range(bounds[part], bounds[part + 1]):
                row, seen = (token * heads + head) * group, _seen_by(token, slots, starts, counts)
                queries = load(query, row, group, dim)
                _write_shares(shares, queries, keys, seen, values, unread)
                unread = _unshared(_seen_by(min(token + 1, len(starts) - 1), slots, starts, counts), seen)
                _write_mixed(out, row, zeros(group, strip), shares, values, seen, keys, unread)

    return kernel(attend, group, dim, strip)


@functools.cache
def backward(group: int, dim: int) -> Callable[..., None]:
    """Each part has its own sums for the keys' and the values' gradients."""
    strip = _strip_width(group, dim)

    def differentiate(
        query: Any, key: Any, value: Any, slots: Any, starts: Any, counts: Any, bounds: Any, *gradients: Any
    ) -> None:
        d_out, d_query, d_key, d_value = gradients
        heads, parts = len(key), len(bounds) - 1
        for task in prange(heads * parts):
            head, part = task // parts, task % parts
            keys, values, d_keys, d_values = key[head], value[head], d_key[part, head], d_value[part, head]
            shares, d_scores = _scratch(group, counts), _scratch(group, counts)
            for token in range(bounds[part], bounds[part + 1]):
                row, seen = (token * heads + head) * group, _seen_by(token, slots, starts, counts)
                queries, d_outputs = load(query, row, group, dim), load(d_out, row, group, dim)
                _write_shares(shares, queries, keys, seen, values, seen[:0])
                for first in range(0, len(seen), LANES):
                    write_dots(d_scores, first, d_outputs, values, seen)
                for member in range(len(shares)):
                    _through_softmax(d_scores[member, : len(seen)], shares[member], float32(dim**-0.5))
                _write_mixed(d_query, row, zeros(group, strip), d_scores, keys, seen, values, seen[:0])
                for place in range(len(seen)):
                    add_mixture(d_keys, seen[place], d_scores, place, queries)
                    add_mixture(d_values, seen[place], shares, place, d_outputs)

    return kernel(differentiate, group, dim, strip)


def _strip_width(group: int, dim: int) -> int:
    """The columns of a tile of sums that leaves a quarter of the registers free."""
    room = 384 if has_wide_registers() else 96
    return math.gcd(dim, 1 << (room // group // 2).bit_length())


@helper
def _scratch(group: int, counts: Any) -> Any:
    return np.empty((group, counts.max() + LANES), float32)


@helper
def _seen_by(token: int, slots: Any, starts: Any, counts: Any) -> Any:
    """A view, so `write_dots` may read ahead beyond its end."""
    return slots[starts[token] : starts[token] + counts[token]]


@helper
def _unshared(seen: Any, seen_before: Any) -> Any:
    """Two paths in a tree never meet again, so bisection finds where they part."""
    low, high = 0, min(len(seen), len(seen_before))
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if seen[middle] == seen_before[middle] else (low, middle)
    return seen[low:]


@helper
def _write_shares(shares: Any, queries: Any, keys: Any, seen: Any, later: Any, due: Any) -> None:
    """The softmax of `queries @ keys[seen].T`. Meanwhile, `later[due]` is fetched."""
    pace = _pace(due, seen)
    for block, first in enumerate(range(0, len(seen), LANES)):
        _fetch(later, due, block * pace, pace, 0, queries)
        write_dots(shares, first, queries, keys, seen)
    for member in range(len(shares)):
        scores = shares[member, : len(seen) + -len(seen) % LANES]  # whole vectors
        scores[len(seen) :] = -np.inf
        to_softmax(scores, float32(1 / np.sqrt(keys.shape[1])))


@helper
def _write_mixed(out: Any, row: int, strip: Any, weights: Any, matrix: Any, seen: Any, later: Any, due: Any) -> None:
    """`weights @ matrix[seen]`, in strips as wide as the given tile of zeros. Meanwhile, `later[due]` is fetched."""
    pace = _pace(due, seen)
    for left in range(0, matrix.shape[1], width(strip)):
        total = strip
        for block, first in enumerate(range(0, len(seen), LANES)):
            _fetch(later, due, block * pace, pace, left, strip)
            for place in range(first, min(first + LANES, len(seen))):
                total = plus_outer(total, weights, place, matrix, seen[np.uint64(place)], left)
        store(out, row, left, total)


@helper
def _pace(due: Any, seen: Any) -> int:
    """The slots to fetch for each block of keys. In a burst, they would hold up the arithmetic."""
    return -(-len(due) * LANES // len(seen))


@helper
def _fetch(matrix: Any, slots: Any, first: int, count: int, left: int, tile: Any) -> None:
    for place in range(first, min(first + count, len(slots))):
        prefetch(matrix, slots[place], left, width(tile))


@helper
def _through_softmax(gradients: Any, shares: Any, scale: float32) -> None:
    mean = float32(0)
    for place in range(len(gradients)):
        mean = summed(mean, shares[place] * gradients[place])
    for place in range(len(gradients)):
        gradients[place] = scale * shares[place] * (gradients[place] - mean)

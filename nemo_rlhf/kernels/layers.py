"""A decoder layer's element-wise work, each piece in one pass. `engines.native.layers` defines them."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from nemo_rlhf.kernels.compiling import helper, kernel
from nemo_rlhf.kernels.numbers import put, summed, widened


def norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    if hidden.dim() > 2:
        return norm(hidden.flatten(0, -2), weight, eps).view(hidden.shape)
    _norm(hidden, weight, eps, output := torch.empty_like(hidden))
    return output


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _rotate(states, cos, sin, output := torch.empty_like(states))
    return output


def position(
    joined: Tensor, cos: Tensor, sin: Tensor, head_norms: list[Tensor], eps: float, cache: Tensor, slots: Tensor
) -> Tensor:
    (tokens, all_heads, dim), key_heads = joined.shape, cache.shape[1]
    heads = all_heads - 2 * key_heads
    for own, weight in zip([slice(heads), slice(heads, -key_heads)], head_norms, strict=False):
        joined[:, own] = norm(joined[:, own].contiguous(), weight, eps)
    _position(joined, cos, sin, query := joined.new_empty(tokens, heads, dim), cache, slots)
    return query


@helper
def inverse_rms(row: Any, eps: float) -> float32:
    squares = float32(0)
    for place in range(len(row)):
        squares = summed(squares, widened(row[place]) * widened(row[place]))
    return float32(1 / np.sqrt(squares / len(row) + eps))


@kernel
def _norm(hidden: Any, weight: Any, eps: float, output: Any) -> None:
    for token in prange(len(hidden)):
        row, normed, scale = hidden[token], output[token], inverse_rms(hidden[token], eps)
        for place in range(len(row)):
            put(normed, place, scale * widened(row[place]) * widened(weight[place]))


@kernel
def _rotate(states: Any, cos: Any, sin: Any, output: Any) -> None:
    for token in prange(len(states)):
        for head in range(states.shape[1]):
            _turn(states[token, head], cos[token, 0], sin[token, 0], output[token, head])


@kernel
def _position(joined: Any, cos: Any, sin: Any, query: Any, cache: Any, slots: Any) -> None:
    heads, key_heads = query.shape[1], cache.shape[1]
    for token in prange(len(joined)):
        for head in range(heads):
            _turn(joined[token, head], cos[token, 0], sin[token, 0], query[token, head])
        for head in range(key_heads if token < len(slots) else 0):
            _turn(joined[token, heads + head], cos[token, 0], sin[token, 0], cache[0, head, slots[token]])
            value, cached = joined[token, heads + key_heads + head], cache[1, head, slots[token]]
            for place in range(len(value)):
                cached[place] = value[place]


@helper
def _turn(source: Any, cosines: Any, sines: Any, target: Any) -> None:
    half = len(source) // 2
    ys, new_ys = source[half:], target[half:]
    for place in range(half):
        x, y, cos, sin = widened(source[place]), widened(ys[place]), widened(cosines[place]), widened(sines[place])
        put(target, place, x * cos - y * sin)
        put(new_ys, place, y * cos + x * sin)

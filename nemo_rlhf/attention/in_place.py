"""Tree attention on a CPU, for training, prefill and decoding alike."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rlhf.attention.spans import Indices, Span
from nemo_rlhf.families import Window
from nemo_rlhf.kernels import attention as kernels

MAX_PARTS = 16  # each has a gradient of its own for all the keys


class InPlaceAttention:
    def __init__(self, segments: Sequence[Span], length: int, window: Window = None) -> None:
        slots = np.concatenate([segment.keys for segment in segments])
        queries = np.concatenate([segment.queries for segment in segments])
        key_counts, query_counts = np.array([(len(one.keys), len(one.queries)) for one in segments]).T
        # A token sees its segment's keys, short of those of the segment's later tokens. Padding sees the first key.
        starts, stops, ends = np.zeros(length, np.int64), np.ones(length, np.int64), key_counts.cumsum()
        later = np.repeat(query_counts.cumsum(), query_counts) - np.arange(len(queries)) - 1
        starts[queries] = np.repeat(ends - key_counts, query_counts)
        stops[queries] = np.repeat(ends, query_counts) - later
        counts = np.minimum(stops - starts, window or len(slots))
        self._plan = np.pad(slots, (0, kernels.SLOTS_READ_AHEAD), "edge"), stops - counts, counts
        self._bounds = functools.cache(functools.partial(_even_parts, counts))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attend = _Attend.apply if torch.is_grad_enabled() else _attend  # `apply` would be felt in decoding
        plan = (*self._plan, self._bounds(key.shape[0]))
        return attend(plan, query.contiguous(), key.contiguous(), value.contiguous())


def _attend(plan: tuple[Indices, ...], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    kernels.forward(*_tile(query, key))(query, key, value, *plan, output := torch.empty_like(query))
    return output


def _tile(query: Tensor, key: Tensor) -> tuple[int, int]:
    return query.shape[1] // key.shape[0], query.shape[2]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: tuple[Indices, ...], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.plan = plan
        context.save_for_backward(query, key, value)
        return _attend(plan, query, key, value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), parts = context.saved_tensors, len(context.plan[-1]) - 1
        d_query, by_part = torch.empty_like(query), torch.zeros(2, parts, *key.shape, dtype=torch.float32)
        differentiate = kernels.backward(*_tile(query, key))
        differentiate(query, key, value, *context.plan, gradient.contiguous(), d_query, *by_part)
        return None, d_query, *by_part.sum(dim=1)


def _even_parts(costs: Indices, heads: int) -> Indices:
    """The bounds of runs of equal cost. A task is one run with one head, and the tasks divide among the threads."""
    before, threads = np.concatenate([[0], costs.cumsum()]), torch.get_num_threads()
    return before.searchsorted(np.linspace(0, before[-1], min(threads // math.gcd(threads, heads), MAX_PARTS) + 1))

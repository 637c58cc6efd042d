"""From examples to batches in which each distinct token stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rlhf.attention.spans import Indices, Span
from nemo_rlhf.records import Example, Tokens, as_tokens, prefix_order, shared_length


@dataclass(frozen=True)
class Packed:
    """The nodes of a prefix tree, side by side. The token at `readouts[i]` predicts `targets[i]`."""

    tokens: Tokens
    positions: Indices
    segments: list[Span]
    readouts: Indices
    targets: Tokens


class Queued(NamedTuple):
    """An example's index, and the tokens that it adds to a batch."""

    number: int
    alone: int
    after_previous: int


def in_prefix_order(examples: Sequence[Example]) -> list[Queued]:
    queue, previous = [], as_tokens([])
    for number in prefix_order([example.prompt for example in examples]):
        prompt = examples[number].prompt
        alone = len(prompt) + sum(map(len, examples[number].completions))
        queue.append(Queued(number, alone, alone - shared_length(previous, prompt)))
        previous = prompt
    return queue


def within_budget(queue: Sequence[Queued], budget: int) -> list[list[int]]:
    """Batches of at most `budget` distinct tokens, unless one example has more."""
    batches: list[list[int]] = []
    size = 0
    for number, alone, after_previous in queue:
        size += after_previous
        if not batches or size > budget:
            batches.append([])
            size = alone
        batches[-1].append(number)
    return batches


def padded(array: NDArray[np.integer], length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.pad(array, (0, length - len(array)))).long().to(device, non_blocking=True)


def pack(examples: Sequence[Example]) -> Packed:
    """Targets come in the order of the examples and their completions."""
    pairs = [(example.prompt, completion) for example in examples for completion in example.completions]
    inputs = [np.concatenate(pair)[:-1] for pair in pairs]
    tokens, positions, segments, readouts = [], [], [], {}
    previous, path, count = as_tokens([]), np.empty(0, np.int64), 0
    # In this order, whatever a sequence shares with any earlier one it shares with the one just before it.
    for index in prefix_order(inputs):
        sequence = inputs[index]
        shared = shared_length(previous, sequence)
        fresh = np.arange(count, count + len(sequence) - shared)
        previous, path, count = sequence, np.concatenate([path[:shared], fresh]), count + len(fresh)
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        readouts[index] = path[len(pairs[index][0]) - 1 :]
        if len(fresh):
            segments.append(Span(fresh, path))
    return Packed(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions),
        segments=segments,
        readouts=np.concatenate([readouts[index] for index in range(len(pairs))]),
        targets=np.concatenate([completion for _, completion in pairs]),
    )

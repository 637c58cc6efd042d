"""Matrix products. What follows a product is done while its sums are still near.

One factor is cut into panels. Each meets a block of the other's rows, a tile at a time, while the next is fetched.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from nemo_rlhf.kernels.compiling import as_array, helper, kernel
from nemo_rlhf.kernels.numbers import put, sigmoid, widened
from nemo_rlhf.kernels.panels import COLUMNS, panels_of_columns, panels_of_rows, transposed
from nemo_rlhf.kernels.tiles import plus_products, prefetch, store, zeros
from nemo_rlhf.kernels.vector_code import multiplies_bf16

ROWS = 6  # with a panel's columns, a tile of sums fills three quarters of the registers
TILES, TERMS = 40, 4096  # in a block, and of a sum at once: more would leave the cache
FEW_TILES, STEPS_AHEAD = 2, 24  # so few leave no time to fetch a whole panel ahead
WRITE, ADD, GATE = range(3)


class Panels:
    """Gives `inputs @ weight.T`. A gated weight is the gate's above the other's, and gives their SwiGLU."""

    def __init__(self, weight: Tensor, is_gated: bool = False) -> None:
        halves, self._ending = (2, GATE) if is_gated else (1, WRITE)
        self._outputs, self._depth = len(weight) // halves, _depth(weight.dtype, weight.shape[1])
        self._panels = as_array(panels_of_rows(weight, self._depth, halves))

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = inputs.new_empty(inputs.shape[0], self._outputs)
        _multiply(inputs, self._panels, self._depth, self._ending, outputs)
        return outputs

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        _multiply(inputs, self._panels, self._depth, ADD, total)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`"""
    total = left.new_empty(len(left), right.shape[1], dtype=torch.float32 if len(right) > TERMS else left.dtype)
    for number, (inputs, terms) in enumerate(zip(left.split(TERMS, dim=1), right.split(TERMS), strict=True)):
        depth = _depth(terms.dtype, len(terms))
        _multiply(inputs.contiguous(), panels_of_columns(terms, depth), depth, ADD if number else WRITE, total)
    return total.to(left.dtype)


def add_outer_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`"""
    depth = _depth(left.dtype, terms=0)  # an odd count's last term is paired with a zero
    for rows, terms in zip(left.split(TERMS), right.split(TERMS), strict=True):
        panels = panels_of_columns(terms, depth)
        # In parts, or the logits would be copied whole.
        for inputs, outputs in zip(rows.split(TERMS, dim=1), total.split(TERMS), strict=True):
            _multiply(transposed(inputs.contiguous()), panels, depth, ADD, outputs)


def _depth(dtype: torch.dtype, terms: int) -> int:
    return 2 if dtype == torch.bfloat16 and multiplies_bf16() and terms % 2 == 0 else 1


def _multiply(inputs: Tensor, panels: Any, depth: int, ending: int, outputs: Tensor) -> None:
    _kernel(depth, outputs.itemsize)(inputs, panels, ending, torch.get_num_threads(), outputs)


@functools.cache
def _kernel(depth: int, output_bytes: int) -> Callable[..., None]:
    step_width = COLUMNS * depth

    def multiply(inputs: Any, panels: Any, ending: int, parts: int, outputs: Any) -> None:
        all_tiles, steps = -(-len(inputs) // ROWS), panels.shape[1]
        blocks = -(-all_tiles // TILES)
        for part in prange(parts):
            sums = np.empty((ROWS, COLUMNS), float32)
            for block in range(blocks):
                before = all_tiles * block // blocks
                tiles = all_tiles * (block + 1) // blocks - before
                tasks, pace = len(panels) * tiles, -(-panels.shape[2] // tiles)
                for task in range(tasks * part // parts, tasks * (part + 1) // parts):
                    number, tile = divmod(task, tiles)
                    panel, total, first = panels[number], zeros(ROWS, COLUMNS), (before + tile) * ROWS
                    for row in range(first, first + ROWS):
                        prefetch(outputs, row, number * _share(ending), COLUMNS)
                    for step in range(steps):
                        if tiles > FEW_TILES:
                            prefetch(panel, steps, (tile * steps + step) * pace, 1)  # in the next panel
                        else:
                            prefetch(panel, step + STEPS_AHEAD, 0, step_width)
                        total = plus_products(total, inputs, first, panel, step, depth)
                    store(sums, 0, 0, total)
                    _finish(outputs[first:], number, sums, ending)

    return kernel(multiply, depth, output_bytes)


@helper
def _share(ending: int) -> int:
    """A panel's columns of the output."""
    return COLUMNS // 2 if ending == GATE else COLUMNS


@helper
def _finish(outputs: Any, panel: int, sums: Any, ending: int) -> None:
    share = _share(ending)
    for row in range(min(ROWS, len(outputs))):
        target, found, ups = outputs[row, panel * share : (panel + 1) * share], sums[row], sums[row, share:]
        for place in range(len(target)):
            if ending == GATE:
                put(target, place, found[place] * sigmoid(found[place]) * ups[place])
            else:
                put(target, place, found[place] + (widened(target[place]) if ending == ADD else float32(0)))

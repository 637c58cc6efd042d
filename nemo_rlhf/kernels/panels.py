"""Lays a matrix out for products: as [panel, step, column], so that a step of a sum reads one run of memory.

Where the CPU multiplies bf16, a step takes a `depth` of two terms, which lie side by side.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from nemo_rlhf.kernels.compiling import kernel
from nemo_rlhf.kernels.tiles import prefetch
from nemo_rlhf.kernels.vector_code import CACHE_LINE, VectorCode, has_wide_registers, written_by

COLUMNS = 64 if has_wide_registers() else 16


def panels_of_rows(weight: Tensor, depth: int, halves: int = 1, columns: int = COLUMNS) -> Tensor:
    """Its rows become the panels' columns. Each panel has as many from each of its `halves`."""
    steps = (weight.view(torch.int32) if depth == 2 else weight).unflatten(0, (halves, -1))
    panels = steps.new_empty(-(-steps.shape[1] * halves // columns), steps.shape[2], columns)
    _transpose(min(COLUMNS // 2, CACHE_LINE // steps.itemsize))(steps, panels)
    return panels.view(weight.dtype)


def transposed(matrix: Tensor) -> Tensor:
    """Its last column is repeated up to a round width."""
    return panels_of_rows(matrix, 1, columns=len(matrix) + -len(matrix) % (COLUMNS // 2))[0]


def panels_of_columns(matrix: Tensor, depth: int) -> Tensor:
    panels = matrix.new_empty(-(-matrix.shape[1] // COLUMNS), -(-len(matrix) // depth), COLUMNS * depth)
    _interleave(depth)(matrix, panels)
    return panels


@functools.cache
def _transpose(side: int) -> Callable[..., None]:
    def transpose(halves: Any, panels: Any) -> None:
        _, steps, columns = panels.shape
        share = columns // len(halves)
        for task in prange(len(panels) * columns // side):
            number, column = divmod(np.int64(task) * side, columns)
            half, first, panel = halves[column // share], number * share + column % share, panels[number]
            for step in range(0, steps - side + 1, side):
                for line in range(side):
                    prefetch(half, first + side, (step + line) * side, 1)
                    prefetch(panel, step + side + line, column, 1)
                _transpose_square(panel, column, half, first, step, side)
            for step in range(steps - steps % side, steps):
                for row in range(side):
                    panel[step, column + row] = half[min(first + row, len(half) - 1), step]

    return kernel(transpose, side)


@intrinsic(prefer_literal=True)
def _transpose_square(_: Any, panel: Any, column: Any, matrix: Any, first: Any, step: Any, side: Any) -> Any:
    """`panel[step:, column:] = matrix[first:, step:].T`, for a square. The last row stands in for those beyond it."""

    def write(code: VectorCode, panel: Any, column: Any, matrix: Any, first: Any, step: Any, _: Any) -> None:
        sources = [code.cell(matrix, code.row_or_last(matrix, code.plus(first, n)), step) for n in rows]
        code.copy_transposed(sources, [code.cell(panel, code.plus(step, n), column) for n in rows])

    rows = range(side.literal_value)
    return types.void(panel, types.intp, matrix, types.intp, types.intp, side), written_by(write)


@functools.cache
def _interleave(depth: int) -> Callable[..., None]:
    def interleave(matrix: Any, panels: Any) -> None:
        nothing = np.zeros(matrix.shape[1], matrix.dtype)
        for step in prange(panels.shape[1]):
            first = matrix[step * depth]
            last = matrix[step * depth + depth - 1] if (step + 1) * depth <= len(matrix) else nothing
            for number in range(len(panels)):
                target, firsts, lasts = panels[number, step], first[number * COLUMNS :], last[number * COLUMNS :]
                for column in range(min(COLUMNS, len(firsts))):
                    target[column * depth], target[column * depth + depth - 1] = firsts[column], lasts[column]
                for place in range(len(firsts) * depth, COLUMNS * depth):
                    target[place] = 0

    return kernel(interleave, depth)

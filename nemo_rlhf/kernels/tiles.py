"""A small fp32 matrix that lives in registers, where Numba would not keep an array.

A tile is a tuple of LLVM vectors, one for each row, which LLVM cuts to fit the registers that the CPU has. The
matrices that it meets are contiguous arrays in fp32 or bf16, whose rows run along the last dimension.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from nemo_rlhf.kernels.vector_code import FLOAT, LANES, VectorCode, written_by


class Row(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Row({width})")


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, ir.VectorType(FLOAT, row.width))


@intrinsic(prefer_literal=True)
def zeros(_: Any, rows: Any, width: Any) -> Any:
    tile = types.UniTuple(Row(width.literal_value), rows.literal_value)
    return tile(rows, width), lambda context, *_: context.get_constant_null(tile)


@intrinsic
def width(_: Any, tile: Any) -> Any:
    return types.literal(tile.dtype.width)(tile), lambda context, *_: context.get_constant(types.intp, tile.dtype.width)


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, first: Any, rows: Any, width: Any) -> Any:
    """`matrix[first : first + rows, :width]`"""

    def write(code: VectorCode, matrix: Any, first: Any, *_: Any) -> Any:
        return [code.load(code.cell(matrix, code.plus(first, n), 0), tile.dtype.width) for n in range(tile.count)]

    tile = types.UniTuple(Row(width.literal_value), rows.literal_value)
    return tile(matrix, types.intp, rows, width), written_by(write)


@intrinsic
def store(_: Any, matrix: Any, first: Any, left: Any, tile: Any) -> Any:
    """With its corner at `matrix[first, left]`."""

    def write(code: VectorCode, matrix: Any, first: Any, left: Any, rows: Any) -> None:
        for n, row in enumerate(rows):
            code.store(code.cell(matrix, code.plus(first, n), left), row)

    return types.void(matrix, types.intp, types.intp, tile), written_by(write)


@intrinsic
def write_dots(_: Any, products: Any, first: Any, tile: Any, matrix: Any, slots: Any) -> Any:
    """`products[:, first:][:, :LANES] = tile @ matrix[slots[first:][:LANES]].T`, where both had the same precision."""

    def write(code: VectorCode, products: Any, first: Any, rows: Any, matrix: Any, slots: Any) -> None:
        # Each merge halves the lanes that a product still takes up, so that no vector is summed by itself.
        def partial_sums(start: int, count: int) -> list[Any]:
            if count == 1:
                slot = code.number(code.cell(slots, 0, code.plus(first, start)))
                return [code.folded_product(row, code.cell(matrix, slot, 0)) for row in rows]
            halves = partial_sums(start, count // 2), partial_sums(start + count // 2, count // 2)
            return list(map(code.sums_of_neighbours, *halves))

        for n, sums in enumerate(partial_sums(0, LANES)):
            code.store(code.cell(products, n, first), sums)

    return types.void(products, types.intp, tile, matrix, slots), written_by(write)


@intrinsic
def plus_outer(_: Any, tile: Any, weights: Any, column: Any, matrix: Any, slot: Any, left: Any) -> Any:
    """`tile + weights[:, column, None] * matrix[slot, left:][:width]`"""

    def write(code: VectorCode, rows: Any, weights: Any, column: Any, matrix: Any, slot: Any, left: Any) -> Any:
        other = code.load(code.cell(matrix, slot, left), tile.dtype.width)
        return [code.plus_scaled(row, code.cell(weights, n, column), other) for n, row in enumerate(rows)]

    return tile(tile, weights, types.intp, matrix, types.intp, types.intp), written_by(write)


@intrinsic(prefer_literal=True)
def plus_products(_: Any, tile: Any, inputs: Any, first: Any, panel: Any, step: Any, depth: Any) -> Any:
    """`tile + inputs[first:, step * depth :][:rows, :depth] @ panel[step].reshape(-1, depth).T`

    `depth` is 1, or 2 where the CPU multiplies bf16. The inputs' last row stands in for those beyond it.
    """

    def write(code: VectorCode, rows: Any, inputs: Any, first: Any, panel: Any, step: Any, _: Any) -> Any:
        read, add = (code.pairs, code.plus_scaled_pairs) if by_pairs else (code.load, code.plus_scaled)
        weights, column = read(code.cell(panel, step, 0), tile.dtype.width), code.plus(step, step if by_pairs else 0)
        cells = (code.cell(inputs, code.row_or_last(inputs, code.plus(first, n)), column) for n in range(tile.count))
        return [add(row, cell, weights) for row, cell in zip(rows, cells, strict=True)]

    by_pairs = depth.literal_value == 2
    return tile(tile, inputs, types.intp, panel, types.intp, depth), written_by(write)


@intrinsic
def add_mixture(_: Any, matrix: Any, slot: Any, weights: Any, column: Any, tile: Any) -> Any:
    """`matrix[slot] += weights[:, column] @ tile`"""

    def write(code: VectorCode, matrix: Any, slot: Any, weights: Any, column: Any, rows: Any) -> None:
        total = code.load(place := code.cell(matrix, slot, 0), tile.dtype.width)
        for n, row in enumerate(rows):
            total = code.plus_scaled(total, code.cell(weights, n, column), row)
        code.store(place, total)

    return types.void(matrix, types.intp, weights, types.intp, tile), written_by(write)


@intrinsic(prefer_literal=True)
def prefetch(_: Any, matrix: Any, row: Any, left: Any, width: Any) -> Any:
    """Start bringing `matrix[row, left:][:width]` from memory. It may lie beyond the matrix."""

    def write(code: VectorCode, matrix: Any, row: Any, left: Any, _: Any) -> None:
        code.prefetch(code.cell(matrix, row, left), size)

    size = width.literal_value * matrix.dtype.bitwidth // 8
    return types.void(matrix, types.intp, types.intp, width), written_by(write)

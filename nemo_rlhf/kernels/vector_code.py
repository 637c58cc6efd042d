"""The LLVM instructions that tiles are made of. A vector is fp32; in memory, bf16 is a 16-bit integer."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.cgutils import get_or_insert_function, pack_array, unpack_tuple
from numba.core.codegen import get_host_cpu_features

LANES = 16
CACHE_LINE = 64
FLOAT, BF16, INT, INDEX = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FUSED = ["contract"]


def has_wide_registers() -> bool:
    return "+avx512f" in _features()


def multiplies_bf16() -> bool:
    return "+avx512bf16" in _features()


@functools.cache
def _features() -> str:
    return get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def written_by(write: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic's body. `write` gets a `VectorCode` and the arguments; to it, a tile is a list of its rows."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def opened(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value)
            return unpack_tuple(builder, value) if isinstance(kind, types.UniTuple) else value

        rows = write(VectorCode(builder), *map(opened, signature.args, values))
        return rows and pack_array(builder, rows)

    return generate


class VectorCode:
    def __init__(self, builder: Any) -> None:
        self._ir = builder

    def plus(self, index: Any, number: Any) -> Any:
        return self._ir.add(index, INDEX(number) if isinstance(number, int) else number)

    def row_or_last(self, matrix: Any, row: Any) -> Any:
        return self._call("llvm.smin.i64", INDEX, row, self.plus(unpack_tuple(self._ir, matrix.shape)[0], -1))

    def cell(self, matrix: Any, *row_and_column: Any) -> Any:
        """Its address."""
        row, column = (INDEX(one) if isinstance(one, int) else one for one in row_and_column)
        width = unpack_tuple(self._ir, matrix.shape)[-1]
        return self._ir.gep(matrix.data, [self._ir.add(self._ir.mul(row, width), column)])

    def number(self, cell: Any) -> Any:
        return self._ir.load(cell)

    def load(self, cell: Any, width: int) -> Any:
        stored = self._stored(cell, width)
        if stored.type.element == FLOAT:
            return stored
        bits = self._ir.zext(stored, ir.VectorType(INT, width))
        return self._ir.bitcast(self._ir.shl(bits, bits.type(16)), ir.VectorType(FLOAT, width))

    def store(self, cell: Any, vector: Any) -> None:
        self._put(cell, vector if cell.type.pointee == FLOAT else self._narrowed(vector))

    def prefetch(self, cell: Any, size: int) -> None:
        start = self._ir.bitcast(cell, ir.IntType(8).as_pointer())
        to_read, into_second_level, as_data = INT(0), INT(2), INT(1)
        for offset in range(0, size, CACHE_LINE):
            line = self._ir.gep(start, [INT(offset)])
            self._call("llvm.prefetch.p0", ir.VoidType(), line, to_read, into_second_level, as_data)

    def plus_scaled(self, total: Any, factor_cell: Any, vector: Any) -> Any:
        return self._sum(total, self._product(self._lanes(self.load(factor_cell, 1), [0] * vector.type.count), vector))

    def pairs(self, cell: Any, count: int) -> Any:
        """Of bf16 numbers, each pair in one lane."""
        return self._ir.bitcast(self._stored(cell, 2 * count), ir.VectorType(INT, count))

    def plus_scaled_pairs(self, total: Any, pair_cell: Any, pairs: Any) -> Any:
        factor = self._lanes(self.pairs(pair_cell, 1), [0] * LANES)
        parts = zip(self._cut(total, LANES), self._cut(pairs, LANES), strict=True)
        return self._joined([self._plus_dots(sums, factor, others) for sums, others in parts])

    def folded_product(self, vector: Any, cell: Any) -> Any:
        """`LANES` numbers whose sum is the dot product of `vector` with the one that begins at `cell`."""
        width = vector.type.count
        if multiplies_bf16() and cell.type.pointee == BF16 and width % (2 * LANES) == 0:
            total, others = ir.VectorType(FLOAT, LANES)(None), self.pairs(cell, width // 2)
            own = self._ir.bitcast(self._narrowed(vector), others.type)
            for parts in zip(self._cut(own, LANES), self._cut(others, LANES), strict=True):
                total = self._plus_dots(total, *parts)
            return total
        products = map(self._product, self._cut(vector, LANES), self._cut(self.load(cell, width), LANES))
        return functools.reduce(self._sum, products)

    def sums_of_neighbours(self, first: Any, second: Any) -> Any:
        return self._sum(*(self._lanes(first, range(start, 2 * LANES, 2), second) for start in (0, 1)))

    def copy_transposed(self, sources: list[Any], targets: list[Any]) -> None:
        """A square, by the first cell of each row. Each round zips the upper half's rows with the lower half's."""
        side = len(sources)
        rows, zipped = [self._stored(cell, side) for cell in sources], [n // 2 + n % 2 * side for n in range(2 * side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            rows = [
                self._lanes(upper, part, lower) for upper, lower in pairs for part in (zipped[:side], zipped[side:])
            ]
        for cell, row in zip(targets, rows, strict=True):
            self._put(cell, row)

    def _put(self, cell: Any, stored: Any) -> None:
        self._ir.store(stored, self._ir.bitcast(cell, stored.type.as_pointer()), align=2)

    def _stored(self, cell: Any, width: int) -> Any:
        return self._ir.load(self._ir.bitcast(cell, ir.VectorType(cell.type.pointee, width).as_pointer()), align=2)

    def _narrowed(self, vector: Any) -> Any:
        """To the nearest bf16, and from a tie to the even one."""
        bits = self._ir.bitcast(vector, ir.VectorType(INT, vector.type.count))
        is_odd = self._ir.and_(self._ir.lshr(bits, bits.type(16)), bits.type(1))
        rounded = self._ir.add(bits, self._ir.add(is_odd, bits.type(0x7FFF)))
        return self._ir.trunc(self._ir.lshr(rounded, bits.type(16)), ir.VectorType(BF16, vector.type.count))

    def _cut(self, vector: Any, size: int) -> list[Any]:
        """The last part is filled up with zeros."""
        lanes = [min(lane, vector.type.count) for lane in range(vector.type.count + size)]
        return [self._lanes(vector, lanes[start : start + size]) for start in range(0, vector.type.count, size)]

    def _joined(self, parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        first, second = self._joined(parts[: len(parts) // 2]), self._joined(parts[len(parts) // 2 :])
        return self._lanes(first, range(2 * first.type.count), second)

    def _plus_dots(self, total: Any, pairs: Any, other_pairs: Any) -> Any:
        return self._call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, pairs, other_pairs)

    def _lanes(self, vector: Any, lanes: Iterable[int], following: Any = None) -> Any:
        picks = list(lanes)
        return self._ir.shuffle_vector(vector, following or vector.type(None), ir.VectorType(INT, len(picks))(picks))

    def _sum(self, first: Any, second: Any) -> Any:
        return self._ir.fadd(first, second, flags=FUSED)

    def _product(self, first: Any, second: Any) -> Any:
        return self._ir.fmul(first, second, flags=FUSED)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [one.type for one in arguments])
        return self._ir.call(get_or_insert_function(self._ir.module, kind, name), arguments)

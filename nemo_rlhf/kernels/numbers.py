"""Arithmetic on single numbers, in forms that LLVM can turn into vector instructions."""

from math import factorial, log
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic, overload
from numpy import float32

from nemo_rlhf.kernels.compiling import helper

LOG2_E = float32(1 / log(2))
POWER_SERIES = tuple(float32(log(2) ** n / factorial(n)) for n in range(8))  # of 2ˣ
NEGLIGIBLE = -60.0  # a smaller power would soon make subnormal numbers, which are slow
OVERFLOWING = float32(88)


def widened(stored: Any) -> Any:
    """An element of an fp32 or bf16 array, as fp32."""


def put(array: Any, place: int, number: Any) -> None:
    """Into an fp32 or bf16 array."""


@overload(widened, strict=False)
def _widened(stored: Any) -> Any:
    if stored == types.float32:
        return lambda stored: stored
    return lambda stored: np.uint32(stored << 16).view(float32)


@overload(put, strict=False)
def _put(array: Any, place: Any, number: Any) -> Any:
    def as_it_is(array: Any, place: Any, number: Any) -> None:
        array[place] = number

    def to_nearest_even(array: Any, place: Any, number: Any) -> None:
        bits = float32(number).view(np.uint32)
        array[place] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    return as_it_is if array.dtype == types.float32 else to_nearest_even


@helper
def exp(number: float32) -> float32:
    """To the last digit or two. The C library's takes one number at a time."""
    power = (OVERFLOWING if number > OVERFLOWING else number) * LOG2_E
    whole, series = np.rint(power), float32(0)
    for n in range(len(POWER_SERIES)):
        series = series * (power - whole) + POWER_SERIES[-1 - n]
    two_to_the_whole = np.int32(float32(whole + float32(2**23 + 127)).view(np.int32) << 23).view(float32)
    return float32(0) if number < float32(NEGLIGIBLE) else series * two_to_the_whole


@helper
def sigmoid(number: float32) -> float32:
    return float32(1) / (float32(1) + exp(-number))


@njit(forceinline=True, fastmath={"reassoc"})
def summed(total: float32, term: float32) -> float32:
    """A step of a sum that may run in any order, which is what lets it use vectors."""
    return total + term


@intrinsic
def _larger(_: Any, first: Any, second: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, numbers: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *numbers, flags=["fast"]), *numbers, flags=["fast"])

    return types.float32(types.float32, types.float32), build


@helper
def largest(row: Any) -> float32:
    found = widened(row[0])
    for place in range(len(row)):
        found = _larger(widened(row[place]), found)
    return found


@helper
def to_softmax(row: Any, scale: float32) -> None:
    """Replaces an fp32 row by the softmax of `scale * row`."""
    highest, total = largest(row), float32(0)
    for place in range(len(row)):
        row[place] = exp(scale * (row[place] - highest))
        total = summed(total, row[place])
    for place in range(len(row)):
        row[place] *= float32(1) / total

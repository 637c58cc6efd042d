"""Compiling for Numba. The machine code is kept on disk beside Python's own."""

import functools
import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor

# With leave to reorder, code that was just compiled would round otherwise than its copy on disk, and spoil a resume.
OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}

helper = numba.njit(forceinline=True, **OPTIONS)


def kernel(function: Callable[..., None], *constants: int) -> Callable[..., None]:
    """Makes it take contiguous tensors, and run its `prange` on torch's threads. A closure names its `constants`."""

    @functools.cache
    def compiled(dtype: torch.dtype) -> Any:
        # Numba files code by name. It would miss a change to a helper, and jobs that compile at once could mix theirs.
        variant = repr((_sources(), get_host_cpu_name(), dtype, constants))
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
        dispatcher = numba.njit(function, parallel=True, **OPTIONS)
        with suppress(RuntimeError):  # no folder can be written
            dispatcher.enable_caching()
        return dispatcher

    def call(*arguments: Any) -> None:
        _use_threads(torch.get_num_threads(), threading.get_ident())
        compiled(arguments[0].dtype)(*[as_array(one) if isinstance(one, Tensor) else one for one in arguments])

    return call


@functools.cache
def _sources() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]


def as_array(tensor: Tensor) -> Any:
    """NumPy has no bf16, so a kernel gets its bits."""
    if (array := tensor.__dict__.get("as_array")) is not None:
        return array
    assert tensor.is_contiguous()
    # An inference tensor is never moved. Of any other, `numpy` would lock the storage's size and so bar offloading.
    alias = tensor if (stays := tensor.is_inference()) else torch.from_dlpack(torch.to_dlpack(tensor))
    array = (alias.view(torch.uint16) if tensor.dtype == torch.bfloat16 else alias).numpy()
    if stays:
        tensor.__dict__["as_array"] = array
    return array


@functools.lru_cache(maxsize=1)
def _use_threads(count: int, _calling_thread: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # they share OpenMP's count, which Numba sets when it starts

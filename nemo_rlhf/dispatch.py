"""The form in which each device runs a function fastest."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

GPU_TILE = 128  # tokens in a tile of attention


def takes_panels(device: torch.device, dtype: torch.dtype) -> bool:
    """Our products use x86's vector units. Torch's reach the matrix units of Intel's and Apple's processors too."""
    has_matrix_units = dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX") and not has_matrix_units


def padded_length(tokens: int, dtype: torch.dtype, device: torch.device, by_torch: bool = False) -> int:
    """A GPU works in whole tiles. For torch's products, oneDNN builds and keeps a bf16 kernel for each shape."""
    if device.type == "cuda":
        return tokens + -tokens % GPU_TILE
    if takes_panels(device, dtype) and not by_torch:
        return tokens
    step = 1 if dtype != torch.bfloat16 or tokens <= 32 else 8 if tokens <= 256 else 64
    return tokens + -tokens % step


def fused_on_gpu[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiled where its first argument is on a GPU, once for any number of rows."""
    compiled = functools.cache(lambda: torch.compile(function, fullgraph=True))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not arguments[0].is_cuda:
            return function(*arguments)
        for tensor in filter(torch.is_tensor, arguments):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with many_compilations():
            return compiled()(*arguments)

    return cast(Function, call)


def on_cpu[Function: Callable[..., Any]](kernel: Callable[..., Any]) -> Callable[[Function], Function]:
    """A CPU calls `kernel` in the function's place, with a first argument that lies row by row."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(first: torch.Tensor, *others: Any) -> Any:
            return kernel(first.contiguous(), *others) if first.is_cpu else function(first, *others)

        return cast(Function, call)

    return decorate


def many_compilations() -> Any:
    """Each model, precision and use compiles apart. The limit is per thread, and recomputation has its own."""
    return torch._dynamo.config.patch(recompile_limit=64)

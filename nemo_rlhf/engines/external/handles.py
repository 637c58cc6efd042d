"""Weights on their way into an engine's process: through CUDA IPC on a GPU, and by value on a CPU."""

import base64
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rlhf.protocols import Weights
from nemo_rlhf.rounding import cast_weight

BUCKET_BYTES = 1 << 29
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`; another process numbers the same GPU differently


def device_identity(device: torch.device) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else "CPU"


def buckets(weights: Weights, device: torch.device, dtype: torch.dtype) -> Iterator[list[tuple[str, Tensor]]]:
    """Copies, since the sender may reuse its buffers. Each bucket is emptied when the next is asked for."""
    bucket: list[tuple[str, Tensor]] = []
    for name, tensor in weights:
        if sum(held.nbytes for _, held in bucket) >= BUCKET_BYTES:
            yield bucket
            bucket.clear()
        converted = cast_weight(name, tensor.detach(), dtype)
        bucket.append((name, converted.to(device, copy=True, memory_format=torch.contiguous_format)))
    yield bucket
    bucket.clear()


def export(tensors: Sequence[tuple[str, Tensor]]) -> str:
    """In the form that TensorRT-LLM reads. The tensors must stay as they are until the engine has answered."""
    if any(tensor.is_cuda for _, tensor in tensors):
        torch.cuda.synchronize()
    handles = [(name, _create_handle(tensor)) for name, tensor in tensors]
    return base64.b64encode(pickle.dumps(handles)).decode()


def _create_handle(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    if tensor.is_cuda:
        return reduce_tensor(tensor)
    # Megatron-Core installs a weights-only storage loader, which rejects a pickled CPU tensor.
    return rebuild_cpu_tensor, (tensor.flatten().view(torch.uint8).numpy(), tensor.dtype, tensor.shape)


def rebuild_cpu_tensor(data: NDArray[np.uint8], dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def rebuild(handles: str, device: torch.device) -> Weights:
    for name, (function, arguments) in pickle.loads(base64.b64decode(handles)):
        if function is rebuild_cuda_tensor:
            arguments = (*arguments[:DEVICE_ARGUMENT], device.index, *arguments[DEVICE_ARGUMENT + 1 :])
        yield name, function(*arguments)


@contextmanager
def shareable_memory(device: torch.device) -> Iterator[None]:
    """Expandable segments cannot cross to another process in an unprivileged container."""
    options = next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), "")
    is_expandable = device.type == "cuda" and "expandable_segments:True" in options.replace(" ", "")
    if is_expandable:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        if is_expandable:
            torch._C._accelerator_setAllocatorSettings(options)

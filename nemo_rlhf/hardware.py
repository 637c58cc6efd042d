"""This process's device, and its memory."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from nemo_rlhf.errors import UserError

GIB = 2**30
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def claim_device() -> torch.device:
    if torch.cuda.is_available():
        ranks, gpus = local_ranks(), torch.cuda.device_count()
        if ranks > gpus:
            raise UserError(
                f"This machine has {ranks} ranks and {gpus} GPUs, and each rank needs its own. "
                "Start fewer ranks, let each see all the GPUs, or run on the CPU with CUDA_VISIBLE_DEVICES=''."
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        return torch.device("cuda", torch.cuda.current_device())
    _share_cores()
    _keep_freed_memory()
    for cuda_only in ("transformer_engine", "apex", "amp_C"):  # Megatron would take their optimizer on a CPU too
        sys.modules.setdefault(cuda_only, None)  # type: ignore[arg-type]
    return torch.device("cpu")


def gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def get_host_memory_bytes() -> int:
    """Return the machine's memory, or the limit of a container or a Slurm job where that is lower."""
    return min([psutil.virtual_memory().total, *_read_cgroup_memory_limits()])


def _read_cgroup_memory_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and of its ancestors, in cgroup v2 or v1."""
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = Path(name.lstrip("/"))
        for ancestor in [cgroup, *cgroup.parents]:
            path = CGROUP_ROOT / controllers / ancestor / file_name
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()) != "max":
                yield int(limit)


def memory_in_use(device: torch.device) -> int:
    """On a GPU, by all processes. On a CPU, by this one."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return psutil.Process().memory_info().rss


def release_cached_memory(device: torch.device) -> None:
    """Torch keeps what it has freed, where an engine's process cannot have it."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated ones work too, and are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _share_cores() -> None:
    """torchrun leaves each of several ranks a single thread, however many cores there are."""
    if (ranks := local_ranks()) > 1 and torch.get_num_threads() == 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks))


def return_freed_memory() -> None:
    """After work that is rare and leaves much behind, which `_keep_freed_memory` would hold for good."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _keep_freed_memory() -> None:
    """glibc unmaps large blocks when they are freed, and faulting them in again costs more than the arithmetic."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None

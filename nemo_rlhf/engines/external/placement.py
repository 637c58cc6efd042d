"""The devices and the environment of an engine's process."""

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nemo_rlhf.engines.external.handles import ALLOCATOR_VARIABLES, device_identity
from nemo_rlhf.errors import UserError
from nemo_rlhf.launcher import without_launcher
from nemo_rlhf.world import loopback_interface

SWITCHES = {
    "TLLM_DISABLE_MPI": "1",
    "TLLM_RAY_FORCE_LOCAL_CLUSTER": "1",  # or one replica would join another's Ray
    "TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_RELOAD_MODE": "layerwise",  # the mode that vllm_worker.py drives, and the only one in vLLM 0.32
    # A replica lies on one machine, so nothing of it need listen beyond loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "TRTLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


class Seat(NamedTuple):
    """Where a rank computes. `gpu` is its entry in CUDA_VISIBLE_DEVICES."""

    host: str
    device: str
    gpu: str | None


def seat_of(device: torch.device) -> Seat:
    gpu = None
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[device.index].strip() if visible else str(device.index)
    return Seat(socket.gethostname(), device_identity(device), gpu)


def environment_for(seats: Sequence[Seat]) -> dict[str, str]:
    gpus = [seat.gpu for seat in seats if seat.gpu]
    if len({seat.host for seat in seats}) > 1:
        raise UserError(
            f"generation.tensor_parallel_size={len(seats)} would spread an engine over several machines. "
            "It must divide the number of ranks on each."
        )
    if not all(map(str.isdigit, gpus)):
        raise UserError(f"An external engine needs numbers in CUDA_VISIBLE_DEVICES, which has {','.join(gpus)}.")
    inherited = {name: value for name, value in without_launcher(os.environ).items() if name not in ALLOCATOR_VARIABLES}
    own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return (
        inherited | SWITCHES | own | dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback_interface())
    )

"""Real ranks over gloo on loopback. They fork from one server that has done the imports, so they start quickly."""

import gc
import multiprocessing
import os
import socket
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_rlhf.world import World

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "nemo_rlhf.actor.megatron_actor",
        "nemo_rlhf.cli.train",
        "nemo_rlhf.cli.main",
        "transformers.models.llama.modeling_llama",
        "pytest",
    ]
)


def on_ranks(count, function, *arguments):
    """Each rank's result of `function(world, *arguments)`."""
    with tempfile.TemporaryDirectory() as folder:
        pool = ProcessPoolExecutor(count, _context, max_tasks_per_child=1)
        # Once Megatron is imported, a plain pickle cannot carry a tensor, so arguments and results go by torch.save.
        torch.save(arguments, Path(folder, "arguments.pt"))
        futures = [pool.submit(_rank, rank, count, Path(folder), function) for rank in range(count)]
        finished, unfinished = wait(futures, timeout=300, return_when=FIRST_EXCEPTION)
        for process in list(pool._processes.values()) if unfinished else []:
            process.kill()
        pool.shutdown()
        for future in finished:
            future.result()
        return [torch.load(future.result(), weights_only=False) for future in futures]


def start_process(function, *arguments):
    process = _context.Process(target=function, args=arguments)
    process.start()
    return process


def _rank(rank, count, folder, function):
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    torch.set_num_threads(1)
    gc.freeze()  # Megatron collects garbage at each save, and walking the imports would take most of the time
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), count), rank=rank, world_size=count)
    world = World()
    result = function(world, *torch.load(folder / "arguments.pt", weights_only=False))
    world.leave()
    result_path = folder / f"result_{rank}.pt"
    torch.save(result, result_path)
    return result_path

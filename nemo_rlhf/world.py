"""The ranks of a job, and how a list of work is divided among them."""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch.distributed as dist

from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import claim_device, local_ranks

PATIENCE = timedelta(hours=6)  # a rank may wait for a whole chunk of another's generation
LOOPBACK = "127.0.0.1"


class World:
    """Joins the ranks that torchrun or Slurm started. A process started alone is a world of one."""

    def __init__(self) -> None:
        self.device = claim_device()
        if not dist.is_initialized():
            self._join()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Waiting on gloo leaves a GPU free, and Python objects need no device.
        self._group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)

    def _join(self) -> None:
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if on_one_machine := local_ranks() == size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback_interface())
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if size == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=PATIENCE)
        elif on_one_machine and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _loopback_store(int(os.environ["MASTER_PORT"]), rank, size)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
        else:
            dist.init_process_group(backend, timeout=PATIENCE)

    def leave(self) -> None:
        self.barrier()
        dist.destroy_process_group()

    def barrier(self) -> None:
        dist.barrier(self._group)

    def team(self, size: int) -> "Team":
        """This rank's, when all are divided into runs of `size`."""
        group = dist.new_subgroups(size, timeout=PATIENCE, backend="gloo")[0] if size > 1 else None
        return Team(size, self.rank % size == 0, group)

    def side_channel(self, timeout: timedelta) -> "Team":
        """All ranks, for a thread whose calls must not mix with the main thread's."""
        return Team(self.size, self.is_main, dist.new_group(backend="gloo", timeout=timeout))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Call `function` on every rank and give each all the results. One rank's `UserError` is raised on all.

        Results are pickled, and must hold no torch tensor: Megatron-Core installs a storage loader that rejects them.
        """
        if self.size == 1:
            return [function()]
        outcome: Result | UserError
        try:
            outcome = function()
        except UserError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, group=self._group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def once[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on the first rank alone, and give its result to all."""
        results: list[Any] = self.gather(lambda: function() if self.is_main else None)
        return results[0]

    def write_on_main[Item](self, write: Callable[[Iterable[Item]], object], items: Iterable[Item]) -> None:
        """Let the first rank write items that it takes all ranks to produce."""
        if self.is_main:
            write(items)
        else:
            deque(items, maxlen=0)
        self.barrier()

    def spread[Item, Result](
        self,
        function: Callable[[list[Item]], list[Result]],
        items: Sequence[Item],
        costs: Sequence[float] | None = None,
        every: int = 1,
    ) -> list[Result]:
        """`function(items)`, with each rank, or the first of `every` few, computing one run of neighbouring items."""
        run = balanced_runs(costs or [1] * len(items), self.size // every)[self.rank // every]
        share = list(items[run]) if self.rank % every == 0 else []
        return list(chain.from_iterable(self.gather(lambda: function(share) if share else [])))


@dataclass(frozen=True)
class Team:
    """Neighbouring ranks that work as one."""

    size: int
    is_first: bool
    group: Any

    def gather[Item](self, value: Item) -> list[Item]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values


def loopback_interface() -> str:
    return socket.if_nameindex()[0][1]


def _loopback_store(port: int, rank: int, size: int) -> dist.Store:
    """Where the ranks meet. Left to open its own socket, torch listens on every interface, whatever address it has."""
    try:
        listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 else None
    except OSError as error:
        raise UserError(f"The ranks cannot meet at port {port}: {error.strerror}. Set another MASTER_PORT.") from error
    return dist.TCPStore(LOOPBACK, port, size, is_master=rank == 0, timeout=PATIENCE, master_listen_fd=listener)


def balanced_runs(costs: Sequence[float], count: int) -> list[slice]:
    """Cut a list into `count` runs of about equal cost. Some may be empty."""
    weights = np.asarray(costs, dtype=np.float64)
    midpoints = weights.cumsum() - weights / 2
    cuts = np.searchsorted(midpoints, weights.sum() * np.arange(1, count) / count, side="right")
    return [slice(start, stop) for start, stop in pairwise([0, *cuts.tolist(), len(weights)])]

"""Brings the distributed optimizer's state to the first replica's host for a save, as `RESHARDABLE` asks.

Megatron's own gathering makes four copies of it, even of a lone replica's.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_directly(optimizer: Any, has_moments: Callable[[], bool]) -> None:
    original = optimizer.get_parameter_state_dp_zero

    def whole_state(empty_data: bool = False, **options: Any) -> Any:
        if empty_data:  # to load into
            return original(empty_data=True, **options)
        kinds = ["param", "exp_avg", "exp_avg_sq"] if has_moments() else ["param"]
        state = [
            {dtype: {kind: _AsIfJoined(_shards(optimizer, buffer, kind), buffer) for kind in kinds}}
            for buffer, (dtype,) in zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True)
        ]
        return state if optimizer.data_parallel_group_gloo.rank() == 0 else None

    optimizer.get_parameter_state_dp_zero = whole_state


def _shards(optimizer: Any, buffer: Any, kind: str) -> list[list[Tensor]]:
    """On the first replica, each weight's shards in order."""
    group = optimizer.data_parallel_group_gloo
    # From a GPU, Megatron's writer would copy them to pinned memory, which torch never gives back.
    own = {
        number: optimizer._get_main_param_and_optimizer_states(weight)[kind].detach().cpu()
        for number, weight in enumerate(buffer.param_index_map)
        if weight in optimizer.model_param_group_index_map
    }
    sizes: list[Any] = [None] * group.size()
    dist.all_gather_object(sizes, {number: len(shard) for number, shard in own.items()}, group)
    if group.rank() > 0:
        for shard in own.values():
            dist.send(shard, group=group, group_dst=0)
        return []
    shards = [[own[number]] if number in own else [] for number in range(len(buffer.param_index_map))]
    for replica in range(1, group.size()):
        for number, size in sizes[replica].items():
            shards[number].append(torch.empty(size, dtype=torch.float32))
            dist.recv(shards[number][-1], group=group, group_src=replica)
    return shards


class _AsIfJoined:
    """Stands in for the flat tensor from which Megatron cuts one weight's part after another."""

    def __init__(self, shards: list[list[Tensor]], buffer: Any) -> None:
        self._shards, self._size = deque(shards), buffer.numel_unpadded

    def numel(self) -> int:
        return self._size

    def __getitem__(self, place: slice) -> Tensor:
        """Return the next weight's state. Only the slice's length is used, since the shards hold no padding."""
        shards = self._shards.popleft()
        return (torch.cat(shards) if len(shards) > 1 else shards[0]).view(place.stop - place.start)

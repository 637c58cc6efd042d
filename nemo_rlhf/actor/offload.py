"""Moves memory to the host and back beneath the tensors that view it, so that all of Megatron's references hold."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage


class Offloaded:
    """`scratch` tensors are written before they are read, so their memory is only given up and taken again."""

    def __init__(self, kept: Callable[[], Iterable[Tensor]], scratch: Callable[[], Iterable[Tensor]] = tuple) -> None:
        self._kept, self._scratch = kept, scratch
        self._away: list[tuple[UntypedStorage, int, Tensor | None]] = []

    def offload(self) -> None:
        self._away = [(one, one.nbytes(), _on_host(one)) for one in _storages(self._kept())]
        self._away += [(one, one.nbytes(), None) for one in _storages(self._scratch())]
        for storage, _, _ in self._away:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size, copy in self._away:
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy.untyped_storage())
        self._away = []


def _storages(tensors: Iterable[Tensor]) -> Iterable[UntypedStorage]:
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}.values()


def _on_host(storage: UntypedStorage) -> Tensor:
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.is_cuda)
    copy.untyped_storage().copy_(storage)
    return copy

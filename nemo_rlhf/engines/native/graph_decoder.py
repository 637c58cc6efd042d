"""Decoding on a GPU, where launching a step's kernels one by one takes longer than running them.

A CUDA graph replays them all at once, but needs fixed shapes and addresses. So each sample's slots stand in a row of
one table from the time it starts, and a step sends only its tokens, positions and rows.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nemo_rlhf.attention import Indices
from nemo_rlhf.engines.native.model import CachedModel
from nemo_rlhf.engines.native.prefix_cache import Lease
from nemo_rlhf.families import Window
from nemo_rlhf.records import Tokens

Step = Callable[[], Tensor]
PagedAttention = Callable[[Tensor, Tensor, Tensor, Window, Tensor, Tensor, Tensor], Tensor]
"""Takes the table, each sample's row and position, the window, and then what any attention takes."""

MIN_WIDTH = 1024


class GraphDecoder:
    def __init__(
        self, model: CachedModel, samples: int, attend: PagedAttention, record: Callable[[Step], Step]
    ) -> None:
        self._model, self._samples, self._attend, self._record = model, samples, attend, record
        self._table = torch.empty(0, 0)
        self._rows: dict[Lease, int] = {}
        self._steps: dict[int, tuple[Tensor, Step]] = {}

    def __call__(self, leases: Sequence[Lease], tokens: Tokens, positions: Indices) -> Tensor:
        """The last hidden states, valid until the next call."""
        rows, size = self._seat(leases), _batch_size(len(leases))
        # Padding reads and writes the table's last row, which points to the cache's spare slot.
        given = np.tile([[0], [0], [self._samples]], size)
        given[:, : len(leases)] = tokens, positions, rows
        if size in self._steps:
            self._steps[size][0].copy_(torch.from_numpy(given), non_blocking=True)
        else:
            inputs = torch.from_numpy(given).to(self._table.device)
            self._steps[size] = inputs, self._record(partial(_step, self._model, self._attend, self._table, inputs))
        return self._steps[size][1]()[: len(leases)]

    def _seat(self, leases: Sequence[Lease]) -> list[int]:
        self._rows = {lease: self._rows[lease] for lease in leases if lease in self._rows}
        new = {one: one.slots for one in leases if one not in self._rows}
        if new:
            longest = max(map(len, new.values()))
            if longest > self._table.shape[1]:
                self._widen(max(MIN_WIDTH, 1 << (longest - 1).bit_length()))
            free = sorted(set(range(self._samples)) - set(self._rows.values()))[: len(new)]
            self._rows |= dict(zip(new, free, strict=True))
            slots = np.stack([np.pad(one, (0, longest - len(one))) for one in new.values()])
            self._table[free, :longest] = torch.from_numpy(slots).to(self._table)
        return [self._rows[lease] for lease in leases]

    def _widen(self, width: int) -> None:
        model, old = self._model, self._table
        model.reserve(model.capacity)  # with the spare slot
        self._table = torch.full((self._samples + 1, width), model.capacity - 1, dtype=torch.int32, device=model.device)
        self._table[: len(old), : old.shape[1]] = old.to(self._table)
        self._steps.clear()


def graph_decoder(
    model: CachedModel, samples: int, stream: torch.cuda.Stream | None, has_experts: bool
) -> GraphDecoder | None:
    """A CPU has no `stream`. cuBLAS keeps a workspace for each that it meets, so an engine uses one throughout."""
    if stream is None:
        return None
    from nemo_rlhf.engines.native.paged_attention import paged_attention  # Triton comes with torch's CUDA builds alone

    # Elsewhere, torch's grouped product reads the groups' sizes back to the host.
    is_on_device = model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(stream.device)[0] in (9, 10)
    return GraphDecoder(
        model, samples, paged_attention, _Recorder(stream) if is_on_device or not has_experts else lambda step: step
    )


class _Recorder:
    """One graph runs at a time, so all those that are alive share their working memory."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Step:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # compiling and cuBLAS's set-up cannot be recorded; a step may be repeated, as it writes the same
            # Without "thread_local", a query by NCCL's watchdog would spoil the recording.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _step(model: CachedModel, attend: PagedAttention, table: Tensor, inputs: Tensor) -> Tensor:
    tokens, positions, rows = inputs
    slots = table[rows, positions].long()
    return model.forward(lambda window: partial(attend, table, rows, positions, window), tokens, positions, slots)


def _batch_size(samples: int) -> int:
    return samples + -samples % 128 if samples > 128 else max(8, 1 << (samples - 1).bit_length())

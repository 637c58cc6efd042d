"""Continuous batching: a sample starts as soon as the cache has room for it, and leaves as soon as it ends."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rlhf.attention import Indices, Span, tree_attention
from nemo_rlhf.attention.packing import padded
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.dispatch import padded_length
from nemo_rlhf.engines.native.graph_decoder import GraphDecoder, graph_decoder
from nemo_rlhf.engines.native.model import CachedModel
from nemo_rlhf.engines.native.prefix_cache import Lease, PrefixCache
from nemo_rlhf.engines.native.sampler import logprobs_of, penalise_repeats, sample
from nemo_rlhf.engines.sizing import EngineSize
from nemo_rlhf.engines.stopping import finish
from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import GIB, release_cached_memory
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.progress import progress_bar
from nemo_rlhf.protocols import Weights
from nemo_rlhf.records import Completion, Request, Sampling, Tokens, as_tokens, prefix_order


@dataclass(eq=False)
class _Running:
    """A sample under way. Its prompt's last token is its first own one, so that a prefill never needs logits."""

    index: int
    lease: Lease
    inputs: list[int]
    logprobs: list[float] = field(default_factory=list)

    @property
    def position(self) -> int:
        return self.lease.prefix_length + len(self.inputs) - 1

    def next_run(self) -> "_Run":
        return _Run(self.lease, as_tokens(self.inputs[-1:]), np.array([self.position]))


class _Run(NamedTuple):
    """A sample's next tokens, which are not yet cached."""

    lease: Lease
    tokens: Tokens
    positions: Indices


class NativeEngine:
    """A whole replica of the model on this rank's device."""

    def __init__(
        self, source: Pretrained, chat: Chat, size: EngineSize, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._source, self._chat, self._size, self._device, self._dtype = source, chat, size, device, dtype
        self._cache = PrefixCache(size.cache_tokens)
        self._loaded: CachedModel | None = None
        self._graphs: GraphDecoder | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self) -> None:
        """It lives in this process."""

    def refit(self, weights: Weights) -> None:
        self.unload()
        # One slot more takes what the rows that pad a graph's batch write.
        self._loaded = CachedModel(self._source, weights, self._cache.capacity + 1, self._device, self._dtype)
        self._graphs = graph_decoder(self._loaded, self._size.max_samples, self._stream, self._source.family.experts)

    def unload(self) -> None:
        self._loaded = self._graphs = None
        self.clear_cache()

    def close(self) -> None:
        self.unload()
        release_cached_memory(self._device)

    def clear_cache(self) -> None:
        self._cache = PrefixCache(self._cache.capacity)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        streams = [np.random.default_rng(request.seed) for request in requests]
        completions: dict[int, Completion] = {}

        def extend(batch: list[_Running], logits: Tensor) -> list[bool]:
            if sampling.repetition_penalty != 1:
                seen = [np.concatenate([requests[one.index].prompt, one.inputs]) for one in batch]
                penalise_repeats(logits := logits.float(), seen, sampling.repetition_penalty)
            tokens, logprobs = sample(logits, sampling, [streams[running.index] for running in batch])
            for running, token, logprob in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
                running.logprobs.append(logprob)
                if completion := finish([*running.inputs[1:], token], running.logprobs, sampling, self._chat):
                    completions[running.index] = completion
                else:
                    running.inputs.append(token)
            return [running.index in completions for running in batch]

        self._run([request.prompt for request in requests], sampling.max_new_tokens, extend)
        return [completions[index] for index in range(len(requests))]

    def next_token_logprobs(self, prompts: Sequence[Tokens], candidates: Tokens) -> list[NDArray[np.float32]]:
        results = np.empty((len(prompts), len(candidates)), dtype=np.float32)

        def read(batch: list[_Running], logits: Tensor) -> list[bool]:
            results[[running.index for running in batch]] = logprobs_of(logits, candidates).cpu().numpy()
            return [True] * len(batch)

        self._run(prompts, 1, read)
        return list(results)

    @property
    def _model(self) -> CachedModel:
        if self._loaded is None:
            raise RuntimeError("The engine holds no weights: refit it first")
        return self._loaded

    @torch.inference_mode()
    def _run(
        self, prompts: Sequence[Tokens], max_steps: int, consume: Callable[[list[_Running], Tensor], list[bool]]
    ) -> None:
        """Decode every prompt. `consume` takes each step's logits and tells which samples have ended."""
        self._check_room(max(map(len, prompts), default=0) - 1 + max_steps)
        waiting = deque(prefix_order(prompts))
        batch: list[_Running] = []
        with progress_bar("decoding", len(prompts) * max_steps, "token", transient=True) as bar:
            while waiting or batch:
                batch += self._admit(prompts, waiting, max_steps, self._size.max_samples - len(batch))
                ended = consume(batch, self._decode(batch))
                for running, has_ended in zip(batch, ended, strict=True):
                    if has_ended:
                        self._cache.release(running.lease, as_tokens(running.inputs))
                        bar.total = (bar.total or 0) - max_steps + len(running.inputs)
                bar.update(len(batch))
                batch = [running for running, has_ended in zip(batch, ended, strict=True) if not has_ended]

    def _admit(self, prompts: Sequence[Tokens], waiting: deque[int], max_steps: int, places: int) -> list[_Running]:
        admitted: list[_Running] = []
        while waiting and len(admitted) < places and (lease := self._cache.lease(prompts[waiting[0]][:-1], max_steps)):
            index = waiting.popleft()
            admitted.append(_Running(index, lease, [int(prompts[index][-1])]))
        self._model.reserve(self._cache.extent)
        for runs in self._prefill_passes(prompts, admitted):
            self._forward(runs, only_to_cache=True)
        return admitted

    def _prefill_passes(self, prompts: Sequence[Tokens], admitted: list[_Running]) -> Iterator[list[_Run]]:
        """A budget of tokens at a time."""
        runs: list[_Run] = []
        room = self._size.token_budget
        for running in admitted:
            start, end = running.position - running.lease.uncomputed, running.position
            while start < end:
                stop = min(start + room, end)
                runs.append(_Run(running.lease, prompts[running.index][start:stop], np.arange(start, stop)))
                start, room = stop, room - (stop - start)
                if room == 0:
                    yield runs
                    runs, room = [], self._size.token_budget
        if runs:
            yield runs

    def _forward(self, runs: list[_Run], only_to_cache: bool = False) -> Tensor:
        tokens, positions = (
            np.concatenate([run.tokens for run in runs]),
            np.concatenate([run.positions for run in runs]),
        )
        slots = np.concatenate([run.lease.slots[run.positions] for run in runs])
        rows = starmap(np.arange, pairwise(accumulate((len(run.tokens) for run in runs), initial=0)))
        segments = [Span(own, run.lease.slots[: run.positions[-1] + 1]) for own, run in zip(rows, runs, strict=True)]
        length = padded_length(len(tokens), self._dtype, self._device)
        ids, places = (padded(array, length, self._device) for array in (tokens, positions))
        attention = partial(tree_attention, segments, length, self._device)
        cached = padded(slots, len(slots), self._device)
        return self._model.forward(
            attention=attention, tokens=ids, positions=places, slots=cached, only_to_cache=only_to_cache
        )

    def _decode(self, batch: list[_Running]) -> Tensor:
        if self._graphs:
            return self._model.logits(self._graphs(*_next_inputs(batch)))
        # A prompt's samples often begin alike. Until they part, one is computed and the others copy its keys.
        numbers: dict[tuple[object, ...], int] = {}
        twins = np.array([numbers.setdefault((one.lease.node, *one.inputs), len(numbers)) for one in batch])
        computed = np.unique(twins, return_index=True)[1]
        logits = self._model.logits(self._forward([batch[place].next_run() for place in computed]))
        if len(computed) == len(batch):
            return logits[: len(batch)]
        slots = np.array([running.lease.slots[running.position] for running in batch])
        sources = slots[computed[twins]]
        self._model.copy_slots(sources[sources != slots], slots[sources != slots])
        return logits[twins]

    def _check_room(self, tokens: int) -> None:
        if tokens > self._cache.capacity:
            raise UserError(
                f"One sample needs {tokens} tokens of KV cache, which holds {self._cache.capacity}. "
                f"Raise generation.kv_cache_gib to {1.01 * tokens * self._size.token_bytes / GIB:.3g} or more."
            )


def _next_inputs(batch: list[_Running]) -> tuple[list[Lease], Tokens, Indices]:
    tokens, positions = as_tokens(one.inputs[-1] for one in batch), np.array([one.position for one in batch])
    return [one.lease for one in batch], tokens, positions

"""One replica of an external engine, as its ranks see it. The first of them drives the engine's process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rlhf.child import Child
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.engines.catalogue import Library
from nemo_rlhf.engines.external import handles, placement
from nemo_rlhf.engines.external.backend import Launch, Output
from nemo_rlhf.engines.stopping import first_finish
from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import release_cached_memory
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.progress import progress_bar
from nemo_rlhf.protocols import Weights
from nemo_rlhf.records import Completion, Request, Sampling, Tokens, as_tokens
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.world import World

STRETCH = 32  # tokens between two looks for a stop string, which an engine without a tokenizer cannot see
ONE_TOKEN = Sampling(max_new_tokens=1, temperature=0)


class ExternalEngine:
    """`generate` and `next_token_logprobs` are for the first rank. All the ranks of the job make the other calls."""

    def __init__(
        self, library: Library, launch: Launch, timeout: float, source: Pretrained, chat: Chat, world: World
    ) -> None:
        self._library, self._launch, self._timeout = library, launch, timeout
        self._source, self._chat, self._world = source, chat, world
        self._team = world.team(launch.tensor_parallel_size)
        self._seats = self._team.gather(placement.seat_of(world.device))
        world.gather(lambda: bool(placement.environment_for(self._seats)))
        self._child: Child | None = None
        self._is_started = self._is_loaded = self._cache_is_unchecked = False
        self._last_prompt: Tokens | None = None

    def start(self) -> None:
        def start_child() -> None:
            title = f"{self._library.title}'s process for rank {self._world.rank}"
            self._child = Child(title, self._library.backend, self._timeout, placement.environment_for(self._seats))
            self._library.check_version(self._child.call("version"))
            theirs, ours = self._child.call("start", self._launch), {seat.device for seat in self._seats}
            if set(theirs) != ours:
                raise UserError(f"{title} took the devices {sorted(theirs)}, and its ranks have {sorted(ours)}.")
            self._child.call("sleep")

        if not self._is_started:
            self._world.gather(lambda: start_child() if self._team.is_first else None)
            self._is_started = True

    def refit(self, weights: Weights) -> None:
        device, self._is_loaded = self._world.device, False
        self.start()
        self._call("begin_refit")
        with handles.shareable_memory(device):
            for bucket in handles.buckets(self._source.checked(weights), device, getattr(torch, self._launch.dtype)):
                exported = self._team.gather(handles.export(bucket))
                self._call("load", {seat.device: one for seat, one in zip(self._seats, exported, strict=True)})
        release_cached_memory(device)
        if missed := sorted({name for names in self._call("end_refit") for name in names or []}):
            raise UserError(
                f"The refit of {self._library.title} failed: {len(missed)} of its weights were not loaded, "
                f"such as {', '.join(missed[:3])}."
            )
        self._is_loaded = self._cache_is_unchecked = True

    def unload(self) -> None:
        if self._is_loaded:
            self._is_loaded = False
            self._call("sleep")

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child, self._last_prompt, self._is_started, self._is_loaded = None, None, False, False

    def clear_cache(self) -> None:
        """Its samples depend on its own scheduling anyway, so the cache is kept for as long as the weights are."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        self._prepare([request.prompt for request in requests], sampling.max_new_tokens)
        so_far = {index: Output([], [], 0) for index in range(len(requests))}
        completions: dict[int, Completion] = {}
        for done in range(0, sampling.max_new_tokens, step := STRETCH if sampling.stop else sampling.max_new_tokens):
            due, steps = list(so_far), min(step, sampling.max_new_tokens - done)
            continued = [_continued(requests[index], so_far[index].tokens) for index in due]
            for place, output in self._results("generate", continued, _plain(sampling, steps)):
                tokens, logprobs, _ = so_far[index := due[place]]
                tokens += output.tokens
                logprobs += output.logprobs
                if completion := first_finish(tokens, logprobs, sampling, self._chat):
                    completions[index] = completion
                    del so_far[index]
                elif len(output.tokens) != steps:
                    raise UserError(
                        f"{self._library.title} ended a sample after {len(output.tokens)} of {steps} tokens, without "
                        "a stop token. It does so when its KV cache is too small: raise generation.kv_cache_gib."
                    )
        return [completions[index] for index in range(len(requests))]

    def next_token_logprobs(self, prompts: Sequence[Tokens], candidates: Tokens) -> list[NDArray[np.float32]]:
        self._prepare(prompts, 1)
        results = dict(self._results("score", list(prompts), candidates))
        return [results[index] for index in range(len(prompts))]

    def _prepare(self, prompts: Sequence[Tokens], steps: int) -> None:
        if not self._is_loaded:
            raise RuntimeError("The engine holds no weights: refit it first")
        # TensorRT-LLM never answers a request that is too long.
        if (longest := max(map(len, prompts), default=0) + steps) > self._launch.max_length:
            raise UserError(
                f"One sample needs {longest} tokens, and the engine has room for {self._launch.max_length}: the less "
                "of model.max_seq_length and what generation.kv_cache_gib holds."
            )
        if self._cache_is_unchecked and self._last_prompt is not None:
            self._check_cache(self._last_prompt)
        self._last_prompt, self._cache_is_unchecked = max(prompts, key=len, default=None), False

    def _check_cache(self, recent_prompt: Tokens) -> None:
        """After a small step, old keys are too close to new ones to show in the log-probs. So ask what was reused."""
        [(_, output)] = self._results("generate", [Request(recent_prompt, 0)], ONE_TOKEN)
        if output.cached:
            raise UserError(
                f"{self._library.title} kept a stale prefix cache: after a refit, it reused {output.cached} tokens "
                "that were computed with the old weights."
            )

    def _results(self, method: str, items: Sequence[Any], options: Any) -> Iterator[tuple[int, Any]]:
        assert self._child, "only a replica's first rank has work"
        with progress_bar("decoding", len(items), "sample", transient=True) as bar:
            for result in self._child.stream(method, items, options) if items else []:
                bar.update()
                yield result

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Every replica's answer. One's failure is raised on all ranks."""
        return self._world.gather(partial(self._child.call, method, *arguments) if self._child else lambda: None)


def _continued(request: Request, tokens: list[int]) -> Request:
    prompt = np.concatenate([request.prompt, as_tokens(tokens)])
    return Request(prompt, derive_seed(request.seed, len(tokens)))


def _plain(sampling: Sampling, steps: int) -> Sampling:
    """Without the other settings of its class, whose modules the engine's process need not import."""
    own = {name: getattr(sampling, name) for name in vars(Sampling())}
    return replace(Sampling(**own), max_new_tokens=steps, stop=())

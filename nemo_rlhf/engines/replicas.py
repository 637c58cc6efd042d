"""An engine on every rank, or on every few, used as one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nemo_rlhf.protocols import Engine, Weights
from nemo_rlhf.records import Completion, Request, Sampling, Tokens, prefix_order, shared_length
from nemo_rlhf.world import World


class Replicas:
    """Engines that do not honour each request's seed might all draw alike, so they never `share_prompts`."""

    def __init__(
        self,
        local: Engine,
        world: World,
        stop_texts: tuple[str, ...] = (),
        ranks_each: int = 1,
        share_prompts: bool = True,
    ) -> None:
        self._stop_texts = stop_texts
        self._local, self._world, self._ranks_each, self._share_prompts = local, world, ranks_each, share_prompts

    def start(self) -> None:
        self._local.start()

    def refit(self, weights: Weights) -> None:
        self._local.refit(weights)

    def unload(self) -> None:
        self._local.unload()

    def close(self) -> None:
        self._local.close()

    def clear_cache(self) -> None:
        self._local.clear_cache()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        if self._stop_texts and not sampling.ignore_eos:
            sampling = replace(sampling, stop=sampling.stop + self._stop_texts)
        return self._divide(
            lambda share: self._local.generate([requests[index] for index in share], sampling),
            [request.prompt for request in requests],
            sampling.max_new_tokens,
        )

    def next_token_logprobs(self, prompts: Sequence[Tokens], candidates: Tokens) -> list[NDArray[np.float32]]:
        return self._divide(
            lambda share: self._local.next_token_logprobs([prompts[index] for index in share], candidates), prompts, 1
        )

    def _divide[Result](
        self, run: Callable[[list[int]], list[Result]], prompts: Sequence[Tokens], steps: int
    ) -> list[Result]:
        """Give each replica prompts that have much in common, and about the same number of tokens to compute."""
        order = prefix_order(prompts)
        groups: list[list[int]] = []
        costs: list[int] = []
        for previous, index in pairwise(order[:1] + order):
            new_tokens = len(prompts[index]) - shared_length(prompts[previous], prompts[index])
            if new_tokens or self._share_prompts or not groups:
                groups.append([])
                costs.append(new_tokens)
            groups[-1].append(index)
            costs[-1] += steps
        found = self._world.spread(
            lambda share: run([index for group in share for index in group]), groups, costs, self._ranks_each
        )
        results = dict(zip(order, found, strict=True))
        return [results[index] for index in range(len(prompts))]

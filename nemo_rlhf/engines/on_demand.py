"""A sampler whose engine gets its weights when they are first needed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_rlhf.protocols import Engine
from nemo_rlhf.records import Completion, Request, Sampling, Tokens


class OnDemand(ABC):
    _engine: Engine

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        return self._ready().generate(requests, sampling)

    def next_token_logprobs(self, prompts: Sequence[Tokens], candidates: Tokens) -> list[NDArray[np.float32]]:
        return self._ready().next_token_logprobs(prompts, candidates)

    def clear_cache(self) -> None:
        self._engine.clear_cache()

    @abstractmethod
    def _ready(self) -> Engine: ...

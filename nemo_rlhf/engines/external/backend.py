"""What passes between a rank and its engine's process. Only that process imports the engine's library."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_rlhf.records import Request, Sampling, Tokens
from nemo_rlhf.seeds import derive_seed

Bucket = dict[str, str]
"""By a device's identity: the handles of some whole tensors on that device."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """`config` is the model's config.json. An engine that `sleeps` can give its memory back."""

    config: dict[str, Any]
    dtype: str
    on_gpu: bool
    tensor_parallel_size: int
    max_length: int
    max_samples: int
    token_budget: int
    cache_bytes: int
    cache_tokens: int
    stop_ids: list[int]
    sleeps: bool

    def write_model(self, folder: Path) -> str:
        """A model without weights or tokenizer. TensorRT-LLM takes its dtype from this file alone."""
        (model := folder / "model").mkdir()
        (model / "config.json").write_text(json.dumps(self.config | {"dtype": self.dtype, "torch_dtype": self.dtype}))
        return str(model)


class Output(NamedTuple):
    """`cached` counts the prompt's tokens that came from the prefix cache."""

    tokens: list[int]
    logprobs: list[float]
    cached: int


def seed_of(requests: Sequence[Request]) -> int:
    """One for a whole call, so that neither another replica nor a resumed run draws the same numbers."""
    return derive_seed(*(request.seed for request in requests)) % 2**31


class Backend(Protocol):
    """Results come with their requests' places, as they finish."""

    def version(self) -> str: ...

    def start(self, launch: Launch) -> list[str]:
        """Start with random weights. Returns the identities of the workers' devices."""

    def begin_refit(self) -> None: ...

    def load(self, bucket: Bucket) -> None: ...

    def end_refit(self) -> list[str]:
        """Empty the prefix cache. Returns the engine's weights that the refit did not reach."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Output]]:
        """The last token is the one that stopped a sample. Stop strings are left to the caller.

        Log-probs are as `Completion` defines them.
        """

    def score(self, prompts: Sequence[Tokens], candidates: Tokens) -> Iterator[tuple[int, NDArray[np.float32]]]: ...

    def sleep(self) -> None:
        """Discard the weights and the KV cache. A refit wakes the first, and the next request the second."""

    def close(self) -> None: ...

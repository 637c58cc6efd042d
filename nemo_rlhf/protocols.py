"""What methods know of the machinery. Each call takes a whole list and returns the whole result on every rank."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_rlhf.records import (
    Completion,
    Example,
    Metrics,
    Prompt,
    Readout,
    Request,
    Sample,
    Sampling,
    Score,
    Selection,
    Tokens,
    Work,
)

Weights = Iterable[tuple[str, Tensor]]
"""Whole tensors under their Hugging Face names, one after another."""


class LoraAdapter(NamedTuple):
    rank: int
    alpha: float
    targets: Sequence[str]
    weights: dict[str, Tensor]


class Loss(Protocol):
    """A batch's loss is the sum of its examples' losses over the sum of their counts, however it is split."""

    @property
    def needs_reference(self) -> bool: ...

    @property
    def readout(self) -> Readout: ...

    def count(self, example: Example) -> int: ...

    def __call__(
        self, example: Example, outputs: Sequence[Tensor], entropies: Sequence[Tensor], /
    ) -> dict[str, Tensor]:
        """From the model's output for each completion's tokens: "loss", and other terms to be logged like it."""


class Policy(Protocol):
    def logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[list[Tensor]]:
        """For each example and each of its completions, the log-probability of each token.

        A model with a scalar head gives its value just before each token instead.
        """


class Actor(Policy, Protocol):
    @property
    def version(self) -> int:
        """Changes whenever the weights do."""

    def train(self, examples: Sequence[Example], loss: Loss, lr: float) -> Metrics:
        """Take one optimizer step."""

    def weights(self) -> Weights: ...

    def adapter(self) -> LoraAdapter | None:
        """What LoRA has trained, if it is in use. `weights` has it merged in."""

    def without_adapter(self) -> AbstractContextManager[None]:
        """Meanwhile, `logprobs` are the initial model's."""

    def set_weights(self, weights: Weights) -> None:
        """Those of another actor of the same model. For a frozen one."""

    def reset_optimizer(self) -> None: ...

    def save(self, folder: str) -> None: ...

    def load(self, folder: str) -> None: ...


class Sampler(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...

    def next_token_logprobs(self, prompts: Sequence[Tokens], candidates: Tokens) -> list[NDArray[np.float32]]:
        """The log-probability of each candidate after each prompt, at temperature 1."""

    def clear_cache(self) -> None:
        """Forget earlier calls, so that they cannot affect even the rounding of later ones."""


class Engine(Sampler, Protocol):
    def start(self) -> None:
        """Do now what the first refit would have to do first."""

    def refit(self, weights: Weights) -> None:
        """The KV cache takes its memory only with the next request."""

    def unload(self) -> None:
        """Give back the memory of the weights and the cache, and stay ready for the next refit."""

    def close(self) -> None:
        """Give back everything, processes too."""


class Movable(Protocol):
    """Tensors that can wait on the host. They must not be used meanwhile."""

    def offload(self) -> None: ...

    def restore(self) -> None: ...


class Reward(Protocol):
    def __call__(
        self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]
    ) -> list[Score]: ...


class Spread(Protocol):
    """Applies a function of a list to parts of that list, wherever there are hands to do it."""

    def __call__[Item, Result](
        self, function: Callable[[list[Item]], list[Result]], items: Sequence[Item], /
    ) -> list[Result]: ...


class Round(Protocol):
    """One turn of the loop. A round that trains on a file as it is has no prompts to collect from."""

    @property
    def prompts(self) -> Sequence[Prompt]: ...

    @property
    def loss(self) -> Loss: ...

    def collect(self, prompt_indices: range) -> list[Sample]: ...

    def select(self, samples: Iterable[Sample]) -> Selection: ...


@runtime_checkable
class OnlineRound(Protocol):
    """A round of a few batches, whose samples stay in memory. It asks the models for what its loss needs."""

    @property
    def prompts(self) -> Sequence[Prompt]: ...

    @property
    def loss(self) -> Loss: ...

    def collect(self, prompt_indices: range) -> list[Sample]: ...

    def prepare(self, samples: Sequence[Sample]) -> Work: ...

"""The reference policy without a second model: the actor before an iteration's first step, or with its adapter off."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path

from torch import Tensor

from nemo_rlhf.errors import Paused, UserError
from nemo_rlhf.progress import progress_bar
from nemo_rlhf.protocols import Actor, Policy
from nemo_rlhf.records import Example
from nemo_rlhf.training import atomic
from nemo_rlhf.training.run_folder import RESTORE
from nemo_rlhf.world import World

BATCHES_PER_CHUNK = 16
SAVE_INTERVAL_SECONDS = 60

type ReferenceLogprobs = list[list[float] | None]
"""For each example, the summed log-prob of each completion, or None if it has not been computed."""


@dataclass(frozen=True)
class WithoutAdapter:
    actor: Actor

    def logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[list[Tensor]]:
        with self.actor.without_adapter():
            return self.actor.logprobs(examples, temperature)


@dataclass(frozen=True)
class ReferenceFile:
    """An iteration's reference log-probs. They are saved, since the first step changes the model that computes them."""

    path: Path
    world: World

    def read(self) -> ReferenceLogprobs:
        if (logprobs := self.world.once(self._parse)) is None:
            raise UserError(f"{self.path} is missing or damaged, so the run cannot resume. {RESTORE}")
        return logprobs

    def compute_missing(
        self, policy: Policy, examples: Sequence[Example], batches: Sequence[list[int]], should_stop: Callable[[], bool]
    ) -> ReferenceLogprobs:
        """Compute those of `batches` that the file lacks. With training's own batches, even the rounding matches."""
        logprobs = self.world.once(self._parse)
        if logprobs is None or len(logprobs) != len(examples):
            logprobs = [None] * len(examples)
        missing_batches = [batch for batch in batches if logprobs[batch[0]] is None]
        chunks = list(batched(missing_batches, BATCHES_PER_CHUNK))
        last_save_time = self.world.once(time.monotonic)
        with progress_bar("reference", sum(map(len, missing_batches)), "pair") as bar:
            for chunk in chunks:
                for batch in chunk:
                    batch_logprobs = compute_sequence_logprobs(policy, [examples[index] for index in batch])
                    for index, sums in zip(batch, batch_logprobs, strict=True):
                        logprobs[index] = sums
                    bar.update(len(batch))
                is_last = chunk is chunks[-1]
                is_stopping = not is_last and should_stop()
                now = self.world.once(time.monotonic)
                if is_last or is_stopping or now - last_save_time > SAVE_INTERVAL_SECONDS:
                    self.world.once(partial(atomic.write_lines, self.path, [{"logprobs": logprobs}]))
                    last_save_time = now
                if is_stopping:
                    raise Paused
        return logprobs

    def _parse(self) -> ReferenceLogprobs | None:
        try:
            return json.loads(self.path.read_bytes())["logprobs"]
        except (OSError, ValueError):
            return None


def compute_sequence_logprobs(policy: Policy, examples: Sequence[Example]) -> list[list[float]]:
    return [[completion.double().sum().item() for completion in logprobs] for logprobs in policy.logprobs(examples)]


def with_reference(examples: Sequence[Example], logprobs: Sequence[Sequence[float] | None]) -> list[Example]:
    return [
        replace(example, reference=tuple(sums)) if sums else example
        for example, sums in zip(examples, logprobs, strict=True)
    ]

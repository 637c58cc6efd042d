"""What a method asks of the loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from nemo_rlhf.protocols import Actor, Loss, OnlineRound, Round
from nemo_rlhf.records import Measurement, Metrics
from nemo_rlhf.training.schedule import Schedule


class Rollout(Protocol):
    def start(self, actor: Actor, log: Callable[[Metrics], None]) -> None: ...

    def clear_cache(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Stage:
    """An iteration: one optimizer, one schedule, and a model at its end. The online methods have one, of many rounds.

    Each of `rounds` is made when its turn has come, since the model of that time may write its prompts. `steps` is
    their total, where there are several.
    """

    number: int
    rounds: Sequence[Callable[[], Round | OnlineRound]]
    schedule: Schedule
    steps: int | None = None
    reference_is_initial_model: bool = False
    """If so, a resumed run can compute more reference log-probs, so only those of the planned steps are computed."""


class Companion(NamedTuple):
    """A second model that is saved with the actor. With a `loss`, it takes each step too, at its own rate."""

    model: Actor
    loss: Loss | None = None
    relative_lr: float = 1.0


@dataclass(frozen=True)
class JudgeCheckResult:
    passed: bool
    noise: float | None
    """The standard error of one response's score. None if the judge could not be measured."""
    summary: str
    metrics: Metrics = field(default_factory=dict)
    advice: str = ""
    rows: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Calibration:
    """A last round of the seed stage that trains the judge."""

    build_round: Callable[[bool], Round]
    """Takes whether the round has already begun."""
    schedule: Schedule
    mode: Literal["auto", "always", "never"]


@dataclass(frozen=True)
class Plan:
    """`rollout` is None if the method never samples."""

    stages: Sequence[Stage]
    measures: Sequence[Callable[[], Measurement]] = ()
    rollout: Rollout | None = None
    prompts_per_chunk: int = 1
    companions: Mapping[str, Companion] = field(default_factory=dict)
    rollouts_interval: int = 1
    check_judge: Callable[[int], JudgeCheckResult] | None = None
    """Takes the run's step."""
    calibration: Calibration | None = None

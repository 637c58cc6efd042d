from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rlhf.errors import UserError

Precision = Literal["auto", "bf16", "fp32"]


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    precision: Precision = "auto"
    """`auto` picks bf16 where the hardware has it. Master weights and gradients stay in fp32."""
    seed: int = 0
    """All sampling and shuffling follow from it."""
    device_memory_gib: PositiveFloat | None = None
    """The memory that each rank may plan with. Default: its GPU's, or its share of the machine's."""


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(DeviceSettings):
    max_epochs: PositiveInt = 1
    """Passes over the examples of an iteration; for the online methods, over the prompts."""
    max_steps: Annotated[int, Field(ge=-1)] = -1
    """Optimizer steps in the whole run; -1 is no limit."""
    global_batch_size: PositiveInt = 16
    """Examples or pairs in a step; for the online methods, prompts. An epoch's last batch may be smaller."""
    shuffle: bool = True
    """Off, the examples are learned in their own order: for a curriculum, or to keep like ones in one step."""
    val_check_interval: PositiveInt | None = None
    """Validate every so many steps, besides at the start of the run and at the end of each iteration."""
    limit_val_batches: PositiveInt | None = None
    """Validate on the first rows only: this many global batches of them."""
    select_by: str | None = None
    """A validation metric, such as `val/loss`. The best checkpoint by it becomes the iteration's model."""
    save_interval: PositiveInt = 100
    """Save every so many steps, besides at the end of each iteration."""
    max_skipped_steps: NonNegativeInt = 5
    """A step with a non-finite loss or gradient is skipped. More than this many in a row stop the run."""
    max_time: Annotated[str, Field(pattern=r"^\d+:\d\d:\d\d:\d\d$")] | None = None
    """DD:HH:MM:SS. Once it has passed, finish the chunk or the step, save, and exit with status 75."""

    def __post_init__(self) -> None:
        if self.max_steps == 0:
            raise UserError("trainer.max_steps must be positive, or -1 for no limit.")

    @property
    def max_seconds(self) -> float:
        if self.max_time is None:
            return float("inf")
        days, hours, minutes, seconds = map(int, self.max_time.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@dataclass(frozen=True, kw_only=True)
class IterativeTrainerSettings(TrainerSettings):
    max_iterations: PositiveInt = 3
    """Rounds of answering, judging and training."""


@dataclass(frozen=True, kw_only=True)
class SeedStageSettings:
    lr: PositiveFloat = 5e-6
    """The seed stage's peak learning rate. The other `optim` settings are shared."""
    max_epochs: PositiveInt = 1
    """Passes over `data.seed`."""
    global_batch_size: PositiveInt = 16
    """Examples in a step."""
    shuffle: bool = True
    """As `trainer.shuffle`, for `data.seed`."""


@dataclass(frozen=True, kw_only=True)
class CalibrationSettings:
    num_prompts: Annotated[int, Field(ge=8)] = 480
    """Prompts whose responses calibrate the judge. Built-in ones supplement a `data.train` that has too few."""
    lr: PositiveFloat | None = None
    """The peak learning rate. Default: 0.06 / hidden size, and five times that with LoRA."""


@dataclass(frozen=True, kw_only=True)
class BranchSettings:
    run: str | None = None
    """The folder of another run, from which this one starts."""
    iteration: NonNegativeInt | None = None
    """Start from that run's model after this iteration, and go on with the next. 0 is before the first."""
    reuse_samples: bool = False
    """In that next iteration, pair the other run's samples again instead of generating."""

    def __post_init__(self) -> None:
        if (self.run is None) != (self.iteration is None):
            raise UserError("branch.run and branch.iteration come together.")


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings:
    explicit_log_dir: str | None = None
    """The run's folder. Default: `results/METHOD`."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest to keep, besides the iteration's best. With 1, a damaged one has no fallback."""
    create_tensorboard_logger: bool = True
    """Write TensorBoard's files to the run's folder."""
    create_wandb_logger: bool = False
    """Log to Weights & Biases. Needs the `wandb` extra."""
    wandb_logger_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of Lightning's `WandbLogger`, such as `project`."""
    create_mlflow_logger: bool = False
    """Log to MLflow. Needs the `mlflow` extra."""
    mlflow_logger_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of Lightning's `MLFlowLogger`, such as `tracking_uri`."""

"""The settings of online DPO, GRPO and PPO."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rlhf.actor.settings import OptimSettings
from nemo_rlhf.algorithms.online_settings import CriticSettings, GrpoSettings, OnlineDpoSettings, PpoSettings
from nemo_rlhf.cli.schemas import NoEffect, unused_by_judges, unused_by_pair_loss
from nemo_rlhf.cli.train_schemas import DataSettings, TrainConfig
from nemo_rlhf.data.settings import Source
from nemo_rlhf.engines.settings import RolloutSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Sampling
from nemo_rlhf.rewards.names import RewardNames, parse_entry, repeated_label
from nemo_rlhf.rewards.settings import CheckedJudgeSettings, CheckedPairwiseJudgeSettings, CheckedReferenceJudgeSettings
from nemo_rlhf.training.settings import ExperimentSettings

SetName = Annotated[str, Field(pattern=r"^[\w-]+$")]


@dataclass(frozen=True, kw_only=True)
class OnlineData(DataSettings):
    validation: Source | dict[SetName, Source] | None = None  # type: ignore[assignment]
    """Held-out rows, or several sets of them by name, as in `data.validation.maths=FILE`."""

    @property
    def validation_sets(self) -> dict[str, Source]:
        """A lone set has the empty name."""
        if isinstance(self.validation, dict):
            return self.validation
        return {"": self.validation} if self.validation else {}


@dataclass(frozen=True, kw_only=True)
class OnlineRollouts(RolloutSettings):
    num_responses: PositiveInt = 8
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


@dataclass(frozen=True, kw_only=True)
class PairRollouts(OnlineRollouts):
    num_responses: PositiveInt = 4


@dataclass(frozen=True, kw_only=True)
class SingleRollouts(OnlineRollouts):
    num_responses: PositiveInt = 1


@dataclass(frozen=True, kw_only=True)
class OnlineValidation:
    rewards: RewardNames = ()
    """More rewards that validation measures, and that never train."""
    max_new_tokens: PositiveInt | None = None
    """Default: as in `generation`."""
    temperature: NonNegativeFloat | None = None
    """Default: as in `generation`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Default: as in `generation`."""
    top_k: NonNegativeInt | None = None
    """Default: as in `generation`."""
    repetition_penalty: PositiveFloat | None = None
    """Default: as in `generation`."""

    def sampling(self, generation: Sampling) -> Sampling:
        own = {name: value for name, value in vars(self).items() if name != "rewards" and value is not None}
        return replace(generation, **own)


@dataclass(frozen=True, kw_only=True)
class OnlineOptim(OptimSettings):
    schedule: Literal["cosine", "linear", "constant"] = "constant"


@dataclass(frozen=True, kw_only=True)
class OnlineExperiment(ExperimentSettings):
    rollouts_interval: PositiveInt = 10
    """Keep a round's replies, with each reward, every so many steps."""


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig):
    data: OnlineData
    rewards: Annotated[RewardNames, Field(min_length=1)]
    """Built-in names, `file.py:function` entries, judges and reward models. `0.5*NAME` gives one a weight."""
    algorithm: OnlineDpoSettings | GrpoSettings | PpoSettings
    generation: OnlineRollouts = field(default_factory=OnlineRollouts)
    validation: OnlineValidation = field(default_factory=OnlineValidation)
    judge: CheckedJudgeSettings = field(default_factory=CheckedJudgeSettings)
    pairwise_judge: CheckedPairwiseJudgeSettings = field(default_factory=CheckedPairwiseJudgeSettings)
    reference_judge: CheckedReferenceJudgeSettings = field(default_factory=CheckedReferenceJudgeSettings)
    optim: OnlineOptim = field(default_factory=OnlineOptim)
    exp_manager: OnlineExperiment = field(default_factory=OnlineExperiment)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.generation.is_greedy:
            raise UserError(
                "A policy learns from its variety: generation.temperature must be above 0, and top_k not 1."
            )
        if self.generation.num_responses < 2 and not isinstance(self.algorithm, PpoSettings):
            raise UserError(
                "This method compares the replies to a prompt, so generation.num_responses must be 2 or more."
            )
        if self.algorithm.mini_batches > self.trainer.global_batch_size:
            raise UserError("algorithm.mini_batches cannot exceed trainer.global_batch_size, which counts prompts.")
        if label := repeated_label(set(self.reward_names)):
            raise UserError(f"Two of rewards and validation.rewards would be logged as {label!r}. Rename one.")

    @property
    def copies_reference(self) -> bool:
        """Under LoRA, a reference that is never refreshed is the actor with its adapter off."""
        return self.algorithm.has_reference and bool(self.algorithm.reference_interval or not self.model.lora_rank)

    @property
    def reward_names(self) -> list[str]:
        return [parse_entry(entry).name for entry in (*self.rewards, *self.validation.rewards)]

    @property
    def selectable_metrics(self) -> list[str]:
        labels = [f"rewards/{parse_entry(entry).label}" for entry in (*self.rewards, *self.validation.rewards)]
        sets = self.data.validation_sets
        return ["/".join(filter(None, ["val", name, metric])) for name in sets for metric in ("reward", *labels)]

    def without_effect(self) -> NoEffect:
        yield from super().without_effect()
        yield from unused_by_judges(self, self.reward_names)
        if not self.data.validation:
            yield self.names_in("validation"), "without data.validation"
        if not self.algorithm.has_reference:
            yield ("algorithm.reference_interval",), "without a reference"
        if self.algorithm.missing_eos_penalty is None:
            yield ("algorithm.missing_eos",), "without algorithm.missing_eos_penalty"


@dataclass(frozen=True, kw_only=True)
class OnlineDpoConfig(OnlineConfig):
    algorithm: OnlineDpoSettings = field(default_factory=OnlineDpoSettings)
    generation: PairRollouts = field(default_factory=PairRollouts)

    def without_effect(self) -> NoEffect:
        yield from super().without_effect()
        yield from unused_by_pair_loss(self.algorithm)


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(OnlineConfig):
    algorithm: GrpoSettings = field(default_factory=GrpoSettings)


@dataclass(frozen=True, kw_only=True)
class PpoConfig(OnlineConfig):
    algorithm: PpoSettings = field(default_factory=PpoSettings)
    generation: SingleRollouts = field(default_factory=SingleRollouts)
    critic: CriticSettings = field(default_factory=CriticSettings)

    def without_effect(self) -> NoEffect:
        yield from super().without_effect()
        if not self.algorithm.has_reference:
            yield ("algorithm.kl_in",), "with algorithm.beta=0"

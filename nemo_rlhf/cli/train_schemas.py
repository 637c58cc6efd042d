"""The settings of each training method, and which of them make sense together."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.algorithms.settings import (
    MetaRewardingSettings,
    PreferenceSettings,
    RankingSettings,
    SelfRewardingSettings,
    all_values,
)
from nemo_rlhf.cli.schemas import (
    Command,
    NoEffect,
    unused_by_grader,
    unused_by_judges,
    unused_by_pair_loss,
    unused_if_greedy,
)
from nemo_rlhf.data.settings import RowSettings, Source
from nemo_rlhf.engines.settings import RolloutSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards.names import JUDGES, RewardNames, parse_entry
from nemo_rlhf.rewards.settings import (
    CheckedPairwiseJudgeSettings,
    CheckedReferenceJudgeSettings,
    MetaJudgeSettings,
    TrainingJudgeSettings,
)
from nemo_rlhf.synthesis.settings import IterationWriterSettings
from nemo_rlhf.training.settings import (
    BranchSettings,
    CalibrationSettings,
    ExperimentSettings,
    IterativeTrainerSettings,
    SeedStageSettings,
    TrainerSettings,
)


@dataclass(frozen=True, kw_only=True)
class DataSettings(RowSettings):
    train: Source
    """A file, a folder, a glob, `hub:OWNER/NAME:SPLIT`, or a mix such as `[3*a.jsonl,1*b.csv]`."""
    validation: Source | None = None
    """Held-out rows."""

    @property
    def sources(self) -> dict[str, Source]:
        """Those that are given, by their settings' names."""
        named = {name: getattr(self, name, None) for name in ("train", "validation", "seed", "judge_validation")}
        if isinstance(sets := named["validation"], dict):
            named |= {"validation": None} | {f"validation.{name}": source for name, source in sets.items()}
        return {name: source for name, source in named.items() if source}


@dataclass(frozen=True, kw_only=True)
class SelfRewardingData(DataSettings):
    seed: Source | None = None
    """Instruction and judging examples, for supervised training before the first iteration."""
    judge_validation: Source | None = None
    """Rows with `chosen` and `rejected`, or ranked replies, on which validation measures the judge."""
    prompts_per_iteration: PositiveInt | None = None
    """Each iteration takes the next so many prompts. Default: the whole file."""


@dataclass(frozen=True, kw_only=True)
class ValidationSettings:
    reward: str | None = None
    """A built-in or `file.py:function` that scores validation replies and never a training pair."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Command):
    model: ActorSettings
    data: DataSettings
    optim: OptimSettings = field(default_factory=OptimSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    exp_manager: ExperimentSettings = field(default_factory=ExperimentSettings)

    def __post_init__(self) -> None:
        if (metric := self.trainer.select_by) and metric not in self.selectable_metrics:
            choices = ", ".join(self.selectable_metrics) or "none, without data.validation"
            raise UserError(f"trainer.select_by={metric} is not a metric of this run. It has: {choices}.")

    @property
    def selectable_metrics(self) -> list[str]:
        return ["val/loss"] if self.data.validation else []

    def without_effect(self) -> NoEffect:
        if not self.selectable_metrics:
            yield ("trainer.val_check_interval", "trainer.limit_val_batches"), "without data.validation"
        if self.optim.schedule == "constant":
            yield ("optim.min_lr_ratio",), "with optim.schedule=constant"
        for logger in ("wandb", "mlflow"):
            if not getattr(self.exp_manager, f"create_{logger}_logger"):
                yield (f"exp_manager.{logger}_logger_kwargs",), f"without exp_manager.create_{logger}_logger=true"


@dataclass(frozen=True, kw_only=True)
class SftOptimSettings(OptimSettings):
    lr: PositiveFloat = 1e-5


@dataclass(frozen=True, kw_only=True)
class SftConfig(TrainConfig):
    optim: SftOptimSettings = field(default_factory=SftOptimSettings)


@dataclass(frozen=True, kw_only=True)
class RewardModelConfig(SftConfig):
    algorithm: RankingSettings = field(default_factory=RankingSettings)

    @property
    def selectable_metrics(self) -> list[str]:
        return ["val/loss", "val/accuracy"] if self.data.validation else []


@dataclass(frozen=True, kw_only=True)
class PreferenceConfig(TrainConfig):
    algorithm: PreferenceSettings = field(default_factory=PreferenceSettings)

    def without_effect(self) -> NoEffect:
        yield from super().without_effect()
        yield from unused_by_pair_loss(self.algorithm)


@dataclass(frozen=True, kw_only=True)
class DpoConfig(PreferenceConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self.algorithm).items():
            if isinstance(value, list):
                raise UserError(f"algorithm.{name} must be one value: dpo has no iterations.")

    @property
    def selectable_metrics(self) -> list[str]:
        return ["val/loss", "val/accuracy"] if self.data.validation else []


@dataclass(frozen=True, kw_only=True)
class SelfRewardingConfig(PreferenceConfig):
    data: SelfRewardingData
    algorithm: SelfRewardingSettings = field(default_factory=SelfRewardingSettings)
    trainer: IterativeTrainerSettings = field(default_factory=IterativeTrainerSettings)
    generation: RolloutSettings = field(default_factory=RolloutSettings)
    judge: TrainingJudgeSettings = field(default_factory=TrainingJudgeSettings)
    rewards: Annotated[RewardNames, Field(min_length=1)] = ("judge",)
    """Built-in names, `file.py:function` entries, judges and reward models. `0.5*NAME` gives one a weight."""
    pairwise_judge: CheckedPairwiseJudgeSettings = field(default_factory=CheckedPairwiseJudgeSettings)
    reference_judge: CheckedReferenceJudgeSettings = field(default_factory=CheckedReferenceJudgeSettings)
    seed_stage: SeedStageSettings = field(default_factory=SeedStageSettings)
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    writer: IterationWriterSettings = field(default_factory=IterationWriterSettings)
    branch: BranchSettings = field(default_factory=BranchSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.generation.num_responses < 2 or self.generation.is_greedy:
            raise UserError(
                "A pair takes two different replies, so generation.num_responses must be 2 or more, "
                "generation.temperature above 0, and generation.top_k other than 1."
            )
        always_cut_off = self.generation.ignore_eos and not self.generation.stop
        if always_cut_off and any(all_values(self.algorithm.drop_cut_off)):
            raise UserError("With generation.ignore_eos every reply is cut off. Set algorithm.drop_cut_off=false.")
        if self.judge.calibration == "always" and not self.can_calibrate_judge:
            raise UserError(
                "judge.calibration=always trains the policy on the built-in rubric in the seed stage. It needs `judge` "
                "among the rewards, and no judge.template, judge.model or branch.run."
            )
        if (start := self.branch.iteration or 0) >= self.trainer.max_iterations:
            raise UserError(f"A branch goes on with iteration {start + 1}. Raise trainer.max_iterations to reach it.")

    @property
    def can_calibrate_judge(self) -> bool:
        return "judge" in self.reward_names and not (self.judge.template or self.judge.model or self.branch.run)

    @property
    def reward_names(self) -> list[str]:
        return [parse_entry(entry).name for entry in self.rewards]

    @property
    def selectable_metrics(self) -> list[str]:
        replies = ["val/score", "val/nll"] + ["val/reward"] * bool(self.validation.reward)
        return replies * bool(self.data.validation) + ["val/judge_accuracy"] * bool(self.data.judge_validation)

    def without_effect(self) -> NoEffect:
        yield from super().without_effect()
        if not self.data.seed:
            yield self.names_in("seed_stage"), "without data.seed"
        if not self.can_calibrate_judge:
            yield self.names_in("calibration"), "unless the policy judges with the built-in rubric"
        if not self.data.validation:
            yield ("validation.reward",), "without data.validation"
        yield from unused_by_judges(self, self.reward_names + ["judge"] * bool(self.data.judge_validation))
        if not self.branch.run:
            yield ("branch.reuse_samples",), "without branch.run"
        if self.writer.count:
            yield ("data.prompts_per_iteration",), "with writer.count"
            yield from unused_if_greedy("writer", self.writer)
        else:
            yield self.names_in("writer"), "without writer.count"


@dataclass(frozen=True, kw_only=True)
class MetaRewardingConfig(SelfRewardingConfig):
    algorithm: MetaRewardingSettings = field(default_factory=MetaRewardingSettings)
    meta_judge: MetaJudgeSettings = field(default_factory=MetaJudgeSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.judge.model or set(self.reward_names) & set(JUDGES) != {"judge"}:
            raise UserError(
                "Meta-Rewarding trains the model's own judging, so `judge` must be the one judge among the rewards, "
                "and judge.model must not be set."
            )
        if not self.judge.max_new_tokens or self.judge.num_judgments < 2:
            raise UserError(
                "Meta-Rewarding compares the reasoning of a reply's judgments, so it refuses direct judging: "
                "judge.max_new_tokens must be above 0, and judge.num_judgments 2 or more."
            )

    def without_effect(self) -> NoEffect:
        yield from super().without_effect()
        yield from unused_by_grader("meta_judge", self.meta_judge)

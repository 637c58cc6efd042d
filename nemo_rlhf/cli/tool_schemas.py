"""The settings of the commands that run a model without training it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from nemo_rlhf.cli.schemas import Command, NoEffect, unused_by_grader, unused_by_judges, unused_if_greedy
from nemo_rlhf.data.settings import ModelSettings, RowSettings, Source
from nemo_rlhf.engines.settings import EngineSettings, GenerationSettings, ReplySettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards.names import JUDGES, RewardNames
from nemo_rlhf.rewards.settings import (
    JudgeSettings,
    PairwiseJudgeSettings,
    Phrase,
    PointwiseJudgeSettings,
    ReferenceJudgeSettings,
)
from nemo_rlhf.synthesis.settings import WriterSettings
from nemo_rlhf.training.settings import DeviceSettings

Names = Annotated[tuple[Phrase, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


@dataclass(frozen=True, kw_only=True)
class InputData(RowSettings):
    path: Source
    """The rows to read: a file, a folder, a glob, `hub:OWNER/NAME:SPLIT`, or a list of those."""


@dataclass(frozen=True, kw_only=True)
class ShowDataConfig(Command):
    data: RowSettings
    format: Literal["rows", "trl"] = "rows"
    """`trl` prints responses as messages, which TRL's trainers need beside a prompt of messages."""


@dataclass(frozen=True, kw_only=True)
class ToolConfig(Command):
    model: ModelSettings
    data: InputData
    overwrite: bool = False
    """Replace `output` if it exists."""
    generation: EngineSettings = field(default_factory=EngineSettings)
    trainer: DeviceSettings = field(default_factory=DeviceSettings)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ToolConfig):
    output: str | None = None
    """Also write the figures to this JSON file."""


@dataclass(frozen=True, kw_only=True)
class WritingConfig(ToolConfig):
    output: str
    """The file to write."""


@dataclass(frozen=True, kw_only=True)
class SingleReplySettings(GenerationSettings):
    num_responses: PositiveInt = 1


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(WritingConfig):
    generation: SingleReplySettings = field(default_factory=SingleReplySettings)
    format: Literal["replies", "alpaca_eval", "arena_hard", "mt_bench"] = "replies"
    """A line for each reply, or the file that a benchmark's own harness reads."""
    name: str | None = None
    """The model's name in a benchmark's file. Default: the name of `output`, without its suffix."""
    category_temperatures: bool = True
    """With `format=mt_bench`, sample each category at the temperature that the benchmark sets for it."""

    def __post_init__(self) -> None:
        if self.format in ("alpaca_eval", "arena_hard") and self.generation.num_responses > 1:
            raise UserError(f"format={self.format} holds one answer a prompt. Set generation.num_responses=1.")
        suffix = ".json" if self.format == "alpaca_eval" else ".jsonl"
        if self.format != "replies" and not self.output.endswith(suffix):
            raise UserError(f"The harness of format={self.format} reads a {suffix} file, and output is not one.")

    def without_effect(self) -> NoEffect:
        yield from unused_if_greedy("generation", self.generation)
        if self.format == "replies":
            yield ("name",), "with format=replies"
        if self.format != "mt_bench":
            yield ("category_temperatures",), "unless format=mt_bench"
        elif self.category_temperatures:
            yield ("generation.temperature",), "with format=mt_bench, unless category_temperatures=false"


@dataclass(frozen=True, kw_only=True)
class EvaluateJudgeConfig(EvaluateConfig):
    judge: JudgeSettings = field(default_factory=JudgeSettings)

    def without_effect(self) -> NoEffect:
        yield from unused_by_grader("judge", self.judge)


@dataclass(frozen=True, kw_only=True)
class EvaluateRewardConfig(EvaluateConfig):
    rewards: Annotated[RewardNames, Field(min_length=1)]
    """Built-in names, `file.py:function` entries and reward models. `0.5*NAME` gives one a weight in the sum."""
    generation: SingleReplySettings = field(default_factory=SingleReplySettings)

    def without_effect(self) -> NoEffect:
        yield from unused_if_greedy("generation", self.generation)


@dataclass(frozen=True, kw_only=True)
class RefereeModel(ModelSettings):
    path: str | None = None  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class ArenaSettings:
    players: Annotated[Names, Field(min_length=2)]
    """Two or more models, or JSON or JSONL files of their answers. `model.path` is the judge."""
    reward: str | None = None
    """A reward that decides in the pairwise judge's place, such as a function or `pointwise_judge`: the higher wins."""


@dataclass(frozen=True, kw_only=True)
class EvaluateArenaConfig(EvaluateConfig):
    model: RefereeModel
    arena: ArenaSettings
    generation: ReplySettings = field(default_factory=ReplySettings)
    judge: PairwiseJudgeSettings = field(default_factory=PairwiseJudgeSettings)
    pointwise_judge: PointwiseJudgeSettings = field(default_factory=PointwiseJudgeSettings)
    reference_judge: ReferenceJudgeSettings = field(default_factory=ReferenceJudgeSettings)

    def __post_init__(self) -> None:
        needs_model = self.referee in JUDGES and hasattr(self, self.referee) and not getattr(self, self.referee).model
        if needs_model != bool(self.model.path):
            raise UserError(
                "The arena needs one judge: a model as model.path, one on a server as judge.server and judge.model, "
                "or a reward as arena.reward."
            )

    @property
    def referee(self) -> str:
        return self.arena.reward or "judge"

    def without_effect(self) -> NoEffect:
        yield from unused_if_greedy("generation", self.generation)
        if self.referee != "judge":
            yield self.names_in("judge"), "with arena.reward"
        yield from unused_by_judges(self, [self.referee])


@dataclass(frozen=True, kw_only=True)
class WrittenScoreSettings(JudgeSettings):
    score: Literal["sampled"] = "sampled"


@dataclass(frozen=True, kw_only=True)
class HeldOutSettings:
    output: str | None = None
    """A file for conversations that make no example, on which `evaluate judge` can measure the result."""
    share: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The share of the conversations that go there. Which ones depends on their first messages alone."""


@dataclass(frozen=True, kw_only=True)
class MakeEftConfig(WritingConfig):
    judge: WrittenScoreSettings = field(default_factory=WrittenScoreSettings)
    held_out: HeldOutSettings = field(default_factory=HeldOutSettings)

    def without_effect(self) -> NoEffect:
        yield from unused_by_grader("judge", self.judge)
        if not self.held_out.output:
            yield ("held_out.share",), "without held_out.output"


@dataclass(frozen=True, kw_only=True)
class MakePromptsConfig(WritingConfig):
    writer: WriterSettings = field(default_factory=WriterSettings)

    def without_effect(self) -> NoEffect:
        yield from unused_if_greedy("writer", self.writer)


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Command):
    output: str | None = None
    """The file to write. Default: `report.html` in the run's folder, or here if there are several runs."""
    csv: str | None = None
    """Also write every figure to this CSV file."""
    overwrite: bool = False
    """Replace `csv`, or an `output` that is not a report."""


@dataclass(frozen=True, kw_only=True)
class DoctorConfig(Command):
    engines: tuple[Literal["native", "trtllm", "vllm"], ...] | None = None
    """The engines to try, each of which must work. Default: those that are installed."""
    timeout: PositiveFloat = 600
    """Seconds for each step of each engine's trial."""


TOOLS: dict[str, type[ToolConfig]] = {
    "generate": GenerateConfig,
    "evaluate judge": EvaluateJudgeConfig,
    "evaluate arena": EvaluateArenaConfig,
    "evaluate reward": EvaluateRewardConfig,
    "make-eft": MakeEftConfig,
    "make-prompts": MakePromptsConfig,
}

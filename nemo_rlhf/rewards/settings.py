from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Sampling

Phrase = Annotated[str, Field(pattern=r"\S")]


@dataclass(frozen=True, kw_only=True)
class GraderSettings(Sampling):
    max_new_tokens: NonNegativeInt = 256
    """The most tokens of reasoning. 0 answers at once."""
    num_judgments: PositiveInt = 3
    """Judgments of each reply, whose scores are averaged. An expected score without reasoning needs only one."""
    score: Literal["expected", "sampled"] = "expected"
    """The mean of the judge's distribution at the place of its answer, or the answer that it wrote."""
    template: str | None = None
    """A Jinja file with the judge's prompt. Default: the built-in one."""
    cue: Phrase = "Score:"
    """The text that comes before the answer."""
    parser: str | None = None
    """A regular expression whose one group is the score, or `file.py:function`. Default: the number after the cue."""

    @property
    def samples_nothing(self) -> bool:
        return self.max_new_tokens == 0 and self.score == "expected"

    @property
    def template_values(self) -> dict[str, Any]:
        return {"cue": self.cue.rstrip(), "reasoning": self.max_new_tokens > 0}


@dataclass(frozen=True, kw_only=True)
class JudgeSettings(GraderSettings):
    BUILT_IN: ClassVar[str] = "judge.jinja"
    BUILT_IN_RANGE: ClassVar[tuple[int, int]] = (0, 5)

    min_score: int = 0
    """The lowest score."""
    max_score: int = 5
    """The highest score."""

    def __post_init__(self) -> None:
        if self.min_score >= self.max_score:
            raise UserError("judge.min_score must be less than judge.max_score.")
        if self.template is None and (self.min_score, self.max_score) != self.BUILT_IN_RANGE:
            raise UserError(
                "The built-in rubric scores from {} to {}. Another range needs its own judge.template.".format(
                    *self.BUILT_IN_RANGE
                )
            )

    @property
    def template_values(self) -> dict[str, Any]:
        return super().template_values | {"min_score": self.min_score, "max_score": self.max_score}


@dataclass(frozen=True, kw_only=True)
class JudgeSource:
    model: str | None = None
    """Another model that judges: a folder, a Hub id, or its name at `server`. Default: that of `model.path`."""
    server: Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$")] | None = None
    """The address of an OpenAI-compatible server, with no key in it, such as `http://127.0.0.1:8000/v1`."""
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    """The name of the environment variable that holds the server's key. Without it, no key is sent."""
    concurrency: PositiveInt = 16
    """The most requests to the server at a time."""
    timeout: PositiveFloat = 120
    """Seconds for which the server may be silent."""
    retries: NonNegativeInt = 5
    """Retries, with exponential backoff, after a timeout, a 429, a 5xx or a malformed response. Then a run pauses."""
    extra_body: dict[str, Any] | None = None
    """Fields of each request to the server, as in `judge.extra_body.reasoning_effort=low`. `null` omits a field."""


@dataclass(frozen=True, kw_only=True)
class PointwiseJudgeSettings(JudgeSource, JudgeSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class ReferenceJudgeSettings(PointwiseJudgeSettings):
    BUILT_IN: ClassVar = "reference_judge.jinja"
    BUILT_IN_RANGE: ClassVar = (0, 1)

    num_judgments: PositiveInt = 1
    max_score: int = 1
    column: str = "answer"
    """The column with the right answer, which the template shows as `reference`."""


@dataclass(frozen=True, kw_only=True)
class JudgeCheckSettings:
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    """What the judge check requires. Default: 0.6 on `data.judge_validation`, otherwise 0.8. 0 skips the check."""


@dataclass(frozen=True, kw_only=True)
class CheckedJudgeSettings(JudgeCheckSettings, PointwiseJudgeSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class CheckedReferenceJudgeSettings(JudgeCheckSettings, ReferenceJudgeSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class TrainingJudgeSettings(CheckedJudgeSettings):
    verifier: str | None = None
    """A built-in or `file.py:function` that scores from 0 to 1 in the judge's place, or gives None to leave it that."""
    calibration: Literal["auto", "always", "never"] = "auto"
    """When to train the judge on corrupted copies of the model's responses. `auto`: when it fails the check."""


@dataclass(frozen=True, kw_only=True)
class PairwiseSettings(GraderSettings):
    BUILT_IN: ClassVar = "pairwise_judge.jinja"

    num_judgments: PositiveInt = 1
    """Verdicts in each order, which are averaged."""
    cue: Phrase = "Winner:"
    parser: str | None = None
    """A regular expression whose one group is the label. Default: the label after the cue."""
    labels: tuple[Phrase, Phrase] = ("A", "B")
    """The names of the first and the second slot."""

    def __post_init__(self) -> None:
        first, second = self.labels
        if first.startswith(second) or second.startswith(first):
            raise UserError(f"The labels {first!r} and {second!r} cannot be told apart: one begins the other.")

    @property
    def template_values(self) -> dict[str, Any]:
        return super().template_values | {"labels": self.labels}


@dataclass(frozen=True, kw_only=True)
class PairwiseJudgeSettings(JudgeSource, PairwiseSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class CheckedPairwiseJudgeSettings(JudgeCheckSettings, PairwiseJudgeSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class MetaJudgeSettings(PairwiseSettings):
    BUILT_IN: ClassVar = "meta_judge.jinja"

    hide_scores: bool = True
    """Show the judgments without their scores. A meta-judge that sees them comes to favour the higher one."""

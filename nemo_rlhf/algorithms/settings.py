from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

type PerIteration[Value] = Value | Annotated[list[Value], Field(min_length=1)]
LossName = Literal["dpo", "scale", "ipo", "rpo_sq", "rpo_bwd_kl", "rpo_fwd_kl"]


def all_values(setting: object) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]


def at_iteration[Value](setting: Value | list[Value], iteration: int) -> Value:
    """Iterations count from 1. A list's last value holds for those beyond it."""
    return setting[min(iteration, len(setting)) - 1] if isinstance(setting, list) else setting


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings:
    loss: PerIteration[LossName] = "dpo"
    """The loss of a pair. `scale` and `rpo_*` use the gap between its scores."""
    beta: PerIteration[PositiveFloat] = 0.1
    """How closely the policy is held to the reference."""
    sft_weight: PerIteration[NonNegativeFloat] = 0.0
    """The weight of the chosen reply's mean negative log-likelihood."""
    average_log_probs: PerIteration[bool] = False
    """Average each reply's log-ratio over its tokens instead of summing it."""
    reward_scale: PerIteration[PositiveFloat] = 1.0
    """Multiplies the gap between a pair's scores in the `rpo_*` losses."""

    @property
    def needs_scores(self) -> bool:
        return any(loss not in ("dpo", "ipo") for loss in all_values(self.loss))


@dataclass(frozen=True, kw_only=True)
class RankingSettings:
    centering: NonNegativeFloat = 0.01
    """The weight of a pair's squared sum of rewards, which keeps rewards near 0."""


@dataclass(frozen=True, kw_only=True)
class SelfRewardingSettings(PreferenceSettings):
    length_control: PerIteration[Annotated[float, Field(ge=0, lt=0.5)]] = 0.0
    """ρ: the share of a group's range of scores within which length decides. From 0.5 up the bands would overlap."""
    min_margin: PerIteration[NonNegativeFloat] = 0.1
    """The least gap between a pair's scores."""
    noise_margin: PerIteration[NonNegativeFloat] = 2.0
    """The least gap between a pair's scores, in standard errors as the judge check measured them."""
    drop_cut_off: PerIteration[bool] = True
    """Neither judge nor train on replies that reached `generation.max_new_tokens`."""
    shuffle_scores: PerIteration[bool] = False
    """A control: deal each prompt's scores to its replies at random, so that the pairs owe nothing to the judge."""


@dataclass(frozen=True, kw_only=True)
class MetaRewardingSettings(SelfRewardingSettings):
    judge_pair_share: PerIteration[Annotated[float, Field(ge=0, lt=1)]] = 0.15
    """The most that judge pairs may make up of all the pairs. At 0 an iteration is one of Self-Rewarding."""
    max_judgment_chars: PerIteration[PositiveInt] = 1100
    """Drop a judge pair whose chosen judgment is longer, since a meta-judge tends to like length."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nemo_rlhf.algorithms.settings import PerIteration, PreferenceSettings

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class OnlineSettings:
    refit_interval: PositiveInt = 1
    """Batches that are sampled from the same weights. Above 1, training is semi-online."""
    passes: PositiveInt = 1
    """Passes over each batch."""
    mini_batches: PositiveInt = 1
    """Steps in a pass, among which the batch's prompts are divided."""
    reference_interval: PositiveInt | None = None
    """Copy the policy over the reference every so many batches. Default: it stays the initial model."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of a bonus for entropy."""
    missing_eos_penalty: NonNegativeFloat | None = None
    """A penalty for a reply that was cut off at `generation.max_new_tokens`."""
    missing_eos: Literal["subtract", "replace"] = "subtract"
    """Subtract that penalty from the reply's reward, or make its negative the reward."""


@dataclass(frozen=True, kw_only=True)
class OnlineDpoSettings(OnlineSettings, PreferenceSettings):
    beta: PerIteration[PositiveFloat] = 0.1
    """How closely the policy is held to the reference. A list gives one value for each epoch."""
    min_margin: NonNegativeFloat = 0.0
    """The least gap between a pair's rewards. Ties are always dropped."""
    reference_free: bool = False
    """Hold no reference, and compare the replies' own log-probs."""

    @property
    def has_reference(self) -> bool:
        return not self.reference_free


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(OnlineSettings):
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the reference. At 0 no reference is held."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The ratio of new to old probability is clipped this far below 1."""
    clip_high: PositiveFloat = 0.2
    """And this far above it."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or the geometric mean of a reply's."""
    averaging: Literal["sequence", "token", "constant"] = "token"
    """A reply's tokens are divided by its length, by the batch's mean length, or by `generation.max_new_tokens`."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Weigh a token by the actor's probability over the engine's, up to this. `null` weighs all alike."""

    @property
    def has_reference(self) -> bool:
        return self.beta > 0


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(PolicyGradientSettings):
    advantage: Literal["standardised", "centred", "leave_one_out"] = "standardised"
    """A reward less its group's mean and over its deviation, less the mean alone, or less the mean of the others."""
    drop_tied_groups: bool = False
    """Leave out groups whose rewards are all equal, which saves their time and keeps them from diluting the loss."""


@dataclass(frozen=True, kw_only=True)
class PpoSettings(PolicyGradientSettings):
    beta: NonNegativeFloat = 0.05
    kl_in: Literal["reward", "loss"] = "reward"
    """Where the KL divergence is charged."""
    gamma: Share = 1.0
    """The discount from one token to the next."""
    lam: Share = 0.95
    """GAE's λ: 0 trusts the critic, and 1 the reward."""
    whiten: bool = True
    """Scale the advantages to a mean of 0 and a deviation of 1, over all the tokens that were sampled together."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may usefully move from the one before the batch's first step."""


@dataclass(frozen=True, kw_only=True)
class CriticSettings:
    path: str | None = None
    """A model with the policy's vocabulary, such as a reward model. Default: the policy, with a new head."""
    lr: PositiveFloat = 1e-5
    """The critic's peak learning rate. The other `optim` settings are shared."""

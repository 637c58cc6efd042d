"""The losses of the methods that learn from their own fresh samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nemo_rlhf.objectives.losses import PreferenceLoss
from nemo_rlhf.records import Example, PerToken, Readout, Trajectory
from nemo_rlhf.terms import PER_TOKEN, per_token

Averaging = Literal["sequence", "token", "constant"]

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite in fp32
MAX_TOKEN_KL = 10.0  # the k3 estimate is exponential in the log-ratio, so one token could dominate a batch


@dataclass(frozen=True, kw_only=True)
class PolicyLoss:
    """The clipped surrogate of PPO (arXiv 1707.06347) and GRPO. The `sequence` ratio is GSPO's (arXiv 2507.18071)."""

    temperature: float = 1.0
    clip_low: float = 0.2
    clip_high: float = 0.2
    ratio: Literal["token", "sequence"] = "token"
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    importance_cap: float | None = None
    averaging: Averaging = "token"
    max_new_tokens: int = 1

    needs_reference = False  # it comes with the trajectory, token by token

    @property
    def readout(self) -> Readout:
        return Readout(self.temperature, entropy="trained" if self.entropy_weight else "logged")

    def count(self, example: Example) -> int:
        return len(example.completions[0]) if self.averaging == "token" else 1

    def __call__(self, example: Example, logprobs: Sequence[Tensor], entropies: Sequence[Tensor]) -> dict[str, Tensor]:
        assert isinstance(example, Trajectory)
        [new], [entropy] = logprobs, entropies
        old = new.detach() if example.old_logprobs is None else _like(new, example.old_logprobs)
        advantages = _like(new, example.advantages)

        # A reply's ratio is one number, but each token keeps its own gradient, for its own advantage and weight.
        log_ratio = new - old if self.ratio == "token" else (new - old).mean().detach() + new - new.detach()
        ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        plain, clipped = ratio * advantages, ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages
        objective = torch.minimum(plain, clipped)
        logged = {"entropy": entropy, "clipped": clipped < plain}
        if self.importance_cap:
            # The engine drew the tokens, and it rounds, cuts and penalises otherwise than the actor does.
            weight = (old - _like(new, example.engine_logprobs)).exp()
            objective = objective * weight.clamp(max=self.importance_cap)
            logged["capped"] = weight > self.importance_cap
        if example.reference_logprobs is not None:
            gap = (_like(new, example.reference_logprobs) - new).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            logged["kl"] = (gap.expm1() - gap).clamp(max=MAX_TOKEN_KL)
            if self.kl_weight:
                objective = objective - self.kl_weight * logged["kl"]

        total = (objective + self.entropy_weight * entropy).sum()
        divisor = {"sequence": len(new), "token": 1, "constant": self.max_new_tokens}[self.averaging]
        return {"loss": -total / divisor, **per_token(logged)}


@dataclass(frozen=True)
class ValueLoss:
    """Half the squared error of a critic, which gains nothing by moving further than `clip` from its old value."""

    clip: float | None

    needs_reference = False
    readout = Readout()

    def count(self, example: Example) -> int:
        return len(example.completions[0])

    def __call__(self, example: Example, outputs: Sequence[Tensor], entropies: Sequence[Tensor]) -> dict[str, Tensor]:
        assert isinstance(example, Trajectory)
        [values] = outputs
        old, returns = _like(values, example.old_values), _like(values, example.returns)
        plain = (values - returns) ** 2
        clipped = (values.clamp(old - self.clip, old + self.clip) - returns) ** 2 if self.clip else plain
        logged = {"value": values, "clipped": clipped > plain}
        return {"loss": torch.where(clipped > plain, clipped, plain).sum() / 2, **per_token(logged)}


@dataclass(frozen=True)
class OnlinePreferenceLoss:
    """A pair's loss at the sampling temperature, less a bonus for the chosen reply's mean entropy."""

    pair_loss: PreferenceLoss
    temperature: float
    entropy_weight: float

    needs_reference = False  # it comes with the pair, from a model that outlives the round

    @property
    def readout(self) -> Readout:
        return Readout(self.temperature, entropy="trained" if self.entropy_weight else "logged")

    def count(self, example: Example) -> int:
        return 1

    def __call__(self, example: Example, logprobs: Sequence[Tensor], entropies: Sequence[Tensor]) -> dict[str, Tensor]:
        terms = self.pair_loss(example, logprobs, entropies)
        terms["loss"] = terms["loss"] - self.entropy_weight * entropies[0].mean()
        terms |= per_token({"entropy": torch.cat(list(entropies))})
        if example.reference:
            terms[PER_TOKEN + "kl"] = torch.cat(list(logprobs)).double().sum() - sum(example.reference)
        return terms


def _like(tensor: Tensor, array: PerToken | None) -> Tensor:
    return torch.tensor(array, dtype=tensor.dtype, device=tensor.device)

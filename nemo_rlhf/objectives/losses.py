"""Losses of one example, from the log-probs of its completions' tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rlhf.records import Demonstration, Example, Readout


class LikelihoodLoss:
    """The mean negative log-likelihood of a batch's tokens. Of a conversation, the assistant's alone count."""

    needs_reference = False
    readout = Readout()

    def count(self, example: Example) -> int:
        if isinstance(example, Demonstration):
            return sum(int(learned.sum()) for learned in example.learned)
        return sum(map(len, example.completions))

    def __call__(self, example: Example, logprobs: Sequence[Tensor], _: object = ()) -> dict[str, Tensor]:
        if isinstance(example, Demonstration):
            logprobs = [own * own.new_tensor(learned) for own, learned in zip(logprobs, example.learned, strict=True)]
        return {"loss": -torch.cat(list(logprobs)).sum()}


class SequenceMeanLikelihoodLoss:
    """The mean over examples of each one's mean negative log-likelihood, so short and long ones weigh the same."""

    needs_reference = False
    readout = Readout()

    def count(self, example: Example) -> int:
        return 1

    def __call__(self, example: Example, logprobs: Sequence[Tensor], _: object = ()) -> dict[str, Tensor]:
        return {"loss": -torch.cat(list(logprobs)).mean()}


@dataclass(frozen=True)
class RankingLoss:
    """Bradley-Terry, on a reward model's last outputs. `centering` pulls them towards 0 (arXiv 2312.09244)."""

    centering: float = 0.0

    needs_reference = False
    readout = Readout()

    def count(self, example: Example) -> int:
        return 1

    def __call__(self, example: Example, outputs: Sequence[Tensor], _: object = ()) -> dict[str, Tensor]:
        chosen, rejected = (values[-1] for values in outputs)
        return {
            "loss": -logsigmoid(chosen - rejected) + self.centering * (chosen + rejected) ** 2,
            "accuracy": ((chosen - rejected).sign() + 1) / 2,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }


def bernoulli_kl(a: Tensor, b: Tensor) -> Tensor:
    """KL(Bernoulli(σ(a)) ‖ Bernoulli(σ(b)))."""
    return a.sigmoid() * (logsigmoid(a) - logsigmoid(b)) + (-a).sigmoid() * (logsigmoid(-a) - logsigmoid(-b))


# z is the chosen reply's log-ratio less the rejected one's, and g the scaled gap between their scores.
# DPO: arXiv 2305.18290. IPO: arXiv 2310.12036. RPO: arXiv 2406.11704.
PAIR_LOSSES: dict[str, Callable[[Tensor, float, Tensor], Tensor]] = {
    "dpo": lambda z, beta, g: -logsigmoid(beta * z),
    "scale": lambda z, beta, g: -logsigmoid(beta * z) * g.abs(),
    "ipo": lambda z, beta, g: (z - 1 / (2 * beta)) ** 2,
    "rpo_sq": lambda z, beta, g: (beta * z - g) ** 2,
    "rpo_bwd_kl": lambda z, beta, g: bernoulli_kl(g, beta * z),
    "rpo_fwd_kl": lambda z, beta, g: bernoulli_kl(beta * z, g),
}


@dataclass(frozen=True)
class PreferenceLoss:
    """The mean over a batch's pairs of one of `PAIR_LOSSES`."""

    loss: str
    beta: float
    sft_weight: float = 0.0
    average_log_probs: bool = False
    reward_scale: float = 1.0

    needs_reference = True
    readout = Readout()

    def count(self, example: Example) -> int:
        return 1

    def __call__(self, example: Example, logprobs: Sequence[Tensor], _: object = ()) -> dict[str, Tensor]:
        # Two long sums nearly cancel here, which takes more digits than fp32 has.
        policy = torch.stack([reply.double().sum() for reply in logprobs])
        h = policy - policy.new_tensor(example.reference or 0)
        if self.average_log_probs:
            h = h / h.new_tensor([len(reply) for reply in logprobs])
        z = h[0] - h[1]
        chosen_score, rejected_score = example.scores or (0.0, 0.0)
        g = z.new_tensor(self.reward_scale * (chosen_score - rejected_score))
        chosen_nll = -logprobs[0].mean()
        loss = "dpo" if example.is_judge_pair else self.loss  # the better judgment may give the lower score
        return {
            "loss": PAIR_LOSSES[loss](z, self.beta, g) + self.sft_weight * chosen_nll,
            "accuracy": (z.sign() + 1) / 2,
            "chosen_reward": self.beta * h[0],
            "rejected_reward": self.beta * h[1],
            "chosen_nll": chosen_nll,
        }

"""SFT and DPO: one round that trains on a file as it is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nemo_rlhf.algorithms.settings import LossName, PreferenceSettings, at_iteration
from nemo_rlhf.objectives.losses import PreferenceLoss
from nemo_rlhf.protocols import Loss
from nemo_rlhf.records import Example, Prompt, Sample, Selection


@dataclass(frozen=True)
class OfflineRound:
    examples: Sequence[Example]
    loss: Loss
    prompts: Sequence[Prompt] = ()

    def collect(self, prompt_indices: range) -> list[Sample]:
        return []

    def select(self, samples: Iterable[Sample]) -> Selection:
        return Selection(self.examples, summary=f"{len(self.examples)} examples")


def preference_loss(settings: PreferenceSettings, iteration: int = 1) -> PreferenceLoss:
    loss: LossName = at_iteration(settings.loss, iteration)
    return PreferenceLoss(
        loss=loss,
        beta=at_iteration(settings.beta, iteration),
        sft_weight=at_iteration(settings.sft_weight, iteration),
        average_log_probs=at_iteration(settings.average_log_probs, iteration),
        reward_scale=at_iteration(settings.reward_scale, iteration) if loss.startswith("rpo") else 1.0,
    )

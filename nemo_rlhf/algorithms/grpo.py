"""Group Relative Policy Optimization (Shao et al., arXiv 2402.03300).

A reply's advantage is its reward against those of the other replies to its prompt, so no critic is needed.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_rlhf.algorithms.online import Group, rewards_of
from nemo_rlhf.algorithms.online_settings import GrpoSettings
from nemo_rlhf.algorithms.policy_gradient import PolicyGradientRound
from nemo_rlhf.objectives.advantages import group_advantages, is_tied
from nemo_rlhf.protocols import Loss
from nemo_rlhf.records import Example


class GrpoRound(PolicyGradientRound[GrpoSettings]):
    @property
    def loss(self) -> Loss:
        return self.policy_loss(kl_weight=self.settings.beta)

    def examples(self, groups: Sequence[Group]) -> list[tuple[int, Example]]:
        if self.settings.drop_tied_groups:
            groups = [group for group in groups if not is_tied(rewards_of(group))]
        samples = [sample for group in groups for sample in group]
        advantages = [one for group in groups for one in group_advantages(rewards_of(group), self.settings.advantage)]
        return [
            (sample.prompt_index, replace(trajectory, advantages=np.full(len(sample.reply.tokens), advantage)))
            for sample, trajectory, advantage in zip(samples, self.trajectories(samples), advantages, strict=True)
        ]

"""Proximal Policy Optimization (Schulman et al., arXiv 1707.06347), as in InstructGPT (arXiv 2203.02155).

A critic learns what reward to expect before each token, and an advantage is how much better things went.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_rlhf.algorithms.online import Group, rewards_of
from nemo_rlhf.algorithms.online_settings import PpoSettings
from nemo_rlhf.algorithms.policy_gradient import PolicyGradientRound
from nemo_rlhf.objectives.advantages import generalised_advantages, whiten
from nemo_rlhf.protocols import Loss
from nemo_rlhf.records import Example


class PpoRound(PolicyGradientRound[PpoSettings]):
    @property
    def loss(self) -> Loss:
        return self.policy_loss(kl_weight=self.settings.beta if self.settings.kl_in == "loss" else 0)

    def examples(self, groups: Sequence[Group]) -> list[tuple[int, Example]]:
        assert self.models.critic
        settings, samples = self.settings, [sample for group in groups for sample in group]
        kl_in_reward = settings.has_reference and settings.kl_in == "reward"
        trajectories = self.trajectories(samples, need_old_logprobs=kl_in_reward)
        values = [one for [one] in self.read(self.models.critic, trajectories)]

        advantages = []
        for trajectory, reward, value in zip(trajectories, rewards_of(samples), values, strict=True):
            rewards = np.zeros_like(value)
            rewards[-1] = reward
            if kl_in_reward:
                assert trajectory.old_logprobs is not None and trajectory.reference_logprobs is not None
                rewards -= settings.beta * (trajectory.old_logprobs - trajectory.reference_logprobs)
            advantages.append(generalised_advantages(rewards, value, settings.gamma, settings.lam))

        scaled = whiten(advantages) if settings.whiten else advantages
        return [
            (sample.prompt_index, replace(trajectory, advantages=used, old_values=value, returns=advantage + value))
            for sample, trajectory, used, advantage, value in zip(
                samples, trajectories, scaled, advantages, values, strict=True
            )
        ]

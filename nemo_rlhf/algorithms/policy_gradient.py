"""What GRPO and PPO share: each reply is a trajectory under the clipped surrogate loss."""

from collections.abc import Sequence
from dataclasses import replace

from nemo_rlhf.algorithms.online import OnlineRound, steps_in
from nemo_rlhf.algorithms.online_settings import PolicyGradientSettings
from nemo_rlhf.objectives.online_losses import PolicyLoss
from nemo_rlhf.records import Sample, Trajectory


class PolicyGradientRound[Settings: PolicyGradientSettings](OnlineRound[Settings]):
    def policy_loss(self, kl_weight: float) -> PolicyLoss:
        return PolicyLoss(
            temperature=self.sampling.temperature,
            clip_low=self.settings.clip_low,
            clip_high=self.settings.clip_high,
            ratio=self.settings.ratio,
            kl_weight=kl_weight,
            entropy_weight=self.settings.entropy_weight,
            importance_cap=self.settings.importance_cap,
            averaging=self.settings.averaging,
            max_new_tokens=self.sampling.max_new_tokens,
        )

    def trajectories(self, samples: Sequence[Sample], need_old_logprobs: bool = False) -> list[Trajectory]:
        """Without advantages as yet. In a round of one step, that step's own log-probs are the old ones."""
        found = [
            Trajectory(self.prompts[one.prompt_index].tokens, (one.reply.tokens,), engine_logprobs=one.reply.logprobs)
            for one in samples
        ]
        if need_old_logprobs or steps_in(self.turn, self.settings) > 1:
            old = self.read(self.models.actor, found)
            found = [replace(one, old_logprobs=logprobs) for one, [logprobs] in zip(found, old, strict=True)]
        if self.models.reference:
            held = self.read(self.models.reference, found)
            found = [replace(one, reference_logprobs=logprobs) for one, [logprobs] in zip(found, held, strict=True)]
        return found

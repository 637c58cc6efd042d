"""Direct Language Model Alignment from Online AI Feedback (Guo et al., arXiv 2402.04792).

DPO on the best and the worst of the replies that the policy has just written.
"""

from collections.abc import Sequence
from dataclasses import replace

from nemo_rlhf.algorithms.offline import preference_loss
from nemo_rlhf.algorithms.online import Group, OnlineRound, rewards_of
from nemo_rlhf.algorithms.online_settings import OnlineDpoSettings
from nemo_rlhf.objectives.online_losses import OnlinePreferenceLoss
from nemo_rlhf.objectives.pairing import Candidate, choose_pair
from nemo_rlhf.protocols import Loss
from nemo_rlhf.records import Example


class OnlineDpoRound(OnlineRound[OnlineDpoSettings]):
    @property
    def loss(self) -> Loss:
        pair_loss = preference_loss(self.settings, self.turn.epoch)
        return OnlinePreferenceLoss(pair_loss, self.sampling.temperature, self.settings.entropy_weight)

    def examples(self, groups: Sequence[Group]) -> list[tuple[int, Example]]:
        pairs: dict[int, Example] = {}
        for group in groups:
            place, rewards = group[0].prompt_index, rewards_of(group)
            pair = choose_pair([Candidate(reward, 0, 0) for reward in rewards], 0, self.settings.min_margin)
            if not isinstance(pair, str):
                replies = tuple(group[n].reply.tokens for n in pair)
                pairs[place] = Example(self.prompts[place].tokens, replies, tuple(rewards[n] for n in pair))
        if self.models.reference:
            logprobs = self.read(self.models.reference, list(pairs.values()))
            for place, replies_logprobs in zip(pairs, logprobs, strict=True):
                pairs[place] = replace(pairs[place], reference=tuple(reply.sum() for reply in replies_logprobs))
        return list(pairs.items())

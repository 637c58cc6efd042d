"""The plans of SFT, DPO and reward models."""

from collections.abc import Callable, Sequence
from functools import partial

from nemo_rlhf.algorithms.offline import OfflineRound, preference_loss
from nemo_rlhf.cli.plans import LoadActor, Planner, Run, held_out_rows, schedule
from nemo_rlhf.cli.train_schemas import DpoConfig, RewardModelConfig, SftConfig, TrainConfig
from nemo_rlhf.data.rows import Row, read_rows
from nemo_rlhf.evaluation.validation import held_out_loss
from nemo_rlhf.objectives.losses import LikelihoodLoss, RankingLoss
from nemo_rlhf.protocols import Actor, Loss
from nemo_rlhf.records import Example
from nemo_rlhf.training.plan import Plan, Stage
from nemo_rlhf.training.reference import compute_sequence_logprobs, with_reference


def sft(config: SftConfig, run: Run) -> Planner:
    return _supervised(config, run.session.datasets.demonstrations, LikelihoodLoss())


def reward_model(config: RewardModelConfig, run: Run) -> Planner:
    return _supervised(config, run.session.datasets.dialogue_pairs, RankingLoss(config.algorithm.centering))


def _supervised(config: TrainConfig, convert: Callable[[Sequence[Row]], Sequence[Example]], loss: Loss) -> Planner:
    examples, held_out = (
        convert(read_rows(config.data.train, config.data)),
        convert(held_out_rows(config.data.validation, config)),
    )
    stages = [Stage(1, [partial(OfflineRound, examples, loss)], schedule(config, 1))]
    return lambda actor, _: Plan(stages, [partial(held_out_loss, actor, held_out, loss)] if held_out else [])


def dpo(config: DpoConfig, run: Run) -> Planner:
    pairs = partial(run.session.datasets.pairs, need_scores=config.algorithm.needs_scores)
    examples, held_out = (
        pairs(read_rows(config.data.train, config.data)),
        pairs(held_out_rows(config.data.validation, config)),
    )
    loss = preference_loss(config.algorithm)
    stages = [Stage(1, [partial(OfflineRound, examples, loss)], schedule(config, 1), reference_is_initial_model=True)]

    def plan(actor: Actor, _: LoadActor) -> Plan:
        if not held_out:
            return Plan(stages)
        # No checkpoint has been loaded yet, so the actor is the initial model in a resumed run too.
        scored = with_reference(held_out, compute_sequence_logprobs(actor, held_out))
        return Plan(stages, [partial(held_out_loss, actor, scored, loss)])

    return plan

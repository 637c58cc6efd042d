"""The plans of online DPO, GRPO and PPO."""

from collections.abc import Sequence
from functools import partial

from nemo_rlhf.algorithms.online import Models, OnlineRound, steps_in, turns
from nemo_rlhf.cli.judge_plan import plan_judge_check
from nemo_rlhf.cli.online_schemas import OnlineConfig, PpoConfig
from nemo_rlhf.cli.plans import LoadActor, Planner, Run, held_out_rows, schedule
from nemo_rlhf.cli.response_pool import ResponsePool
from nemo_rlhf.cli.session import prompts_per_chunk
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.validation import held_out_rewards
from nemo_rlhf.model_files import resolve_revision
from nemo_rlhf.objectives.online_losses import ValueLoss
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.protocols import Actor
from nemo_rlhf.records import Prompt
from nemo_rlhf.training.plan import Companion, Plan, Stage
from nemo_rlhf.training.reference import WithoutAdapter


def online(method: type[OnlineRound], config: OnlineConfig, run: Run) -> Planner:
    session, generation, settings = run.session, config.generation, config.algorithm
    rollout, validation = run.rollout(), config.validation.sampling(generation)
    prompts = session.datasets.prompts(read_rows(config.data.train, config.data), generation.max_new_tokens)
    held_out = {
        name: session.datasets.prompts(held_out_rows(source, config), validation.max_new_tokens)
        for name, source in config.data.validation_sets.items()
    }
    all_held_out = [prompt for own in held_out.values() for prompt in own]
    _check_for_rivals(config, prompts, all_held_out)
    builder = run.reward_builder(config, prompts + all_held_out, rollout)
    rewards, watched = (
        builder.weighted(config.rewards, prompts),
        builder.weighted(config.validation.rewards, all_held_out),
    )
    critic_source = _critic_source(config, run) if isinstance(config, PpoConfig) else None

    order, chunk = schedule(config, 1), prompts_per_chunk(generation, session.world)
    all_turns = turns([order.epoch(epoch, len(prompts)) for epoch in range(order.epochs)], settings)
    at_once = session.prompts_to_answer_at_once(generation, 1)
    measure = partial(held_out_rewards, rollout, validation, rewards, watched, config.trainer.seed, at_once)
    pool = ResponsePool(run, rollout, generation, prompts, config.trainer.seed, chunk)
    check_judge = plan_judge_check(config, config.rewards, builder.one, pool)

    def plan(actor: Actor, load: LoadActor) -> Plan:
        models = Models(actor)
        companions: dict[str, Companion] = {}
        if config.copies_reference:
            models = models._replace(reference=(reference := load(session.source, None)))
            companions |= {"reference": Companion(reference)} if settings.reference_interval else {}
        elif settings.has_reference:
            models = models._replace(reference=WithoutAdapter(actor))
        if critic_source and isinstance(config, PpoConfig):
            models = models._replace(critic=(critic := load(critic_source, config.optim)))
            companions["critic"] = Companion(
                critic, ValueLoss(config.algorithm.value_clip), config.critic.lr / config.optim.lr
            )
        round_ = partial(
            method,
            all_prompts=prompts,
            sampler=rollout,
            sampling=generation,
            num_responses=generation.num_responses,
            rewards=rewards,
            models=models,
            settings=settings,
            seed=config.trainer.seed,
            stopwatch=run.stopwatch,
        )
        steps = sum(steps_in(turn, settings) for turn in all_turns)
        stage = Stage(1, [partial(round_, turn=turn) for turn in all_turns], order, steps)
        measures = [partial(measure, name, own) for name, own in held_out.items()]
        rollouts_interval = config.exp_manager.rollouts_interval
        return Plan([stage], measures, rollout, chunk, companions, rollouts_interval, check_judge=check_judge)

    return plan


def _check_for_rivals(config: OnlineConfig, prompts: Sequence[Prompt], held_out: Sequence[Prompt]) -> None:
    """A pairwise judge compares a lone reply with its row's own."""
    lone = {"data.train": prompts if config.generation.num_responses == 1 else [], "data.validation": held_out}
    for name, rows in lone.items() if "pairwise_judge" in config.reward_names else []:
        if rows and all(prompt.given_reply is None for prompt in rows):
            raise UserError(
                f"Each prompt of {name} gets one reply, so pairwise_judge needs its rows to give another, as "
                "`completion`. `nemo-rlhf generate` writes such rows."
            )


def _critic_source(config: PpoConfig, run: Run) -> Pretrained:
    policy = run.session.source
    path = config.critic.path or policy.path
    revision = policy.revision
    if config.critic.path:
        revision = run.session.world.once(partial(resolve_revision, path, "critic.path"))
    critic = Pretrained(path, "critic.path", scalar_head=True, revision=revision, dtype=run.session.dtype)
    if critic.tokenizer.get_vocab() != policy.tokenizer.get_vocab() or (
        critic.config.vocab_size < policy.config.vocab_size
    ):
        raise UserError(f"critic.path={critic.path} reads the policy's tokens, so it must have the same vocabulary.")
    if config.model.expert_ranks(critic.config) != config.model.expert_ranks(policy.config):
        raise UserError(f"critic.path={critic.path} shares the policy's layout, in which both or neither have experts.")
    config.model.check_layout(critic.config, run.session.world.size)
    if config.critic.path:
        run.fingerprints["critic.path"] = run.session.world.once(critic.fingerprint)
    return critic

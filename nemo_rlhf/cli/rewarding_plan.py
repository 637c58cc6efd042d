"""The plans of Self-Rewarding and Meta-Rewarding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from nemo_rlhf.algorithms.meta_rewarding import MetaRewardingIteration
from nemo_rlhf.algorithms.offline import OfflineRound
from nemo_rlhf.algorithms.self_rewarding import SelfRewardingIteration
from nemo_rlhf.algorithms.settings import all_values, at_iteration
from nemo_rlhf.cli.iteration_prompts import IterationPrompts
from nemo_rlhf.cli.judge_plan import plan_calibration, plan_judge_check
from nemo_rlhf.cli.plans import LoadActor, Planner, Run, held_out_rows, schedule
from nemo_rlhf.cli.response_pool import ResponsePool
from nemo_rlhf.cli.rewards import judge_part
from nemo_rlhf.cli.session import prompts_per_chunk
from nemo_rlhf.cli.train_schemas import MetaRewardingConfig, SelfRewardingConfig
from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.engines.rollout import Rollout
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.validation import Measure, held_out_loss, judge_accuracy, reply_quality
from nemo_rlhf.objectives.losses import LikelihoodLoss
from nemo_rlhf.protocols import Actor, Reward, Round
from nemo_rlhf.records import Measurement, Prompt, Ranking
from nemo_rlhf.rewards.functions import FunctionReward, VerifierFirst
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.meta_judge import MetaJudge
from nemo_rlhf.training.judge_gate import read_judge_noise
from nemo_rlhf.training.plan import Plan, Stage


def rewarding(config: SelfRewardingConfig, run: Run) -> Planner:
    session, generation, datasets = run.session, config.generation, run.session.datasets
    rollout, held_out, reserve = run.rollout(), held_out_rows(config.data.validation, config), generation.max_new_tokens
    builder = run.reward_builder(config, [], rollout)
    judge = Judge(config.judge, builder.judging_model("judge"))
    session.templates["judge"] = judge.template.source
    meta_overhead, with_judge_pairs = _judge_training(config, run, judge, session.chat_model(rollout))
    overhead = judge.overhead if "judge" in config.reward_names and not config.judge.model else 0

    prompts = IterationPrompts(config, run, rollout, reserve + max(overhead, meta_overhead))
    held_out_prompts = datasets.prompts(held_out, reserve + overhead)
    references = datasets.demonstrations([row for row in held_out if row.replies])
    if config.trainer.select_by == "val/nll" and not references:
        raise UserError(f"trainer.select_by=val/nll needs reference replies, and {config.data.validation} has none.")

    builder.prompts = prompts.from_file + held_out_prompts
    scorer: Reward = judge
    verifier = None
    if config.validation.reward:
        builder.check_rows(config.validation.reward, held_out_prompts)
    if config.judge.verifier:
        builder.check_rows(config.judge.verifier, builder.prompts)
        verifier = FunctionReward(config.judge.verifier, builder.prompts, session.world.spread, run.progress)
        scorer = VerifierFirst(verifier, judge, config.judge.min_score, config.judge.max_score)
    rewards = builder.weighted(config.rewards, prompts.from_file, {"judge": judge_part(judge)._replace(reward=scorer)})
    if config.rewards != ("judge",):
        scorer = rewards

    def iteration(number: int) -> Round:
        return with_judge_pairs(
            SelfRewardingIteration(
                number=number,
                prompts=prompts(number),
                generate=partial(rollout.generate, sampling=generation),
                num_responses=generation.num_responses,
                judge=scorer,
                settings=config.algorithm,
                seed=config.trainer.seed,
                stopwatch=run.stopwatch,
                reward_metrics=rewards.metrics,
                judge_noise=session.world.once(partial(read_judge_noise, run.folder, number)),
            )
        )

    stages = [] if run.branch else [_seed_stage(config, run)]
    for number in range((config.branch.iteration or 0) + 1, config.trainer.max_iterations + 1):
        stages.append(Stage(number, [partial(iteration, number)], schedule(config, number)))
    rankings = datasets.rankings(held_out_rows(config.data.judge_validation, config))
    measures = list(_sampled_measures(config, run, rollout, judge, scorer, held_out_prompts, rankings))

    chunk_size = prompts_per_chunk(generation, session.world)
    check_prompts = prompts.from_file
    if config.writer.count and config.judge.min_accuracy != 0:  # the file holds the writer's examples
        check_prompts = datasets.prompts(read_rows(config.data.train, config.data), reserve + overhead)
    pool = ResponsePool(run, rollout, generation, check_prompts, config.trainer.seed, chunk_size)
    check_judge = plan_judge_check(
        config, config.rewards, lambda name: judge if name == "judge" else builder.one(name), pool, rankings, verifier
    )
    calibration = plan_calibration(config, pool)

    def plan(actor: Actor, _: LoadActor) -> Plan:
        if references:
            likelihood = partial(held_out_loss, actor, references, LikelihoodLoss())
            measures.append(lambda: Measurement({"nll": likelihood().metrics["loss"]}))
        return Plan(stages, measures, rollout, chunk_size, check_judge=check_judge, calibration=calibration)

    return plan


def _judge_training(
    config: SelfRewardingConfig, run: Run, judge: Judge, policy: ChatModel
) -> tuple[int, Callable[[SelfRewardingIteration], Round]]:
    """The tokens that meta-judging needs beside a prompt and its reply, and what adds it to an iteration."""
    if not isinstance(config, MetaRewardingConfig) or not any(all_values(config.algorithm.judge_pair_share)):
        return 0, lambda iteration: iteration
    meta_judge, settings = MetaJudge(config.meta_judge, judge, policy), config.algorithm
    run.session.templates["meta_judge"] = meta_judge.template.source
    if (branch := run.branch) and branch.reuses_samples:
        lender, number = branch.lender, branch.iteration + 1
        theirs = lender.description().get("algorithm", {}).get("judge_pair_share", 0)
        if at_iteration(settings.judge_pair_share, number) and not at_iteration(theirs, number):
            raise UserError(f"{lender.path} ran no meta-judge on the samples that branch.reuse_samples takes.")

    def with_judge_pairs(iteration: SelfRewardingIteration) -> Round:
        if at_iteration(settings.judge_pair_share, iteration.number):
            return MetaRewardingIteration(iteration, meta_judge, settings)
        return iteration

    return meta_judge.overhead, with_judge_pairs


def _seed_stage(config: SelfRewardingConfig, run: Run) -> Stage:
    """The rows get no `data.system`, since the judge's prompts among them must stay as the judge will see them."""
    if not config.data.seed:
        return Stage(0, [], schedule(config, 0))  # only calibration may train in it
    rows = read_rows(config.data.seed, replace(config.data, system=None), needs_columns=False)
    own, examples = config.seed_stage, run.session.datasets.demonstrations(rows)
    steps = replace(
        schedule(config, 0),
        epochs=own.max_epochs,
        batch_size=own.global_batch_size,
        peak_lr=own.lr,
        shuffle=own.shuffle,
    )
    return Stage(0, [partial(OfflineRound, examples, LikelihoodLoss())], steps)


def _sampled_measures(
    config: SelfRewardingConfig,
    run: Run,
    rollout: Rollout,
    judge: Judge,
    scorer: Reward,
    prompts: Sequence[Prompt],
    rankings: Sequence[Ranking],
) -> Iterator[Measure]:
    session, generation, seed = run.session, config.generation, config.trainer.seed
    chunk = prompts_per_chunk(generation, session.world)
    if prompts:
        rewards = {"score": scorer}
        if config.validation.reward:
            rewards["reward"] = FunctionReward(config.validation.reward, prompts, session.world.spread, run.progress)
        yield partial(reply_quality, rollout, generation, prompts, rewards, seed, chunk * generation.num_responses)
    if rankings:
        yield partial(judge_accuracy, rollout, judge, rankings, seed, chunk)

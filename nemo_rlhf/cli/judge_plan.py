"""Plans the check of a run's judges, and the calibration of the policy's own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from nemo_rlhf.algorithms.offline import OfflineRound
from nemo_rlhf.cli.judge_checks import JudgeCheck
from nemo_rlhf.cli.plans import schedule
from nemo_rlhf.cli.response_pool import HELD_OUT_COUNT, ResponsePool
from nemo_rlhf.cli.train_schemas import SelfRewardingConfig, TrainConfig
from nemo_rlhf.objectives.losses import SequenceMeanLikelihoodLoss
from nemo_rlhf.protocols import Reward
from nemo_rlhf.records import Prompt, Ranking
from nemo_rlhf.rewards.names import JUDGES, parse_entry
from nemo_rlhf.rewards.settings import ReferenceJudgeSettings
from nemo_rlhf.synthesis.calibration_examples import BATCH_SIZE, build_calibration_examples
from nemo_rlhf.training.plan import Calibration, JudgeCheckResult

# Adam's best rate falls with the width. This is 1e-4 at SmolLM2-135M's, where it was measured.
LR_TIMES_HIDDEN_SIZE = 0.06
LORA_LR_FACTOR = 5
WARMUP_STEPS = 3


def plan_judge_check(
    config: TrainConfig,
    reward_entries: Sequence[str],
    get_judge: Callable[[str], Reward],
    pool: ResponsePool,
    labelled: Sequence[Ranking] = (),
    verifier: Reward | None = None,
) -> Callable[[int], JudgeCheckResult] | None:
    """Check each judge among the rewards. `labelled` and `verifier` belong to the one named `judge`."""
    weighted_checks = {}
    for entry in map(parse_entry, reward_entries):
        settings = getattr(config, entry.name) if entry.name in JUDGES else None
        if settings is None or settings.min_accuracy == 0:
            continue
        check = JudgeCheck(
            group=entry.name,
            judge=get_judge(entry.name),
            settings=settings,
            min_accuracy=settings.min_accuracy,
            pool=pool,
            get_pairs=None if settings.template else pool.get_held_out_pairs,
            advice=_list_remedies(config, entry.name),
        )
        if isinstance(settings, ReferenceJudgeSettings):
            get_pairs = None if settings.template else lambda _, column=settings.column: _swap_references(pool, column)
            check = replace(check, get_pairs=get_pairs, required_column=settings.column)
        elif entry.name == "judge" and labelled:
            check = replace(check, get_pairs=lambda _: labelled, pair_kind="labelled")
        elif entry.name == "judge":
            check = replace(check, verifier=verifier)
        weighted_checks[check] = entry.weight
    return partial(_run_checks, weighted_checks) if weighted_checks else None


def plan_calibration(config: SelfRewardingConfig, pool: ResponsePool) -> Calibration | None:
    if not config.can_calibrate_judge:
        return None
    session = pool.run.session

    def build_round(has_begun: bool) -> OfflineRound:
        pairs, rehearsals = pool.get_calibration_data(config.calibration.num_prompts, has_begun)
        examples = build_calibration_examples(pairs, rehearsals, config.judge, session.chat)
        return OfflineRound(examples, SequenceMeanLikelihoodLoss())

    default_lr = LR_TIMES_HIDDEN_SIZE / session.source.config.hidden_size
    if config.model.lora_rank:
        default_lr *= LORA_LR_FACTOR
    calibration_schedule = replace(
        schedule(config, 0),
        epochs=1,
        batch_size=BATCH_SIZE,
        peak_lr=config.calibration.lr or default_lr,
        decay="cosine",
        min_lr_ratio=0.3,
        warmup_steps=WARMUP_STEPS,
        shuffle=False,
    )
    return Calibration(build_round, calibration_schedule, config.judge.calibration)


def _run_checks(weighted_checks: Mapping[JudgeCheck, float], step: int) -> JudgeCheckResult:
    results = [check(step) for check in weighted_checks]
    noises = [
        weight * result.noise
        for weight, result in zip(weighted_checks.values(), results, strict=True)
        if result.noise is not None
    ]
    return JudgeCheckResult(
        passed=all(result.passed for result in results),
        noise=math.hypot(*noises) if len(noises) == len(results) else None,
        summary="\n".join(result.summary for result in results),
        metrics={name: value for result in results for name, value in result.metrics.items()},
        advice="\n".join(result.advice for result in results if not result.passed),
        rows=[row for result in results for row in result.rows],
    )


def _swap_references(pool: ResponsePool, column: str) -> list[Ranking]:
    """Pair each row's reference answer, given as the response, with another row's different one."""
    prompts: list[Prompt] = pool.get_prompts_with(column)
    rankings = [
        Ranking(prompt, (str(prompt.columns[column]), str(other.columns[column])))
        for prompt, other in pairwise([*prompts, *prompts[:1]])
        if prompt.columns[column] != other.columns[column]
    ]
    return rankings[:HELD_OUT_COUNT]


def _list_remedies(config: TrainConfig, group: str) -> list[str]:
    settings = getattr(config, group)
    remedies = [f"A more capable judge: another model.path, {group}.model or {group}.server."]
    if settings.template:
        remedies.append(f"A {group}.template that asks for `{settings.cue.rstrip()}` and then an answer in range.")
    if group != "judge":
        return remedies
    if not isinstance(config, SelfRewardingConfig):
        return [*remedies, "A calibrated judge as judge.model: iteration_0/model of a `train self_rewarding` run."]
    if not settings.model:
        remedies.append("Judging examples in data.seed; `nemo-rlhf make-eft` writes them from ranked responses.")
    if config.can_calibrate_judge and config.judge.calibration == "never":
        remedies.append("judge.calibration=auto, which trains the judge without labels.")
    elif config.can_calibrate_judge:
        remedies.append("A new run with more calibration: raise calibration.num_prompts or change calibration.lr.")
    if config.data.judge_validation:
        remedies.append("More prompts in data.judge_validation, if the accuracy's interval is wide.")
    return remedies

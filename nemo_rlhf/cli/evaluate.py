"""`nemo-rlhf evaluate judge` and `evaluate reward`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nemo_rlhf.cli.output import as_fields, table, writable, write_json
from nemo_rlhf.cli.rewards import RewardBuilder
from nemo_rlhf.cli.session import Session, prompts_per_chunk
from nemo_rlhf.cli.tool_schemas import EvaluateConfig, EvaluateJudgeConfig, EvaluateRewardConfig
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.engines.memory import DeviceMemory
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.agreement import agreement, credits, score_rankings
from nemo_rlhf.evaluation.intervals import Estimate, by_prompt, mean
from nemo_rlhf.evaluation.validation import describe_sampling, get_sampling_fields, reply_quality
from nemo_rlhf.records import conversation_key
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.names import parse_entry
from nemo_rlhf.world import World

INTERVALS = "In brackets: 95% intervals, from resampling the prompts."


def publisher(config: EvaluateConfig, world: World) -> Callable[[str, dict[str, Any]], None]:
    """What prints a result and saves it, once `output` is known to be writable."""
    output = writable("output", config.output, config.overwrite) if config.output else None

    def publish(text: str, result: dict[str, Any]) -> None:
        if world.is_main:
            if output:
                write_json(output, result)
            print(f"{text}\n{INTERVALS}")

    return publish


def evaluate_judge(config: EvaluateJudgeConfig, world: World) -> None:
    publish, rows = publisher(config, world), read_rows(config.data.path, config.data)
    session = Session(config.model, config.trainer, world)
    rankings, model = session.datasets.rankings(rows), session.load(config.generation)
    chunk = prompts_per_chunk(config.generation, world)
    judged = score_rankings(model.sampler, Judge(config.judge, model), rankings, config.trainer.seed, chunk)
    scores = [[score.value for score in group] for group in judged]
    figures, pairs = agreement(rankings, scores), sum(len(credits(values)) for values in scores)
    lines = [
        (name.replace("_", " "), format(estimate, ".3f" if name in ("spearman", "kendall") else ".1%"))
        for name, estimate in figures.items()
    ]
    prompts = len({conversation_key(ranking.prompt.conversation) for ranking in rankings})
    result = as_fields(figures) | {"prompts": prompts, "pairs": pairs, "scores": scores}
    publish(f"{pairs} pairs of replies to {prompts} prompts\n{table(lines)}", result)


def evaluate_reward(config: EvaluateRewardConfig, world: World) -> None:
    publish, rows = publisher(config, world), read_rows(config.data.path, config.data)
    session, settings = Session(config.model, config.trainer, world), config.generation
    prompts = session.datasets.prompts(rows, settings.max_new_tokens)
    model = session.load(settings)
    builder = RewardBuilder(config, prompts, lambda: model, settings, config.trainer, DeviceMemory(world), world)
    rewards = {"reward": builder.weighted(config.rewards)}
    asked = [prompt for prompt in prompts for _ in range(settings.num_responses)]
    chunk = session.prompts_to_answer_at_once(settings, 1)
    replies = reply_quality(model.sampler, settings, asked, rewards, config.trainer.seed, chunk).rows["replies"]

    entries = list(map(parse_entry, config.rewards))
    parts = {}
    lines = []
    for entry in entries:
        if (estimate := _estimate_mean(replies, f"rewards/{entry.label}")) is None:
            raise UserError(f"{entry.name} gave None for every reply.")
        parts[entry.label] = estimate
        lines.append(_format_reward(entry.label, estimate, [reply[f"rewards/{entry.label}"] for reply in replies]))
    total = _estimate_mean(replies, "reward")
    if total is None:
        raise UserError("No response has a score from every reward that applies to it. Evaluate each reward alone.")
    if len(entries) > 1 or entries[0].weight != 1:
        formula = " + ".join(f"{entry.weight:g}*{entry.label}" for entry in entries)
        lines.append(_format_reward(f"reward = {formula}", total, [reply["reward"] for reply in replies]))
    length = _estimate_mean(replies, "length")
    assert length
    truncated_count = sum(reply["finish_reason"] == "length" for reply in replies)
    lines.append(("length", "tokens", f"{length:.4g}", f"{truncated_count} truncated" if truncated_count else ""))

    result = as_fields({"reward": total, "length": length})
    result |= {"rewards": as_fields(parts), "sampling": get_sampling_fields(settings)}
    result |= {"prompts": len(prompts), "replies": replies}
    heading = f"{len(replies)} replies to {len(prompts)} prompts, sampled with {describe_sampling(settings)}"
    publish(f"{heading}\n{table(lines)}", result)


def _estimate_mean(rows: Sequence[Mapping[str, Any]], field: str) -> Estimate | None:
    return mean(by_prompt((conversation_key(row["prompt"]), row[field]) for row in rows))


def _format_reward(title: str, estimate: Estimate, values: list[float | None]) -> tuple[str, str, str, str]:
    missing = f"{values.count(None)} without a score" if None in values else ""
    if set(values) <= {0, 1, None}:
        return title, "pass rate", f"{estimate:.1%}", missing
    return title, "mean", f"{estimate:.4g}", missing

"""Measures of the model on held-out rows. Each uses the same seeds every time, so that its values compare."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from statistics import fmean
from typing import Any

from nemo_rlhf.evaluation.agreement import credits, score_rankings
from nemo_rlhf.progress import chunks
from nemo_rlhf.protocols import Loss, Policy, Reward, Sampler
from nemo_rlhf.records import (
    Completion,
    Example,
    Measurement,
    Prompt,
    Ranking,
    Request,
    Sampling,
    Score,
    get_template_fields,
)
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.terms import mean_terms

log = logging.getLogger(__name__)

Measure = Callable[[], Measurement]

# The other fields of a validated reply are numbers.
REPLY_FIELDS = ("prompt", "tools", "chat_template_kwargs", "completion", "finish_reason", "extras")


def get_sampling_fields(sampling: Sampling) -> dict[str, Any]:
    return {field.name: getattr(sampling, field.name) for field in fields(Sampling)}


def describe_sampling(sampling: Sampling) -> str:
    """List the limit, the temperature and top-p, and each other sampling setting that is in effect."""
    defaults = get_sampling_fields(Sampling())
    return ", ".join(
        f"{name}={value}"
        for name, value in get_sampling_fields(sampling).items()
        if name in ("max_new_tokens", "temperature", "top_p") or value != defaults[name]
    )


def held_out_loss(policy: Policy, examples: Sequence[Example], loss: Loss) -> Measurement:
    totals: Counter[str] = Counter()
    for example, logprobs in zip(examples, policy.logprobs(examples), strict=True):
        totals.update({name: value.item() for name, value in loss(example, logprobs, ()).items()})
    return Measurement(mean_terms(totals, sum(map(loss.count, examples))))


def reply_quality(
    sampler: Sampler,
    sampling: Sampling,
    prompts: Sequence[Prompt],
    rewards: Mapping[str, Reward],
    seed: int,
    chunk: int,
) -> Measurement:
    """The mean of each reward, and of the length, over one reply to each prompt. Cut-off replies count too."""
    log.info("Sampling %d responses to score, with %s.", len(prompts), describe_sampling(sampling))
    rows: list[dict[str, Any]] = []
    for indices in chunks("answering", len(prompts), chunk, "reply"):
        sampler.clear_cache()
        asked = [prompts[index] for index in indices]
        seeds = [derive_seed(seed, "validation", index) for index in indices]
        replies = sampler.generate([Request(p.tokens, s) for p, s in zip(asked, seeds, strict=True)], sampling)
        scores = {name: reward(asked, replies, seeds) for name, reward in rewards.items()}
        for index, (prompt, response) in enumerate(zip(asked, replies, strict=True)):
            rows.append(_build_row(prompt, response, {name: scores[name][index] for name in rewards}))
    names = dict.fromkeys(name for row in rows for name in row if name not in REPLY_FIELDS)
    observed = {name: [row[name] for row in rows if row.get(name) is not None] for name in names}
    return Measurement({name: fmean(values) for name, values in observed.items() if values}, {"replies": rows})


def _build_row(prompt: Prompt, response: Completion, scores: Mapping[str, Score]) -> dict[str, Any]:
    row = {"prompt": prompt.conversation, **get_template_fields(prompt.columns)}
    row |= {"completion": response.text, "finish_reason": response.finish_reason}
    for name, score in scores.items():
        row[name] = score.value
        row |= {f"rewards/{part}": value for part, value in score.parts.items()}
        row |= {f"logged/{key}": value for key, value in score.logged_metrics.items()}
        if score.extras:
            row["extras"] = {**row.get("extras", {}), **score.extras}
    return row | {"length": len(response.tokens)}


def held_out_rewards(
    sampler: Sampler,
    sampling: Sampling,
    trained_on: Reward,
    watched: Reward,
    seed: int,
    chunk: int,
    set_name: str,
    prompts: Sequence[Prompt],
) -> Measurement:
    """`reward` is the sum of those that train. Each of them, and each that is only watched, has its own mean too."""

    def both(prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        scores = zip(trained_on(prompts, replies, seeds), watched(prompts, replies, seeds), strict=True)
        return [
            replace(
                score,
                parts={**other.parts, **score.parts},
                logged_metrics={**other.logged_metrics, **score.logged_metrics},
                extras={**other.extras, **score.extras},
            )
            for score, other in scores
        ]

    measured = reply_quality(sampler, sampling, prompts, {"reward": both}, seed, chunk)
    if not set_name:
        return measured
    metrics = {f"{set_name}/{name}": value for name, value in measured.metrics.items()}
    return Measurement(metrics, {f"{set_name}_replies": measured.rows["replies"]})


def judge_accuracy(sampler: Sampler, judge: Reward, rankings: Sequence[Ranking], seed: int, chunk: int) -> Measurement:
    scores = [[score.value for score in group] for group in score_rankings(sampler, judge, rankings, seed, chunk)]
    rows = [{"prompt": one.prompt.conversation, "scores": values} for one, values in zip(rankings, scores, strict=True)]
    return Measurement({"judge_accuracy": fmean(one for values in scores for one in credits(values))}, {"judge": rows})

"""The known ways in which these methods fail, looked for in a run."""

from collections.abc import Iterator
from statistics import fmean

from nemo_rlhf.evaluation.intervals import Estimate, paired_difference
from nemo_rlhf.evaluation.report.judge_checks import find_judge_failures
from nemo_rlhf.evaluation.report.summary import Observations, RunSummary
from nemo_rlhf.evaluation.significance import is_significant_change

SATURATED = 0.6  # of the scores, in the top tenth of the range
LENGTH_CHANGE = 0.25
BIASED = 0.75  # of the wins, for one side
ENOUGH_TO_TELL = 20
MAX_TIED_FRACTION = 0.9
MAX_UNSCORED_FRACTION = 0.5
BIASES = [
    ("pairs/chosen_is_longer", "pairs/count", "the longer reply", "the shorter reply", "of the pairs"),
    ("meta_judge/first_slot", "meta_judge/count", "the first slot", "the second slot", "of the verdicts"),
    ("meta_judge/longer", "meta_judge/count", "the longer judgment", "the shorter judgment", "of the verdicts"),
    ("meta_judge/higher_score", "meta_judge/count", "the higher score", "the lower score", "of the verdicts"),
]


def diagnose(run: RunSummary) -> list[dict[str, str]]:
    checks = (
        find_judge_failures,
        _find_skipped_steps,
        _find_tied_groups,
        _find_missing_rewards,
        _find_reward_drop,
        _pleases_its_judge,
        _saturates,
        _find_length_change,
        _judges_worse,
        _is_biased,
        _has_no_pairs,
    )
    return [{"title": title, "text": text} for check in checks for title, text in check(run)]


def describe_clean_run(run: RunSummary) -> str:
    """Say what the absence of findings means for `run`, naming only settings that its method accepts."""
    method = run.description["method"]
    if not run.losses:
        return "The run has taken no training step, so there is nothing to check."
    if not run.is_online and not method.endswith("rewarding"):
        return f"No step was skipped. The report has no other check for {method}: compare the held-out loss."
    conclusion = "None of the known failures shows."
    if not run.description["data"].get("validation") and not run.observations.get("val/reward"):
        return f"{conclusion} Without data.validation, the model was not measured on held-out prompts."
    setting = "rewards" if run.is_online else "reward"
    if not run.description.get("validation", {}).get(setting):
        return f"{conclusion} Without validation.{setting}, nothing independent of the training reward was measured."
    return conclusion


def _find_skipped_steps(run: RunSummary) -> Iterator[tuple[str, str]]:
    steps = [line["step"] for line in run.metric_lines if line.get("train/skipped") or line.get("critic/skipped")]
    if steps:
        yield (
            "Steps were skipped",
            f"The loss or gradient was not finite in {len(steps)} of the steps, first in step {steps[0]}. "
            "If it recurs, lower optim.lr.",
        )


def _find_tied_groups(run: RunSummary) -> Iterator[tuple[str, str]]:
    fractions = _get_curve(run, "rollouts/tied")
    if not fractions or run.description["method"] == "ppo":  # PPO's baseline is the critic, not the group
        return
    advice = "The prompts may be too hard or too easy, or the reward may not fit the responses: see the rollouts."
    if min(fractions) == 1:
        yield "Every group is tied", f"No two responses to a prompt differed in reward, so it taught nothing. {advice}"
    elif (fraction := fmean(_get_last_quarter(fractions))) >= MAX_TIED_FRACTION:
        yield (
            "Most groups are tied",
            f"In the last quarter of the rounds, {fraction:.0%} of the groups had equal rewards. {advice}",
        )


def _find_missing_rewards(run: RunSummary) -> Iterator[tuple[str, str]]:
    fractions = _get_curve(run, "rollouts/unscored")
    if fractions and (fraction := fmean(_get_last_quarter(fractions))) > MAX_UNSCORED_FRACTION:
        yield (
            "Most responses have no reward",
            f"In the last quarter of the rounds, {fraction:.0%} were left out. See rewards/NAME/missing for the cause.",
        )


def _find_reward_drop(run: RunSummary) -> Iterator[tuple[str, str]]:
    for name in (f"val/{prefix}reward" for prefix in run.validation_prefixes):
        for start in _starts(run, name)[:1]:
            if (change := _change(run, name, start)) and change.value < 0 and _is_significant(run, name, start):
                yield "The held-out reward falls", f"Over the run, {name} changed by {change:+.3f}."


def _pleases_its_judge(run: RunSummary) -> Iterator[tuple[str, str]]:
    """From the first iteration's start, and from each later one's: a run may go wrong late."""
    for start in _starts(run, "val/reward"):
        score, reward = _change(run, "val/score", start), _change(run, "val/reward", start)
        if score and reward and score.value > 0 and reward.low <= 0 and _is_significant(run, "val/score", start):
            yield (
                "The judge's score rises, and the verifier's does not",
                f"From iteration {start + 1} on, the model's own score of held-out replies changed by {score:+.2f}, "
                f"and validation.reward by {reward:+.3f}. It may be learning what its judge overlooks.",
            )
            return


def _saturates(run: RunSummary) -> Iterator[tuple[str, str]]:
    shares = {number: counts[-1] / sum(counts) for number, counts in run.histograms.items() if any(counts)}
    if shares and shares[max(shares)] >= SATURATED:
        yield (
            "Scores saturate",
            f"In iteration {max(shares)}, {shares[max(shares)]:.0%} of the scores lie in the top tenth of the range. "
            "Little is left to tell replies apart: use harder prompts or a stricter rubric.",
        )


def _find_length_change(run: RunSummary) -> Iterator[tuple[str, str]]:
    for name, before, after in _get_length_comparisons(run):
        first_mean = fmean(length for lengths in before.values() for length in lengths)
        last_mean = fmean(length for lengths in after.values() for length in lengths)
        if abs(last_mean - first_mean) < LENGTH_CHANGE * first_mean or not is_significant_change(after, before):
            continue
        change = f"The mean of {name} went from {first_mean:.0f} to {last_mean:.0f} tokens."
        if last_mean < first_mean:
            yield "Replies shrink", f"{change} Check that they still answer."
            continue
        advice = "Check whether the scores favour length."
        if run.description["method"].endswith("rewarding"):
            advice += " algorithm.length_control counters that."
        yield "Replies grow", f"{change} {advice}"


def _get_length_comparisons(run: RunSummary) -> Iterator[tuple[str, Observations, Observations]]:
    """Yield a metric's name with its first and last lengths: held-out ones if there are any, else training ones."""
    held_out_names = [f"val/{prefix}length" for prefix in run.validation_prefixes]
    for names in (held_out_names, ["replies/length"]):
        comparable_names = [name for name in names if _starts(run, name) and name in run.observations]
        for name in comparable_names:
            observed = run.observations[name]
            if (start := _starts(run, name)[0]) in observed:
                yield name, observed[start], observed[max(observed)]
        if comparable_names:
            return
    rounds = run.curves.get("rollouts/length", [])
    if count := len(rounds) // 4:
        before: Observations = {step: [length] for step, length in rounds[:count]}
        after: Observations = {step: [length] for step, length in rounds[-count:]}
        yield "rollouts/length", before, after


def _judges_worse(run: RunSummary) -> Iterator[tuple[str, str]]:
    for start in _starts(run, "val/judge_accuracy")[:1]:
        change = _change(run, "val/judge_accuracy", start)
        if change and change.value < 0 and _is_significant(run, "val/judge_accuracy", start):
            yield (
                "The judge gets worse",
                f"Over the iterations, its accuracy on labelled pairs changed by {change:+.1%}.",
            )


def _is_biased(run: RunSummary) -> Iterator[tuple[str, str]]:
    for name, count, high, low, whole in BIASES:
        if shares := run.figures.get(name):
            number = max(shares)
            share, side = max((shares[number][0], high), (1 - shares[number][0], low))
            if share >= BIASED and run.figures[count][number][0] >= ENOUGH_TO_TELL:
                yield f"A bias towards {side}", f"In iteration {number}, {side} won {share:.0%} {whole}."


def _has_no_pairs(run: RunSummary) -> Iterator[tuple[str, str]]:
    for name, kind in (("pairs/count", "pairs"), ("judge_pairs/count", "judge pairs")):
        if empty := [str(number) for number, (count,) in run.figures.get(name, {}).items() if not count]:
            yield f"No {kind}", f"Iteration {', '.join(empty)} had none. See the causes under dropped {kind}."


def _get_curve(run: RunSummary, name: str) -> list[float]:
    return [value for _, value in run.curves.get(name, [])]


def _get_last_quarter(values: list[float]) -> list[float]:
    return values[-max(1, len(values) // 4) :]


def _is_significant(run: RunSummary, name: str, start: int) -> bool:
    observed = run.observations[name]
    return is_significant_change(observed[max(observed)], observed[start])


def _starts(run: RunSummary, name: str) -> list[int]:
    """The models from which an iteration started. What the seed stage changed is not the method's doing."""
    return sorted(number for number in run.figures.get(name, {}) if number >= 0)[:-1]


def _change(run: RunSummary, name: str, start: int) -> Estimate | None:
    observed = run.observations.get(name, {})
    return paired_difference(observed[max(observed)], observed[start]) if start in observed else None

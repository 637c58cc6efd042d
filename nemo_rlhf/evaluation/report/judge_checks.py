"""The results of a run's judge checks, and the findings for a judge that failed or was not checked."""

from collections.abc import Iterator
from typing import NamedTuple

from nemo_rlhf.evaluation.intervals import Estimate
from nemo_rlhf.evaluation.report.summary import Line, RunSummary
from nemo_rlhf.rewards.names import JUDGES, parse_entry


class LoggedCheck(NamedTuple):
    judge: str
    """The judge's group of settings."""
    step: int
    iteration: int
    passed: bool
    accuracy: Estimate | None
    """None for a user's rubric without labelled pairs, which is checked for consistency only."""
    noise: float | None


def read_judge_checks(run: RunSummary) -> list[LoggedCheck]:
    return [
        _parse_check(line, judge) for line in run.metric_lines for judge in JUDGES if f"{judge}_check/passed" in line
    ]


def find_judge_failures(run: RunSummary) -> Iterator[tuple[str, str]]:
    all_checks = read_judge_checks(run)
    sampling_steps = [line["step"] for line in run.metric_lines if "pairs/count" in line or "rollouts/length" in line]
    for judge in _get_training_judges(run):
        checks = [check for check in all_checks if check.judge == judge]
        # A failure in the seed stage is expected before calibration, and a later check supersedes it.
        failures = [check for check in checks if not check.passed and (check.iteration > 0 or check is checks[-1])]
        if failures:
            yield "The judge failed its check", _describe_failure(failures[-1])
        if not checks:
            yield "The judge was not checked", _describe_missing_check(run, judge)
        elif sampling_steps and sampling_steps[0] < checks[0].step:
            yield (
                "The judge was not checked at first",
                f"The first check of {judge} is at step {checks[0].step}. Earlier steps may have trained on noise.",
            )


def _get_training_judges(run: RunSummary) -> list[str]:
    default = ["judge"] if run.description["method"].endswith("rewarding") else []
    names = [parse_entry(entry).name for entry in run.description.get("rewards", default)]
    return [name for name in names if name in JUDGES]


def _parse_check(line: Line, judge: str) -> LoggedCheck:
    prefix = f"{judge}_check/"
    accuracy = None
    if f"{prefix}accuracy" in line:
        accuracy = Estimate(*(line[f"{prefix}accuracy{suffix}"] for suffix in ("", "_low", "_high")))
    passed = bool(line[f"{prefix}passed"])
    return LoggedCheck(judge, line["step"], line["iteration"], passed, accuracy, line.get(f"{prefix}noise"))


def _describe_failure(check: LoggedCheck) -> str:
    result = f"had an accuracy of {check.accuracy:.1%}" if check.accuracy else "did not tell responses apart reliably"
    return f"At step {check.step}, {check.judge} {result}. Its scores are in judge_check/step_{check.step}.jsonl."


def _describe_missing_check(run: RunSummary, judge: str) -> str:
    settings = run.description.get(judge, {})
    risk = "Its scores may be noise. Measure it on labelled pairs with `nemo-rlhf evaluate judge`."
    if settings.get("min_accuracy") == 0:
        return f"{judge}.min_accuracy=0 skips the check. {risk}"
    if settings.get("verifier"):
        return f"No check of {judge} is logged. That affects only responses that {judge}.verifier did not score."
    return f"No check of {judge} is logged. {risk}"

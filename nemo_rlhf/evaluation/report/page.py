"""The page, and the same figures as CSV."""

import base64
import csv
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from nemo_rlhf.evaluation.intervals import paired_difference
from nemo_rlhf.evaluation.report.diagnosis import describe_clean_run, diagnose
from nemo_rlhf.evaluation.report.judge_checks import read_judge_checks
from nemo_rlhf.evaluation.report.summary import RunSummary
from nemo_rlhf.training import atomic
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.training.sharing import for_sharing

MARK = '<meta name="generator" content="nemo_rlhf">'


class Report:
    def __init__(self, folders: Sequence[RunFolder]) -> None:
        self._runs = dict(zip(_names([folder.path for folder in folders]), map(RunSummary, folders), strict=True))
        self._differences = list(self._compare())

    def html(self) -> str:
        """Texts reach the page as JSON and are shown as text nodes. The policy lets no other script run or load."""
        parts = {name: _asset(f"page.{name}") for name in ("html", "css")}
        script = _asset("charts.js") + _asset("page.js")
        content = {
            "runs": [_for_page(name, run) for name, run in self._runs.items()],
            "differences": self._differences,
            "csv": self.csv(),
        }
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        page = Environment(autoescape=True).from_string(parts["html"])
        return page.render(mark=MARK, names=self._runs, style=parts["css"], script=script, digest=digest, data=content)

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["run", "minus_run", "metric", "iteration", "value", "low", "high"])
        for name, run in self._runs.items():
            for metric, by_iteration in sorted(run.figures.items()):
                writer.writerows([name, "", metric, n, *[*figure, "", ""][:3]] for n, figure in by_iteration.items())
        for one in self._differences:
            writer.writerow([one["run"], one["baseline"], one["metric"], one["iteration"], *one["figure"]])
        return text.getvalue()

    def _compare(self) -> Iterator[dict[str, Any]]:
        """Each run less the first, on the prompts that both have."""
        (baseline_name, baseline), *others = self._runs.items()
        for name, run in others:
            for metric, by_iteration in run.observations.items():
                for number, values in by_iteration.items():
                    if gain := paired_difference(values, baseline.observations.get(metric, {}).get(number, {})):
                        yield {
                            "run": name,
                            "baseline": baseline_name,
                            "metric": metric,
                            "iteration": number,
                            "figure": gain,
                        }


def refresh_report(folder: RunFolder) -> None:
    with atomic.writing(folder.path / "report.html") as file:
        file.write(Report([folder]).html())


def _for_page(name: str, run: RunSummary) -> dict[str, Any]:
    findings = diagnose(run)
    return {
        "name": name,
        "settings": for_sharing(run.description),
        "findings": findings,
        "conclusion": None if findings else describe_clean_run(run),
        "judge_checks": [check._asdict() for check in read_judge_checks(run)],
        **{
            key: getattr(run, key)
            for key in ("figures", "losses", "curves", "rollouts", "histograms", "pairs", "answers")
        },
    }


def _names(paths: Sequence[Path]) -> list[str]:
    """As little of each path as tells it from the others."""
    whole = [path.resolve() for path in paths]
    if len({path.name for path in whole}) == len(whole):
        return [path.name for path in whole]
    common = os.path.commonpath([path.parent for path in whole])
    return [str(path.relative_to(common)) for path in whole]


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")

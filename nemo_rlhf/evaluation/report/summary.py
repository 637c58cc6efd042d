"""A run's folder, read into figures by iteration and a sample of its texts."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from nemo_rlhf.data.templates import conversation_values
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.agreement import credits
from nemo_rlhf.evaluation.intervals import by_prompt, mean
from nemo_rlhf.evaluation.validation import REPLY_FIELDS
from nemo_rlhf.records import conversation_key
from nemo_rlhf.training.run_folder import RunFolder

Line = dict[str, Any]
Observations = dict[Hashable, list[float]]

SHOWN_PAIRS, SHOWN_PROMPTS = 100, 40  # enough to read, and the page still opens at once
SHOWN_STEPS, SHOWN_ROLLOUTS = 20, 24
HISTOGRAM_BINS = 10
CURVES = re.compile(r"rollouts/.*|rewards/.*/(mean|success)|train/(kl|entropy|clipped|capped)|critic/loss|val/.*")


class RunSummary:
    """Everything is filed under an iteration's number. A validation is filed under the iteration that made its model.

    So the first validation stands one before the run's first iteration.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.description = folder, folder.description()
        self.figures: dict[str, dict[int, Sequence[float]]] = defaultdict(dict)
        """A value, with its interval where it is a mean over prompts."""
        self.observations: dict[str, dict[int, Observations]] = defaultdict(dict)
        self.histograms: dict[int, list[int]] = {}
        self.pairs: dict[int, list[Line]] = {}
        self._held_out_answers: dict[str, dict[int, Line]] = defaultdict(dict)
        self._training_answers: dict[str, dict[int, Line]] = defaultdict(dict)

        metrics = list(_lines(folder.path / "metrics.jsonl"))
        self.metric_lines = metrics
        self.losses = [(line["step"], line["train/loss"]) for line in metrics if "train/loss" in line]
        self.curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        """An online run's figures, by step."""
        for line in metrics if self.is_online else []:
            for name in filter(CURVES.fullmatch, line):
                self.curves[name].append((line["step"], line[name]))
        self._validations = {line["step"]: line for line in metrics if any(key.startswith("val/") for key in line)}
        if 0 in self._validations:
            self._read_validation(metrics[0]["iteration"] - 1, 0)
        for number, lines in groupby(metrics, key=lambda line: line["iteration"]):
            self._read_iteration(number, list(lines))

    @property
    def validation_prefixes(self) -> list[str]:
        """What follows `val/` in the metrics of each validation set."""
        sets = self.description["data"].get("validation")
        return [f"{name}/" for name in sets] if isinstance(sets, dict) else [""]

    @property
    def is_online(self) -> bool:
        return "rollouts_interval" in self.description.get("exp_manager", {})

    @property
    def answers(self) -> list[Line]:
        """The same prompts as each model answered them: held-out ones, or else those that iterations had in common."""
        shown = (self._held_out_answers or self._training_answers).items()
        return [{"prompt": prompt, "by_model": by_model} for prompt, by_model in shown if len(by_model) > 1]

    @property
    def rollouts(self) -> dict[int, list[Line]]:
        """The first replies of files spread evenly through the run, by step."""
        steps = sorted(int(path.stem.partition("_")[2]) for path in self._folder.path.glob("rollouts/step_*.jsonl"))
        shown = {step: _lines(self._folder.rollouts(step)) for step in steps[:: -(len(steps) // SHOWN_STEPS + 1)]}
        return {
            step: [
                row | {"prompt": conversation_values(row["prompt"])["prompt"]} for row in islice(rows, SHOWN_ROLLOUTS)
            ]
            for step, rows in shown.items()
        }

    def _read_iteration(self, number: int, lines: list[Line]) -> None:
        merged = {key: value for line in lines for key, value in line.items()}
        for name in merged.keys() - {"step", "iteration", "selected_step"}:
            if name.partition("/")[0].endswith("judge_check"):
                self.figures[name][number] = [merged[name]]  # the last check, not a mean over calibration
            elif not name.startswith("val/"):
                self.figures[name][number] = [fmean(line[name] for line in lines if name in line)]
        if "time/export" in merged and (validated := [step for step in self._validations if step <= merged["step"]]):
            self._read_validation(number, merged.get("selected_step", max(validated)))
        if "pairs/count" in merged:
            self._read_samples(number)
            self._read_pairs(number, merged)

    def _read_validation(self, number: int, step: int) -> None:
        for name, value in self._validations[step].items():
            if name.startswith("val/"):
                self.figures[name][number] = [value]
        for prefix in self.validation_prefixes:
            replies = list(_lines(self._folder.validation(step, prefix.replace("/", "_") + "replies")))
            for name in {name for reply in replies for name in reply} - set(REPLY_FIELDS):
                self._observe(f"val/{prefix}{name}", number, ((reply["prompt"], reply.get(name)) for reply in replies))
            for reply in replies:
                _keep_answer(self._held_out_answers, number, reply)
        rankings = _lines(self._folder.validation(step, "judge"))
        earned = ((ranking["prompt"], credit) for ranking in rankings for credit in credits(ranking["scores"]))
        self._observe("val/judge_accuracy", number, earned)

    def _read_samples(self, number: int) -> None:
        seen = []
        for sample in _lines(self._folder.iteration(number) / "samples.jsonl"):
            seen.append((sample["prompt"], sample["score"], len(sample["tokens"])))
            _keep_answer(self._training_answers, number - 1, sample)
        self._observe("replies/score", number, ((prompt, score) for prompt, score, _ in seen))
        self._observe("replies/length", number, ((prompt, length) for prompt, _, length in seen))
        if self.description.get("rewards", ["judge"]) != ["judge"]:  # other rewards have no known range
            return
        lowest, highest = self.description["judge"]["min_score"], self.description["judge"]["max_score"]
        shares = ((score - lowest) / (highest - lowest) for _, score, _ in seen if score is not None)
        counts = Counter(min(max(int(share * HISTOGRAM_BINS), 0), HISTOGRAM_BINS - 1) for share in shares)
        self.histograms[number] = [counts[place] for place in range(HISTOGRAM_BINS)]

    def _read_pairs(self, number: int, metrics: Line) -> None:
        """Spread evenly through each kind."""
        self.pairs[number] = []
        for kind, pairs in groupby(_lines(self._folder.iteration(number) / "pairs.jsonl"), lambda pair: pair["kind"]):
            count = int(metrics["judge_pairs/count" if kind == "judge" else "pairs/count"])
            shown = islice(pairs, None, None, -(-count // SHOWN_PAIRS))
            self.pairs[number] += [pair | {"prompt": conversation_values(pair["prompt"])["prompt"]} for pair in shown]

    def _observe(self, name: str, number: int, observations: Iterable[tuple[Any, float | None]]) -> None:
        values = by_prompt((conversation_key(prompt), value) for prompt, value in observations)
        if estimate := mean(values):
            self.observations[name][number], self.figures[name][number] = values, estimate


def _keep_answer(answers: dict[str, dict[int, Line]], model: int, reply: Line) -> None:
    prompt = conversation_values(reply["prompt"])["prompt"]
    if prompt in answers or len(answers) < SHOWN_PROMPTS:
        answers[prompt].setdefault(model, {key: reply.get(key) for key in ("completion", "score", "reward")})


def _lines(path: Path) -> Iterator[Line]:
    """The run may be going on, so a file may be missing or end in half a line."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield from [json.loads(line)] if line.endswith(b"\n") and line.strip() else []
                except ValueError as error:
                    raise UserError(f"{path}:{number} is damaged: {error}") from error

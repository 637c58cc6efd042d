"""An iteration's samples.jsonl, which is also what a stopped collection resumes from."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import (
    Completion,
    Conversation,
    Judgment,
    Prompt,
    Sample,
    Score,
    Selection,
    Verdict,
    as_tokens,
    get_template_fields,
)
from nemo_rlhf.training import atomic
from nemo_rlhf.training.run_folder import RESTORE


class SampleLog:
    """collected.json counts the prompts and lines that are whole. A crash may leave more lines than that."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._samples, self._marker = folder, folder / "samples.jsonl", folder / "collected.json"

    def has_samples(self) -> bool:
        return self._marker.exists()

    def resume(self) -> int:
        """The number of prompts that are done."""
        done = self._done()
        if self._samples.exists() or done["lines"]:
            found = atomic.keep_first_lines(self._samples, done["lines"])
            if found < done["lines"]:
                raise UserError(f"{self._samples} has {found} of its {done['lines']} lines. {RESTORE}")
        return done["prompts"]

    def append(self, samples: Sequence[Sample], prompts: Sequence[Prompt], prompts_done: int) -> None:
        self._folder.mkdir(exist_ok=True)
        atomic.append_lines(self._samples, (_as_row(sample, prompts[sample.prompt_index]) for sample in samples))
        atomic.write_lines(self._marker, [{"prompts": prompts_done, "lines": self._done()["lines"] + len(samples)}])

    def check_is_complete(self) -> None:
        if not (self._folder / "pairs.jsonl").exists():
            raise UserError(f"branch.reuse_samples: {self._folder} does not hold a finished collection.")

    def adopt(self, other: "SampleLog") -> list[Conversation]:
        """Take another run's samples as collected, unless that has been done. Returns the prompts that they answer."""
        if not self._marker.exists():
            atomic.write_lines(self._samples, other._rows())
            atomic.write_lines(self._marker, [other._done()])
        return list({row["prompt_index"]: row["prompt"] for row in self._rows()}.values())

    def read(self) -> Iterator[Sample]:
        return map(_as_sample, self._rows())

    def record(self, selection: Selection) -> None:
        rows = (
            row | {"outcome": outcome, "judge_outcome": selection.judge_outcomes.get(place)}
            for place, (row, outcome) in enumerate(zip(self._rows(), selection.outcomes, strict=True))
        )
        atomic.write_lines(self._samples, rows)
        atomic.write_lines(self._folder / "pairs.jsonl", selection.pairs)

    def _done(self) -> dict[str, int]:
        return next(_read(self._marker)) if self._marker.exists() else {"prompts": 0, "lines": 0}

    def _rows(self) -> Iterator[dict[str, Any]]:
        return _read(self._samples)


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        try:
            yield from map(json.loads, chain([file.readline()], file))  # an empty file is damaged too
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}. {RESTORE}") from error


def _as_row(sample: Sample, prompt: Prompt) -> dict[str, Any]:
    return {
        "prompt_index": sample.prompt_index,
        "prompt": prompt.conversation,
        **get_template_fields(prompt.columns),
        "completion": sample.reply.text,
        "finish_reason": sample.reply.finish_reason,
        "score": sample.score.value,
        **({"rewards": sample.score.parts} if sample.score.parts else {}),
        **({"logged_metrics": sample.score.logged_metrics} if sample.score.logged_metrics else {}),
        **({"extras": sample.score.extras} if sample.score.extras else {}),
        "outcome": sample.score.missing_because,
        "judgments": [_judgment_as_row(judgment, bool(sample.verdicts)) for judgment in sample.score.judgments],
        "verdicts": [asdict(verdict) for verdict in sample.verdicts],
        "tokens": sample.reply.tokens.tolist(),
    }


def _judgment_as_row(judgment: Judgment, may_be_trained_on: bool) -> dict[str, Any]:
    return vars(judgment) | {"tokens": judgment.tokens.tolist() if may_be_trained_on else []}


def _as_sample(row: dict[str, Any]) -> Sample:
    judgments = tuple(Judgment(**one | {"tokens": as_tokens(one["tokens"])}) for one in row["judgments"])
    return Sample(
        row["prompt_index"],
        Completion(as_tokens(row["tokens"]), row["completion"], row["finish_reason"]),
        Score(
            row["score"],
            judgments,
            row["outcome"] if row["score"] is None else None,
            row.get("rewards", {}),
            logged_metrics=row.get("logged_metrics", {}),
            extras=row.get("extras", {}),
        ),
        [Verdict(**verdict) for verdict in row["verdicts"]],
    )

"""A model's figures on the test split. Each is computed once, and kept beside the model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from prepare import MAX_NEW_TOKENS, Data, nemo_rlhf

from nemo_rlhf.cli.output import table
from nemo_rlhf.evaluation.intervals import Estimate

CHECKER = "examples/constraints/task.py:passes"
COLUMNS = {"reward": ("pass rate", ".1%"), "accuracy": ("judge's accuracy", ".1%"), "length": ("tokens", ".1f")}


def score_on_test_split(model: Path, data: Data, judge_too: bool = True) -> dict[str, Any]:
    prompts, limit = data.prompts("test", 384, "pass rate"), f"generation.max_new_tokens={MAX_NEW_TOKENS}"
    figures = _evaluate("reward", model, prompts, f"rewards={CHECKER}", limit)
    if judge_too:
        judge = yaml.safe_load((model.parents[1] / "config.yaml").read_bytes())["judge"]
        settings = [f"judge.{key}={judge[key]}" for key in ("template", "num_judgments", "max_new_tokens")]
        figures |= _evaluate("judge", model, data.judge_pairs("test", 160), *settings)
    return figures


def print_table(models: Mapping[str, Mapping[str, Any]]) -> None:
    def cell(figures: Mapping[str, Any], key: str) -> str:
        return format(Estimate(figures[key], *figures[f"{key}_interval"]), COLUMNS[key][1]) if key in figures else ""

    rows = [(name, *(cell(figures, key) for key in COLUMNS)) for name, figures in models.items()]
    print("\nOn the test split, with 95% intervals:")
    print(table([("model", *(title for title, _ in COLUMNS.values())), *rows]))


def _evaluate(what: str, model: Path, rows: Path, *settings: str) -> dict[str, Any]:
    output = model.with_name(f"test_{what}.json")
    if not output.exists():
        files = f"model.path={model}", f"data.path={rows}", f"output={output}"
        nemo_rlhf("evaluate", what, *files, *settings, "generation.prompts_per_chunk=64")
    return json.loads(output.read_bytes())

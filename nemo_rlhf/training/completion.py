"""status.json, which tells a complete run from one that can resume without loading any weights."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.training import atomic
from nemo_rlhf.training.checkpoints import Position, position_of, saved_in
from nemo_rlhf.training.run_folder import ELSEWHERE, RunFolder, differences

log = logging.getLogger(__name__)

STATUS_FILE = "status.json"
UNREPORTED_DIFFERENCES = ("versions.*", "model_revision", "exp_manager.explicit_log_dir", "trainer.max_time")


@dataclass(frozen=True)
class CompletedRun:
    """Takes the place of the `Trainer` when nothing is left to train."""

    message: str

    def fit(self) -> None:
        log.info("%s", self.message)


def write_status(run: RunFolder, final_position: Position | None) -> None:
    """Record where the run ended, or with `final_position=None` that it has not."""
    status: dict[str, Any] = {"complete": final_position is not None}
    if final_position:
        status |= {name: getattr(final_position, name) for name in ("iteration", "iteration_step", "step")}
    atomic.write_lines(run.path / STATUS_FILE, [status])


def find_completed_run(
    run: RunFolder, description: Mapping[str, Any], at_default: Collection[str]
) -> CompletedRun | None:
    """Return None unless `run` has ended at the limits of `description`. Raise if it ended as a different run."""
    position = _read_final_position(run)
    if position is None or not _is_at_limit(position, description["trainer"]):
        return None
    recorded = run.description()
    summary = f"The run in {run.path} is complete after {position.step} steps, and nothing was changed."
    if changes := differences(recorded, description, at_default):
        raise UserError("\n".join([f"{summary} This command differs from it in:", *changes.values(), f"{ELSEWHERE}."]))
    summary += f" Its model is {run.path / 'model'}."
    if names := differences(recorded, description, at_default, ignored=UNREPORTED_DIFFERENCES):
        summary += f" These settings differ from the run's, and had no effect: {', '.join(names)}."
    return CompletedRun(summary)


def _is_at_limit(position: Position, trainer_settings: Mapping[str, Any]) -> bool:
    end = (trainer_settings.get("max_iterations", 1) + 1, 0)
    current = (position.iteration, position.iteration_step)
    max_steps = trainer_settings["max_steps"]
    is_past_limit = current > end or 0 < max_steps < position.step
    return not is_past_limit and (current == end or position.step == max_steps)


def _read_final_position(run: RunFolder) -> Position | None:
    """Return the position of the weights in `model/`, if the last launch ended by exporting them."""
    if not (run.path / "model").is_dir():
        return None
    try:
        if (run.path / STATUS_FILE).exists():
            status = json.loads((run.path / STATUS_FILE).read_bytes())
            return Position(**status) if status.pop("complete") else None
        # Runs that predate status.json have the exported step in their model card.
        position = position_of(saved_in(run.path / "checkpoints")[0])
        model_card = (run.path / "model/README.md").read_text(encoding="utf-8")
        return position if f" after {position.step} steps of " in model_card else None
    except (OSError, ValueError, TypeError, LookupError):
        return None

"""What a launch keeps of the previous one when `RunFolder.check` has accepted a different config."""

import logging
import shutil
from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

from nemo_rlhf.training.run_folder import RunFolder, differences, flatten

log = logging.getLogger(__name__)

LOG_PATTERNS = ("metrics.jsonl", "rollouts", "validation", "tensorboard", "logger_runs.json", "report.html")
DERIVED_PATTERNS = ("iteration_[0-9]*", "judge_check", "templates")


def prepare_relaunch(
    run: RunFolder, description: Mapping[str, Any], at_default: Collection[str], step: int
) -> dict[str, Any]:
    """Archive what a restart would overwrite. Return `description` with the `changes` that the weights depend on."""
    previous = run.read_previous_description()
    changes = differences(previous, description, at_default) if previous else {}
    if changes and not run.has_checkpoint():
        if not run.list_iterations_with_output():
            _archive_attempt(run, LOG_PATTERNS + DERIVED_PATTERNS)
            return dict(description)
        _archive_attempt(run, LOG_PATTERNS)

    history = list(previous.get("changes", []))
    previous_values = dict(flatten(previous))
    current_values = dict(flatten(description))
    for name, text in changes.items():
        log.warning("From step %d on, the run differs in %s.", step, text.strip())
        history.append({"step": step, "name": name, "from": previous_values.get(name), "to": current_values[name]})
    return {**description, "changes": history} if history else dict(description)


def _archive_attempt(run: RunFolder, patterns: Collection[str]) -> None:
    candidates = (run.path / "attempts" / str(index) for index in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    archive_directory.mkdir(parents=True)
    shutil.copy2(run.path / "config.yaml", archive_directory)
    for path in [path for pattern in patterns for path in run.path.glob(pattern)]:
        path.rename(archive_directory / path.name)
    log.info("The previous launch had another config and no checkpoint. Its files are now in %s.", archive_directory)

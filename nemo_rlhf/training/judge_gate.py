"""Checks the judge before an iteration samples, and stops a run whose judge fails."""

import json
import logging
import math
from dataclasses import dataclass, field
from functools import partial

from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import Actor
from nemo_rlhf.training import atomic
from nemo_rlhf.training.journal import Journal
from nemo_rlhf.training.plan import JudgeCheckResult, Plan
from nemo_rlhf.training.run_folder import RESTORE, RunFolder
from nemo_rlhf.training.sample_log import SampleLog
from nemo_rlhf.world import World

log = logging.getLogger(__name__)

CHECK_DIRECTORY = "judge_check"
PASSED_CHECK_FILE = "judge_check.json"


@dataclass
class JudgeGate:
    plan: Plan
    actor: Actor
    run_directory: RunFolder
    journal: Journal
    world: World
    _results_by_version: dict[int, JudgeCheckResult] = field(default_factory=dict)

    def check_judge(self) -> JudgeCheckResult | None:
        """Measure the judge once for each version of the weights. Returns None if the run has no check."""
        if not self.plan.check_judge:
            return None
        step = self.journal.position.step
        if self.actor.version not in self._results_by_version:
            with self.journal.stopwatch.phase("judge_check"):
                result = self.plan.check_judge(step)
            path = self.run_directory.path / CHECK_DIRECTORY / f"step_{step}.jsonl"
            self.world.once(partial(atomic.write_lines, path, result.rows))
            self._results_by_version = {self.actor.version: result}
        result = self._results_by_version[self.actor.version]
        self._log_once(result)
        return result

    def check_before_sampling(self, iteration: int) -> JudgeCheckResult | None:
        """As `check_judge`, but an iteration that already has samples keeps the result that let it start."""
        if self.plan.check_judge and self._has_samples(iteration):
            saved = self.world.once(partial(read_passed_check, self.run_directory, iteration))
            if saved:
                self._log_once(saved)
                return saved
        return self.check_judge()

    def needs_calibration(self) -> bool:
        calibration = self.plan.calibration
        if not calibration or calibration.mode == "never" or self._has_samples(1):
            return False
        result = self.check_judge()
        return result is not None and (calibration.mode == "always" or not result.passed)

    def require_passing_judge(self, iteration: int) -> None:
        """Save the result beside the iteration's samples, since their pairing depends on the measured noise."""
        if not (result := self.check_before_sampling(iteration)):
            return
        if not result.passed:
            self.journal.end_step()
            raise UserError(self._explain_failure(result, iteration))
        row = {"noise": result.noise, "summary": result.summary, "metrics": result.metrics}
        self.world.once(partial(atomic.write_lines, self.run_directory.iteration(iteration) / PASSED_CHECK_FILE, [row]))

    def _has_samples(self, iteration: int) -> bool:
        return self.world.once(SampleLog(self.run_directory.iteration(iteration)).has_samples)

    def _log_once(self, result: JudgeCheckResult) -> None:
        position = self.journal.position
        if position.judge_checked_step != position.step:
            position.judge_checked_step = position.step
            self.journal.note(result.metrics)
            log.info("Judge check at step %d: %s", position.step, result.summary)

    def _explain_failure(self, result: JudgeCheckResult, iteration: int) -> str:
        details = self.run_directory.path / CHECK_DIRECTORY / f"step_{self.journal.position.step}.jsonl"
        lines = [f"The judge failed its check, so iteration {iteration} trains nothing. Its scores are in {details}."]
        lines.append(result.summary)
        if models := self.world.once(self.run_directory.finished_iterations):
            lines.append(f"The run's latest model is {self.run_directory.iteration(models[-1]) / 'model'}.")
        return "\n".join([*lines, result.advice])


def read_judge_noise(run_directory: RunFolder, iteration: int) -> float:
    """Return 0 for an iteration without a check, and infinity if the check could not measure the judge."""
    if not (check := read_passed_check(run_directory, iteration)):
        return 0.0
    return math.inf if check.noise is None else check.noise


def read_passed_check(run_directory: RunFolder, iteration: int) -> JudgeCheckResult | None:
    """Return the check that preceded `iteration`, or None if there was none."""
    path = run_directory.iteration(iteration) / PASSED_CHECK_FILE
    if not path.exists():
        return None
    try:
        return JudgeCheckResult(passed=True, **json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}. {RESTORE}") from error

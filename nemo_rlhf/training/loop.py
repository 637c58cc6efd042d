"""The one loop of every method: collect, select, update."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from tqdm import tqdm

from nemo_rlhf.errors import Paused, ServiceUnavailableError, UserError
from nemo_rlhf.progress import progress_bar
from nemo_rlhf.protocols import Actor, Loss
from nemo_rlhf.records import Example, Metrics, Work
from nemo_rlhf.training import atomic
from nemo_rlhf.training.checkpoints import Checkpoints, Position
from nemo_rlhf.training.collection import Collector
from nemo_rlhf.training.journal import Journal
from nemo_rlhf.training.judge_gate import JudgeGate
from nemo_rlhf.training.plan import Plan, Stage
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.training.settings import TrainerSettings
from nemo_rlhf.training.stop import Stop
from nemo_rlhf.world import World

log = logging.getLogger(__name__)

LOWER_IS_BETTER = ("val/loss", "val/nll")
ONLINE_ROUNDS_WITHOUT_SCORES = 5  # so few prompts may well have none by chance


@dataclass
class Trainer:
    plan: Plan
    settings: TrainerSettings
    actor: Actor
    export: Callable[[Path, int], None]
    """Takes the folder, and the iteration that the model comes from."""
    write_report: Callable[[], None]
    folder: RunFolder
    checkpoints: Checkpoints
    journal: Journal
    world: World
    stop: Stop
    _unfinished_work: Work | None = field(default=None, init=False)
    """An online round's remaining batches. They are saved, since the weights that sampled them are gone."""

    def fit(self) -> None:
        try:
            self._resume()
            for stage in self.plan.stages:
                if stage.number == self._at.iteration and (self._at.iteration_step or not self._out_of_steps):
                    self._run(stage)
        except ServiceUnavailableError as error:
            if self._at.iteration_step and not self.checkpoints.exists(self._at):
                self.journal.discard_round_metrics()
                self._save()
            log.warning("%s", error)
            self._report_pause("Paused until the server is available")
            raise Paused from error
        except Paused:
            self._report_pause(self.stop.reason)
            raise
        self.export(self.folder.path / "model", self._at.trained_iteration)
        self.write_report()
        log.info("Finished after %d steps. The model and report.html are in %s", self._at.step, self.folder.path)

    def _report_pause(self, reason: str | None) -> None:
        self.write_report()
        log.info("%s. The same command will resume from here.", reason)

    @cached_property
    def _judge_gate(self) -> JudgeGate:
        return JudgeGate(self.plan, self.actor, self.folder, self.journal, self.world)

    @cached_property
    def _collector(self) -> Collector:
        return Collector(
            self.plan,
            self.actor,
            self.folder,
            self.checkpoints,
            self.journal,
            self.world,
            self.stop.is_due,
            self.settings.max_steps,
        )

    @property
    def _has_begun_calibration(self) -> bool:
        at = self._at
        return at.iteration == 0 and (at.round, at.round_step) > (len(self.plan.stages[0].rounds), 0)

    @property
    def _at(self) -> Position:
        return self.journal.position

    @property
    def _out_of_steps(self) -> bool:
        return self._at.step == self.settings.max_steps

    @property
    def _validation_is_due(self) -> bool:
        interval = self.settings.val_check_interval
        return bool(self.plan.measures and interval and self._at.step % interval == 0)

    def _resume(self) -> None:
        at, first_stage = self._at, self.plan.stages[0]
        if (at.iteration, at.iteration_step) == (first_stage.number, 0):
            if first_stage.number > 0 or not first_stage.rounds:  # no seed stage comes first
                self._judge_gate.check_before_sampling(max(first_stage.number, 1))
            if not first_stage.rounds and not self._judge_gate.needs_calibration():
                at.iteration += 1
            self._validate()
            self.journal.end_step()
            return
        log.info("Resuming after step %d.", at.step)
        if first_stage.reference_is_initial_model and at.round_step:
            self._collector.extend_reference(first_stage)
        self.checkpoints.load(at.iteration, at.iteration_step)
        if self._validation_is_due:
            self._validate()

    def _run(self, stage: Stage) -> None:
        at = self._at
        is_last_stage = stage is self.plan.stages[-1]
        if stage.number > 0 and at.iteration_step == 0:
            self._judge_gate.require_passing_judge(stage.number)
        if stage.rounds and not self._has_begun_calibration:
            self._run_rounds(stage)
            self._validate()
            self._restore_best_step()
        is_complete = at.round >= len(stage.rounds)
        if is_complete and stage.number == 0:
            is_complete = self._calibrate_if_needed(stage)
        with self.journal.stopwatch.phase("export"):
            self.export(self.folder.iteration(stage.number) / "model", stage.number)
        if is_complete:
            self._judge_gate.check_judge()
        self.journal.finished_iteration()
        if is_complete:
            self._begin_next_iteration()
        if not is_last_stage:
            if not self._out_of_steps and self.stop.is_due():
                raise Paused
            self.write_report()

    def _restore_best_step(self) -> None:
        at = self._at
        if at.best_step is not None and at.best_step != at.iteration_step:
            log.info("Going back to the iteration's step %d, the best by %s.", at.best_step, self.settings.select_by)
            self.checkpoints.load(at.iteration, at.best_step)
            self.journal.note({"selected_step": at.step - at.iteration_step + at.best_step})

    def _calibrate_if_needed(self, seed_stage: Stage) -> bool:
        """Run calibration as one more round of the seed stage. Returns whether the stage is complete."""
        calibration = self.plan.calibration
        has_begun = self._has_begun_calibration
        if not calibration or not (has_begun or self._judge_gate.needs_calibration()):
            return True
        if not has_begun:
            log.info("Calibrating the judge on corrupted copies of the model's own responses.")
            self._at.best_step = None
            self.actor.reset_optimizer()
        stage = Stage(0, [*seed_stage.rounds, partial(calibration.build_round, has_begun)], calibration.schedule)
        self._run_rounds(stage)
        self._validate()
        return self._at.round == len(stage.rounds)

    def _run_rounds(self, stage: Stage) -> None:
        at, bar = self._at, None
        with ExitStack() as stack:
            while at.round < len(stage.rounds) and not self._out_of_steps:
                if at.iteration_step:
                    self.journal.end_step()
                round_ = stage.rounds[at.round]()
                work = self._collector(round_, stage)
                if work.scoring_failed:
                    self._check_for_lasting_failure(is_online=stage.steps is not None)
                if bar is None:
                    bar = stack.enter_context(self._bar(stage, work))
                self._update(work, round_.loss, stage, bar)

    def _get_schedule_position(self, stage: Stage, work: Work) -> tuple[int, int]:
        """Return the steps taken and the total. Online rounds share one schedule, and any other has its own."""
        if stage.steps:
            return self._at.iteration_step, stage.steps
        return self._at.round_step, len(work.batches)

    def _bar(self, stage: Stage, work: Work) -> tqdm:
        steps_taken, step_count = self._get_schedule_position(stage, work)
        if self.settings.max_steps > 0:
            step_count = min(step_count, steps_taken + self.settings.max_steps - self._at.step)
        return progress_bar(f"iteration {self._at.iteration}: update", step_count, "step", steps_taken)

    def _check_for_lasting_failure(self, is_online: bool) -> None:
        if is_online and self._at.rounds_without_scores + 1 >= ONLINE_ROUNDS_WITHOUT_SCORES:
            raise UserError(
                f"For {ONLINE_ROUNDS_WITHOUT_SCORES} rounds, no reply has had a reward. The rewards/*/missing in "
                "metrics.jsonl say which gave none, and the files in rollouts/ show the replies and any judgments."
            )
        if not is_online and self._at.rounds_without_scores:
            raise UserError(
                "For two iterations, no judgment has had a readable score. Read them in samples.jsonl, then start a "
                "new run with another judge.template, judge.parser or judge.max_new_tokens, or judge.score=expected."
            )

    def _update(self, work: Work, loss: Loss, stage: Stage, bar: tqdm) -> None:
        at = self._at
        if not work.batches:
            self._finish_round(work)
        for batch in work.batches[at.round_step :]:
            if self._out_of_steps:
                return
            if at.round_step:
                self.journal.end_step()
            lr = stage.schedule.lr(*self._get_schedule_position(stage, work))
            self._step([work.examples[index] for index in batch], loss, lr)
            bar.set_postfix(self.journal.headlines, refresh=False)
            bar.update()
            if at.round_step == len(work.batches):
                self._finish_round(work)
            self._unfinished_work = work if stage.steps and at.round_step else None
            is_last = at.round == len(stage.rounds)
            self._check_for_divergence(is_last)
            if is_last:
                self.actor.reset_optimizer()  # its moments are no longer needed, and would double the save
                self._save()  # before validation and export, which may fail
            else:
                self._between_steps()

    def _step(self, batch: list[Example], loss: Loss, lr: float) -> None:
        """An online batch may be empty. It counts as a step, and changes nothing."""
        at = self._at
        with self.journal.stopwatch.phase("update"):
            metrics = self.actor.train(batch, loss, lr)
            is_skipped = "skipped" in metrics
            for name, (model, own_loss, relative_lr) in self.plan.companions.items():
                own = model.train(batch, own_loss, lr * relative_lr) if own_loss else {}
                self.journal.note({f"{name}/{key}": value for key, value in own.items()})
                is_skipped |= "skipped" in own
        at.step += 1
        at.iteration_step += 1
        at.round_step += 1
        if is_skipped:
            at.consecutive_skipped_steps += 1
            log.warning("Step %d has a non-finite loss or gradient, so its update was skipped.", at.step)
        elif batch:
            at.consecutive_skipped_steps = 0
        self.journal.stepped(metrics | {"lr": lr, "batch_size": len(batch)})

    def _check_for_divergence(self, is_last_step: bool) -> None:
        skipped_count = self._at.consecutive_skipped_steps
        has_skipped_whole_stage = is_last_step and skipped_count >= self._at.iteration_step
        if skipped_count > self.settings.max_skipped_steps or has_skipped_whole_stage:
            self.journal.end_step()
            raise UserError(
                f"Training diverged: the last {skipped_count} steps had a non-finite loss or gradient "
                f"(trainer.max_skipped_steps={self.settings.max_skipped_steps}). "
                "Run the command with a lower optim.lr, and it resumes from the last checkpoint."
            )

    def _finish_round(self, work: Work) -> None:
        at = self._at
        at.round, at.round_step = at.round + 1, 0
        at.rounds_without_scores = at.rounds_without_scores + 1 if work.scoring_failed else 0

    def _between_steps(self) -> None:
        at = self._at
        if self._validation_is_due:
            if self._out_of_steps or self.stop.is_due():
                self._save()  # validation may fail, or outlast a scheduler's grace period
            self._validate()
        stops = self.stop.is_due() and not self._out_of_steps
        is_best = at.best_step == at.iteration_step
        # A periodic save of weights that may have diverged would evict the checkpoint to recover from.
        is_save_due = at.step % self.settings.save_interval == 0 and not at.consecutive_skipped_steps
        if stops or is_best or self._out_of_steps or is_save_due:
            self._save()
        if stops:
            self.journal.end_step()
            raise Paused

    def _validate(self) -> None:
        at, select_by = self._at, self.settings.select_by
        if not self.plan.measures or at.validated_step == at.step:
            return
        metrics: Metrics = {}
        with self.journal.stopwatch.phase("validation"):
            for measure in self.plan.measures:
                measured = measure()
                metrics |= {f"val/{name}": value for name, value in measured.metrics.items()}
                for name, rows in measured.rows.items():
                    self.world.once(partial(atomic.write_lines, self.folder.validation(at.step, name), rows))
        at.validated_step = at.step
        self.journal.validated(metrics)
        if select_by in metrics and at.iteration_step and not self._has_begun_calibration:
            value = -metrics[select_by] if select_by in LOWER_IS_BETTER else metrics[select_by]
            if at.best_value is None or value >= at.best_value:
                at.best_step, at.best_value = at.iteration_step, value

    def _begin_next_iteration(self) -> None:
        self.actor.reset_optimizer()
        self.journal.position = replace(
            self._at,
            iteration=self._at.iteration + 1,
            iteration_step=0,
            round=0,
            best_step=None,
            best_value=None,
        )
        self._save()

    def _save(self) -> None:
        with self.journal.stopwatch.phase("save"):
            self.checkpoints.save(self._at, self._unfinished_work)


def check_limits(at: Position, plan: Plan, settings: TrainerSettings) -> None:
    if (at.iteration, at.iteration_step) > (plan.stages[-1].number + 1, 0) or 0 < settings.max_steps < at.step:
        raise UserError(
            f"The run is already past trainer.max_iterations or trainer.max_steps: it has taken {at.step} steps. "
            "Raise the limit, or set exp_manager.explicit_log_dir to a new folder."
        )

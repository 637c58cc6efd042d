"""What a run tells of itself: where it stands, its metrics, and the time that each phase took."""

import logging
import textwrap
from statistics import fmean

from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.records import Metrics, Selection
from nemo_rlhf.training.checkpoints import Position
from nemo_rlhf.training.metrics import MetricLog

log = logging.getLogger(__name__)

TIED_ROUNDS = 3
HEADLINES = ("train/loss", "rollouts/reward")


class Journal:
    def __init__(self, position: Position, metrics: MetricLog, stopwatch: Stopwatch) -> None:
        self.position, self.stopwatch, self._metrics = position, stopwatch, metrics
        self._losses: list[float] = []
        self._tied_rounds = 0

    @property
    def headlines(self) -> dict[str, str]:
        noted = self.position.unwritten_metrics
        return {name.partition("/")[2]: f"{noted[name]:.4f}" for name in HEADLINES if name in noted}

    def note(self, metrics: Metrics) -> None:
        self.position.unwritten_metrics |= metrics

    def end_step(self) -> None:
        """Write all that was noted as one line: what led up to the step, the step, and what followed it."""
        at = self.position
        if at.unwritten_metrics:
            self._metrics.write(at.step, at.iteration, at.unwritten_metrics)
            at.metric_lines, at.unwritten_metrics = at.metric_lines + 1, {}

    def discard_round_metrics(self) -> None:
        """Drop what an abandoned round noted before its first step. The resumed run notes it again."""
        if "train/lr" not in self.position.unwritten_metrics:
            self.position.unwritten_metrics = {}

    def selected(self, selection: Selection) -> None:
        self.note(selection.metrics)
        level = logging.INFO if selection.examples else logging.WARNING
        first, _, rest = selection.summary.partition("\n")
        ending = "" if selection.examples else ", so it trains on nothing"
        log.log(level, "%s: %s%s%s", self._title, first, ending, textwrap.indent(f"\n{rest}", "  ").rstrip())

    def sampled(self, metrics: Metrics) -> None:
        self.note(metrics)
        self._tied_rounds = self._tied_rounds + 1 if metrics.get("rollouts/tied") == 1 else 0
        if self._tied_rounds == TIED_ROUNDS:
            log.warning(
                "For %d rounds, all the replies to each prompt have had the same reward, so there is nothing to learn. "
                "The prompts may be too hard or too easy, or the reward may not fit the replies: see rollouts/.",
                TIED_ROUNDS,
            )

    def stepped(self, metrics: Metrics) -> None:
        self._losses += [metrics["loss"]] if "loss" in metrics else []
        self.note({f"train/{name}": value for name, value in metrics.items()})

    def validated(self, metrics: Metrics) -> None:
        self.note(metrics)
        values = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        log.info("Validation at step %d: %s", self.position.step, values)

    def finished_iteration(self) -> None:
        seconds, losses, self._losses = self.stopwatch.lap(), self._losses, []
        self.note({f"time/{phase}": value for phase, value in seconds.items()})
        self.end_step()
        steps = f"{self.position.iteration_step} steps" + (f", mean loss {fmean(losses):.4f}" if losses else "")
        phases = ", ".join(f"{phase} {value:.1f} s" for phase, value in seconds.items())
        log.info("%s took %.0f s (%s): %s", self._title, sum(seconds.values()), phases, steps)

    @property
    def _title(self) -> str:
        return f"Iteration {self.position.iteration}" if self.position.iteration else "Seed stage"

"""From a round to the examples of its steps: collect, select, and the reference's log-probs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nemo_rlhf.errors import Paused
from nemo_rlhf.progress import chunks
from nemo_rlhf.protocols import Actor, OnlineRound, Round
from nemo_rlhf.records import Example, Sample, Selection, Work
from nemo_rlhf.training import atomic
from nemo_rlhf.training.checkpoints import Checkpoints
from nemo_rlhf.training.journal import Journal
from nemo_rlhf.training.plan import Plan, Stage
from nemo_rlhf.training.reference import ReferenceFile, ReferenceLogprobs, with_reference
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.training.sample_log import SampleLog
from nemo_rlhf.world import World


@dataclass
class Collector:
    """An iteration takes hours, so it is written down as it goes. An online round is done again if it is lost."""

    plan: Plan
    actor: Actor
    folder: RunFolder
    checkpoints: Checkpoints
    journal: Journal
    world: World
    must_stop: Callable[[], bool]
    max_steps: int

    def __call__(self, round_: Round | OnlineRound, stage: Stage) -> Work:
        return self._online(round_) if isinstance(round_, OnlineRound) else self._recorded(round_, stage)

    def extend_reference(self, stage: Stage) -> None:
        """Cover a raised `trainer.max_steps`. The actor must still hold the initial weights."""
        round_ = stage.rounds[0]()
        assert not isinstance(round_, OnlineRound)
        self._compute_reference(round_.select([]).examples, stage)

    def _online(self, round_: OnlineRound) -> Work:
        at, size = self.journal.position, self.plan.prompts_per_chunk
        if at.round_step:
            return self.checkpoints.load_work(at.iteration, at.iteration_step)
        places = range(len(round_.prompts))
        work = round_.prepare([one for start in places[::size] for one in self._collect(round_, places[start:][:size])])
        self.journal.sampled(work.metrics)
        if work.scoring_failed or -at.step % self.plan.rollouts_interval < len(work.batches):
            self.world.once(partial(atomic.write_lines, self.folder.rollouts(at.step), work.rollouts))
        return replace(work, metrics={}, rollouts=())

    def _recorded(self, round_: Round, stage: Stage) -> Work:
        selection = self._collect_and_select(round_) if round_.prompts else round_.select([])
        if self.journal.position.round_step == 0:
            self.journal.selected(selection)
        examples = selection.examples
        if examples and round_.loss.needs_reference:
            examples = self._attach_reference(examples, stage)
        return Work(examples, stage.schedule.batches(len(examples)), selection.scoring_failed)

    def _collect(self, round_: Round | OnlineRound, chunk: range) -> list[Sample]:
        if self.plan.rollout:
            self.plan.rollout.clear_cache()
        return round_.collect(chunk)

    def _collect_and_select(self, round_: Round) -> Selection:
        number, prompts = self.journal.position.iteration, round_.prompts
        samples = SampleLog(self.folder.iteration(number))
        done = self.world.once(samples.resume)
        for chunk in chunks(f"iteration {number}: collect", len(prompts), self.plan.prompts_per_chunk, "prompt", done):
            self.world.once(partial(samples.append, self._collect(round_, chunk), prompts, chunk.stop))
            if self.must_stop():
                raise Paused

        def select() -> Selection:
            selection = round_.select(samples.read())
            samples.record(selection)
            return replace(selection, pairs=(), outcomes=(), judge_outcomes={})

        return self.world.once(select)

    def _attach_reference(self, examples: Sequence[Example], stage: Stage) -> list[Example]:
        if self.journal.position.iteration_step:
            return with_reference(examples, self._get_reference_file().read())
        return with_reference(examples, self._compute_reference(examples, stage))

    def _compute_reference(self, examples: Sequence[Example], stage: Stage) -> ReferenceLogprobs:
        batches = stage.schedule.epoch(0, len(examples))
        if stage.reference_is_initial_model and self.max_steps > 0:
            batches = batches[: self.max_steps]
        with self.journal.stopwatch.phase("reference"):
            return self._get_reference_file().compute_missing(self.actor, examples, batches, self.must_stop)

    def _get_reference_file(self) -> ReferenceFile:
        directory = self.folder.iteration(self.journal.position.iteration)
        return ReferenceFile(directory / "reference_logprobs.json", self.world)

"""What all plans share. A planner checks its files before any weights load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from nemo_rlhf.actor.settings import OptimSettings
from nemo_rlhf.cli.rewards import RewardBuilder, create_trainer_state
from nemo_rlhf.cli.session import Session
from nemo_rlhf.cli.train_schemas import TrainConfig
from nemo_rlhf.data.rows import Row, read_rows
from nemo_rlhf.data.settings import Source
from nemo_rlhf.engines.memory import DeviceMemory
from nemo_rlhf.engines.probes import Probes
from nemo_rlhf.engines.rollout import Rollout
from nemo_rlhf.engines.settings import RolloutSettings
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.protocols import Actor
from nemo_rlhf.records import Prompt
from nemo_rlhf.rewards.trl_arguments import TrainerState
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.training.branch import Branch
from nemo_rlhf.training.journal import Journal
from nemo_rlhf.training.plan import Plan
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.training.schedule import Schedule
from nemo_rlhf.training.settings import TrainerSettings

LoadActor = Callable[[Pretrained, OptimSettings | None], Actor]
Planner = Callable[[Actor, LoadActor], Plan]
"""Everything that can be refused has been by the time that this exists. It may load more models beside the actor."""


class TrainingProgress:
    """Supplies `trainer_state` to reward functions, which are built before `Run.track_progress` is called."""

    def __init__(self) -> None:
        self.get_state: Callable[[], TrainerState] = TrainerState

    def __call__(self) -> TrainerState:
        return self.get_state()


@dataclass(frozen=True)
class Run:
    session: Session
    folder: RunFolder
    branch: Branch | None
    stopwatch: Stopwatch
    generation: RolloutSettings | None
    """With the engine that was chosen."""
    memory: DeviceMemory
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the other models that the plan has opened."""
    progress: TrainingProgress = field(default_factory=TrainingProgress)

    def track_progress(self, settings: TrainerSettings, plan: Plan, journal: Journal) -> None:
        self.progress.get_state = partial(self._build_trainer_state, settings, plan, journal)

    def _build_trainer_state(self, settings: TrainerSettings, plan: Plan, journal: Journal) -> TrainerState:
        position = journal.position
        last_stage = plan.stages[-1]
        state = replace(create_trainer_state(self.session.world), global_step=position.step)
        if last_stage.steps is None:
            # The step count depends on the pairs that later iterations yield. An iteration counts as an epoch.
            epoch = float(max(position.iteration - 1, 0))
            return replace(state, max_steps=max(settings.max_steps, 0), epoch=epoch, num_train_epochs=last_stage.number)
        max_steps = min(settings.max_steps, last_stage.steps) if settings.max_steps > 0 else last_stage.steps
        epoch = position.step * settings.max_epochs / last_stage.steps
        return replace(state, max_steps=max_steps, epoch=epoch, num_train_epochs=settings.max_epochs)

    def rollout(self) -> Rollout:
        assert self.generation
        engine = self.session.engine(self.generation, sleeps=not self.generation.resident)
        return Rollout(engine, Probes(self.session.chat, self.session.dtype), self.memory, self.stopwatch)

    def reward_builder(self, config: TrainConfig, prompts: Sequence[Prompt], rollout: Rollout) -> RewardBuilder:
        assert self.generation
        policy, world = partial(self.session.chat_model, rollout), self.session.world
        builder = RewardBuilder(
            config,
            prompts,
            policy,
            self.generation,
            config.trainer,
            self.memory,
            world,
            self.fingerprints,
            self.session.today,
            self.session.templates,
            get_trainer_state=self.progress,
        )
        rollout.other_models = builder.local_judges.values()
        return builder


def held_out_rows(source: Source | None, config: TrainConfig) -> Sequence[Row]:
    rows = read_rows(source, config.data, needs_columns=False) if source else []
    batches = config.trainer.limit_val_batches
    return rows[: batches and batches * config.trainer.global_batch_size]


def schedule(config: TrainConfig, iteration: int) -> Schedule:
    return Schedule(
        epochs=config.trainer.max_epochs,
        batch_size=config.trainer.global_batch_size,
        peak_lr=config.optim.lr,
        decay=config.optim.schedule,
        min_lr_ratio=config.optim.min_lr_ratio,
        warmup_steps=config.optim.warmup_steps,
        seed=derive_seed(config.trainer.seed, "shuffle", iteration),
        shuffle=config.trainer.shuffle,
    )

"""`nemo-rlhf train`: check everything that can be checked, then load the model and start the loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from nemo_rlhf.algorithms.grpo import GrpoRound
from nemo_rlhf.algorithms.online_dpo import OnlineDpoRound
from nemo_rlhf.algorithms.ppo import PpoRound
from nemo_rlhf.child import ChildFailed
from nemo_rlhf.cli import offline_plan
from nemo_rlhf.cli.config import settings_of
from nemo_rlhf.cli.description import describe
from nemo_rlhf.cli.footprint import Job, bytes_to_resume, plan_memory
from nemo_rlhf.cli.model_revision import find_model_revision
from nemo_rlhf.cli.online_plan import online
from nemo_rlhf.cli.online_schemas import OnlineConfig, PpoConfig
from nemo_rlhf.cli.plans import Planner, Run
from nemo_rlhf.cli.publish import publish_model
from nemo_rlhf.cli.rewarding_plan import rewarding
from nemo_rlhf.cli.rewards import is_local_model, list_reward_sources
from nemo_rlhf.cli.session import Session
from nemo_rlhf.cli.train_schemas import RewardModelConfig, SelfRewardingConfig, TrainConfig
from nemo_rlhf.engines.memory import DeviceMemory, ResidentActor
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.report.page import refresh_report
from nemo_rlhf.hardware import GIB, get_host_memory_bytes, local_ranks
from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.training.branch import Branch
from nemo_rlhf.training.checkpoints import Checkpoints, Position
from nemo_rlhf.training.completion import CompletedRun, find_completed_run, write_status
from nemo_rlhf.training.journal import Journal
from nemo_rlhf.training.loop import Trainer, check_limits
from nemo_rlhf.training.metrics import MetricLog, check_loggers
from nemo_rlhf.training.model_card import model_card
from nemo_rlhf.training.plan import Plan
from nemo_rlhf.training.relaunch import prepare_relaunch
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.training.stop import Stop
from nemo_rlhf.training.user_code import copy_source_files
from nemo_rlhf.world import World

log = logging.getLogger(__name__)

PLANNERS: dict[str, Callable[..., Planner]] = {
    "self_rewarding": rewarding,
    "meta_rewarding": rewarding,
    "online_dpo": partial(online, OnlineDpoRound),
    "grpo": partial(online, GrpoRound),
    "ppo": partial(online, PpoRound),
    "reward_model": offline_plan.reward_model,
    "sft": offline_plan.sft,
    "dpo": offline_plan.dpo,
}


def train(method: str, config: TrainConfig, world: World) -> None:
    with trainer_for(method, config, world) as trainer:
        trainer.fit()


@contextmanager
def trainer_for(method: str, config: TrainConfig, world: World) -> Iterator[Trainer | CompletedRun]:
    stop = Stop(config.trainer.max_seconds, world)
    check_loggers(config.exp_manager)
    run = _open(method, config, world)
    session, folder = run.session, run.folder
    planner, templates = PLANNERS[method](config, run), session.templates
    description = world.once(lambda: describe(method, config, run, templates))
    at_default = [name for name, one in settings_of(type(config)).items() if attrgetter(name)(config) == one.default]
    if completed_run := world.once(partial(find_completed_run, folder, description, at_default)):
        yield completed_run
        return
    if run.branch:
        world.once(partial(run.branch.check, description, at_default))
    with ExitStack() as stack:
        world.once(lambda: stack.enter_context(folder.claimed(description, at_default)))
        actor, plan = _load(config, run, planner, description["trainer"]["precision"])
        companions = {name: companion.model for name, companion in plan.companions.items()}
        checkpoints = Checkpoints(
            folder.path / "checkpoints", config.exp_manager.keep_checkpoints, actor, companions, world
        )
        position = checkpoints.latest() or Position(iteration=plan.stages[0].number)
        check_limits(position, plan, config.trainer)
        description = world.once(partial(prepare_relaunch, folder, description, at_default, position.step))
        world.once(lambda: folder.start(description, templates))
        world.once(partial(write_status, folder, None))
        world.once(lambda: copy_source_files(list_reward_sources(config), folder.path))
        world.once(lambda: folder.forget_after(position.step, position.validated_step))

        metrics = MetricLog(folder.path, config.exp_manager, description, position.metric_lines, world.is_main)
        position.metric_lines = metrics.kept_lines
        journal = Journal(position, stack.enter_context(metrics), run.stopwatch)
        run.memory.log = journal.note
        run.track_progress(config.trainer, plan, journal)
        exported_paths = set()

        def export(path: Path, iteration: int) -> None:
            publish_model(session, actor, model_card(description, iteration, journal.position.step), path)
            exported_paths.add(path)

        write_report = partial(world.once, partial(refresh_report, folder))
        try:
            if plan.rollout:
                stack.enter_context(closing(plan.rollout)).start(actor.bare, journal.note)
            stack.enter_context(stop.at_signals())  # until here, there was nothing to save
            yield Trainer(plan, config.trainer, actor, export, write_report, folder, checkpoints, journal, world, stop)
        except ChildFailed as error:
            raise error.moved_into(folder.path / "failures") from None
        if folder.path / "model" in exported_paths:
            world.once(partial(write_status, folder, journal.position))


def _load(config: TrainConfig, run: Run, planner: Planner, precision: str) -> tuple[ResidentActor, Plan]:
    from nemo_rlhf.cli.actors import load_actor  # takes seconds, so it waits for the checks

    session, world = run.session, run.session.world
    log.info("Loading %s in %s on %d × %s.", session.source.path, precision, world.size, world.device.type)
    load = partial(load_actor, config.model, session, run.memory, seed=config.trainer.seed)
    actor = load(session.source, config.optim)
    return actor, planner(actor, load)


def _open(method: str, config: TrainConfig, world: World) -> Run:
    folder = RunFolder(Path(config.exp_manager.explicit_log_dir or f"results/{method}").expanduser())
    model, branch = config.model, _branch(config, folder)
    model = replace(model, revision=world.once(partial(find_model_revision, model, folder, branch)))
    if branch and (parent_model := world.once(branch.model)):
        model = replace(model, path=parent_model, revision=None)
    # A chat template may print the date, and the prompts of a parent or of an earlier launch must keep their tokens.
    today = world.once((branch.parent if branch else folder).start_date)
    session = Session(model, config.trainer, world, today, scalar_head=isinstance(config, RewardModelConfig))
    model.check_layout(session.source.config, world.size)

    generation = (
        session.choose_engine(config.generation) if isinstance(config, SelfRewardingConfig | OnlineConfig) else None
    )
    job = Job(
        model,
        config.optim.distributed,
        generation,
        world.size,
        has_reference=isinstance(config, OnlineConfig) and config.copies_reference,
        has_critic=isinstance(config, PpoConfig),
        has_guests=any(is_local_model(config, name) for name in getattr(config, "reward_names", ())),
    )
    memory = DeviceMemory(world, plan_memory(session.source, job, session.device), job.engine_stays)
    if (needed := local_ranks() * bytes_to_resume(session.source, job, session.device)) > get_host_memory_bytes():
        log.warning(
            "Resuming will take %.0f GiB of each machine's memory, and this job may use %.0f GiB. "
            "It takes less with more tensor or pipeline parallelism, which may change on resuming.",
            needed / GIB,
            get_host_memory_bytes() / GIB,
        )
    return Run(session, folder, branch, Stopwatch(), generation, memory)


def _branch(config: TrainConfig, folder: RunFolder) -> Branch | None:
    if not isinstance(config, SelfRewardingConfig) or not config.branch.run:
        return None
    parent = RunFolder(Path(config.branch.run).expanduser().resolve())
    if parent.path == folder.path.resolve():
        raise UserError("A branch needs a folder of its own. Set exp_manager.explicit_log_dir to a new one.")
    return Branch(parent, config.branch.iteration or 0, config.branch.reuse_samples)

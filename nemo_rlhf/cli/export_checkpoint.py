"""A checkpoint of any layout as a model's folder, by way of an actor on one process."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.publish import publish_model
from nemo_rlhf.cli.session import Session
from nemo_rlhf.cli.train_schemas import RewardModelConfig
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.training.branch import Branch
from nemo_rlhf.training.checkpoints import Checkpoints, position_of
from nemo_rlhf.training.model_card import model_card
from nemo_rlhf.training.run_folder import RECORDS, RunFolder
from nemo_rlhf.world import World


def publish_checkpoint(run: RunFolder, checkpoint: Path, moved_to: str | None, path: Path, world: World) -> ModelFiles:
    """Returns the model that the run started from, which gives the config and the tokenizer."""
    description = run.description()
    try:
        at = position_of(checkpoint)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"The checkpoint {checkpoint} is damaged: {error}") from error
    settings = {key: value for key, value in description.items() if key not in RECORDS}
    on_one_rank = {key: value for key, value in settings["model"].items() if "_parallel" not in key}
    initial = _open_initial_model(description, moved_to)
    settings["model"] = on_one_rank | {"path": initial.path, "revision": initial.revision}
    if settings["model"].get("chat_template"):  # the file that it names may have changed since
        settings["model"]["chat_template"] = str(run.path / "templates/chat.jinja")
    config = TypeAdapter(METHODS[description["method"]]).validate_python(settings)

    is_reward_model = isinstance(config, RewardModelConfig)
    session = Session(config.model, config.trainer, world, run.start_date(), scalar_head=is_reward_model)
    actor = MegatronActor(session.source, config.model, None, world, session.dtype, seed=config.trainer.seed)
    Checkpoints(checkpoint.parent, 1, actor, {}, world).load(at.iteration, at.iteration_step)
    publish_model(session, actor, model_card(description, at.trained_iteration, at.step), path)
    return session.source


def _open_initial_model(description: dict[str, Any], moved_to: str | None) -> ModelFiles:
    hashes, path = description["sha256"], moved_to or description["model"]["path"]
    remedy = "A checkpoint needs the model that its run started from. Say where that is with initial_model=PATH."
    try:
        if (origin := Branch.of(description)) and not moved_to:
            path = origin.model() or path
        revision = description["model_revision"] if path == description["model"]["path"] else None
        model = ModelFiles(path, "initial_model" if moved_to else "model.path", revision)
        fingerprint = model.fingerprint()
    except UserError as error:
        raise UserError(f"{error}\n{remedy}") from error
    if fingerprint != hashes.get("branch.run", hashes["model.path"]):
        raise UserError(f"{path} is not the model that the run recorded. {remedy}")
    return model

"""`nemo-rlhf export`: any model of a run, a model's folder or an archive, in any of the formats."""

import logging
import shutil
from pathlib import Path
from pkgutil import resolve_name

from nemo_rlhf.cli.export_schema import ExportConfig
from nemo_rlhf.cli.output import new_output
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.errors import UserError
from nemo_rlhf.export_compatibility import make_v4_compatible
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.nemo_archive.architecture import nemo_config
from nemo_rlhf.nemo_archive.reading import converted, is_archive
from nemo_rlhf.nemo_archive.writing import write_archive
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Message
from nemo_rlhf.training.checkpoints import POSITION, saved_in
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.world import World

log = logging.getLogger(__name__)


def export(source: str, config: ExportConfig, world: World) -> None:
    path = Path(source).expanduser()
    run = RunFolder(path) if (path / "config.yaml").is_file() and not (path / "config.json").is_file() else None
    if not run and (config.checkpoint or config.iteration is not None):
        raise UserError(f"{source} is not a run's folder, so it has no iterations or checkpoints to choose from.")
    if (path / POSITION).is_file():
        raise UserError(f"Name a checkpoint by its run: export {path.resolve().parents[1]} checkpoint={path.name}")
    if config.tokenizer and not (config.is_archive or is_archive(path)):
        raise UserError("tokenizer has no effect unless a .nemo archive is read or written.")

    with new_output(config.output) as draft:
        if run and config.checkpoint:
            checkpoint, folder = _checkpoint(run, config.checkpoint), draft.parent / "checkpoint"
            from nemo_rlhf.cli.export_checkpoint import publish_checkpoint  # takes seconds

            lasting = publish_checkpoint(run, checkpoint, config.initial_model, folder, world)
            model = ModelFiles(str(folder), "RUN")
        elif run:
            model = lasting = ModelFiles(str(_saved_model(run, config.iteration)), "RUN")
        elif is_archive(path):
            model = lasting = ModelFiles(str(converted(path, source, config.tokenizer)), "RUN")
        else:
            model = lasting = ModelFiles(source, "RUN")

        if config.format == "adapter":
            _write_adapter(model, source, draft)
        elif config.is_archive:
            _write_nemo(model, config.tokenizer or _tokenizer_name(run, lasting), draft)
        elif model.adapter:
            _write_merged_adapter(model, model.adapter.is_classifier, draft)
        else:
            _write_hf(model, draft)
    log.info("Wrote %s", config.output)


def _saved_model(run: RunFolder, iteration: int | None) -> Path:
    run.description()
    folder = (run.path if iteration is None else run.iteration(iteration)) / "model"
    if not folder.is_dir():
        wanted = "final model yet" if iteration is None else f"model of iteration {iteration}"
        raise UserError(f"{run.path} has no {wanted}. {_choices(run)}")
    return folder


def _checkpoint(run: RunFolder, name: str) -> Path:
    saved = _checkpoints(run)
    if not saved or name not in (*saved, "latest"):
        raise UserError(f"{run.path} has no checkpoint {name}. {_choices(run)}")
    return run.path / "checkpoints" / (saved[-1] if name == "latest" else name)


def _checkpoints(run: RunFolder) -> list[str]:
    """The latest last."""
    return [path.name for path in reversed(saved_in(run.path / "checkpoints"))]


def _choices(run: RunFolder) -> str:
    iterations = [f"iteration={number}" for number in run.finished_iterations()]
    choices = [*iterations, *(f"checkpoint={name}" for name in _checkpoints(run))]
    return f"Choose from: {', '.join(choices)}." if choices else "It has saved nothing so far."


def _tokenizer_name(run: RunFolder | None, model: ModelFiles) -> str:
    """A Hub id if there is one, since that holds on any machine. Otherwise a folder that outlasts the export."""
    if run and (description := run.description())["model_revision"]:
        return description["model"]["path"]
    source = model.tokenizer_source
    return source.path if source.revision else str(source.folder.resolve())


def _write_hf(model: ModelFiles, draft: Path) -> None:
    draft.mkdir()
    for file in {*model.weight_files.values(), *filter(Path.is_file, model.folder.iterdir())}:
        shutil.copyfile(file, draft / file.name)
    if (templates := model.folder / "additional_chat_templates").is_dir():
        shutil.copytree(templates, draft / templates.name)
    make_v4_compatible(draft)


def _write_merged_adapter(files: ModelFiles, scalar_head: bool, output_directory: Path) -> None:
    model = Pretrained(files.path, "RUN", scalar_head, files.revision)
    last_token = -1
    if scalar_head and model.tokenizer.chat_template:
        last_token = Chat(model.tokenizer, model.eos_token_ids).dialogue_tokens(
            [Message(role="user", content="?")], "!"
        )[-1]
    output_directory.mkdir()
    model.export(model.weights(), model.eos_token_ids, output_directory, last_token)


def _write_adapter(model: ModelFiles, source: str, draft: Path) -> None:
    if not (model.folder / "adapter").is_dir():
        raise UserError(f"{source} has no adapter: only a run with model.lora_rank has one. Use format=hf.")
    shutil.copytree(model.folder / "adapter", draft)
    model.tokenizer.save_pretrained(draft)
    make_v4_compatible(draft)


def _write_nemo(model: ModelFiles, tokenizer_name: str, draft: Path) -> None:
    nemo_config(model.config)  # its refusals name the format, which those of `Pretrained` would not
    write_archive(draft, Pretrained(model.path, "RUN", revision=model.revision), tokenizer_name)
    log.info("NeMo will load the tokenizer from %s. The setting `tokenizer` names another place.", tokenizer_name)
    try:
        connector = resolve_name("nemo.core.connectors.save_restore_connector:SaveRestoreConnector")()
    except ImportError:
        return  # without the `nemo` extra there is no second opinion
    config = connector.restore_from(None, str(draft), return_config=True)
    log.info("NeMo's connector reads its config, as that of a %s.", config.target.rpartition(".")[2])

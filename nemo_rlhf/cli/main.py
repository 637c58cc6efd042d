"""The `nemo-rlhf` command. Heavy imports wait until the settings have been accepted."""

import argparse
import gc
import json
import logging
import os
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from functools import partial
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

from tqdm import tqdm

from nemo_rlhf.cli.aligner.translation import translate
from nemo_rlhf.cli.config import MAY_HOLD_A_KEY, load_config, settings_of
from nemo_rlhf.cli.export_schema import ExportConfig
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.printing import print_lines
from nemo_rlhf.cli.schemas import Command
from nemo_rlhf.cli.shutdown import register_fast_exit
from nemo_rlhf.cli.tool_schemas import TOOLS, DoctorConfig, ReportConfig
from nemo_rlhf.engines.catalogue import require_installed
from nemo_rlhf.errors import UserError
from nemo_rlhf.launcher import ranks_from_slurm
from nemo_rlhf.progress import is_first_rank

TOOL_FUNCTIONS = {
    "generate": ("generate:generate", "answer a file of prompts"),
    "evaluate judge": ("evaluate:evaluate_judge", "a judge's agreement with people"),
    "evaluate arena": ("arena:evaluate_arena", "models against each other, before a judge"),
    "evaluate reward": ("evaluate:evaluate_reward", "a model's mean reward or pass rate"),
    "make-eft": ("make_data:make_eft", "write judging examples from ranked replies"),
    "make-prompts": ("make_data:make_prompts", "write new prompts from examples"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    options, overrides = _parser().parse_known_args(arguments)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; torch reads it on import
    os.environ.update(ranks_from_slurm(os.environ))
    _collect_garbage_less()
    _set_up_output()
    try:
        options.run(options, overrides)
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the first rank has the same error, it prints it and torchrun ends this one
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def train_script(method: str, script: str) -> None:
    """What an example script runs: `train METHOD` with the YAML file in the `conf` folder beside it."""
    main(["train", method, "--config-path", str(Path(script).parent / "conf"), "--config-name", method, *sys.argv[1:]])


def _train(options: argparse.Namespace, overrides: list[str]) -> None:
    method, overrides, may_be_idle = translate(options.method, overrides, os.environ, _as_started())
    _run_model("train:train", load_config(METHODS[method], overrides, _config_file(options), may_be_idle), method)


def _use_tool(command: str, options: argparse.Namespace, overrides: list[str]) -> None:
    _run_model(TOOL_FUNCTIONS[command][0], load_config(TOOLS[command], overrides, _config_file(options)))


def _export(options: argparse.Namespace, overrides: list[str]) -> None:
    if "=" in options.source and not Path(options.source).exists():
        raise UserError("Name what to export first: nemo-rlhf export RUN output=PATH")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("An export takes one process, whatever the run's layout. Start it without torchrun or srun.")
    _run_model("export:export", load_config(ExportConfig, overrides), options.source)


def _run_model(function: str, config: Command, *arguments: str) -> None:
    if generation := getattr(config, "generation", None):
        require_installed(generation.engine)
    from nemo_rlhf.cli.job import run_job

    run_job(partial(resolve_name(f"nemo_rlhf.cli.{function}"), *arguments, config))


def _doctor(options: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(DoctorConfig, overrides)
    from nemo_rlhf.cli.doctor import doctor

    doctor(config)


def _report(options: argparse.Namespace, arguments: list[str]) -> None:
    given = options.runs + arguments
    overrides = [one for one in given if "=" in one and not Path(one).is_dir()]
    config = load_config(ReportConfig, overrides)
    from nemo_rlhf.cli.report import report

    report([one for one in given if one not in overrides], config)


def _data(options: argparse.Namespace, overrides: list[str]) -> None:
    from nemo_rlhf.cli.show_data import show_data

    show_data(options.file, overrides)


def _as_started() -> str:
    """This command as torchrun takes it, to be shown to the user."""
    program = [sys.argv[0]] if Path(sys.argv[0]).match("[!_]*.py") else ["-m", "nemo_rlhf"]
    names = [argument.partition("=")[0] for argument in sys.argv[1:]]
    shown = [f"{n}=..." if n.endswith(MAY_HOLD_A_KEY) else whole for n, whole in zip(names, sys.argv[1:], strict=True)]
    return shlex.join(program + shown)


def _config_file(options: argparse.Namespace) -> Path | None:
    if options.config_name is None:
        if options.config_path:
            raise UserError("--config-path needs --config-name.")
        return None
    if options.config_name.startswith("gpt_self_rewarding"):
        raise UserError("NeMo-Aligner's YAML files are not read. Give what you changed in yours as key=value.")
    path = Path(options.config_path or ".").expanduser() / Path(options.config_name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return path
    candidates = [Path(f"{path}.yaml"), Path(f"{path}.yml")]
    return next(filter(Path.is_file, candidates), candidates[0])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-rlhf", description="Align language models with their own judgment.")
    parser.add_argument("--version", action="version", version=f"nemo-rlhf {version('nemo_rlhf')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    train = commands.add_parser("train", help="train a model, or resume a run")
    methods = train.add_subparsers(dest="method", required=True)
    for method, schema in METHODS.items():
        _add_command(methods.add_parser(method, add_help=False), schema, _train)

    evaluate = commands.add_parser("evaluate", help="measure a judge, several models, or a reward")
    groups = {"": commands, "evaluate": evaluate.add_subparsers(metavar="WHAT", required=True)}
    for command, (_, summary) in TOOL_FUNCTIONS.items():
        group, _, name = command.rpartition(" ")
        tool = groups[group].add_parser(name, help=summary, add_help=False)
        _add_command(tool, TOOLS[command], partial(_use_tool, command))

    export = commands.add_parser("export", help="write a model as a folder, a .nemo or an adapter", add_help=False)
    export.set_defaults(run=_export)
    export.add_argument("source", metavar="RUN", help="a run's folder, a model's folder or Hub id, or a .nemo archive")
    _add_help(export, ExportConfig)

    report = commands.add_parser("report", help="write the report of one run, or of several", add_help=False)
    report.set_defaults(run=_report)
    report.add_argument("runs", nargs="*", metavar="RUN")
    _add_help(report, ReportConfig)

    doctor = commands.add_parser("doctor", help="check this machine and its engines", add_help=False)
    doctor.set_defaults(run=_doctor)
    _add_help(doctor, DoctorConfig)

    data = commands.add_parser("data", help="print a file's rows as they are understood")
    data.set_defaults(run=_data)
    data.add_argument("file")
    return parser


def _add_command(parser: argparse.ArgumentParser, schema: type, run: Callable[..., None]) -> None:
    parser.set_defaults(run=run)
    _add_help(parser, schema)
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="a YAML file of settings")
    parser.add_argument("--config-path", "-cp", metavar="FOLDER", help="the folder of that file")


def _add_help(parser: argparse.ArgumentParser, schema: type) -> None:
    class ListSettings(argparse.Action):
        def __call__(self, *_: object, **__: object) -> None:
            lines = [parser.format_help(), "\nsettings, given as key=value, with their defaults:\n"]
            for name, setting in settings_of(schema).items():
                default = "(required)" if setting.default is MISSING else json.dumps(setting.default)
                lines.append(f"  {name}={default}\n      {setting.description}\n")
            print_lines(lines)
            parser.exit()

    parser.add_argument("-h", "--help", action=ListSettings, nargs=0, help="list the settings")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def _collect_garbage_less() -> None:
    """Walking the imports' objects, as they come in and again at the end, would take a fifth of a short command."""
    gc.set_threshold(100_000)
    register_fast_exit()


def _set_up_output() -> None:
    logger = logging.getLogger("nemo_rlhf")
    logger.handlers, logger.propagate = [_AboveBars()], False
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    # On every rank, Megatron warns of optional packages and of deprecations that no user can act on.
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch|nemo_rlhf\.actor")
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint")
    if not is_first_rank():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

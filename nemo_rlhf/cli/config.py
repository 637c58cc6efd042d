"""From a YAML file and Hydra's overrides to checked settings."""

import ast
import inspect
import logging
import re
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args, get_origin

from hydra import compose, initialize, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError
from yaml import YAMLError

from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.schemas import Command
from nemo_rlhf.errors import UserError
from nemo_rlhf.training.run_folder import RECORDS

log = logging.getLogger(__name__)

PRIMARY_CONFIG = "nemo_rlhf_primary_config"
MAY_HOLD_A_KEY = (".server", ".key_variable")  # by mistake, which a job's log must not make worse


@dataclass(frozen=True)
class Setting:
    default: Any
    owner: type
    name: str
    annotation: Any

    @property
    def is_text(self) -> bool:
        return self.annotation is str or str in get_args(self.annotation)

    @property
    def takes_names(self) -> bool:
        return any(get_origin(option) is dict for option in get_args(self.annotation))

    @property
    def description(self) -> str:
        """The string under the field, in the class that first explains it."""
        for owner in filter(is_dataclass, self.owner.__mro__):
            if self.name in (explained := _docstrings(owner)):
                return explained[self.name]
        raise LookupError(f"{self.owner.__name__}.{self.name} has no description")


@cache
def _docstrings(owner: type) -> dict[str, str]:
    definition: Any = ast.parse(inspect.getsource(owner)).body[0]
    return {
        ast.unparse(above.target): ast.literal_eval(below.value)
        for above, below in pairwise(definition.body)
        if isinstance(above, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def settings_of(schema: Any, prefix: str = "") -> dict[str, Setting]:
    """Every setting of a command, by its dotted name."""
    settings: dict[str, Setting] = {}
    for field in fields(schema):
        if is_dataclass(field.type):
            settings |= settings_of(field.type, f"{prefix}{field.name}.")
        else:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            settings[prefix + field.name] = Setting(default, schema, field.name, field.type)
    return settings


def load_config[Config: Command](
    schema: type[Config], overrides: list[str], file: Path | None = None, may_be_idle: Collection[str] = ()
) -> Config:
    """A setting that has no effect is refused, or only named if it `may_be_idle`."""
    settings = settings_of(schema)
    groups: dict[str, Any] = {name.partition(".")[0]: {} for name in settings if "." in name}
    overrides = [_for_hydra(override, settings) for override in overrides]
    given = _without_blanks(_compose(overrides, file))
    if "format_version" in given:  # a run's own config.yaml
        given = {key: value for key, value in given.items() if key not in RECORDS}
    try:
        config = TypeAdapter(schema).validate_python(groups | given)
    except ValidationError as error:
        raise UserError(_explain(error, schema)) from None
    for names, why in config.without_effect():
        for name in names:
            if attrgetter(name)(config) == settings[name].default:
                continue
            if name not in may_be_idle:
                raise UserError(f"{name} has no effect {why}.")
            log.info("%s has no effect %s.", name, why)
    return config


def as_plain(config: Command) -> dict[str, Any]:
    return TypeAdapter(type(config)).dump_python(config, mode="json")


def _for_hydra(override: str, settings: dict[str, Setting]) -> str:
    _reject_hydra_setting(override.lstrip("+~").partition("=")[0])
    if override.startswith("~"):
        return override
    key, equals, value = override.lstrip("+").partition("=")
    if not equals:
        raise UserError(f"Settings are written as key=value, and {override!r} is not.")
    setting = settings.get(key)
    is_for_hydra = (
        value == "null" or value.startswith(("'", '"')) or (setting and setting.takes_names and value[:1] == "{")
    )
    if setting and setting.is_text and not is_for_hydra:
        # Paths and patterns are full of characters that mean something to Hydra.
        value = QuotedString(value, Quote.single).with_quotes()
    # A YAML file need not list every setting. The schema, not Hydra, decides which ones exist.
    return f"++{key}={value}"


def _reject_hydra_setting(key: str) -> None:
    """Hydra only composes the config here, so of its own settings only the search path has an effect."""
    if re.match(r"hydra($|[./@])", key) and key != "hydra.searchpath":
        raise UserError(
            f"{key} has no effect: Hydra only composes the settings, and runs no job. Remove it. "
            "A run's output directory is exp_manager.explicit_log_dir."
        )


def _register_primary_config(file: Path) -> str:
    """Read `file` into Hydra's config store and return its name there. Hydra itself opens only `.yaml` files."""
    config = OmegaConf.load(file)
    if not isinstance(config, DictConfig):
        raise UserError(f"The config file {file} must be a mapping of settings, and is a list.")
    contents: Any = OmegaConf.to_container(config)
    hydra_settings = contents.get("hydra")
    for key in hydra_settings if isinstance(hydra_settings, dict) else ():
        _reject_hydra_setting(f"hydra.{key}")
    ConfigStore.instance().store(PRIMARY_CONFIG, config)
    return PRIMARY_CONFIG


def _compose(overrides: list[str], file: Path | None) -> Any:
    if file and not file.is_file():
        raise UserError(f"There is no config file {file}.")
    hydra = (
        initialize_config_dir(str(file.parent.resolve()), version_base="1.3")
        if file
        else initialize(None, version_base="1.3")
    )
    try:
        with hydra:
            config_name = _register_primary_config(file) if file else None
            return OmegaConf.to_container(compose(config_name, overrides), resolve=True)
    except UnicodeDecodeError as error:
        raise UserError(f"{file}, or a file in its `defaults`, is not UTF-8: {error}. Save it as UTF-8.") from None
    except (HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        culprit = getattr(error, "override", "").lstrip("+")
        advice = f" in {culprit}. Quote a value that has punctuation: \"key='value'\"" if culprit else ""
        raise UserError(f"Cannot read the settings{advice}: {str(error).partition('See https')[0].strip()}") from None


def _without_blanks(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without_blanks(value) for key, value in tree.items() if value != "???"}


def _explain(error: ValidationError, schema: type) -> str:
    known = settings_of(schema)
    problems: dict[str, str] = {}
    for detail in error.errors():
        path, given = [str(part) for part in detail["loc"]], detail["input"]
        if detail["type"] == "unexpected_keyword_argument":
            while isinstance(given, dict) and given:
                key, given = next(iter(given.items()))
                path.append(str(key))
            problems[".".join(path)] = _unknown(".".join(path), list(known))
            continue
        name = next((name for name in (".".join(path[:2]), path[0]) if name in known), path[0])
        if detail["type"] == "missing" and name == ".".join(path):
            problems[name] = f"{name} is required. {known[name].description}"
        elif name not in known:
            problems[name] = f"{name} is a group of settings. Write {name}.KEY=VALUE."
        elif name not in problems or path[-1].isdigit():
            # A setting that may be a list fails as a value and as a list. An item's own error says the most.
            shown = name if name.endswith(MAY_HOLD_A_KEY) else f"{name}={given!r}"
            problems[name] = f"{shown} is refused. {detail['msg']}. {known[name].description}"
    return "\n".join(problems.values())


def _unknown(name: str, known: list[str]) -> str:
    if methods := [method for method, schema in METHODS.items() if name in settings_of(schema)]:
        return f"{name} does not apply to this command. It is a setting of: train {', '.join(methods)}."
    same_key = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    guesses = same_key or get_close_matches(name, known, n=1)
    return f"There is no setting {name}. " + (f"Did you mean {' or '.join(guesses)}?" if guesses else "See --help.")

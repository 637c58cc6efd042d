"""Applies the table to a command line, and says what it did."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from nemo_rlhf.cli.aligner.conversions import SFT_FIRST, Given, Ignored
from nemo_rlhf.cli.aligner.table import DEVICES, END_STRINGS, LAUNCH, META_JUDGE, MODEL, NODES, Rule, rule_for
from nemo_rlhf.cli.config import settings_of
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.errors import UserError
from nemo_rlhf.launcher import LOCAL_TORCHRUN

log = logging.getLogger(__name__)

ALIGNER_METHODS = ("self_rewarding", "meta_rewarding")
SWITCHES = (META_JUDGE, SFT_FIRST, "trainer.self_rewarding.trt_llm.enable")


class Translation(NamedTuple):
    method: str
    overrides: list[str]
    may_be_idle: frozenset[str] = frozenset()
    """Aligner lets a setting stand that has no effect, so one of its lines is not refused for that."""


def translate(method: str, overrides: list[str], environment: Mapping[str, str], command: str) -> Translation:
    """A line without Aligner's settings stays as it is. `command` is what torchrun would have to start."""
    texts = {name: text for name, text in map(_split, overrides) if text is not None}
    if method not in ALIGNER_METHODS or not any(rule_for(name) for name in texts.keys() - settings_of(METHODS[method])):
        return Translation(method, overrides)
    if _is_archive(texts.get(MODEL, "")):
        texts.setdefault(END_STRINGS, "['<extra_id_1>']")
    given = {name: _value(name, text) for name, text in texts.items()}
    for name in SWITCHES:
        if not isinstance(given.get(name, False), bool):
            raise UserError(f"{name}={texts[name]} is refused. It is true or false.")
    _check_ranks(given, environment, command)
    method = _method(method, given)

    rules = {name: rule for name in texts if (rule := rule_for(name))}
    kept = [override for override in overrides if _split(override)[0] not in rules]
    own = {name for name in texts if name not in rules and given[name] is not None}
    translated: dict[str, str] = {}
    log.info("Reading NeMo-Aligner's settings for `train %s`:", method)
    for name, rule in rules.items():
        shown = f"{name}={texts[name]}"
        try:
            settings = _applicable(_apply(rule, texts[name], given[name], given), method, own)
        except Ignored as reason:
            log.info("  %s has no meaning here: %s.", shown, reason)
        except UserError as error:
            raise UserError(f"{shown} is refused. {error}") from None
        else:
            # Validation that is turned off stays off, in whichever order its file is named.
            translated |= {key: text for key, text in settings.items() if translated.get(key) != "null"}
            log.info("  %s -> %s", shown, " ".join(map("=".join, settings.items())) or _launch_outcome(name, method))
    log.info("All other settings have this library's defaults, not Aligner's. See docs/user-guide/migration.md.")
    kept = [override for override in kept if _split(override)[0] not in translated]
    idle = {*translated, "exp_manager.wandb_logger_kwargs"}
    return Translation(method, [*map("=".join, translated.items()), *kept], frozenset(idle))


def _apply(rule: Rule, text: str, value: Any, given: Given) -> dict[str, str]:
    if rule in LAUNCH:
        return {}
    if rule.only and value not in rule.only:
        raise UserError(f"{rule.note}.")
    if not rule.ours:
        raise Ignored("it is always so" if rule.only else rule.note)
    if not rule.convert:
        return dict.fromkeys(rule.ours.split(), text)
    try:
        value = rule.convert(value, given)
    except (TypeError, ZeroDivisionError):
        raise UserError(f"It cannot be turned into {rule.ours}. Give plain values, or set that directly.") from None
    values = value if isinstance(value, dict) else dict.fromkeys(rule.ours.split(), value)
    return {name: _text(value) for name, value in values.items()}


def _applicable(settings: dict[str, str], method: str, own: set[str]) -> dict[str, str]:
    """Those that the method has, and that the user has not also set by this library's name."""
    known = settings_of(METHODS[method])
    if settings and not settings.keys() & known:
        raise Ignored(f"it needs {META_JUDGE}=true")
    if settings and settings.keys() <= own:
        raise Ignored(f"{', '.join(settings)} is given too")
    return {name: text for name, text in settings.items() if name in known and name not in own}


def _method(method: str, given: Given) -> str:
    if method == "meta_rewarding" and given.get(META_JUDGE) is False:
        raise UserError(f"{META_JUDGE}=false contradicts meta_rewarding. Leave it out, or train self_rewarding.")
    return "meta_rewarding" if given.get(META_JUDGE) else method


def _launch_outcome(name: str, method: str) -> str:
    return f"train {method}" if name == META_JUDGE else "as launched"


def _check_ranks(given: Given, environment: Mapping[str, str], command: str) -> None:
    """Lightning would start the ranks itself. Here the launcher does."""
    ranks = int(environment.get("WORLD_SIZE", 1))
    here = int(environment.get("LOCAL_WORLD_SIZE", ranks))
    devices, nodes = given.get(DEVICES, here), given.get(NODES, ranks // here)
    devices = len(devices) if isinstance(devices, list) else here if devices in (-1, "auto") else devices
    if not all(isinstance(count, int) and count > 0 for count in (devices, nodes)):
        raise UserError(f"{DEVICES} and {NODES} must be positive whole numbers.")
    if devices * nodes != ranks:
        launcher = LOCAL_TORCHRUN
        if nodes > 1:
            launcher = f"torchrun --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500"
        raise UserError(
            f"{DEVICES}={devices} with {NODES}={nodes} asks for {devices * nodes} ranks, and this job has {ranks}. "
            f"Start it{' on each node' * (nodes > 1)} with:\n  {launcher} --nproc-per-node {devices} {command}"
        )


def _is_archive(text: str) -> bool:
    path = Path(text.strip("'\"")).expanduser()
    return path.suffix == ".nemo" or (path / "model_config.yaml").is_file()


def _split(override: str) -> tuple[str, str | None]:
    name, equals, text = override.lstrip("+").partition("=")
    return name, text if equals else None


def _value(name: str, text: str) -> Any:
    """As Hydra reads it. What is not in its grammar, and a file's name, are text."""
    if name.endswith(("path", "data.train")) and not text.startswith(("'", '"')):
        return text
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return text
    return text if override.is_sweep_override() else override.value()


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isidentifier() else QuotedString(value, Quote.single).with_quotes()
    return json.dumps(value, separators=(",", ":"))

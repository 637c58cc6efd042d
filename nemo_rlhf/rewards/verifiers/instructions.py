"""Reads a row's instructions from IFEval's columns, and scores a reply by them."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards.verifiers.instruction_kinds import KINDS, Character, Language, Position, Relation
from nemo_rlhf.rewards.verifiers.language import known_languages
from nemo_rlhf.rewards.verifiers.thinking import Text, without_thinking


def follows_instructions(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    instruction_id_list: Sequence[Any] | None = None,
    kwargs: Sequence[Any] | None = None,
    **columns: Any,
) -> list[float | None]:
    """The share of its row's instructions that each reply follows, or None if the row has none."""
    absent = [None] * len(completions)
    rows = zip(prompts, completions, instruction_id_list or absent, kwargs or absent, strict=True)
    return [_share(_checks(kinds, given), without_thinking(prompt, reply)) for prompt, reply, kinds, given in rows]


def _share(checks: list[Callable[[str], bool]], reply: str) -> float | None:
    if not checks:
        return None
    # Silence has no commas and few words, and must not earn anything by that.
    return sum(check(reply) for check in checks) / len(checks) if reply else 0.0


def _checks(kinds: Any, arguments: Any) -> list[Callable[[str], bool]]:
    if not kinds:
        return []
    if not isinstance(kinds, list | tuple):
        raise UserError(f"A row's instruction_id_list must be a list, not {kinds!r}.")
    arguments = arguments or [None] * len(kinds)
    if not isinstance(arguments, list | tuple) or len(arguments) != len(kinds):
        raise UserError(f"A row's kwargs must be a list with one entry for each of {kinds}, not {arguments!r}.")
    return [_check(kind, given or {}) for kind, given in zip(kinds, arguments, strict=True)]


def _check(kind: Any, given: Any) -> Callable[[str], bool]:
    if not isinstance(kind, str) or kind not in KINDS:
        raise UserError(f"{kind!r} in instruction_id_list is not one of IFEval's kinds: {', '.join(KINDS)}.")
    if not isinstance(given, Mapping):
        raise UserError(f"The kwargs of {kind} must map names to values, not {given!r}.")
    arguments = {}
    # The Hub's copy gives every instruction the keys of all kinds, so only this kind's are read.
    for name, parameter in list(inspect.signature(KINDS[kind]).parameters.items())[1:]:
        wanted, read = READERS[parameter.annotation]
        if (value := given.get(name)) is None:
            raise UserError(f"{kind} needs {name} in the row's kwargs: {wanted}.")
        arguments[name] = read(value)
        if arguments[name] is None:
            raise UserError(f"{name} of {kind} must be {wanted}, not {value!r}.")
    return functools.partial(KINDS[kind], **arguments)


def _count(value: Any) -> int | None:
    # A column of integers with gaps comes back from pandas or Parquet as floats.
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return int(value) if is_number and float(value).is_integer() and float(value) >= 0 else None


def _text(value: Any) -> str | None:
    return value.strip() or None if isinstance(value, str) else None


def _texts(value: Any) -> list[str] | None:
    return list(value) if isinstance(value, list | tuple) and value and all(map(_text, value)) else None


# For each type of argument, its description and a reader that gives None for a bad value.
READERS: dict[Any, tuple[str, Callable[[Any], Any]]] = {
    int: ("a whole number from 0 up", _count),
    Position: ("a whole number from 1 up", lambda value: _count(value) or None),
    str: ("some text", _text),
    list[str]: ("a list of one or more texts", _texts),
    Character: ("one character", lambda value: text if (text := _text(value)) and len(text) == 1 else None),
    Relation: ("'less than' or 'at least'", lambda value: value if value in get_args(Relation) else None),
    Language: ("a known ISO 639-1 code, such as 'de'", lambda value: value if value in known_languages() else None),
}

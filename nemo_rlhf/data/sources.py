"""From what a `data` setting names to files: folders, globs, Hub data sets, and mixes of them."""

import glob
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from nemo_rlhf.data import hub
from nemo_rlhf.data.settings import RowSettings, Source
from nemo_rlhf.errors import UserError

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_WEIGHTED = re.compile(r"(-?[0-9]*\.?[0-9]+) *\* *(.+)")
_UNREAD_ROWS = re.compile(r"\.(ndjson|arrow|xls[xmb]?|ods|(jsonl?|csv|tsv|txt)\.(zst|bz2|xz|zip))$")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


class Part(NamedTuple):
    name: str
    weight: float | None
    files: list[str]


def parts_of(source: Source) -> list[Part]:
    if isinstance(source, str):
        if not (source.startswith("[") and source.endswith("]")):
            return [Part(source, None, _files(source))]
        # The command line hands a list over as text, since a path may hold any punctuation.
        source = [entry.strip().strip("'\"") for entry in source[1:-1].split(",")]
    if not source or not all(source):
        raise UserError("A list of data has an empty entry.")
    return list(map(_part, source))


def suffix_of(path: str) -> str:
    """The one that tells the format, under any `.gz`."""
    return Path(path.lower().removesuffix(".gz")).suffix


def mix[Item](parts: Sequence[Part], contents: Sequence[list[Item]]) -> list[Item]:
    """With weights, as many rows as the parts have together, so that every stretch has each part's share of them."""
    if all(part.weight is None for part in parts):
        return [item for items in contents for item in items]
    weights = [part.weight or 1 for part in parts]
    rows_per_weight = sum(map(len, contents)) / sum(weights)
    placed: list[tuple[float, Item]] = []
    for part, weight, items in zip(parts, weights, contents, strict=True):
        count = max(1, round(weight * rows_per_weight))
        passes, rest = divmod(count, len(items))
        taken = items * passes + [items[place] for place in sorted(Random(0).sample(range(len(items)), rest))]
        placed += [((place + 0.5) / count, item) for place, item in enumerate(taken)]
        log.info("%s has %d rows, and gives the mix %d.", part.name, len(items), count)
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def fingerprint(source: Source, settings: RowSettings) -> str:
    """A hash of all that decides the rows, and of no path. For a file that is read as it is, the file's SHA-256."""
    contents = [(part.weight, [file_hash(path) for path in part.files]) for part in parts_of(source)]
    match contents:
        case [(None, [only])] if not settings.columns and not settings.system:
            return only
    return hashlib.sha256(
        json.dumps([contents, settings.columns, settings.system], sort_keys=True).encode()
    ).hexdigest()


def _part(entry: str) -> Part:
    if not (found := _WEIGHTED.fullmatch(entry)):
        return Part(entry, None, _files(entry))
    if float(found[1]) <= 0:
        raise UserError(f"The weight in {entry} must be above 0.")
    return Part(found[2], float(found[1]), _files(found[2]))


def _files(name: str) -> list[str]:
    if name.startswith(hub.PREFIX):
        return hub.hub_files(name)
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder_files(path)
    if path.exists():
        return [str(path)]
    if matches := sorted(one for one in glob.glob(str(path), recursive=True) if Path(one).is_file()):  # noqa: PTH207
        return matches
    advice = f" For a data set on the Hub, write {hub.PREFIX}{name}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
    raise UserError(f"Cannot read {name}: No such file or directory.{advice}")


def _folder_files(folder: Path) -> list[str]:
    """A licence or a test set among them would be trained on in silence, so a folder must hold one kind of file."""
    found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207  it passes over hidden files
    names = sorted(name for name in found if suffix_of(name) in SUFFIXES and (folder / name).is_file())
    if not names:
        raise UserError(f"{folder} has no file that ends in {', '.join(SUFFIXES)}.")
    if unread := [name for name in found if name not in names and _UNREAD_ROWS.search(name.lower())]:
        raise UserError(f"{folder / unread[0]} would be left out. Name the files to read with a glob.")
    splits = {["unnamed", *_SPLIT.findall(name.lower())][-1] for name in names}
    for what, kinds in {"formats": set(map(suffix_of, names)), "splits": splits}.items():
        if len(kinds) > 1:
            raise UserError(
                f"{folder} holds files of several {what}: {', '.join(sorted(kinds))}. "
                f"Name those to read with a glob, such as '{folder}/train*{Path(names[-1]).suffix}'."
            )
    return [str(folder / name) for name in names]


def file_hash(path: str) -> str:
    if Path(path).is_fifo():
        raise UserError(f"{path} is a pipe, and a run must be able to read its data again. Save the rows to a file.")
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error

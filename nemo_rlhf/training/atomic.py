"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from nemo_rlhf.data.files import json_line


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    draft = _beside(path, "partial")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("w", encoding="utf-8") as file:
            yield file
            _make_durable(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing(path) as file:
        file.writelines(map(json_line, rows))


def append_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))
        _make_durable(file)


def keep_first_lines(path: Path, count: int) -> int:
    """Undo appends that came after the last record of progress. Returns how many whole lines there are."""
    with path.open("a+b") as file:
        file.seek(0)
        lengths = [len(line) for line in islice(file, count) if line.endswith(b"\n")]
        file.truncate(sum(lengths))
    return len(lengths)


def draft_folder(path: Path) -> Path:
    """An empty folder to fill, and then to `publish` as `path`."""
    _recover_replacement(path)
    draft = _beside(path, "partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def publish(path: Path) -> None:
    """Rename the draft to `path`. A previous `path` is renamed first, and deleted only after it has been replaced."""
    draft = _beside(path, "partial")
    sync_all(draft)
    try:
        if path.exists():
            path.rename(_beside(path, "replaced"))
        draft.rename(path)
        _sync(path.parent)
    finally:
        _recover_replacement(path)


def _recover_replacement(path: Path) -> None:
    """Restore the previous `path` if `publish` stopped between its renames, or delete it if `publish` did both."""
    previous = _beside(path, "replaced")
    if not previous.exists():
        return
    if not path.exists():
        previous.rename(path)
    elif previous.is_symlink():
        previous.unlink()
    else:
        _delete_via(previous, _beside(path, "removed"))


def sync_all(path: Path) -> None:
    for written in [*path.rglob("*"), path]:
        if not written.is_symlink():
            _sync(written)


def remove_folder(path: Path) -> None:
    """Rename `path` before deleting it, so readers never see a partly deleted directory."""
    _delete_via(path, _beside(path, "removed"))


def _delete_via(path: Path, trash_path: Path) -> None:
    shutil.rmtree(trash_path, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(trash_path))


def remove_leftovers(folder: Path) -> None:
    """Recover from interrupted replacements, then delete the temporary files of a process that failed or was killed."""
    for path in list(folder.glob(".*.replaced")):
        _recover_replacement(folder / path.stem.removeprefix("."))
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.removed")]:
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _beside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _make_durable(file: TextIO) -> None:
    file.flush()
    os.fsync(file.fileno())

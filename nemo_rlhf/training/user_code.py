"""Hashes and copies of the user's reward, verifier and parser code."""

import json
from collections.abc import Mapping
from pathlib import Path

from nemo_rlhf.data.sources import file_hash
from nemo_rlhf.training import atomic
from nemo_rlhf.training.provenance import text_hash

type SourceFiles = Mapping[str, Path]
"""A function's file and the neighbours that it imports, by relative path."""


def hash_source_files(files: SourceFiles) -> str:
    """Return one SHA-256 for `files`. For a single file, it is that file's."""
    hashes = {name: file_hash(str(path)) for name, path in files.items()}
    if len(hashes) == 1:
        return next(iter(hashes.values()))
    return text_hash(json.dumps(hashes, sort_keys=True))


def copy_source_files(files_by_setting: Mapping[str, SourceFiles], run_directory: Path) -> None:
    """Copy each version to `code/SETTING/HASH/`, so that a corrected function does not overwrite the previous one."""
    for setting, files in files_by_setting.items():
        directory = run_directory / "code" / setting / hash_source_files(files)[:12]
        if directory.exists():
            continue
        temporary_directory = atomic.draft_folder(directory)
        for name, path in files.items():
            target = temporary_directory / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes())
        atomic.publish(directory)

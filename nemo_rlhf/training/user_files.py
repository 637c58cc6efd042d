"""Files that a user has added to an exported model's directory."""

import logging
import re
import shutil
from pathlib import Path

log = logging.getLogger(__name__)

# A stale weight file would shadow a new export that is sharded differently.
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def copy_user_files(previous_export: Path, new_export: Path) -> None:
    """Copy into `new_export` whatever `previous_export` has and it lacks, except the previous weights."""
    if not previous_export.is_dir():
        return
    if names := _copy_missing_entries(previous_export, new_export):
        log.info("Keeping files in %s that predate its new weights: %s.", previous_export, ", ".join(names))


def _copy_missing_entries(source_directory: Path, target_directory: Path, prefix: str = "") -> list[str]:
    copied_names = []
    for source in sorted(source_directory.iterdir()):
        target = target_directory / source.name
        name = prefix + source.name
        if target.is_dir() and source.is_dir():
            copied_names += _copy_missing_entries(source, target, f"{name}/")
        elif not target.exists() and not WEIGHT_FILE.fullmatch(name):
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, target, symlinks=True)
            else:
                shutil.copy2(source, target, follow_symlinks=False)
            copied_names.append(name)
    return copied_names

"""The files of a data set on the Hugging Face Hub."""

import functools
import os
import re

from nemo_rlhf.errors import UserError
from nemo_rlhf.hub_timeouts import clamp_hub_timeouts

PREFIX = "hub:"
_NAME = re.compile(rf"{PREFIX}([\w.-]+/[\w.-]+)(?:/([^:@]+))?(?::([\w.]+))?(?:@(.+))?")


@functools.cache  # so that a run's rows and its fingerprint come from one commit
def hub_files(source: str) -> list[str]:
    """`datasets` knows which files make up a split. It does not read them, as it would turn `007` into a number."""
    if not (parts := _NAME.fullmatch(source)):
        raise UserError(f"{source} is not of the form hub:OWNER/NAME[/SUBSET][:SPLIT][@REVISION].")
    repository, subset, split, revision = parts.groups()
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or it tells a server that the user did not name
    from datasets import load_dataset_builder  # type: ignore[import-untyped]  # takes seconds
    from huggingface_hub import hf_hub_download

    clamp_hub_timeouts()
    try:
        splits = load_dataset_builder(repository, subset, revision=revision).config.data_files
        if not splits:
            raise ConnectionError("it cannot be reached. Download the files, and name their folder.")
        if split not in splits and (split or len(splits) > 1):
            raise UserError(f"{source} has the splits {', '.join(map(str, splits))}. Name one after a colon.")
        urls = splits[split or next(iter(splits))]
        found = [re.fullmatch(r"hf://datasets/([^@]+)@([^/]+)/(.+)", url) for url in urls]
        if not all(found):
            raise UserError(f"{source} points to files that are not on the Hub.")
        return [hf_hub_download(one[1], one[3], repo_type="dataset", revision=one[2]) for one in found if one]
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"The Hub did not give {source}: {error}") from error

"""From what a `data` setting names to rows of one shape."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from nemo_rlhf.data import openassistant, shapes
from nemo_rlhf.data.faults import BadRow, listing, report_faults
from nemo_rlhf.data.field_names import FieldNames
from nemo_rlhf.data.files import Numbered, read_json_values, read_plain_prompts
from nemo_rlhf.data.settings import RowSettings, Source
from nemo_rlhf.data.sources import SPREADSHEET_SUFFIXES, mix, parts_of, suffix_of
from nemo_rlhf.data.tables import read_csv, read_parquet
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Conversation, Message

log = logging.getLogger(__name__)

AS_THEY_ARE = RowSettings()


@dataclass(frozen=True, slots=True)
class Row:
    """`replies` holds `completion`, or `chosen` and `rejected`, where the row has them."""

    path: str
    line: int
    prompt: Conversation
    replies: dict[str, str]
    prompt_was_text: bool
    columns: dict[str, Any]
    source_fields: dict[str, Any] = field(default_factory=dict)
    """The row as its file has it, before any field is renamed or parsed."""
    masked_responses: tuple[str, ...] = ()
    """The keys of `replies` that a loss flag excludes from training."""

    @property
    def opening(self) -> str:
        """What the user said first."""
        if isinstance(self.prompt, str):
            return self.prompt
        return next((message["content"] for message in self.prompt if message["role"] == "user"), "")

    @property
    def reply(self) -> str | None:
        return self.replies.get("completion", self.replies.get("chosen"))

    def as_dict(self) -> dict[str, Any]:
        masked = {
            name: [Message(role="assistant", content=self.replies[name], loss=False)] for name in self.masked_responses
        }
        return {"prompt": self.prompt, **self.replies, **masked, **self.columns}


def read_rows(source: Source, settings: RowSettings = AS_THEY_ARE, needs_columns: bool = True) -> list[Row]:
    """With `needs_columns`, each of `settings.columns` must be in some row."""
    parts, names = parts_of(source), FieldNames(settings.columns or {})
    contents = [[row for path in part.files for row in _file_rows(path, names, settings)] for part in parts]
    for part, rows in zip(parts, contents, strict=True):
        if not rows:
            raise UserError(f"{part.name} has no rows.")
    if needs_columns and names.never_found:
        raise UserError(f"data.columns names `{min(names.never_found)}`, and no row of {source} has that column.")
    return mix(parts, contents)


def _file_rows(path: str, names: FieldNames, settings: RowSettings) -> list[Row]:
    rows, faults = [], []
    values: Iterable[Numbered] = _values(path, names)
    first = list(islice(values, 1))
    values = chain(first, values)
    if first and openassistant.is_openassistant(first[0][1]):
        values = openassistant.join_messages(path, values)
    for line, value in values:
        try:
            for fields in shapes.instances(names.applied_to(value)):
                prompt, responses, was_text, masked_responses = shapes.understand(fields, settings.system)
                rows.append(Row(path, line, prompt, responses, was_text, fields, value, masked_responses))
        except BadRow as fault:
            faults.append(f"{path}:{line}: {fault}")
    if len(faults) > (settings.max_bad_rows or 0):
        report_faults(faults)
    if faults:
        log.warning("Skipped %d bad rows, as data.max_bad_rows allows:\n%s", len(faults), listing(faults))
    return rows


def _values(path: str, names: FieldNames) -> Iterator[Numbered]:
    match suffix_of(path):
        case ".csv":
            return read_csv(path, names.known)
        case ".tsv":
            return read_csv(path, names.known, "\t")
        case ".txt":
            return read_plain_prompts(path)
        case ".parquet":
            return read_parquet(path)
        case suffix if suffix in SPREADSHEET_SUFFIXES:
            raise UserError(f"{path} is a spreadsheet, and {suffix} files are not read. Export the sheet as CSV UTF-8.")
        case ".zip" | ".tar" | ".tgz" | ".7z" | ".zst" | ".bz2" | ".xz":
            raise UserError(f"{path} is an archive, and only .gz is decompressed. Extract it first.")
        case ".arrow" | ".feather" | ".pkl" | ".pickle" | ".docx" | ".pdf":
            raise UserError(f"{path}: {suffix_of(path)} files are not read. Save the rows as JSONL, CSV or Parquet.")
    return read_json_values(path)

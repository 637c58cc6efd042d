"""CSV, TSV and Parquet files."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rlhf.data import limits
from nemo_rlhf.data.files import Numbered, read_lines
from nemo_rlhf.errors import UserError

log = logging.getLogger(__name__)

LINES_BEFORE_HEADER = 20
PARQUET_BATCH = 32  # one stored value may stand for every row's, so a batch's size is known only once it is read
_NOT_IN_JSON = re.compile("date|time|duration|decimal|binary|extension")


class _Header(NamedTuple):
    lines_above: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]


def read_csv(path: str, known: Collection[str], usual_separator: str = ",") -> Iterator[Numbered]:
    """Cells stay text, and an empty one is absent. The header is the line that has the most of the `known` names."""
    csv.field_size_limit(limits.ROW_CHARACTERS)
    lines = read_lines(path)
    top = list(islice(lines, LINES_BEFORE_HEADER + 1))
    if not "".join(top).strip():
        return
    header = _find_header(path, top, known, usual_separator)
    names, is_padded = header.names, any(cell.startswith(" ") for cell in header.cells[1:])
    body, raw_lines = tee(chain(top[header.lines_above + 1 :], lines))
    has_quoted_header = top[header.lines_above].startswith('"')
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=is_padded, strict=True)
    line = first_line = header.lines_above + 2
    try:
        for cells in reader:
            record_lines = list(islice(raw_lines, first_line + reader.line_num - line))
            if not has_quoted_header and _may_be_separate_rows(record_lines, header):
                raise UserError(
                    f"{path}:{line}: a quote opens a cell here and closes on line {line + len(record_lines) - 1}, but "
                    "each of these lines is also a complete row. If the quotes are text, put those cells in double "
                    "quotes and double each quote in them. If it is one cell, put the header's names in double quotes."
                )
            if any(map(str.strip, cells)):
                yield line, _named(cells, names)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: {error}. Put a cell in double quotes if it holds {header.separator!r}, a line break or a "
            "quote, and double each quote in it."
        ) from error


def read_parquet(path: str) -> Iterator[Numbered]:
    """Rows count from 1. A value of a kind that JSON lacks, such as a date, becomes text."""
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        with parquet.ParquetFile(path) as file:
            packed = Path(path).stat().st_size
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.check_expansion(path, packed, sum(group.total_byte_size for group in groups))
            needs_conversion, unpacked, line = _NOT_IN_JSON.search(str(file.schema_arrow.types)), 0, 0
            for batch in file.iter_batches(PARQUET_BATCH, use_threads=False):
                limits.check_expansion(path, packed, unpacked := unpacked + (size := batch.nbytes))
                for place in range(len(batch)) if size > limits.ROW_CHARACTERS else ():
                    if batch.slice(place, 1).nbytes > limits.ROW_CHARACTERS:
                        raise limits.row_too_large(path, line + place + 1)
                rows = batch.to_pylist()
                for row in rows:
                    for name in row.keys() & {"tools", "functions"}:
                        row[name] = _drop_null_fields(row[name])
                yield from enumerate(
                    json.loads(json.dumps(rows, default=_as_text)) if needs_conversion else rows, line + 1
                )
                line += len(batch)
    except (OSError, ValueError, ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error


def _find_header(path: str, top: list[str], known: Collection[str], usual_separator: str) -> _Header:
    def recognised(header: _Header) -> int:
        return len(set(header.names) & set(known))

    candidates = [
        _Header(place, separator, next(csv.reader([line], delimiter=separator), []))
        for place, line in enumerate(top)
        for separator in (usual_separator, ",", ";", "\t")
    ]
    padded = [one._replace(cells=[re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in one.cells]) for one in candidates]
    header = max(padded, key=recognised)
    # A cell that happens to say "question" must not make a title of the real header and of the rows before it.
    above = (one for one in padded if one.lines_above < header.lines_above and one.separator == header.separator)
    is_in_a_table = any(all(one.names) and len(one.names) == len(header.names) > 1 for one in above)
    if not recognised(header) or (is_in_a_table and recognised(header) == 1 and "prompt" not in header.names):
        raise UserError(
            f"{path} has no header with a column such as `prompt`. It begins with {''.join(top).strip()[:60]!r}. "
            "Add a header, or name the prompt's column as data.columns.prompt=NAME."
        )
    if repeated := [name for name in known if header.names.count(name) > 1]:
        raise UserError(f"{path}:{header.lines_above + 1}: two columns are named `{repeated[0]}`.")
    if "".join(top[: header.lines_above]).strip():
        log.warning("%s: line %d is taken as the header, and those above it as a title.", path, header.lines_above + 1)
    return header


def _may_be_separate_rows(record_lines: list[str], header: _Header) -> bool:
    """Return whether a multi-line record reads equally well as unquoted rows, of which two have a stray quote."""
    if len(record_lines) == 1 or len(header.cells) == 1:
        return False
    rows = [line.split(header.separator) for line in record_lines if line.strip()]
    if any(len(cells) != len(header.cells) for cells in rows):
        return False
    if header.separator == "\t":  # in indented code, the first cell is empty
        return all(cells[0].strip() for cells in rows)
    # Prose has commas and semicolons, so a column of numbers must confirm the rows.
    return any(all(cell.strip().isdigit() for cell in column) for column in zip(*rows, strict=True))


def _drop_null_fields(value: Any) -> Any:
    """Remove the nulls with which Parquet pads each struct to the union of all rows' fields."""
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return [_drop_null_fields(item) for item in value] if isinstance(value, list) else value


def _named(cells: list[str], names: list[str]) -> dict[str, str]:
    """The first column may lack a name, as pandas' index does. Any other must then be empty."""
    if len(cells) != len(names) or ("" in names and any(c for c, n in zip(cells[1:], names[1:], strict=True) if not n)):
        raise csv.Error(f"this row has {len(cells)} cells, and the header names {sum(map(bool, names))}")
    return {name: cell for name, cell in zip(names, cells, strict=True) if name and cell}


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

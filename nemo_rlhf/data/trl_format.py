"""Converts rows to the dataset format of TRL's trainers."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_rlhf.data.faults import warn_of
from nemo_rlhf.data.loss_masks import get_label, is_truncated
from nemo_rlhf.data.rows import Row
from nemo_rlhf.errors import UserError


def convert_to_trl(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Yield rows whose prompt and responses are all messages, or all text if the prompts are already templated."""
    for row in rows:
        if isinstance(row.prompt, str) != isinstance(rows[0].prompt, str):
            raise UserError(
                f"{row.path}:{row.line}: format=trl cannot mix templated text and messages, "
                "since TRL detects the format from the first row."
            )
    warn_of(
        (row for row in rows if _needs_loss_mask(row)),
        "have a truncated or masked response, which TRL cannot mark, and are skipped",
    )
    has_arguments = any("chat_template_kwargs" in row.columns for row in rows)
    for row in rows:
        if not _needs_loss_mask(row):
            yield _convert_row(row, has_arguments)


def _needs_loss_mask(row: Row) -> bool:
    return bool(row.masked_responses) or any(is_truncated(row.columns, name) for name in row.replies)


def _convert_row(row: Row, has_arguments: bool) -> dict[str, Any]:
    converted: dict[str, Any]
    if isinstance(row.prompt, str):
        converted = {"prompt": row.prompt, **row.replies}
    else:
        converted = {"prompt": [{"role": message["role"], "content": message["content"]} for message in row.prompt]}
        converted |= {name: [{"role": "assistant", "content": text}] for name, text in row.replies.items()}
    converted |= row.columns
    if row.columns.get("tools") is not None:  # Arrow would pad each schema with the other rows' keys
        converted["tools"] = json.dumps(row.columns["tools"], ensure_ascii=False)
    if has_arguments:  # TRL unpacks this column with **, which fails on null
        converted["chat_template_kwargs"] = row.columns.get("chat_template_kwargs") or {}
    if "completion" in row.replies and (label := get_label(row.columns)) in (0, 1):
        converted["label"] = bool(label)
    return converted

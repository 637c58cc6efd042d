"""The message and row fields that exclude a response, or its end-of-turn token, from the loss."""

from collections.abc import Mapping
from typing import Any

from nemo_rlhf.data.faults import BadRow, brief

# The spellings of OpenAI, ms-swift, LLaMA-Factory, verl, slime and axolotl.
LOSS_FLAGS = (
    *("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
SPAN_MASKS = ("train_detail", "training_detail")
LABEL_FIELDS = ("label", "kto_tag")
ROW_WEIGHT_FIELDS = ("sample_weight", "loss_weight", "loss_scale")  # a bare `weight` may be any column
FINISH_FIELDS = ("finish_reason", "stop_reason", "done_reason")
TRUNCATION_REASONS = ("length", "max_tokens", "max_output_tokens", "model_length", "content_filter", "abort")
_MESSAGE_FIELDS = frozenset({*LOSS_FLAGS, *SPAN_MASKS, "masked"})
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def parse_number(value: Any) -> float | None:
    """Return the value of a number, a boolean or a table cell that spells one, and None for anything else."""
    if isinstance(value, str):
        value = _BOOLEANS.get(value.strip().lower(), value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_masked(message: Mapping[str, Any]) -> bool:
    """Return whether a message is excluded from the loss. A weight other than 0 or 1 raises BadRow."""
    verdicts = {}
    for name, value in message.items():
        if name not in _MESSAGE_FIELDS or value is None or value == []:
            continue
        if name in SPAN_MASKS:
            raise BadRow(f"`{name}` masks part of a message, which is not supported. Mask it whole with `loss: false`.")
        number = parse_number(value)
        if number not in (0, 1):
            raise BadRow(f"a message's `{name}` is {brief(value)}. Only true, false, 1 and 0 are supported.")
        verdicts[name] = number == (1 if name == "masked" else 0)  # torchtune's flag is inverted
    if len(set(verdicts.values())) > 1:
        raise BadRow(f"a message's loss flags {brief(list(verdicts))} contradict each other.")
    return any(verdicts.values())


def get_label(columns: Mapping[str, Any]) -> float | None:
    """Return the row's KTO label as a number, where 0 marks an undesirable response."""
    return next((parse_number(columns[name]) for name in LABEL_FIELDS if columns.get(name) is not None), None)


def get_row_weight(columns: Mapping[str, Any]) -> float | None:
    return next((parse_number(columns[name]) for name in ROW_WEIGHT_FIELDS if columns.get(name) is not None), None)


def drop_response_annotations(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the columns that describe a row's own response, for a row whose response is replaced."""
    names = {*ROW_WEIGHT_FIELDS, *FINISH_FIELDS, "truncated"}
    if get_label(columns) in (0, 1):
        names.update(LABEL_FIELDS)
    return {name: value for name, value in columns.items() if name not in names}


def is_truncated(columns: Mapping[str, Any], response_name: str) -> bool:
    """Return whether sampling of `completion`, `chosen` or `rejected` stopped before the model ended its turn."""
    prefix = "" if response_name == "completion" else f"{response_name}_"
    for name in FINISH_FIELDS:
        if (reason := columns.get(prefix + name)) is not None:
            return str(reason).strip().lower() in TRUNCATION_REASONS
    return parse_number(columns.get(f"{prefix}truncated")) == 1

"""Parses the row fields that are chat template arguments into the columns `tools` and `chat_template_kwargs`."""

import json
from typing import Any

from nemo_rlhf.data.faults import BadRow, brief
from nemo_rlhf.data.loss_masks import parse_number
from nemo_rlhf.data.messages import as_text

TEMPLATE_FIELDS = ("tools", "functions", "chat_template_kwargs", "enable_thinking")
# Parameters of `apply_chat_template` that control rendering or tokenization, and are not template variables.
_RESERVED_ARGUMENTS = frozenset(
    {
        *("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
        *("tokenizer_kwargs", "sanitize_control_tokens"),
    }
)


def describe_renaming(name: str) -> str:
    return f"If `{name}` is not for the model, rename it with data.columns.unused_{name}={name}."


def normalize_template_fields(fields: dict[str, Any]) -> None:
    """Rewrite `fields` in place. Tables and LLaMA-Factory store these fields as JSON strings."""
    if fields.keys().isdisjoint(TEMPLATE_FIELDS):
        return
    arguments = _parse_arguments(fields)
    tools = _parse_tools(fields.get("tools"), "tools")
    tools = _parse_tools(arguments.pop("tools", None), "chat_template_kwargs") or tools
    if not tools:  # OpenAI's earlier format
        functions = _parse_tools(fields.get("functions"), "functions")
        tools = [one if "function" in one else {"type": "function", "function": one} for one in functions]
    for name, value in {"tools": tools, "chat_template_kwargs": arguments}.items():
        if value or fields.get(name) is not None:
            as_text(json.dumps(value, ensure_ascii=False), name)  # rejects lone surrogates
            fields[name] = value


def _parse_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    value = _decode_json(fields.get("chat_template_kwargs"))
    if not isinstance(value, dict | None):
        raise BadRow(f"`chat_template_kwargs` must be a JSON object, and is {brief(value)}.")
    arguments = {name: argument for name, argument in (value or {}).items() if argument is not None}
    if reserved := _RESERVED_ARGUMENTS.intersection(arguments):
        raise BadRow(f"`chat_template_kwargs` has `{min(reserved)}`, which is not a template variable.")
    if (flag := fields.get("enable_thinking")) is not None:  # verl's column
        number = parse_number(flag)
        if number not in (0, 1):
            raise BadRow(f"`enable_thinking` must be true or false, and is {brief(flag)}.")
        arguments.setdefault("enable_thinking", bool(number))
    return arguments


def _parse_tools(value: Any, name: str) -> list[dict[str, Any]]:
    decoded = _decode_json(value)
    if decoded is None:
        return []
    tools = [_decode_json(tool) for tool in decoded] if isinstance(decoded, list) else [decoded]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"`{name}` must list tools as JSON schemas, and is {brief(value)}. {describe_renaming(name)}")
    return tools


def _decode_json(value: Any) -> Any:
    """Return the value that a JSON string encodes. Any other value is returned unchanged, for the caller to check."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError):
        return value

"""The ways in which a conversation is written down: messages, named speakers, a transcript, or templated text."""

import re
from os.path import commonprefix
from typing import Any

from nemo_rlhf.data.faults import BadRow, brief
from nemo_rlhf.data.limits import CONVERSATION_MESSAGES
from nemo_rlhf.data.loss_masks import is_masked
from nemo_rlhf.records import Conversation, Message

ROLES = ("system", "developer", "user", "assistant", "tool")
SPEAKERS = {role: role for role in ROLES} | {"human": "user", "prompter": "user"}
SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant")
# How the common chat templates begin. DeepSeek's bars are full-width.
TEMPLATED = re.compile(
    r"\s*(?:<s> ?|<bos>|<\|startoftext\|>|<\|endoftext\|>|\[gMASK\]<sop>\n?)?"
    r"(<\|(?:im_start|begin_of_text|start_header_id|start_of_role|start|system|user)\|>|<start_of_turn>"
    r"|\[INST\]|\[SYSTEM_PROMPT\]|<extra_id_0>System|<extra_id_1>User|<\uff5c(?:begin▁of▁sentence|User)\uff5c>)"
)
TOOL_CALL_FIELDS = ("tool_calls", "function_call", "function_calls", "tool_call_id")
TOOL_CALL_ROLES = ("tool_call", "function_call", "function", "tool_response", "observation", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
_TRANSCRIPT = re.compile(r"\s*Human:")
_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content|from)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRow(f"`{name}` must be text, and is {brief(value)}.")
    if not value.isascii() and _SURROGATE.search(value):
        raise BadRow(f"`{name}` has half of a character (a lone surrogate).")
    return value


def as_conversation(prompt: Any) -> Conversation:
    if isinstance(prompt, list):
        return as_messages(prompt, "prompt")
    text = as_text(prompt, "prompt")
    if TEMPLATED.match(text):
        return text
    if is_transcript_prompt(text):
        _, *pieces = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + text.strip().removesuffix(_ASSISTANT))
        return as_messages([{"from": a, "value": b} for a, b in zip(pieces[::2], pieces[1::2], strict=True)], "prompt")
    return [Message(role="user", content=as_plain_text(text, "prompt"))]


def as_plain_text(value: Any, name: str) -> str:
    """Where messages could stand too."""
    if _PRINTED_MESSAGES.fullmatch(as_text(value, name)):
        raise BadRow(f"`{name}` is a list of messages that was printed as text. Give such rows as JSONL or Parquet.")
    return value


def as_messages(value: Any, name: str, mask: Any = None) -> list[Message]:
    """From `role` and `content`, or from ShareGPT's and NeMo's `from` and `value`."""
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise BadRow(f"`{name}` must be a list of objects with `role` and `content`, and is {brief(value)}.")
    if len(value) > CONVERSATION_MESSAGES:
        raise BadRow(f"`{name}` has more than {CONVERSATION_MESSAGES:,} messages.")
    if value[0].get("from") is None:
        return [_message(one.get("role"), one.get("content"), one, name) for one in value]
    speakers = [as_text(one.get("from"), "from").strip().lower() for one in value]
    roles = _masked_roles(speakers, as_text(mask, "mask")) if mask else SPEAKERS
    return [
        _message(roles.get(speaker, speaker), one.get("value"), one, name)
        for speaker, one in zip(speakers, value, strict=True)
    ]


def is_transcript_prompt(text: str) -> bool:
    """Anthropic's `Human:` and `Assistant:` turns, up to where a reply begins."""
    return bool(_TRANSCRIPT.match(text)) and text.rstrip().endswith(_ASSISTANT)


def shared_prompt(chosen: str, rejected: str) -> str | None:
    """Of two texts that each hold the prompt and a reply. Only a transcript or a template shows where that begins."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071  these are texts, not paths
    if _TRANSCRIPT.match(shared):
        start = shared.find(_ASSISTANT, max(shared.rfind(_HUMAN), 0))
        return shared[: start + len(_ASSISTANT)] if start >= 0 else None
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)] or None


def format_think_block(reasoning: Any) -> str:
    return f"<think>\n{as_text(reasoning, 'reasoning_content').strip()}\n</think>\n\n" if reasoning else ""


def _masked_roles(speakers: list[str], mask: str) -> dict[str, str]:
    """NeMo's `mask` names whoever is not trained on. That is the user, and the other speaker is the assistant."""
    masked = {name.strip() for name in mask.lower().split(",")}
    talking = set(speakers) - {"system"}
    if len(talking - masked) > 1 or not talking & masked:
        raise BadRow(f"`mask` is {brief(mask)}, and must name all but one of the speakers {brief(sorted(talking))}.")
    return {speaker: "user" if speaker in masked else "assistant" for speaker in talking}


def _message(role: Any, content: Any, fields: dict[str, Any], name: str) -> Message:
    if role in TOOL_CALL_ROLES:
        raise BadRow(f"`{name}` has the role {brief(role)}, and tool calls are not supported.")
    if role not in ROLES:
        raise BadRow(f"`{name}` has the role {brief(role)}. Known roles: {', '.join(ROLES)}.")
    for key in TOOL_CALL_FIELDS:
        if fields.get(key):
            raise BadRow(f"`{name}` has `{key}`, and tool calls are not supported.")
    for key in ("tools", "functions"):
        if fields.get(key):
            raise BadRow(f"`{name}` has a message with `{key}`. Move them to the row's `tools`.")
    reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
    message = Message(role=role, content=format_think_block(reasoning) + _content(content))
    if role == "assistant" and _is_message_masked(fields, content):
        message["loss"] = False
    return message


def _is_message_masked(fields: dict[str, Any], content: Any) -> bool:
    masked_parts = {is_masked(part) for part in content} if isinstance(content, list) else set()
    if len(masked_parts) > 1:
        raise BadRow("loss flags mask only some content parts of a message, which is not supported.")
    return is_masked(fields) or any(masked_parts)


def _content(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(map(_parse_content_part, value))
    if isinstance(value, dict) and "answer" in value:  # Arena-Hard's answers
        return as_text(value["answer"], "answer")
    return as_text(value, "content")


def _parse_content_part(part: dict[str, Any]) -> str:
    """Read OpenAI's `text`, LLaMA-Factory's `value`, torchtune's `content` or Anthropic's `thinking`."""
    part_type = part.get("type")
    if part_type not in (*_TEXT_PARTS, *_REASONING_PARTS):
        raise BadRow(f"a content part has the type {brief(part_type)}. Only text and reasoning are supported.")
    text = next((part[key] for key in ("text", "value", "content", "thinking") if part.get(key) is not None), None)
    return format_think_block(text) if part_type in _REASONING_PARTS else as_text(text, "text")

"""The shapes in which rows come, brought to one. What is understood is taken out of the fields. Null means absent."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nemo_rlhf.data.faults import BadRow, brief
from nemo_rlhf.data.loss_masks import FINISH_FIELDS
from nemo_rlhf.data.messages import (
    TEMPLATED,
    as_conversation,
    as_messages,
    as_plain_text,
    as_text,
    format_think_block,
    is_transcript_prompt,
    shared_prompt,
)
from nemo_rlhf.data.template_fields import TEMPLATE_FIELDS, describe_renaming, normalize_template_fields
from nemo_rlhf.records import Conversation, Message

Fields = dict[str, Any]

PROMPT_FIELDS = ("prompt", "messages", "conversations", "instruction", "question", "turns", "input", "text")
REPLY_FIELDS = ("completion", "chosen", "rejected")
SYNONYMS = {
    "chosen_response": "chosen",
    "rejected_response": "rejected",
    "chosen_messages": "chosen",
    "rejected_messages": "rejected",
    "conversation": "conversations",
    "response": "output",
    "system_prompt": "system",
}
OTHER_FIELDS = ("output", "system", "answer", "context", "mask", "label", "ranked_replies", "reward_model")
KNOWN_FIELDS = frozenset({*PROMPT_FIELDS, *REPLY_FIELDS, *SYNONYMS, *OTHER_FIELDS})
CASELESS_FIELDS = KNOWN_FIELDS | {*TEMPLATE_FIELDS, *FINISH_FIELDS, "kto_tag"}
MEDIA_FIELDS = ("images", "videos", "audios", "image", "video", "audio")
_MEDIA_FILE = re.compile(r"^data:|\.(jpe?g|png|gif|webp|bmp|mp4|avi|mov|webm|wav|mp3|flac|ogg)$", re.IGNORECASE)
_MIN_QUOTED_LENGTH = 20  # a shorter input can occur in the prompt by coincidence


class Understood(NamedTuple):
    prompt: Conversation
    replies: dict[str, str]
    prompt_was_text: bool
    masked_responses: tuple[str, ...]


def instances(fields: Fields) -> Iterator[Fields]:
    """Self-Instruct lists several inputs and outputs under one instruction. Each is a row."""
    if "instruction" not in fields or not (listed := fields.pop("instances", None)):
        yield fields
    elif isinstance(listed, list) and all(isinstance(instance, dict) for instance in listed):
        yield from (fields | instance for instance in listed)
    else:
        raise BadRow("`instances` must be a list of objects with `input` and `output`.")


def understand(fields: Fields, default_system: str | None = None) -> Understood:
    if fields.get("history"):
        raise BadRow("`history` is not read. Give the earlier turns in `messages`.")
    _reject_media(fields)
    normalize_template_fields(fields)
    given = _take_replies(fields)
    prompt = _take_dialogue(fields, given) or _take_prompt(fields, given)
    if not given and (output := fields.pop("output", None)) is not None:
        given["completion"] = output
    if ("chosen" in given) != ("rejected" in given):
        raise BadRow("`chosen` and `rejected` must come together.")
    conversation, responses = _split_replies(given, [] if prompt is None else as_conversation(prompt))
    replies = {name: message["content"] for name, message in responses.items()}
    masked_responses = tuple(name for name, message in responses.items() if "loss" in message)
    if fields.get("reasoning_content") and "completion" in replies and "</think>" not in replies["completion"]:
        replies["completion"] = format_think_block(fields.pop("reasoning_content")) + replies["completion"]
    if not conversation:
        found = ", ".join(f"`{name}`" for name in [*given, *fields]) or "nothing"
        raise BadRow(
            f"no prompt. Expected one of {', '.join(PROMPT_FIELDS)}; found {found}. "
            "Name its column as data.columns.prompt=NAME."
        )
    if isinstance(prompt, str) and is_transcript_prompt(prompt):
        prompt, replies = conversation, {name: reply.removeprefix(" ") for name, reply in replies.items()}
    if isinstance(conversation, list):
        if conversation[-1]["role"] not in ("user", "tool") or not conversation[-1]["content"].strip():
            raise BadRow("the prompt must end with a message from the user that is not empty.")
        if conversation[0]["role"] != "system" and (system := fields.pop("system", None) or default_system):
            conversation = [Message(role="system", content=as_text(system, "system")), *conversation]
    if isinstance(verl := fields.get("reward_model"), dict) and fields.get("answer") is None and "ground_truth" in verl:
        fields["answer"] = verl["ground_truth"]
    _texts(fields, "later_turns")
    return Understood(conversation, replies, isinstance(prompt, str), masked_responses)


def _reject_media(fields: Fields) -> None:
    for name in MEDIA_FIELDS:
        value = fields.get(name)
        if value and (isinstance(value, list | dict) or (isinstance(value, str) and _MEDIA_FILE.search(value))):
            raise BadRow(f"the row has `{name}`, and only text is supported. {describe_renaming(name)}")


def _take_replies(fields: Fields) -> Fields:
    given = {name: reply for name in REPLY_FIELDS if (reply := fields.pop(name, None)) is not None}
    if ranked := _texts(fields, "ranked_replies", at_least=2):
        given = given or {"chosen": ranked[0], "rejected": ranked[-1]}
    return given


def _take_dialogue(fields: Fields, given: Fields) -> list[Message] | None:
    """A last message from the assistant is the completion, or `chosen` beside ms-swift's lone `rejected`."""
    name, value = "messages", fields.pop("messages", None)
    if value is None:
        name, value = "conversations", fields.pop("conversations", None)
    if value is None or (given and fields.get("prompt") is not None):
        return None
    fields.pop("prompt", None)
    messages = as_messages(value, name, fields.pop("mask", None) if name == "conversations" else None)
    if messages[-1]["role"] == "assistant":
        reply = messages.pop()
        if not given:
            given["completion"] = reply
        elif given.keys() == {"rejected"}:
            given.update(chosen=reply, rejected=given.pop("rejected"))
    return messages


def _take_prompt(fields: Fields, given: Fields) -> Any:
    if (prompt := fields.pop("prompt", None)) is not None:
        return _join_prompt_inputs(prompt, fields) if isinstance(prompt, str) else prompt
    if fields.get("instruction") is not None:
        return _with_context(fields, "instruction")
    if asked := _texts(fields, "turns", at_least=1):
        del fields["turns"]
        fields["later_turns"] = asked[1:]
        return asked[0]
    for name in ("question", "input", "text"):
        if name != "text" and isinstance(fields.get(name), str):
            return _with_context(fields, name)
        if fields.get(name) is not None:
            return fields.pop(name) if isinstance(fields[name], list) else as_text(fields.pop(name), name)
    return _take_shared_prompt(fields, given)


def _with_context(fields: Fields, request: str) -> str:
    text = as_text(fields.pop(request), request)
    if request == "instruction" and isinstance(fields.get("question"), str):
        text = _append_input(text, fields["question"], "question")
    for name in ("input", "context"):
        text = _append_input(text, fields.pop(name, None), name)
    return text


def _join_prompt_inputs(prompt: str, fields: Fields) -> str:
    """Append `input` and `context`, which also stay columns for reward functions."""
    instruction = fields.get("instruction")
    if isinstance(instruction, str) and instruction.strip():
        if instruction.strip() not in prompt:
            raise BadRow(
                "the row has both `prompt` and a different `instruction`. If the instruction comes first, set "
                f"data.columns.input=prompt. {describe_renaming('instruction')}"
            )
        if all(str(fields.get(name) or "").strip() in prompt for name in ("input", "context")):
            return prompt  # it was formatted from these fields
    is_formatted = TEMPLATED.match(prompt) or is_transcript_prompt(prompt)
    for name in ("input", "context"):
        text = _format_input(fields.get(name), name)
        if not is_formatted:
            prompt = _append_input(prompt, text, name)
        elif text.strip() not in prompt:
            raise BadRow(
                f"`{name}` cannot be appended to a `prompt` that is already templated. {describe_renaming(name)}"
            )
    return prompt


def _append_input(request: str, value: Any, name: str) -> str:
    text = _format_input(value, name)
    stripped = text.strip()
    is_quoted = len(stripped) >= _MIN_QUOTED_LENGTH and stripped in request
    if not stripped or is_quoted or request.rstrip().endswith(f"\n{stripped}"):
        return request
    return f"{request}\n\n{text}" if request.strip() else text


def _format_input(value: Any, name: str) -> str:
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    if isinstance(value, int | float):
        return str(value)
    passages = value if isinstance(value, list) else [value]
    if not all(isinstance(passage, str) for passage in passages):
        raise BadRow(f"`{name}` must be text to join the prompt, and is {brief(value)}. {describe_renaming(name)}")
    return as_text("\n\n".join(passages), name)


def _take_shared_prompt(fields: Fields, given: Fields) -> str | None:
    """Two replies may well begin alike, so where another column could hold the prompt, only a transcript is split."""
    chosen, rejected = given.get("chosen"), given.get("rejected")
    if not (isinstance(chosen, str) and isinstance(rejected, str) and (prompt := shared_prompt(chosen, rejected))):
        return None
    if not is_transcript_prompt(prompt) and any(isinstance(value, str | list) for value in fields.values()):
        return None
    given.update(chosen=chosen.removeprefix(prompt), rejected=rejected.removeprefix(prompt))
    return prompt


def _split_replies(given: Fields, prompt: Conversation) -> tuple[Conversation, dict[str, Message]]:
    if not given:
        return prompt, {}
    contexts, responses = zip(*(_split_reply(reply, name, prompt) for name, reply in given.items()), strict=True)
    if any(context != contexts[0] for context in contexts):
        raise BadRow("`chosen` and `rejected` must differ in their last message alone.")
    return contexts[0], dict(zip(given, responses, strict=True))


def _split_reply(reply: Any, name: str, prompt: Conversation) -> tuple[Conversation, Message]:
    """A reply is text, a message, or messages: the new ones alone, or the whole conversation."""
    if not isinstance(reply, list | dict):
        return prompt, Message(role="assistant", content=as_plain_text(reply, name))
    *earlier, last = as_messages([reply] if isinstance(reply, dict) else reply, name)
    if last["role"] != "assistant":
        raise BadRow(f"`{name}` must end with a message from the assistant.")
    if not earlier or prompt[-len(earlier) :] == earlier:
        return prompt, last
    if isinstance(prompt, list) and earlier[0]["role"] == "assistant":
        return [*prompt, *earlier], last
    if isinstance(prompt, str) or any(message not in earlier for message in prompt):
        raise BadRow(f"`{name}` holds a conversation that differs from `prompt`.")
    return earlier, last


def _texts(fields: Fields, name: str, at_least: int = 0) -> list[str]:
    if (value := fields.get(name)) is None:
        return []
    if not isinstance(value, list) or len(value) < at_least:
        raise BadRow(f"`{name}` must be a list of {at_least} or more texts, and is {brief(value)}.")
    fields[name] = [as_text(item.get("content") if isinstance(item, dict) else item, name) for item in value]
    return fields[name]

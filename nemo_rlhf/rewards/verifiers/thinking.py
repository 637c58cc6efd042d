"""A reply's think block: whether it is well formed, and what the reply says outside it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Text = str | Sequence[Mapping[str, Any]]

OPEN, CLOSE = "<think>", "</think>"
TAG = re.compile(f"({OPEN}|{CLOSE})")


def think_format(prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
    """1 for one think block and then an answer, neither of them empty, and otherwise 0."""
    return [float(_is_well_formed(_whole_turn(*pair))) for pair in zip(prompts, completions, strict=True)]


def without_thinking(prompt: Text, completion: Text) -> str:
    """A block that is never closed runs to the end, so a reply that was cut off while thinking says nothing."""
    said: list[str] = []
    is_thinking = False
    for piece in TAG.split(_whole_turn(prompt, completion)):
        if piece == CLOSE and not is_thinking:
            said.clear()  # a chat template opened the block, which a prompt given as messages does not show
        if piece in (OPEN, CLOSE):
            is_thinking = piece == OPEN
        elif not is_thinking:
            said.append(piece)
    return "\n".join(said).strip()


def _is_well_formed(turn: str) -> bool:
    match TAG.split(turn):
        case [before, opening, thought, closing, answer] if (opening, closing) == (OPEN, CLOSE):
            return not before.strip() and bool(thought.strip() and answer.strip())
    return False


def _whole_turn(prompt: Text, completion: Text) -> str:
    """The reply, with the opening tag put back if the prompt supplied it."""
    return OPEN * _assistant_text(prompt).rstrip().endswith(OPEN) + _assistant_text(completion)


def _assistant_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    if not text or text[-1].get("role", "assistant") != "assistant":
        return ""
    return text[-1].get("content") or ""

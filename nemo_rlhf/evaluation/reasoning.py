"""Separates a response's think block from its final answer, so that models and answer files compare fairly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nemo_rlhf.records import Completion
from nemo_rlhf.rewards.verifiers.thinking import CLOSE, OPEN


class SplitResponse(NamedTuple):
    thought: str | None
    """None if the response has no think block."""
    answer: str


def split_reasoning(text: str, assistant_prefix: str = "") -> SplitResponse:
    """Split `text` at the first `</think>`. As in Arena-Hard, `text` stands in for an answer that is missing."""
    thought, closing_tag, answer = text.partition(CLOSE)
    if not closing_tag and not (assistant_prefix + text).lstrip().startswith(OPEN):
        return SplitResponse(None, text)
    return SplitResponse(_remove_opening_tag(thought).strip(), answer.strip() or text)


def align_responses(responses: Sequence[Completion], keeps_reasoning: bool) -> list[Completion]:
    """Put all players' responses to one prompt in the same form: whole turns, or final answers alone.

    A file may lack the `<think>` that a chat template wrote. Responses that differ only in that become equal.
    """
    opened_texts = {
        _remove_opening_tag(response.text).strip(): response.text
        for response in responses
        if response.text.lstrip().startswith(OPEN)
    }
    aligned = []
    for response in responses:
        text = response.text
        if not text.lstrip().startswith(OPEN):
            is_unopened = CLOSE in text and OPEN not in text.partition(CLOSE)[0]
            text = opened_texts.get(text.strip(), f"{OPEN}\n{text}" if is_unopened else text)
        if not keeps_reasoning:
            text = split_reasoning(text).answer.strip()
        aligned.append(replace(response, text=text))
    return aligned


def _remove_opening_tag(text: str) -> str:
    return text.lstrip().removeprefix(OPEN)

"""Checks whether a response's final answer equals the reference."""

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rlhf.rewards.verifiers import symbolic
from nemo_rlhf.rewards.verifiers.answer_sets import split_elements
from nemo_rlhf.rewards.verifiers.final_answers import (
    MAX_CHARACTERS,
    extract_values,
    find_last_values,
    find_marked_answers,
    is_prose,
    is_unmarked_reference,
    normalize_text,
)
from nemo_rlhf.rewards.verifiers.options import read_option, remove_option_label
from nemo_rlhf.rewards.verifiers.plain_numbers import read_number
from nemo_rlhf.rewards.verifiers.thinking import Text, without_thinking

# The working in `9 * 2 = 18` or `x = 18`, but not in `x = 17, x = 18` or `x >= 18`.
WORKING = re.compile(r"^(?:(?!or|and|[,;<>!]|\\[lgn]e).)*=")


@dataclass(frozen=True)
class _Reference:
    values: tuple[str, ...]
    """One value, or the elements of a set."""
    option: str | None = None
    """The letter of a multiple-choice answer."""


def math_answer(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    answer: Sequence[Any] | None = None,
    finish_reasons: Sequence[str | None] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 if the response gives the answer in the column `answer` and no other, else 0. None if that is unreadable."""
    absent = [None] * len(completions)
    rows = zip(
        prompts,
        completions,
        absent if answer is None else answer,
        absent if finish_reasons is None else finish_reasons,
        strict=True,
    )
    return [
        _score_response(_read_reference(reference), without_thinking(prompt, completion), finish_reason == "length")
        for prompt, completion, reference, finish_reason in rows
    ]


def _score_response(reference: _Reference | None, response: str, is_truncated: bool) -> float | None:
    if reference is None:
        return None
    text = normalize_text(response)
    answers = find_marked_answers(text, is_truncated)
    # The last number of a truncated response is an intermediate result.
    if not answers and not is_truncated:
        answers = [text] if reference.option and read_option(text) else find_last_values(text)
    if not answers:
        return 0.0
    if len(reference.values) > 1:
        return float(_matches_set(reference.values, answers))
    return float(all(_matches_value(reference, answer) for answer in answers))


def _matches_value(reference: _Reference, answer: str) -> bool:
    if reference.option and (option := read_option(answer)):
        return option == reference.option
    values = extract_values(remove_option_label(answer))
    return bool(values) and all(_are_equal(reference.values[0], value) for value in values)


def _matches_set(expected: Sequence[str], answers: Sequence[str]) -> bool:
    """The answers together must hold every element of `expected` and no other."""
    if sum(map(len, answers)) > MAX_CHARACTERS:
        return False
    for has_thousands_separators in (True, False):  # `64,729` may be one number or two
        actual = [element for answer in answers for element in _read_elements(answer, has_thousands_separators)]
        has_no_extra = all(any(_are_equal(element, value) for element in expected) for value in actual)
        if has_no_extra and all(any(_are_equal(element, value) for value in actual) for element in expected):
            return True
    # One formula may stand for several values, as `\pm 2` does.
    formula = ", ".join(expected)
    return all(not read_number(answer) and not is_prose(answer) and _are_equal(formula, answer) for answer in answers)


def _read_elements(answer: str, has_thousands_separators: bool) -> list[str]:
    elements = split_elements(answer, has_thousands_separators)
    if any(map(is_prose, elements)):
        return [element for value in extract_values(answer) for element in split_elements(value)]
    return elements


def _read_reference(reference: Any) -> _Reference | None:
    if isinstance(reference, bool) or not isinstance(reference, str | numbers.Number):
        return None
    # A float's last digits are noise, as in 0.1 + 0.2.
    text = normalize_text(f"{reference:.15g}" if isinstance(reference, float) else str(reference))
    marked_answers = find_marked_answers(text)
    answers = marked_answers or [text]
    if len(answers[0]) > MAX_CHARACTERS:
        return None
    if option := read_option(answers[0]):
        is_consistent = all(read_option(answer) == option for answer in answers)
        return _Reference((option,), option) if is_consistent else None
    elements = split_elements(answers[0])
    if len(elements) > 1 and all(not is_prose(element) and _can_read(element) for element in elements):
        is_consistent = all(_matches_set(elements, [answer]) for answer in answers[1:])
        return _Reference(tuple(elements)) if is_consistent else None
    if not marked_answers and not is_unmarked_reference(text):
        return None
    values = [value for answer in answers for value in extract_values(answer)]
    if values and _can_read(values[0]) and all(_are_equal(values[0], value) for value in values[1:]):
        return _Reference((values[0],))
    return None


def _can_read(value: str) -> bool:
    return bool(read_number(value)) or symbolic.can_read(value)


def _are_equal(expected: str, actual: str) -> bool:
    if len(actual) > MAX_CHARACTERS:
        return False
    expected_number = read_number(expected)
    actual_number = read_number(WORKING.sub("", actual) if expected_number else actual)
    if expected_number and actual_number:
        return expected_number.equals(actual_number)
    return expected == actual or symbolic.are_equal(
        expected_number.latex if expected_number else expected, actual_number.latex if actual_number else actual
    )

"""Finding the score that a judgment wrote, and the label that a verdict wrote."""

import math
import re
from typing import NamedTuple

from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards import user_function
from nemo_rlhf.rewards.deadline import Overdue, interrupt_after
from nemo_rlhf.rewards.settings import JudgeSettings, PairwiseSettings
from nemo_rlhf.rewards.user_function import FUNCTION_NAME, UserFunction, parse_score

_DECORATION = r"[*_`\"'\[(]"
_SUM = r"(?:[0-9][0-9./ ]*\+[0-9./+ ]+= *)?"
_NOT_A_BOUND = "".join(rf"(?<!{word} )" for word in ("max", "maximum", "min", "minimum", "possible"))
# Never only a part of the number that is there, nor the start of a range ("0-5") or of a sum.
_NUMBER = r"(?P<score>-?(?:[0-9]++(?:[.,][0-9]++)?+|\.[0-9]++))(?!(?:-| to | *\+ *)[0-9])"
_NOT_A_LIST_ITEM = r"(?![0-9]+[.)] +\S)"
_SCALE = re.compile(rf"{_DECORATION}*\]* *(?:/|out of) *([0-9]+)")
_GAP = rf"(?:{_DECORATION}| )*"
_SLOT_NOUN = rf"(?:(?i:judge?ment|reply|response|answer|assistant){_GAP})?"


class WrittenScore(NamedTuple):
    value: float
    in_range: bool
    start: int
    end: int


class ScoreParser:
    """The last score in a text counts: earlier ones are usually quoted from the rubric or from the reply."""

    def __init__(self, settings: JudgeSettings, group: str = "judge") -> None:
        self._settings = settings
        self._setting_name = f"{group}.parser" if settings.parser else None
        self._function: UserFunction | None = None
        line_break = rf"(?:\s*\n\s*{_NOT_A_LIST_ITEM}{_GAP})?"
        self._pattern = re.compile(f"{_NOT_A_BOUND}{_cue(settings.cue)}{line_break}{_SUM}{_NUMBER}", re.IGNORECASE)
        if settings.parser and FUNCTION_NAME.fullmatch(settings.parser):
            if settings.score == "expected":
                raise UserError(
                    f"A function as {group}.parser cannot tell where the score stands, which an expected score needs. "
                    f"Give a regular expression, or set {group}.score=sampled."
                )
            self._function = UserFunction(settings.parser)
        elif settings.parser:
            self._pattern = _compile(f"{group}.parser", settings.parser)

    def __call__(self, text: str) -> WrittenScore | None:
        if self._function:
            try:
                value = parse_score(self._function(text), self._function.name)
            except UserError as error:
                raise UserError(f"{self._setting_name} failed on {text!r}: {error}") from error
            return None if value is None else WrittenScore(value, self._in_range(value), 0, 0)

        for match in reversed(_find_matches(self._pattern, text, self._setting_name)):
            if math.isfinite(value := _number(match[1])):
                scale = _SCALE.match(text, match.end(1))
                on_our_scale = not scale or float(scale[1]) == self._settings.max_score
                return WrittenScore(value, on_our_scale and self._in_range(value), *match.span(1))
        return None

    def without_scores(self, text: str) -> str:
        """Each score goes with its cue, its scale and the Markdown around them."""
        for match in reversed(_find_matches(self._pattern, text, self._setting_name)):
            text = text[: match.start()].rstrip("*_`#") + text[_end_of_score(text, match) :]
        return text.strip()

    def through_score(self, text: str) -> str:
        """The text without whatever follows its last score."""
        matches = [] if self._function else _find_matches(self._pattern, text, self._setting_name)
        return text[: _end_of_score(text, matches[-1])] if matches else text

    def _in_range(self, value: float) -> bool:
        return self._settings.min_score <= value <= self._settings.max_score


class VerdictParser:
    """The last label counts, as 1 for the first slot and 0 for the second."""

    def __init__(self, group: str, settings: PairwiseSettings) -> None:
        self._labels = settings.labels
        self._setting_name = f"{group}.parser" if settings.parser else None
        label = "|".join(map(re.escape, settings.labels))
        # "A or B" repeats the instruction, and "A tie" names no one.
        undecided = rf"\W*(?:or|and|/|\|)\W*{_SLOT_NOUN}(?:{label})| (?:tie|draw)\b"
        after_cue = rf"(?i:{_cue(settings.cue)})\s*{_GAP}{_SLOT_NOUN}({label})(?!\w|{undecided})"
        self._pattern = _compile(f"{group}.parser", settings.parser or after_cue)

    def __call__(self, text: str) -> WrittenScore | None:
        for match in reversed(_find_matches(self._pattern, text, self._setting_name)):
            if match[1] in self._labels:
                return WrittenScore(float(match[1] == self._labels[0]), True, *match.span(1))
        return None


def _find_matches(pattern: re.Pattern[str], text: str, setting_name: str | None) -> list[re.Match[str]]:
    """Search `text`. A user's pattern, from `setting_name`, has a timeout, since it may backtrack exponentially."""
    if setting_name is None:
        return list(pattern.finditer(text))
    timeout = user_function.TIMEOUT
    try:
        with interrupt_after(timeout):
            return list(pattern.finditer(text))
    except Overdue:
        raise UserError(f"{setting_name} did not finish matching within {timeout:g} seconds on {text!r}.") from None


def _cue(cue: str) -> str:
    """The cue with any Markdown around its parts."""
    label, colon, _ = cue.strip().partition(":") if cue.rstrip(" [(*").endswith(":") else (cue.strip(), "", "")
    word_start = r"(?<![^\W_])" if label[:1].isalnum() else ""
    return f"{word_start}{re.escape(label)}{_GAP}{colon}{_GAP}"


def _end_of_score(text: str, match: re.Match[str]) -> int:
    end = (_SCALE.match(text, match.end()) or match).end()
    return len(text) - len(text[end:].lstrip("*_`])."))


def _compile(setting: str, expression: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise UserError(f"{setting} is not a valid regular expression: {error}.") from error
    if pattern.groups != 1:
        raise UserError(f"{setting} must have one group, around the answer, and has {pattern.groups}.")
    return pattern


def _number(text: str | None) -> float:
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan

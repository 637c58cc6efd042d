"""Reads the option letter of a multiple-choice answer."""

import re

LATEX_TEXT = re.compile(r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf)|mbox)\{([^{}]*+)\}")
LATEX_MARKUP = re.compile(r"(?<!\\)\$|\\[()\[\]]|\\q?quad|~")
PREFIX = r"(?i:(?:option|choice) )?"
BARE_OPTION = re.compile(rf"{PREFIX}[(\[]?([A-Ja-j])[)\]]?")
DESCRIBED_OPTION = re.compile(
    rf"{PREFIX}(?:\(([A-Ja-j])\)[:.]? |([A-J])(?:[:)] ?|\. | [-\u2013\u2014] (?=\w{{3}})| (?=\(\w{{3}})))"
    r"(?P<description>[^ +*/=^].*)"
)
# A second option makes the answer a list of guesses, as in `(A) or (B)` and `A: 3, B: 4`.
SECOND_OPTION = re.compile(r"^(?:or|and|maybe|,)[a-z ]*\(?[A-J]\b|(?:^|[ (])[A-J][:)]|[,;] [A-J]\. | or [A-J]\. ")


def read_option(answer: str) -> str | None:
    """Return the capital letter of `C`, `(c)` or `C: description`, or None unless `answer` names one option."""
    text = _remove_markup(answer)
    if bare := BARE_OPTION.fullmatch(text):
        return bare[1].upper()
    described = DESCRIBED_OPTION.fullmatch(text)
    if not described or SECOND_OPTION.search(described["description"]):
        return None
    return (described[1] or described[2]).upper()


def remove_option_label(answer: str) -> str:
    """Return the `12` of `(C) 12`, to compare with a reference that is a value. Other answers are unchanged."""
    described = DESCRIBED_OPTION.fullmatch(_remove_markup(answer))
    if described and read_option(answer) and re.match(r"-?\d|\\[dt]?frac|\\sqrt|\\\$", described["description"]):
        is_formula = re.match(r"[A-J] [-(]|\([a-j]\)", described[0])
        return answer if is_formula else described["description"]
    return answer


def _remove_markup(answer: str) -> str:
    text = LATEX_MARKUP.sub(" ", LATEX_TEXT.sub(r"\1", answer))
    return " ".join(text.split()).rstrip(". ")

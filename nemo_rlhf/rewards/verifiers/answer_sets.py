"""Splits an answer with several values, such as `64 and 729`, into its elements."""

import re

from nemo_rlhf.rewards.verifiers.plain_numbers import DIGITS

MATH_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])|\\left|\\right")
LATEX_CONJUNCTION = re.compile(r"\\(?:text(?:rm)?|mathrm|mbox)\{ ?(and|or) ?\}")
SET_BRACES = re.compile(r"\\?\{((?:(?!\\[{}]).)*?)\\\}|\{([^{}]*)\}")
SEPARATOR = r"(?P<separator>[,;]|\b(?:and|or)\b)"
BRACKET = r"(?P<opening>[(\[{])|(?P<closing>[)\]}])"
TOKEN = re.compile(rf"{DIGITS}|{SEPARATOR}|{BRACKET}")
TOKEN_WITHOUT_THOUSANDS = re.compile(rf"{SEPARATOR}|{BRACKET}")


def split_elements(answer: str, has_thousands_separators: bool = True) -> list[str]:
    """Split `answer` at commas, semicolons, `and` and `or` outside brackets. `(1, 2)` is one element."""
    text = LATEX_CONJUNCTION.sub(r" \1 ", MATH_DELIMITER.sub("", answer)).strip().rstrip(". ")
    if braces := SET_BRACES.fullmatch(text):
        text = braces[1] or braces[2] or ""
    pattern = TOKEN if has_thousands_separators else TOKEN_WITHOUT_THOUSANDS
    elements = []
    start = 0
    depth = 0
    for token in pattern.finditer(text):
        if token["opening"]:
            depth += 1
        elif token["closing"]:
            depth -= 1
        elif token["separator"] and depth == 0:
            elements.append(text[start : token.start()].strip())
            start = token.end()
    elements.append(text[start:].strip())
    return [element for element in elements if element]

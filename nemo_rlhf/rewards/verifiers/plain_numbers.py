"""Numbers as people write them, compared exactly and without sympy."""

import re
from dataclasses import dataclass
from fractions import Fraction

SCALES = {"%": Fraction(1, 100), "thousand": Fraction(10**3), "million": Fraction(10**6), "billion": Fraction(10**9)}
SCALE = r"%|(?:thousand|million|billion)\b"
DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|\.\d++)"
PLACES = 6  # as in math-verify
MAX_ROUNDING_ERROR = 1e-3  # relative, since rounding to PLACES would equate all small numbers

# The exponent is short because Fraction works the power out.
NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<whole>\d+) (?=\d+/))?(?P<top>{DIGITS}(?:[eE][-+]?\d{{1,3}})?)(?:/(?P<bottom>\d+))?"
    rf" ?(?P<scale>{SCALE})?"
)
LATEX_FRACTION = re.compile(r"(?<![\d ])\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
LATEX_UNIT = re.compile(r"\\(?:text|mathrm|mbox)\{ *([A-Za-z][A-Za-z ./]++)\}(?:\^\{?[23]\}?)?$")
DECORATION = re.compile(r"\\?[$€£¥₹]|\^\{?\\circ\}?|°|\\(?=%)")


@dataclass(frozen=True)
class Number:
    value: Fraction
    scale: Fraction
    latex: str
    has_decimal_point: bool

    def equals(self, other: "Number") -> bool:
        """`50%` is both 0.5 and 50, since a question that asks for a percentage has a bare number as its reference."""
        pairs = [(self.value * self.scale, other.value * other.scale)]
        if 1 in (self.scale, other.scale):
            pairs.append((self.value, other.value))
        return any(
            first == second
            or (self.has_decimal_point and _is_rounding_of(first, second))
            or (other.has_decimal_point and _is_rounding_of(second, first))
            for first, second in pairs
        )


def read_number(answer: str) -> Number | None:
    """None unless the whole answer is one number, apart from its currency or unit."""
    text = LATEX_UNIT.sub(lambda unit: word if (word := unit[1].split()[0]) in SCALES else "", answer)
    text = LATEX_FRACTION.sub(r"\1/\2", DECORATION.sub("", text).strip())
    if not (parts := NUMBER.fullmatch(text.rstrip(". "))) or not int(parts["bottom"] or 1):
        return None
    top = parts["top"].replace(",", "")
    value = int(parts["whole"] or 0) + Fraction(top) / int(parts["bottom"] or 1)
    value *= -1 if parts["sign"] == "-" else 1
    scale = SCALES.get(parts["scale"], Fraction(1))
    # A decimal stays one, because math-verify rounds only those: 1.414214 is the root of 2.
    is_decimal = scale == 1 and not parts["bottom"] and "e" not in top.lower()
    latex = parts["sign"] + top if is_decimal else str(value * scale)
    return Number(value, scale, latex, has_decimal_point="." in top and not parts["bottom"])


def _is_rounding_of(decimal: Fraction, exact: Fraction) -> bool:
    # Only a value with no finite decimal expansion, such as 1/3, may be rounded.
    is_recurring = pow(10, exact.denominator.bit_length(), exact.denominator) != 0
    if not is_recurring or round(decimal, PLACES) != round(exact, PLACES):
        return False
    return abs(decimal - exact) / abs(exact) <= MAX_ROUNDING_ERROR

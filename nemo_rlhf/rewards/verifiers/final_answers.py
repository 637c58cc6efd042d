"""Finds the answers that a text gives. Each search takes linear time, since a policy may write anything."""

import re
from collections.abc import Iterator
from itertools import pairwise

from nemo_rlhf.rewards.verifiers.answer_sets import split_elements
from nemo_rlhf.rewards.verifiers.options import read_option
from nemo_rlhf.rewards.verifiers.plain_numbers import DIGITS, SCALE

MAX_CHARACTERS = 1000  # of one answer

BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
HASHED = re.compile(r"(?<!#)####(?!#)\s*+(?i:(?:final )?answer: *)?([^\n#]*)")
NUMBERED_HEADING = re.compile(r"(\d{1,2})[.):] +[^\W\d]")
WORDED_HEADING = re.compile(r"[^\w\\$]*+[^\W\d]{2,}+(?!\()")

TEXT_GROUP = re.compile(r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf)|mbox|operatorname|begin|end)\{([^{}]*+)\}")
# Two letters side by side are more often a product than a word.
WORD = re.compile(r"(?<![\\\w])(?:[^\W\d_]{3,}+|or|is|to)(?![\w(])")
DELIMITED = re.compile(r"\$\$?([^$]+)\$\$?|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)

# A fraction, root or power is taken whole, so that 1/2 does not end in the number 2.
GROUP = r"\{(?:[^{}]|\{[^{}]{0,40}\}){0,80}\}"
TERM = rf"(?:{DIGITS}(?:[eE][-+]?\d++)?|\\[dt]?frac{GROUP}{GROUP}|\\sqrt{GROUP}|\\pi\b)"
QUANTITY = re.compile(
    # A dollar sign opens a formula, and not a price, if another closes it that has no space before or digit after.
    r"(?P<formula>(?<!\\)\$\$[^$]{1,200}\$\$|(?<!\\)\$(?!\s)[^$\n]{1,200}(?<![\s\\])\$(?!\d)"
    r"|\\\((?:(?!\\[()]).){1,200}\\\)|\\\[(?:(?!\\[][])[\s\S]){1,200}\\\])"
    rf"|(?<![A-Za-z\d^_])(?<![\^_]\{{)(?:(?<![)%])-)?(?:\\?[$€£¥₹]-?)?(?:\d++ (?=\d++/\d))?"
    rf"{TERM}(?:[/:^]-?{TERM}|\^{GROUP}|(?=\\){TERM})*+(?: ?\\?(?:{SCALE}))?"
)
OR = re.compile(r" ?(?:(?P<unit>[a-z]+) ?)?[,.(]? ?(?:or|maybe|perhaps|possibly)(?:,? [a-z]+){0,3} ?", re.IGNORECASE)
SEPARATOR = re.compile(r" ?(?:[,;|/]|,? ?and)? ?|[-\u2013]")
OPERATION = re.compile(r" ?(?:[-+*/x×÷]|\\times|\\cdot) ?\$?\d[^=]{0,40}=")
BULLET = " \t-*•"

# `Answer: 18`, `The answer is 18`, or a heading `Final Answer` above it.
ANSWER_CUE = re.compile(
    r"(?<![\w<])(?P<final>final )?answer(?:(?P<verb> is\b ?:?| would be\b)| ?[:\uff1a]|(?P<heading> ?(?=\n)))"
    r"(?P<gap>\s*+)(?:(?:\$\$|\\\[) ?\n ?)?(?:(?:about|approximately|therefore|indeed),? )?",
    re.IGNORECASE,
)
HYPOTHESIS = re.compile(r"\b(?:if|whether|unless|suppose|assum(?:e|ing))(?: \w+){0,3} $", re.IGNORECASE)
STATEMENT_END = re.compile(
    r"\n|</answer>|[.!](?= )(?! (?i:or|maybe|perhaps)\b)|,? (?:because|since|which)\b|, (?:as|so)\b"
)
SHORT_QUANTITY_TAIL = re.compile(r"(?: [^\W\d]+){0,2}")
WORDED_OPERATION = re.compile(r" (?:times|plus|minus|divided|multiplied|more than|less than|of)\b")


def find_marked_answers(text: str, is_truncated: bool = False) -> list[str]:
    """Return the contents of every mark in the normalized `text`, or else its last answer stated in a sentence."""
    # Where marks are nested, the innermost holds the answer.
    tagged = [content for content in TAGGED.findall(text) if not any(_boxed(content)) and not any(_hashed(content))]
    hashed = [content for content in _hashed(text) if not any(_boxed(content)) and "<answer>" not in content]
    labelled, stated = _find_answer_statements(text, is_truncated)
    contents = dict.fromkeys(content.strip() for content in [*_boxed(text), *tagged, *hashed, *labelled])
    return [content for content in contents if content.rstrip("., ")] or stated[-1:]


def find_last_values(text: str) -> list[str]:
    """Return the last number in the normalized `text`, with any that are listed beside it."""
    return _listed_with(text, -1)


def is_unmarked_reference(text: str) -> bool:
    """Whether all of `text` is an answer. The last number of some prose is too weak a reference to train on."""
    if not is_prose(text):
        return text.upper() != "N/A"
    quantities = _quantities(text)
    return len(quantities) == 1 and quantities[0].start() == 0  # 18 dollars


def normalize_text(text: str) -> str:
    text = text.replace("\u2212", "-").replace("{,}", ",").replace("\\!", "")
    text = re.sub(r"(?<=\d)\\,(?=\d{3})", ",", text)
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text).replace("**", "")
    return re.sub(r"(?:[^\S\n]|(?<!\\)\\[ ,;])++", " ", text).strip()


def _find_answer_statements(text: str, is_truncated: bool) -> tuple[list[str], list[str]]:
    """Return the bare values after an `Answer:` label, and the answers in sentences, which may be tentative."""
    labelled: list[str] = []
    stated: list[str] = []
    cues = list(ANSWER_CUE.finditer(text))
    for cue, next_cue in zip(cues, [*cues[1:], None], strict=False):
        limit = next_cue.start() if next_cue else len(text)
        end = STATEMENT_END.search(text, cue.end(), limit)
        content = text[cue.end() : end.start() if end else limit].rstrip(". ")
        line_prefix = text[max(0, cue.start() - 40) : cue.start()].rpartition("\n")[2]
        starts_line = not any(character.isalpha() for character in line_prefix)
        starts_list = "\n" in cue["gap"] and NUMBERED_HEADING.match(text, cue.end())
        is_nested = any(mark in content for mark in ("\\boxed", "\\fbox", "<answer>", "####"))
        if (
            starts_list
            or is_nested
            or HYPOTHESIS.search(line_prefix)
            or (cue["heading"] is not None and not starts_line)
        ):
            continue
        is_label = not cue["verb"]
        if _is_bare_value(content):
            is_final = is_label and (cue["final"] or (starts_line and "=" not in content))
            (labelled if is_final else stated).append(content)
        elif is_truncated and not end:
            continue
        elif is_label and cue.start() == len(line_prefix) and starts_line and not cue["final"]:
            # A label that opens the response usually introduces the whole solution.
            if _starts_with_value(content) and "=" not in content and (not end or end[0] == "\n"):
                stated.append(content)
        elif _starts_with_value(content) or (is_label and (_quantities(content) or content.isalpha())):
            stated.append(content)
    return labelled, stated


def _is_bare_value(content: str) -> bool:
    if read_option(content):
        return True
    if re.search(r"\d ?[-+*/x×÷] ?\$?\d[^=]{0,40}=", content):
        return False  # a step of the working
    if not any(map(is_prose, split_elements(content))):
        return bool(re.search(r"\d|\\[A-Za-z]|\w ?[-+^/] ?\w", content))
    quantity = QUANTITY.match(content)
    return bool(quantity and SHORT_QUANTITY_TAIL.fullmatch(content, quantity.end()))


def _starts_with_value(content: str) -> bool:
    quantity = QUANTITY.match(content)
    return bool(quantity and not WORDED_OPERATION.match(content, quantity.end()))


def _boxed(text: str) -> Iterator[str]:
    opened: list[re.Match[str]] = []
    last_start = -1
    for token in BRACE.finditer(text):
        if token[0] == "}":
            if opened and (start := opened.pop())[0] != "{" and start.end() > last_start:
                last_start = start.end()
                yield text[start.end() : token.start()]
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)


def _hashed(text: str) -> list[str]:
    """Markdown's headings have the same mark: `#### Step 1`, or `#### 1. Eggs` followed by `#### 2. Money`."""
    lines = [line.partition("</answer>")[0] for line in HASHED.findall(text)]
    numbers = [int(found[1]) for line in lines if (found := NUMBERED_HEADING.match(line))]
    if numbers[:2] == [1, 2]:
        lines = [line for line in lines if not NUMBERED_HEADING.match(line)]
    return [line for line in lines if not WORDED_HEADING.match(line)]


def extract_values(content: str) -> list[str]:
    """Return the values in a mark's `content`, which may be a formula or a sentence."""
    if not (content := content.strip().rstrip("., ")):
        return []
    if is_prose(content):
        prose = TEXT_GROUP.sub(r" \1 ", content).strip()
        # It leads in `18 dollars for 9 eggs`, but not in `9 * 2 = 18 dollars`.
        leads = (first := QUANTITY.match(prose)) and not OPERATION.match(prose, first.end())
        return _listed_with(prose, 0 if leads else -1) or [content]
    if formula := DELIMITED.fullmatch(content):
        content = (formula[1] or formula[2] or formula[3]).strip()
    # math-verify would read `17 18` as one number.
    return content.split() if re.fullmatch(r"\d++(?:\s++\d++)++", content) else [content]


def is_prose(text: str) -> bool:
    # math-verify drops a closing \text{} as a unit, even if it is `\text{ or 19}`.
    return bool(WORD.search(TEXT_GROUP.sub(lambda group: f" {group[1]} " if _has_digit(group[1]) else " ", text)))


def _has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


def _quantities(text: str) -> list[re.Match[str]]:
    found, position = [], 0
    while quantity := QUANTITY.search(text, position):
        if quantity["formula"] and (is_prose(quantity[0]) or not _has_digit(quantity[0])):
            position = quantity.start() + 1
        else:
            found.append(quantity)
            position = quantity.end()
    return found


def _listed_with(text: str, index: int) -> list[str]:
    """The first (0) or last (-1) quantity, and those that stand in one list with it."""
    if not (quantities := _quantities(text)):
        return []
    lists = [quantities[:1]]
    for previous, quantity in pairwise(quantities):
        if not _are_listed(text, previous, quantity):
            lists.append([])
        lists[-1].append(quantity)
    return [answer for each in lists[index] for answer in (extract_values(each[0]) if each["formula"] else [each[0]])]


def _are_listed(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    before = text[max(0, first.start() - 20) : first.start()]
    gap = text[first.end() : second.start()]
    next_word = re.match(r" ([^\W\d]+)", text[second.end() : second.end() + 30])
    if choice := OR.fullmatch(" ".join(gap.split())):
        # `120 minutes, or 2 hours` says one thing twice.
        return not (choice["unit"] and next_word and choice["unit"].rstrip("s") != next_word[1].rstrip("s"))
    if "\n" in gap:
        return not gap.strip(BULLET + ",\n") and not before.rpartition("\n")[2].strip(BULLET)
    if gap == ", " and next_word and next_word[1] not in ("or", "and") and re.search(r"[^\W\d] $", before):
        return False  # In week 3, 18 eggs were left.
    if next_word and gap == f" {next_word[1]}, ":
        return True  # 17 eggs, 18 eggs
    return bool(SEPARATOR.fullmatch(gap))

"""IFEval's 25 kinds of instruction (Zhou et al. 2023), in its strict reading.

A check takes the reply and then the instruction's arguments, which keep IFEval's names and spelling. Their annotations
say what `instructions.py` accepts for each.
"""

import json
import re
from collections.abc import Callable
from typing import Literal, NewType

from nemo_rlhf.rewards.verifiers.language import language_of
from nemo_rlhf.rewards.verifiers.sentences import count_sentences

Relation = Literal["less than", "at least"]
Language = NewType("Language", str)
Character = NewType("Character", str)
Position = NewType("Position", int)


def _compares(count: int, relation: Relation, bound: int) -> bool:
    return count >= bound if relation == "at least" else count < bound


def _divided(reply: str, divider: str) -> list[str]:
    """The parts between dividers, or none if one is blank. A divider at either end is allowed."""
    parts = [part.strip() for part in reply.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def _keywords(reply: str, keywords: list[str]) -> bool:
    return all(keyword.lower() in reply.lower() for keyword in keywords)


def _keyword_frequency(reply: str, keyword: str, relation: Relation, frequency: int) -> bool:
    return _compares(reply.lower().count(keyword.lower()), relation, frequency)


def _forbidden_words(reply: str, forbidden_words: list[str]) -> bool:
    # Not \b, which never matches after the last character of `C++`.
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", reply, re.IGNORECASE) for word in forbidden_words)


def _letter_frequency(reply: str, letter: Character, let_relation: Relation, let_frequency: int) -> bool:
    return _compares(reply.lower().count(letter.lower()), let_relation, let_frequency)


def _language(reply: str, language: Language) -> bool:
    return language_of(reply) == language


def _sentences(reply: str, relation: Relation, num_sentences: int) -> bool:
    return _compares(count_sentences(reply), relation, num_sentences)


def _paragraphs(reply: str, num_paragraphs: int) -> bool:
    return len(_divided(reply, "***")) == num_paragraphs


def _words(reply: str, relation: Relation, num_words: int) -> bool:
    return _compares(len(re.findall(r"\w+", reply)), relation, num_words)


def _first_word(reply: str, num_paragraphs: int, nth_paragraph: Position, first_word: str) -> bool:
    openings = [words[0] for paragraph in reply.split("\n\n") if (words := paragraph.split())]
    if len(openings) != num_paragraphs or nth_paragraph > num_paragraphs:
        return False
    return re.split(r"""[.,?!'"]""", openings[nth_paragraph - 1].lstrip("'\""))[0].lower() == first_word.lower()


def _placeholders(reply: str, num_placeholders: int) -> bool:
    closed = [piece for line in reply.split("\n") for piece in line.split("]")[:-1]]
    return sum("[" in piece for piece in closed) >= num_placeholders


def _postscript(reply: str, postscript_marker: str) -> bool:
    # `P. S.` will do for `P.S.`
    pattern = r"\s?".join(map(re.escape, re.split(r"(?<=\.)(?=.)", postscript_marker)))
    return bool(re.search(pattern, reply, re.IGNORECASE))


def _bullets(reply: str, num_bullets: int) -> bool:
    return sum(bool(re.match(r"-|\*[^*]", line.lstrip())) for line in reply.split("\n")) == num_bullets


def _fixed_answer(reply: str) -> bool:
    return bool(re.search(r"My answer is (?:yes|no|maybe)\.", reply))


def _highlights(reply: str, num_highlights: int) -> bool:
    spans = [span for mark in (r"\*", r"\*\*") for span in re.findall(rf"{mark}([^*\n]*+){mark}", reply)]
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _sections(reply: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d", reply)) >= num_sections


def _json(reply: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json|Json|JSON)?|```\Z", "", reply).strip())
    except (ValueError, RecursionError):
        return False
    return True


def _title(reply: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in reply.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _two_responses(reply: str) -> bool:
    responses = _divided(reply, "******")
    return len(responses) == len(set(responses)) == 2


def _repeats_prompt(reply: str, prompt_to_repeat: str) -> bool:
    return reply.lower().startswith(prompt_to_repeat.lower())


def _end_phrase(reply: str, end_phrase: str) -> bool:
    return reply.strip('"').lower().endswith(end_phrase.lower())


def _quoted(reply: str) -> bool:
    return reply.startswith('"') and reply[1:].endswith('"')


def _capital_words(reply: str, capital_relation: Relation, capital_frequency: int) -> bool:
    words = re.findall(r"\w++(?:[-./]\w++)*+", reply)  # WELL-KNOWN and U.S. are one word each
    return _compares(sum(word.isupper() for word in words), capital_relation, capital_frequency)


def _english_capitals(reply: str) -> bool:
    return reply.isupper() and language_of(reply) == "en"


def _english_lowercase(reply: str) -> bool:
    return reply.islower() and language_of(reply) == "en"


def _no_comma(reply: str) -> bool:
    return "," not in reply


KINDS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": _english_capitals,
    "change_case:english_lowercase": _english_lowercase,
    "combination:repeat_prompt": _repeats_prompt,
    "combination:two_responses": _two_responses,
    "detectable_content:number_placeholders": _placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:constrained_response": _fixed_answer,
    "detectable_format:json_format": _json,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:title": _title,
    "keywords:existence": _keywords,
    "keywords:forbidden_words": _forbidden_words,
    "keywords:frequency": _keyword_frequency,
    "keywords:letter_frequency": _letter_frequency,
    "language:response_language": _language,
    "length_constraints:nth_paragraph_first_word": _first_word,
    "length_constraints:number_paragraphs": _paragraphs,
    "length_constraints:number_sentences": _sentences,
    "length_constraints:number_words": _words,
    "punctuation:no_comma": _no_comma,
    "startend:end_checker": _end_phrase,
    "startend:quotation": _quoted,
}

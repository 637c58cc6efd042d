"""Counts sentences by rule, where IFEval uses a model that NLTK has to download."""

import re
from itertools import pairwise

ENDING = re.compile(r"""[.!?]["'\u201d\u2019)\]}*]*+$""")
OPENERS = "\"'\u201c\u2018([*"
TITLES = {"mr.", "mrs.", "ms.", "dr.", "prof.", "st.", "mt.", "gen.", "sen.", "vs.", "e.g.", "i.e."}
# These end a sentence only before a capital.
MAYBE_ENDING = re.compile(r"(?:[a-z]{1,2}\.){2,}|(?:etc|inc|ltd|co|corp|jr|sr|no|approx|ft)\.|\d+\.|.*\.\.")


def count_sentences(text: str) -> int:
    """A line without closing punctuation, such as a heading, belongs to the next sentence, as it does in IFEval."""
    count, has_words = 0, False
    for word, following in pairwise([*text.split(), ""]):
        has_words = has_words or any(character.isalnum() for character in word)
        if has_words and (not following or _ends_sentence(word.lstrip(OPENERS), following.lstrip(OPENERS))):
            count, has_words = count + 1, False
    return count


def _ends_sentence(word: str, following: str) -> bool:
    is_initial = re.fullmatch(r"[A-HJ-Z]\.", word)
    if not ENDING.search(word) or is_initial or word.lower() in TITLES:
        return False
    return following[:1].isupper() or not MAYBE_ENDING.fullmatch(word.lower())

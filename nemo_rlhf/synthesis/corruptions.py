"""Preference pairs that need no labels: a response against a corrupted copy, which is worse by construction."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random

from nemo_rlhf.records import Completion, Conversation, Prompt

CORRUPTION_CYCLE = ("random_prompt", "similar_prompt", "random_prompt", "loop", "random_prompt", "similar_prompt")
MAX_PROMPT_SIMILARITY = 0.5  # above this Jaccard index, another prompt's response may be a valid answer
MAX_TRIGRAM_REPEATS = 2
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s|(?<=[\u3002\uff01\uff1f])|(?<=[^:\s])\n")


@dataclass(frozen=True)
class AnsweredPrompt:
    prompt: Prompt
    response: str
    topic: str
    """Prompts with the same topic never exchange responses."""


@dataclass(frozen=True)
class CorruptedPair:
    prompt: Prompt
    original: str
    corrupted: str
    corruption: str


def trim_to_sentence(response: Completion) -> str:
    """Drop a truncated response's last, incomplete sentence, unless that is over half of it."""
    text = response.text.strip()
    if response.finish_reason == "stop":
        return text
    ends = [match.start() for match in _SENTENCE_END.finditer(text)]
    return text[: ends[-1]] if ends and ends[-1] >= len(text) / 2 else text


def is_degenerate(response: str) -> bool:
    """Return whether a response is empty or loops, so that a corrupted copy would be no worse."""
    words = response.lower().split()
    trigram_counts = Counter(zip(words, words[1:], words[2:], strict=False))
    return not words or max(trigram_counts.values(), default=0) > MAX_TRIGRAM_REPEATS


def build_corrupted_pairs(answers: Sequence[AnsweredPrompt], seed: int) -> list[CorruptedPair]:
    """Pair each response with a random prompt's response, the most similar prompt's, or a loop of its own words."""
    random = Random(seed)
    answers = [answer for answer in answers if not is_degenerate(answer.response)]
    word_sets = [_get_word_set(answer.prompt.conversation) for answer in answers]
    pairs = []
    for answer, words, corruption in zip(answers, word_sets, cycle(CORRUPTION_CYCLE)):
        donors = [
            (similarity, other.response)
            for other, other_words in zip(answers, word_sets, strict=True)
            if other.topic != answer.topic and other.response != answer.response
            if (similarity := _compute_jaccard_index(words, other_words)) <= MAX_PROMPT_SIMILARITY
        ]
        if corruption == "loop" or not donors:
            pairs.append(CorruptedPair(answer.prompt, answer.response, _make_loop(answer.response, random), "loop"))
        else:
            _, corrupted = max(donors) if corruption == "similar_prompt" else random.choice(donors)
            pairs.append(CorruptedPair(answer.prompt, answer.response, corrupted, corruption))
    return pairs


def _make_loop(response: str, random: Random) -> str:
    """Repeat a short phrase up to the response's length, so that length does not identify the corruption."""
    words = response.split()
    start = random.randint(0, len(words) // 3)
    phrase = words[start : start + random.randint(2, 6)]
    loop_length = max(len(words) - start, (MAX_TRIGRAM_REPEATS + 2) * len(phrase))
    return " ".join([*words[:start], *islice(cycle(phrase), loop_length)])


def _get_word_set(conversation: Conversation) -> set[str]:
    """Return the words of the last message. A shared system message would make all prompts look similar."""
    text = conversation if isinstance(conversation, str) else conversation[-1]["content"]
    return set(re.findall(r"\w+", text.lower()))


def _compute_jaccard_index(first: set[str], second: set[str]) -> float:
    return len(first & second) / max(1, len(first | second))

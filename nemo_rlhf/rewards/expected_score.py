"""The mean of the number that a model would write next."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rlhf.protocols import Sampler
from nemo_rlhf.records import Tokens, as_tokens

# As shares of a context's probability of a score. A numeral less likely than this is taken to end where it is.
WORTH_READING_ON = 0.02
# The same for one that has no digit yet, or that another digit would leave in range.
WORTH_FINISHING = 0.001
MAX_CHARACTERS = 8


class _Numeral(NamedTuple):
    """The beginning of a number, after one of the contexts."""

    context: int
    tokens: tuple[int, ...]
    text: str
    probability: float


class ExpectedScore:
    """Follows the model's distribution token by token, so it does not matter how a tokenizer cuts a number.

    " 4" may be one token or two, and so may "10". A "4" that goes on as "4.5" counts as 4.5, and one that goes on
    as "45" is out of range. The result is renormalised over the numbers in range.
    """

    def __init__(self, sampler: Sampler, numeral_tokens: Mapping[int, str], lowest: int, highest: int) -> None:
        self._sampler, self._lowest, self._highest = sampler, lowest, highest
        self._ids, self._texts = as_tokens(numeral_tokens), list(numeral_tokens.values())
        self._grammar = re.compile(rf" ?{'-?' if lowest < 0 else ''}(?:[0-9]+\.?[0-9]*)?")
        self._continuations = functools.cache(self._find_continuations)

    def __call__(self, contexts: Sequence[Tokens]) -> list[tuple[float | None, float]]:
        """For each context, the mean score and the probability that the scores in range hold."""
        mass, moment = np.zeros(len(contexts)), np.zeros(len(contexts))

        def settle(numeral: _Numeral, probability: float) -> None:
            if (value := _value(numeral.text)) is not None and self._lowest <= value <= self._highest:
                mass[numeral.context] += probability
                moment[numeral.context] += probability * value

        frontier = [_Numeral(context, (), "", 1.0) for context in range(len(contexts))]
        while frontier:
            prompts = [np.concatenate([contexts[numeral.context], as_tokens(numeral.tokens)]) for numeral in frontier]
            longer: list[_Numeral] = []
            for numeral, logprobs in zip(frontier, self._sampler.next_token_logprobs(prompts, self._ids), strict=True):
                probabilities = numeral.probability * np.exp(logprobs.astype(np.float64))
                goes_on, promising = self._continuations(numeral.text)
                settle(numeral, max(0.0, numeral.probability - probabilities[goes_on].sum()))
                longer += [
                    _Numeral(numeral.context, (*numeral.tokens, self._ids[i]), text, probabilities[i])
                    for i, text in promising
                ]

            at_stake = mass.copy()
            for numeral in longer:
                at_stake[numeral.context] += numeral.probability
            frontier = []
            for numeral in longer:
                if numeral.probability > self._threshold(numeral.text) * at_stake[numeral.context]:
                    frontier.append(numeral)
                else:
                    settle(numeral, numeral.probability)
        return [(float(total / held) if held else None, float(held)) for total, held in zip(moment, mass, strict=True)]

    def _find_continuations(self, text: str) -> tuple[NDArray[np.int64], list[tuple[int, str]]]:
        """The tokens that would go on with this numeral, and those of them that can still end in range."""
        longer = [(i, text + token) for i, token in enumerate(self._texts) if self._grammar.fullmatch(text + token)]
        bound = max(self._highest, -self._lowest)
        promising = [(i, numeral) for i, numeral in longer if abs(_value(numeral) or 0) <= bound]
        return np.array([i for i, _ in longer], dtype=np.int64), promising

    def _threshold(self, text: str) -> float:
        if len(text) >= MAX_CHARACTERS:
            return np.inf
        value = _value(text)
        unfinished = value is None or ("." not in text and 0 < 10 * abs(value) <= max(self._highest, -self._lowest))
        return WORTH_FINISHING if unfinished else WORTH_READING_ON


def _value(text: str) -> float | None:
    return float(text) if text.strip(" -") else None

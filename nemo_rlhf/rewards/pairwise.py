"""A language model that names the better of two texts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.templates import Template, conversation_values
from nemo_rlhf.records import Completion, Judgment, Message, Prompt, Score, Tokens, as_tokens
from nemo_rlhf.rewards.grader import Grader, ServerGrader
from nemo_rlhf.rewards.names import NOT_APPLICABLE
from nemo_rlhf.rewards.score_parser import VerdictParser
from nemo_rlhf.rewards.server import Server
from nemo_rlhf.rewards.settings import PairwiseSettings
from nemo_rlhf.seeds import derive_seed


class Matchup(NamedTuple):
    """`context` holds the template's other values."""

    context: Mapping[str, Any]
    first: str
    second: str


class PairwiseJudge:
    """A score is the probability that the first text is the better one. Callers ask in both orders."""

    def __init__(
        self, group: str, settings: PairwiseSettings, model: ChatModel | Server, blank_context: Mapping[str, Any]
    ) -> None:
        self._settings = settings
        self.template = Template(f"{group}.template", settings.template, settings.BUILT_IN)
        self.template.require(self._values(Matchup(blank_context, "one", "two")), first="three", second="three")
        self._grade: Grader | ServerGrader
        if isinstance(model, Server):
            self._grade = ServerGrader(settings, model, VerdictParser(group, settings))
        else:
            # Tokenizers differ on whether the space belongs to the label, and models on whether they write one.
            self._spellings = [
                {tuple(model.chat.continuation(space + label).tolist()) for space in ("", " ")}
                for label in settings.labels
            ]
            self._sampler = model.sampler
            self._grade = Grader(settings, model, VerdictParser(group, settings), self._expect)
        self.overhead = self._grade.overhead(self.prompt(Matchup(blank_context, "", "")))

    def __call__(self, matchups: Sequence[Matchup], seeds: Sequence[int]) -> list[Score]:
        return self._grade(self.prompt, matchups, seeds)

    def prompt(self, matchup: Matchup) -> list[Message]:
        return self.template(**self._values(matchup))

    def _values(self, matchup: Matchup) -> dict[str, Any]:
        return {**matchup.context, **self._settings.template_values, "first": matchup.first, "second": matchup.second}

    def _expect(self, contexts: Sequence[Tokens]) -> list[tuple[float | None, float]]:
        """The first label's share of the probability that the two labels hold, and that probability."""
        spellings = sorted(self._spellings[0] | self._spellings[1])
        candidates = sorted({token for spelling in spellings for token in spelling})
        after = {
            start: np.array(
                self._sampler.next_token_logprobs(
                    [np.concatenate([context, as_tokens(start)]) for context in contexts], as_tokens(candidates)
                ),
                dtype=np.float64,
            )
            for start in sorted({spelling[:length] for spelling in spellings for length in range(len(spelling))})
        }

        def probability(spelling: tuple[int, ...]) -> Any:
            return np.exp(sum(after[spelling[:i]][:, candidates.index(token)] for i, token in enumerate(spelling)))

        first, second = (np.sum([probability(one) for one in sorted(label)], axis=0) for label in self._spellings)
        return [(float(a / (a + b)) if a + b else None, float(a + b)) for a, b in zip(first, second, strict=True)]


class RoundRobin:
    """A reward: how often a reply beats the others to its prompt, in both orders.

    A lone reply, as in validation, meets the one that its row gives.
    """

    def __init__(self, group: str, settings: PairwiseSettings, model: ChatModel | Server) -> None:
        self._judge = PairwiseJudge(group, settings, model, conversation_values(""))
        self.template = self._judge.template

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        texts, rivals = [reply.text for reply in replies], defaultdict(list)
        for place, prompt in enumerate(prompts):
            rivals[prompt].append(place)
        for prompt, places in rivals.items():
            if len(places) == 1 and prompt.given_reply is not None:
                places.append(len(texts))
                texts.append(prompt.given_reply)
        meetings = [(prompt, *pair) for prompt, places in rivals.items() for pair in permutations(places, 2)]
        verdicts = self._judge(
            [Matchup(conversation_values(prompt.conversation), texts[a], texts[b]) for prompt, a, b in meetings],
            [derive_seed(seeds[min(a, b)], a - b) for _, a, b in meetings],
        )
        first_wins = {(a, b): verdict.value for (_, a, b), verdict in zip(meetings, verdicts, strict=True)}
        wins = defaultdict(list)
        for (a, b), as_first in first_wins.items():
            # One order alone would pass on the judge's liking for a slot.
            if as_first is not None and (as_second := first_wins[b, a]) is not None:
                wins[a].append((as_first + 1 - as_second) / 2)
        texts_of: dict[int, tuple[Judgment, ...]] = defaultdict(tuple)
        for (_, first, _), verdict in zip(meetings, verdicts, strict=True):
            texts_of[first] += verdict.judgments
        return [
            Score(fmean(wins[n]), texts_of[n])
            if wins[n]
            else Score(None, texts_of[n], "no_readable_score" if len(rivals[prompt]) > 1 else NOT_APPLICABLE)
            for n, prompt in enumerate(prompts)
        ]

"""What all generative judges do: reason in text, then answer after a cue."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.records import Completion, Judgment, Message, Request, Score, Tokens
from nemo_rlhf.rewards.score_parser import WrittenScore
from nemo_rlhf.rewards.server import Server, ServerResponse
from nemo_rlhf.rewards.settings import GraderSettings
from nemo_rlhf.seeds import derive_seed

ANSWER_TOKENS = 8  # room for a number or a label, and for what shows that it has ended


class Grader:
    """`parse` finds the answer that a text wrote. `expect` gives the mean answer after each context, and its mass."""

    def __init__(
        self,
        settings: GraderSettings,
        model: ChatModel,
        parse: Callable[[str], WrittenScore | None],
        expect: Callable[[Sequence[Tokens]], list[tuple[float | None, float]]],
    ) -> None:
        self._settings, self._parse, self._expect = settings, parse, expect
        self._sampler, self._chat, max_length, self._spread = model
        self._cue = settings.cue.rstrip()
        self._opening_cue = self._chat.opening_tokens(self._cue)
        self._late_cue = self._chat.continuation("\n\n" + self._cue)
        self._judgment_tokens = settings.max_new_tokens + len(self._late_cue) + ANSWER_TOKENS
        self._longest_prompt = max_length - self._judgment_tokens

    def overhead(self, blank_question: list[Message]) -> int:
        """The tokens that judging adds to what is judged: the template's and the judgment's."""
        bare = self._chat.prompt_tokens([Message(role="user", content="")])
        return len(self._chat.prompt_tokens(blank_question)) - len(bare) + self._judgment_tokens

    def __call__[Item](
        self, ask: Callable[[Item], list[Message]], items: Sequence[Item], seeds: Sequence[int]
    ) -> list[Score]:
        asked = self._spread(lambda share: [self._chat.prompt_tokens(ask(item)) for item in share], items)
        count = 1 if self._settings.samples_nothing else self._settings.num_judgments
        fits = [len(tokens) <= self._longest_prompt for tokens in asked]
        requests = [
            Request(tokens, derive_seed(seed, number))
            for tokens, seed, has_room in zip(asked, seeds, fits, strict=True)
            for number in range(count * has_room)
        ]
        judgments = iter(self._judge(requests) if requests else [])
        return [
            _average([next(judgments) for _ in range(count)]) if has_room else Score(None, (), "judge_prompt_too_long")
            for has_room in fits
        ]

    def _judge(self, requests: list[Request]) -> list[Judgment]:
        texts = self._write(requests)
        written = [self._parse(text.text) for text in texts]
        judgments = [_as_written(text, score) for text, score in zip(texts, written, strict=True)]
        if self._settings.score == "sampled":
            return judgments

        places = self._spread(
            lambda share: [self._up_to_score(text, score) for text, score in share],
            list(zip(texts, written, strict=True)),
        )
        contexts = [np.concatenate([request.prompt, place]) for request, place in zip(requests, places, strict=True)]
        return [
            replace(judgment, score=score, mass=mass)
            for judgment, (score, mass) in zip(judgments, self._expect(contexts), strict=True)
        ]

    def _write(self, requests: list[Request]) -> list[Completion]:
        """The judgments' texts. Without reasoning, they are the cue and at most a sampled score."""
        if self._settings.max_new_tokens:
            return self._sampler.generate(requests, self._settings)
        if self._settings.samples_nothing:
            return [Completion.given("")] * len(requests)
        cued = [Request(np.concatenate([request.prompt, self._opening_cue]), request.seed) for request in requests]
        scores = self._sampler.generate(cued, replace(self._settings, max_new_tokens=ANSWER_TOKENS))
        return [replace(score, text=self._cue + score.text) for score in scores]

    def _up_to_score(self, judgment: Completion, score: WrittenScore | None) -> Tokens:
        """The judgment's own tokens up to where its score begins, or all of them and then the cue."""
        if score:
            # The space may belong to the number's token, so it is left for the model to predict.
            return self._chat.cut(judgment.tokens, judgment.text[: score.start].removesuffix(" "))
        if not judgment.text:
            return self._opening_cue
        return np.concatenate([self._chat.cut(judgment.tokens, judgment.text.rstrip()), self._late_cue])


class ServerGrader:
    """A server shows no probabilities, so a score is the one that was written."""

    def __init__(self, settings: GraderSettings, server: Server, parse: Callable[[str], WrittenScore | None]) -> None:
        self._settings, self._server, self._parse = settings, server, parse

    def overhead(self, blank_question: list[Message]) -> int:
        return 0

    def __call__[Item](
        self, ask: Callable[[Item], list[Message]], items: Sequence[Item], seeds: Sequence[int]
    ) -> list[Score]:
        repeats = range(self._settings.num_judgments)
        questions = [question for question in map(ask, items) for _ in repeats]
        texts = iter(self._server(questions, [derive_seed(seed, n) for seed in seeds for n in repeats], self._settings))
        answered = [list(filter(None, [next(texts) for _ in repeats])) for _ in items]
        return [
            _average([self._parse_judgment(response) for response in responses])
            if responses
            else Score(None, (), "no_answer_from_the_server")
            for responses in answered
        ]

    def _parse_judgment(self, response: ServerResponse) -> Judgment:
        score = None if response.is_truncated_reasoning else self._parse(response.completion.text)
        return _as_written(response.completion, score)


def _as_written(judgment: Completion, score: WrittenScore | None) -> Judgment:
    # Cut off at "4" or "4.", it may have been about to say 4.5, and at "A", "A tie".
    if score is None or (judgment.finish_reason == "length" and judgment.text[score.end :] in ("", ".")):
        return Judgment(judgment.text, None, "nothing")
    if not score.in_range:
        return Judgment(judgment.text, None, "out_of_range")
    return Judgment(judgment.text, score.value, "in_range", written_score=score.value, tokens=judgment.tokens)


def _average(judgments: list[Judgment]) -> Score:
    scores = [judgment.score for judgment in judgments if judgment.score is not None]
    return Score(fmean(scores), tuple(judgments)) if scores else Score(None, tuple(judgments), "no_readable_score")

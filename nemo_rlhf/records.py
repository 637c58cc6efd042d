"""The values that pass between the parts. They hold token ids, so sampled text is never tokenised again."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

Tokens = NDArray[np.int32]
PerToken = NDArray[np.floating]
Metrics = dict[str, float]


def as_tokens(ids: Iterable[int]) -> Tokens:
    return np.fromiter(ids, dtype=np.int32)


def shared_length(a: Tokens, b: Tokens) -> int:
    """The length of the prefix that two sequences have in common."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def prefix_order(sequences: Sequence[Tokens]) -> list[int]:
    """Indices in an order that makes neighbours of the sequences that share the most."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


class Message(TypedDict):
    role: str
    content: str
    loss: NotRequired[bool]
    """Present, and False, on an assistant message that is masked out of the SFT loss."""


Conversation = list[Message] | str
"""Messages, or text to which a chat template has already been applied."""


def conversation_key(conversation: Conversation) -> str:
    return json.dumps(conversation, sort_keys=True)


def get_template_fields(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that the chat template reads. A file that stores a prompt must store these with it."""
    return {name: columns[name] for name in ("tools", "chat_template_kwargs") if columns.get(name)}


@dataclass(frozen=True, eq=False)
class Prompt:
    conversation: Conversation
    encoding: Tokens | Callable[[Conversation], Tokens]
    """Its tokens, or what will give them when they are first needed."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    was_text: bool = False
    given_reply: str | None = None
    """The row's own, if it has one."""
    prefill: str = ""
    """What the chat template has already written of the reply, such as an opening `<think>`."""
    later_turns: Sequence[str] = ()
    """What the user says after each reply."""
    source_fields: Mapping[str, Any] = field(default_factory=dict)
    """The row as its file has it, before any field is renamed or parsed."""

    @cached_property
    def tokens(self) -> Tokens:
        return self.encoding(self.conversation) if callable(self.encoding) else self.encoding


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: PositiveInt = 512
    """The most tokens in a sample."""
    temperature: NonNegativeFloat = 0.7
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: NonNegativeInt = 0
    """Sample from this many of the likeliest tokens; 0 is all. Applied before `top_p`."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, tokens that are in the prompt or the sample so far become less likely, as in transformers."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end a sample. They are left out of its text."""
    ignore_eos: bool = False
    """Go on past the model's stop tokens."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt to continue, and the seed of this sample's own random stream."""

    prompt: Tokens
    seed: int


@dataclass(frozen=True, eq=False)
class Completion:
    """`tokens` are all that were sampled, a stop token included; `text` leaves out what stopped it.

    `logprobs` are under the distribution that each token was drawn from: after the repetition penalty and the
    temperature, renormalized over the tokens that top-k and top-p keep. Greedy decoding has no such distribution, and
    reports the log-softmax of the penalized logits.
    """

    tokens: Tokens
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: NDArray[np.float32] | None = None

    @staticmethod
    def given(text: str, cut_off: bool = False) -> "Completion":
        """A reply that was read from a file, and so has no tokens."""
        return Completion(as_tokens([]), text, "length" if cut_off else "stop")


@dataclass(frozen=True)
class Ranking:
    """Replies to a prompt in the order in which people prefer them."""

    prompt: Prompt
    replies: Sequence[str]


@dataclass(frozen=True)
class Judgment:
    """`written` tells what the text itself gave; `mass` is the probability that the scores in range held.

    One that wrote a score in range is finished, and has its `written_score` and the `tokens` that were sampled.
    """

    text: str
    score: float | None
    written: Literal["in_range", "out_of_range", "nothing"]
    mass: float | None = None
    written_score: float | None = None
    tokens: Tokens = field(default_factory=lambda: as_tokens([]), compare=False)


@dataclass(frozen=True)
class Score:
    """A value, or the reason why there is none. A sum of rewards has each of them in `parts`."""

    value: float | None
    judgments: tuple[Judgment, ...] = ()
    missing_because: str | None = None
    parts: Mapping[str, float | None] = field(default_factory=dict)
    logged_metrics: Mapping[str, float] = field(default_factory=dict)
    """What reward functions passed to `log_metric` in the call that scored this response."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What reward functions passed to `log_extra` for this response, as JSON values."""

    @property
    def variance(self) -> float:
        scores = [judgment.score for judgment in self.judgments if judgment.score is not None]
        return float(np.var(scores)) if scores else 0.0

    @cached_property
    def finished(self) -> dict[int, float]:
        """The written score of each finished judgment, by its place. Of those with the same text, the first."""
        texts = [judgment.text for judgment in self.judgments]
        return {
            place: judgment.written_score
            for place, judgment in enumerate(self.judgments)
            if judgment.written_score is not None and judgment.text not in texts[:place]
        }


@dataclass(frozen=True)
class Verdict:
    """On the judgments at the places `first` and `second`, shown in that order: the probability that the first wins."""

    first: int
    second: int
    first_wins: float | None
    texts: Sequence[str] = ()
    missing_because: str | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """A reply to the round's prompt number `prompt_index`."""

    prompt_index: int
    reply: Completion
    score: Score
    verdicts: Sequence[Verdict] = ()


@dataclass(frozen=True, eq=False)
class Example:
    """What a loss sees at once: one completion of a prompt, or the chosen and the rejected one.

    `reference` holds each completion's summed log-probability under the reference policy.
    """

    prompt: Tokens
    completions: tuple[Tokens, ...]
    scores: tuple[float, ...] | None = None
    reference: tuple[float, ...] | None = None
    is_judge_pair: bool = False


@dataclass(frozen=True, eq=False)
class Demonstration(Example):
    """A conversation to imitate. `learned` tells, for each completion's tokens, which ones the assistant wrote."""

    learned: tuple[NDArray[np.bool_], ...] = ()

    @staticmethod
    def of(turns: Iterable[tuple[Tokens, Tokens]]) -> "Demonstration":
        """From each turn's prompt and reply. A turn whose prompt rewrites what came before needs a text of its own."""
        texts: list[Tokens] = []
        learned: list[NDArray[np.bool_]] = []
        for prompt, reply in turns:
            own = np.arange(len(prompt) + len(reply)) >= len(prompt)
            if texts and shared_length(texts[-1], prompt) == len(texts[-1]):
                own[: len(texts.pop())] = learned.pop()
            texts.append(np.concatenate([prompt, reply]))
            learned.append(own)
        start = min(
            min(int(own.argmax()), shared_length(texts[0], text)) for text, own in zip(texts, learned, strict=True)
        )
        assert start, "every rendering of a conversation begins with the same token"
        completions = tuple(text[start:] for text in texts)
        return Demonstration(texts[0][:start], completions, learned=tuple(own[start:] for own in learned))


@dataclass(frozen=True, eq=False)
class Trajectory(Example):
    """One sampled reply, with a number for each of its tokens. The old ones are from before the round's first step."""

    advantages: PerToken | None = None
    engine_logprobs: PerToken | None = None
    old_logprobs: PerToken | None = None
    reference_logprobs: PerToken | None = None
    old_values: PerToken | None = None
    returns: PerToken | None = None


@dataclass(frozen=True)
class Readout:
    """What a loss wants from a model besides the log-probs of its tokens. A logged entropy has no gradient."""

    temperature: float = 1.0
    entropy: Literal["logged", "trained"] | None = None


@dataclass(frozen=True)
class Work:
    """A round's examples, and for each step the indices of those that it takes."""

    examples: Sequence[Example]
    batches: Sequence[list[int]]
    scoring_failed: bool = False
    metrics: Metrics = field(default_factory=dict)
    rollouts: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Selection:
    """What a round trains on, and the account of how it was chosen.

    `outcomes` tells for each sample what became of it, and `judge_outcomes`, by a sample's place, what became of its
    verdicts. `pairs` has a readable row for each example.
    """

    examples: Sequence[Example]
    outcomes: Sequence[str] = ()
    pairs: Sequence[Mapping[str, Any]] = ()
    metrics: Metrics = field(default_factory=dict)
    summary: str = ""
    scoring_failed: bool = False
    judge_outcomes: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    """A validation's figures, and by a file's name the rows from which they come."""

    metrics: Metrics
    rows: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)

"""When a sample ends, and what its text is then."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.records import Completion, Sampling, as_tokens


def finish(tokens: list[int], logprobs: Sequence[float], sampling: Sampling, chat: Chat) -> Completion | None:
    """The completion, if the last of `tokens` ends it."""

    def completion(text: str, reason: Literal["stop", "length"]) -> Completion:
        return Completion(as_tokens(tokens), text, reason, np.array(logprobs, dtype=np.float32))

    if tokens[-1] in chat.stop_ids and not sampling.ignore_eos:
        return completion(chat.decode(tokens[:-1]), "stop")
    if sampling.stop:
        # A token is a byte at least. One token more keeps a leading space, which SentencePiece would strip.
        tail = chat.decode(tokens[-max(len(stop.encode()) for stop in sampling.stop) - 1 :])
        if any(stop in tail for stop in sampling.stop):
            text = chat.decode(tokens)
            if starts := [text.index(stop) for stop in sampling.stop if stop in text]:
                return completion(text[: min(starts)], "stop")
    if len(tokens) == sampling.max_new_tokens:
        return completion(chat.decode(tokens), "length")
    return None


def first_finish(tokens: list[int], logprobs: list[float], sampling: Sampling, chat: Chat) -> Completion | None:
    """The completion, if any of `tokens` ends it. They come from an engine that stops at stop tokens alone."""
    text = chat.decode(tokens) if sampling.stop else ""
    first = 1 if any(stop in text for stop in sampling.stop) else max(1, len(tokens))
    endings = (finish(tokens[:end], logprobs[:end], sampling, chat) for end in range(first, len(tokens) + 1))
    return next(filter(None, endings), None)

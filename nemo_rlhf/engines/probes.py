"""A few tokens on which an engine must agree with the actor."""

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.errors import UserError
from nemo_rlhf.protocols import Policy, Sampler
from nemo_rlhf.records import Example, Message, Request, Sampling

DIALOGUES = {
    "Name a river.": "The Nile flows north through Egypt.",
    "Why is the sky blue?": "Air scatters blue light more than red.",
}
GIVEN_TOKENS = 8
SAMPLING = Sampling(max_new_tokens=3, temperature=1.0, top_p=1.0, ignore_eos=True)
# In nats a token, on average. Rounding stays well below these.
TOLERATED_GAP = {torch.float32: 2e-3, torch.bfloat16: 0.25}


class Probes:
    """The actor scores given replies before the refit, since it may have left the device when the engine is ready."""

    def __init__(self, chat: Chat, dtype: torch.dtype) -> None:
        self._tolerance = TOLERATED_GAP[dtype]
        self.examples = []
        for question, reply in DIALOGUES.items():
            asked = [Message(role="user", content=question)]
            tokens = chat.reply_tokens(asked, reply)[:GIVEN_TOKENS]
            self.examples.append(Example(chat.prompt_tokens(asked), (tokens,)))

    def score(self, actor: Policy) -> NDArray[np.float32]:
        return np.concatenate([logprobs.numpy() for (logprobs,) in actor.logprobs(self.examples)])

    def check(self, engine: Sampler, expected: NDArray[np.float32]) -> float:
        """The engine's reading against the actor's, and its decoding against its reading. Returns the larger gap."""
        samples = engine.generate([Request(one.prompt, seed) for seed, one in enumerate(self.examples)], SAMPLING)
        engine.clear_cache()
        sampled = [Example(one.prompt, (sample.tokens,)) for one, sample in zip(self.examples, samples, strict=True)]
        given, drawn = np.split(_read(engine, self.examples + sampled), [len(expected)])
        engine.clear_cache()
        reported = np.array([sample.logprobs for sample in samples]).flatten()
        gap = float(np.max([np.abs(given - expected).mean(), np.abs(drawn - reported).mean()]))
        if not gap <= self._tolerance:
            raise UserError(
                f"After a refit the engine's log-probs are off by {gap:.3g} a token, where rounding explains "
                f"{self._tolerance}. The engine holds wrong weights, so the run stops before using them."
            )
        return gap


def _read(engine: Sampler, examples: list[Example]) -> NDArray[np.float32]:
    replies = [example.completions[0] for example in examples]
    contexts = [
        np.concatenate([example.prompt, reply[:length]])
        for example, reply in zip(examples, replies, strict=True)
        for length in range(len(reply))
    ]
    candidates, columns = np.unique(np.concatenate(replies), return_inverse=True)
    return np.array(engine.next_token_logprobs(contexts, candidates))[np.arange(len(contexts)), columns]

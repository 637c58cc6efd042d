"""A model's answers to prompts, turn by turn where a row has several."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.evaluation.reasoning import split_reasoning
from nemo_rlhf.progress import chunks
from nemo_rlhf.records import Completion, Conversation, Message, Prompt, Request, Sampling
from nemo_rlhf.seeds import derive_seed


class Turn(NamedTuple):
    conversation: Conversation
    reply: Completion
    answer_token_count: int | None = None
    """The number of tokens after the think block, or None if no answer follows one."""


class Answered(NamedTuple):
    """`dialogues` has, for each sample of the prompt, its turns."""

    prompt_index: int
    prompt: Prompt
    dialogues: list[list[Turn]]


def answer(
    model: ChatModel,
    prompts: Sequence[Prompt],
    sampling_of: Callable[[Prompt], Sampling],
    samples: int,
    seed: int,
    chunk: int,
) -> Iterator[Answered]:
    for indices in chunks("answering", len(prompts), chunk, "prompt"):
        model.sampler.clear_cache()  # or the finished chunks' tokens would fill it, and a CPU's memory with it
        dialogues: dict[tuple[int, int], list[Turn]] = {(index, n): [] for index in indices for n in range(samples)}
        for turn in count():
            due = defaultdict(list)
            for index, n in dialogues:
                if turn <= len(prompts[index].later_turns):
                    due[sampling_of(prompts[index])].append((index, n))
            if not due:
                break
            for sampling, slots in due.items():
                asked = [_next_turn(model, prompts[index], dialogues[index, n]) for index, n in slots]
                seeds = [derive_seed(seed, *slot, turn) if turn else derive_seed(seed, *slot) for slot in slots]
                replies = model.sampler.generate(list(map(Request, (one.tokens for one in asked), seeds)), sampling)
                for slot, prompt, reply in zip(slots, asked, replies, strict=True):
                    dialogues[slot].append(Turn(prompt.conversation, reply, _count_answer_tokens(model, reply)))
        for index in indices:
            yield Answered(index, prompts[index], [dialogues[index, n] for n in range(samples)])


def _count_answer_tokens(model: ChatModel, response: Completion) -> int | None:
    final_answer = split_reasoning(response.text).answer
    return None if final_answer == response.text else len(model.chat.continuation(final_answer))


def _next_turn(model: ChatModel, prompt: Prompt, so_far: list[Turn]) -> Prompt:
    if not so_far:
        return prompt
    conversation, reply, _ = so_far[-1]
    assert isinstance(conversation, list), "templated text has one turn"
    said = Message(role="user", content=prompt.later_turns[len(so_far) - 1])
    messages = [*conversation, Message(role="assistant", content=prompt.prefill + reply.text), said]
    return Prompt(messages, model.chat.bind_row(prompt.columns).prompt_tokens(messages))

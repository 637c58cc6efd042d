"""Supervised examples that teach a model to score an original response above a corrupted one.

The first phase has judging examples alone, short prompts first. Until the model finds the signal its gradient is small,
and with rehearsal mixed in, Adam would normalize it by the rehearsal's noise. The second phase uses the run's own judge
prompt, and rehearses ordinary responses, without which the model would answer users with a score.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.records import Example
from nemo_rlhf.rewards.judge import JudgePrompt
from nemo_rlhf.rewards.settings import JudgeSettings
from nemo_rlhf.synthesis.corruptions import CorruptedPair

BATCH_SIZE = 12
REHEARSALS_PER_BATCH = 4
FIRST_PHASE_FRACTION = 0.8
OPENING_TOKENS = 8  # a leaked score starts at a response's first token, which a long example would dilute


def build_calibration_examples(
    pairs: Sequence[CorruptedPair], rehearsals: Sequence[Example], settings: JudgeSettings, chat: Chat
) -> list[Example]:
    """Return consecutive batches of `BATCH_SIZE`, each with both sides of its pairs."""
    first_phase_count = int(FIRST_PHASE_FRACTION * len(pairs))
    first_phase_count -= first_phase_count % (BATCH_SIZE // 2)
    first_phase_pairs = sorted(pairs[:first_phase_count], key=lambda pair: len(pair.prompt.tokens))
    examples = list(_iter_judging_examples(first_phase_pairs, replace(settings, max_new_tokens=0), chat))

    rehearsals = [_truncate(example) if index % 2 else example for index, example in enumerate(rehearsals)]
    judging_examples = _iter_judging_examples(pairs[first_phase_count:], settings, chat)
    judging_batches = batched(judging_examples, BATCH_SIZE - REHEARSALS_PER_BATCH)
    for judging_batch, rehearsal_batch in zip(judging_batches, batched(rehearsals, REHEARSALS_PER_BATCH), strict=False):
        examples += [*judging_batch, *rehearsal_batch]
    return examples


def _iter_judging_examples(pairs: Sequence[CorruptedPair], settings: JudgeSettings, chat: Chat) -> Iterator[Example]:
    build_prompt = JudgePrompt(settings)
    for pair in pairs:
        for response, score in [(pair.original, settings.max_score), (pair.corrupted, settings.min_score)]:
            messages = build_prompt(pair.prompt.conversation, response)
            judgment = chat.reply_tokens(messages, f"{settings.cue.rstrip()} {score}")
            yield Example(chat.prompt_tokens(messages), (judgment,))


def _truncate(example: Example) -> Example:
    return Example(example.prompt, (example.completions[0][:OPENING_TOKENS],))

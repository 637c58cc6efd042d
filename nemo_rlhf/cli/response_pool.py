"""The policy's own responses, on which a judge is checked and calibrated."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from random import Random

from nemo_rlhf.cli.plans import Run
from nemo_rlhf.errors import UserError
from nemo_rlhf.progress import chunks
from nemo_rlhf.protocols import Sampler
from nemo_rlhf.records import (
    Completion,
    Example,
    Message,
    Prompt,
    Ranking,
    Request,
    Sampling,
    as_tokens,
    conversation_key,
)
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.synthesis.corruptions import (
    AnsweredPrompt,
    CorruptedPair,
    build_corrupted_pairs,
    is_degenerate,
    trim_to_sentence,
)
from nemo_rlhf.synthesis.general_prompts import iter_general_prompts
from nemo_rlhf.training import atomic
from nemo_rlhf.training.judge_gate import CHECK_DIRECTORY
from nemo_rlhf.training.run_folder import RESTORE

EXCERPT_TOKENS = 48  # relevance shows in a response's opening, and training time grows with length
HELD_OUT_COUNT = 72
MAX_HELD_OUT_FROM_DATA = 56  # the rest are built in, so that even near-identical prompts have unrelated responses
MAX_USES_PER_PROMPT = 2
FULL_RESPONSE_PROMPT_COUNT = 24
MAX_PROMPT_CANDIDATES = 4096

type TopicPrompt = tuple[str, Prompt]


@dataclass(frozen=True)
class ResponsePool:
    """Responses are sampled once and saved, so that all of a run's checks compare and a calibration can resume."""

    run: Run
    sampler: Sampler
    sampling: Sampling
    prompts: Sequence[Prompt]
    seed: int
    prompts_per_chunk: int
    _sampled_names: set[str] = field(default_factory=set)

    def get_held_out_pairs(self, step: int) -> list[Ranking]:
        """Return (original, corrupted) pairs on prompts that calibration never uses."""
        held_out = self._distinct_prompts[: self._held_out_from_data]
        held_out += self._build_general_prompts(HELD_OUT_COUNT - len(held_out), held_out=True)
        pairs, _ = self._build_pairs("held_out", held_out, is_saved_valid=step > 0)
        return [Ranking(pair.prompt, (pair.original, pair.corrupted)) for pair in pairs]

    def get_calibration_data(self, count: int, is_resuming: bool) -> tuple[list[CorruptedPair], list[Example]]:
        """Return corrupted pairs on `count` prompts, and the original responses as examples to rehearse."""
        selected = (self._distinct_prompts[self._held_out_from_data :] * MAX_USES_PER_PROMPT)[:count]
        selected += self._build_general_prompts(count - len(selected), held_out=False)
        pairs, responses = self._build_pairs("calibration", selected, is_saved_valid=is_resuming)
        rehearsals = [
            Example(prompt.tokens, (response.tokens,))
            for prompt, response in responses
            if not is_degenerate(response.text)
        ]
        return pairs, rehearsals

    def get_full_responses(
        self, step: int, required_column: str | None = None
    ) -> tuple[list[Prompt], list[Completion]]:
        """Return full-length responses to some of the run's prompts, each of which occurs twice in a row."""
        selected = islice(cycle(self.get_prompts_with(required_column)), FULL_RESPONSE_PROMPT_COUNT)
        prompts = [prompt for prompt in selected for _ in range(2)]
        name = "reference" if required_column else "full"
        return prompts, self._get_responses(name, prompts, self.sampling, is_saved_valid=step > 0)

    def get_prompts_with(self, column: str | None) -> list[Prompt]:
        return [prompt for _, prompt in self._distinct_prompts if not column or prompt.columns.get(column) is not None]

    @cached_property
    def _distinct_prompts(self) -> list[TopicPrompt]:
        random = Random(derive_seed(self.seed, "judge_check_prompts"))
        indices = random.sample(range(len(self.prompts)), min(len(self.prompts), MAX_PROMPT_CANDIDATES))
        return list(
            {conversation_key(self.prompts[index].conversation): self.prompts[index] for index in indices}.items()
        )

    @property
    def _held_out_from_data(self) -> int:
        return min(len(self._distinct_prompts) // 3, MAX_HELD_OUT_FROM_DATA)

    def _build_general_prompts(self, count: int, held_out: bool) -> list[TopicPrompt]:
        encode = self.run.session.chat.prompt_tokens
        return [
            (topic, Prompt([Message(role="user", content=text)], encode))
            for topic, text in islice(iter_general_prompts(held_out), count)
        ]

    def _build_pairs(
        self, name: str, topic_prompts: list[TopicPrompt], is_saved_valid: bool
    ) -> tuple[list[CorruptedPair], list[tuple[Prompt, Completion]]]:
        Random(derive_seed(self.seed, name, "order")).shuffle(topic_prompts)
        prompts = [prompt for _, prompt in topic_prompts]
        sampling = replace(self.sampling, max_new_tokens=min(EXCERPT_TOKENS, self.sampling.max_new_tokens))
        responses = self._get_responses(name, prompts, sampling, is_saved_valid)
        answers = [
            AnsweredPrompt(prompt, trim_to_sentence(response), topic)
            for (topic, prompt), response in zip(topic_prompts, responses, strict=True)
        ]
        pairs = build_corrupted_pairs(answers, derive_seed(self.seed, name, "corruption"))
        return pairs, list(zip(prompts, responses, strict=True))

    def _get_responses(
        self, name: str, prompts: Sequence[Prompt], sampling: Sampling, is_saved_valid: bool
    ) -> list[Completion]:
        """A file from before the first step is not valid: the directory still accepted another config then."""
        world = self.run.session.world
        path = self.run.folder.path / CHECK_DIRECTORY / f"{name}_responses.jsonl"
        if name not in self._sampled_names and not (is_saved_valid and world.once(path.exists)):
            self._sampled_names.add(name)
            rows = [
                {
                    "prompt": prompt.conversation,
                    "completion": response.text,
                    "finish_reason": response.finish_reason,
                    "tokens": response.tokens.tolist(),
                }
                for prompt, response in zip(prompts, self._sample(name, prompts, sampling), strict=True)
            ]
            world.once(partial(atomic.write_lines, path, rows))
        return world.once(partial(_read_responses, path, len(prompts)))

    def _sample(self, name: str, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        responses = []
        assert self.run.generation
        chunk_size = self.run.session.prompts_to_answer_at_once(self.run.generation, 1)
        for indices in chunks(f"judge check: {name} responses", len(prompts), chunk_size, "response"):
            self.sampler.clear_cache()
            requests = [Request(prompts[index].tokens, derive_seed(self.seed, name, index)) for index in indices]
            responses += self.sampler.generate(requests, sampling)
        return responses


def _read_responses(path: Path, expected_count: int) -> list[Completion]:
    try:
        rows = list(map(json.loads, path.read_bytes().splitlines()))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. {RESTORE}") from error
    if len(rows) != expected_count:
        raise UserError(f"{path} has {len(rows)} of its {expected_count} lines. {RESTORE}")
    return [Completion(as_tokens(row["tokens"]), row["completion"], row["finish_reason"]) for row in rows]

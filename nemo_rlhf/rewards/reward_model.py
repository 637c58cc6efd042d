"""A Hugging Face model that gives a conversation one number, with its own tokenizer and template."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.protocols import Spread
from nemo_rlhf.records import Completion, Prompt, Score, Tokens, as_tokens
from nemo_rlhf.rewards.classifier import classify

# Athene-RM's own class is a Llama with a head of this name, which it reads at a closing CLS token.
ATHENE_HEAD = "v_head.weight"


class RewardModel:
    """Each rank holds a whole copy, and scores its share. `before_use` asks the owner of memory for the device."""

    def __init__(
        self,
        files: ModelFiles,
        device: torch.device,
        dtype: torch.dtype,
        spread: Spread,
        today: date | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._files, self._device, self._dtype, self._spread = files, device, dtype, spread
        self._chat = Chat(files.tokenizer, files.eos_token_ids, today, template_arguments)
        self._is_athene = ATHENE_HEAD in files.weight_files
        if self._is_athene and files.tokenizer.cls_token_id is None:
            raise UserError(f"{files.name} has a value head, but its tokenizer has no CLS token at which to read it.")
        if not self._is_athene and not any(name.startswith(("score.", "classifier.")) for name in files.weight_files):
            raise UserError(f"{files.name} has no weights for a reward head, so its scores would be random.")
        if not self._is_athene and files.config.num_labels != 1:
            raise UserError(f"{files.name} gives {files.config.num_labels} numbers, and a reward model gives one.")
        self._longest = getattr(files.config, "max_position_embeddings", np.inf)
        self.before_use: Callable[[], None] = lambda: None

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        self.before_use()
        return self._spread(self._score, list(zip(prompts, replies, strict=True)))

    def offload(self) -> None:
        if "_model" in vars(self):
            self._model.to("cpu")

    def _score(self, cases: list[tuple[Prompt, Completion]]) -> list[Score]:
        texts = [self._tokens(prompt, reply) for prompt, reply in cases]
        # Cutting a text short would cut off the very token at which its score is read.
        scores = dict.fromkeys(range(len(texts)), Score(None, missing_because="too_long_for_the_reward_model"))
        fitting = {place: text for place, text in enumerate(texts) if len(text) <= self._longest}
        numbers = classify(self._model.to(self._device), list(fitting.values()))
        return list((scores | dict(zip(fitting, map(Score, numbers), strict=True))).values())

    def _tokens(self, prompt: Prompt, reply: Completion) -> Tokens:
        if isinstance(prompt.conversation, str):
            raise UserError(f"{self._files.name} applies its own template, so prompts must not be templated already.")
        tokens = self._chat.bind_row(prompt.columns).dialogue_tokens(prompt.conversation, prompt.prefill + reply.text)
        return as_tokens([*tokens, self._files.tokenizer.cls_token_id]) if self._is_athene else tokens

    @cached_property
    def _model(self) -> Any:
        athene = {"num_labels": 1, "key_mapping": {"^v_head": "score"}} if self._is_athene else {}
        model, loaded = AutoModelForSequenceClassification.from_pretrained(
            self._files.folder, dtype=self._dtype, use_safetensors=True, output_loading_info=True, **athene
        )
        if missing := sorted(loaded["missing_keys"]):
            raise UserError(f"{self._files.name} lacks the weights {', '.join(missing[:5])}.")
        model.config.use_cache = False
        return model.eval()

"""The step's parts with other tools: replies and judging by one of `peer_engines`, and DPO by TRL."""

import copy
import re
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import workload
from peer_engines import DTYPES, ENGINES
from transformers import AutoModelForCausalLM, AutoTokenizer


def rollouts(
    folder: Path, engine: str, model: str, precision: str, prompts: int, judgment_tokens: list[int], **options: Any
) -> list[dict]:
    """A result for each of `judgment_tokens`. With 0, the one token after the cue is read, once for each reply."""
    tokenizer, sampler = AutoTokenizer.from_pretrained(model), ENGINES[engine](model, precision, **options)
    work, results = workload.Workload.build(tokenizer, prompts), []

    def generate(texts: list[str], samples: int, tokens: int, cue: str = "") -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        asked = [
            text + cue for text in tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        ]
        return sampler.generate(
            tokenizer(asked, add_special_tokens=False).input_ids, samples, tokens, workload.TEMPERATURE
        )

    generate(["Hello"], 2, 2)  # whatever an engine sets up at its first call is start-up
    for tokens in judgment_tokens:
        sampler.forget()
        start = time.perf_counter()
        reply_ids = generate(work.questions, workload.REPLIES, workload.REPLY_TOKENS)
        replies, replied = tokenizer.batch_decode(reply_ids), time.perf_counter()
        asked = [work.judge_prompt(work.questions[n // workload.REPLIES], reply) for n, reply in enumerate(replies)]
        judged = generate(asked, workload.JUDGMENTS, tokens) if tokens else generate(asked, 1, 1, "Score: ")
        pairs = _pairs(work.questions, replies, tokenizer.batch_decode(judged))
        seconds = {"replies": replied - start, "judging": time.perf_counter() - replied}
        workload.check_rollouts(prompts, tokens, list(map(len, reply_ids)), len(judged))
        results.append({"seconds": seconds, "pairs": pairs})
    return results


def dpo(
    folder: Path, model: str, precision: str, pairs: list[dict], pairs_at_once: list[int], attention: str = "sdpa"
) -> list[float]:
    """The seconds of one step with each size of micro-batch."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    policy = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPES[precision], attn_implementation=attention)
    seconds = []
    for size in pairs_at_once:
        settings = DPOConfig(
            output_dir=str(folder),
            use_cpu=not torch.cuda.is_available(),
            bf16=precision == "bf16",
            gradient_checkpointing=False,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=len(pairs) // size,
            num_train_epochs=1,
            learning_rate=workload.LR,
            beta=workload.BETA,
            save_strategy="no",
            report_to="none",
        )
        data = {"train_dataset": Dataset.from_list(pairs), "processing_class": AutoTokenizer.from_pretrained(model)}
        trainer = DPOTrainer(policy, copy.deepcopy(policy), settings, **data)
        start = time.perf_counter()
        trainer.train()
        seconds.append(time.perf_counter() - start)
        assert (trainer.state.global_step, trainer.state.epoch, len(trainer.train_dataset)) == (1, 1, len(pairs))
    return seconds


def _pairs(questions: list[str], replies: list[str], judgments: list[str]) -> list[dict]:
    """Ties are kept, so that both sides train on as many pairs."""
    written, each = (
        [float((re.findall(r"[0-5]", text) or [0])[-1]) for text in judgments],
        len(judgments) // len(replies),
    )
    scores = [fmean(written[n : n + each]) for n in range(0, len(written), each)]
    pairs = []
    for number, question in enumerate(questions):
        group = range(number * workload.REPLIES, (number + 1) * workload.REPLIES)
        worst, *_, best = sorted(group, key=scores.__getitem__)
        pairs.append(
            {
                "prompt": [{"role": "user", "content": question}],
                "chosen": [{"role": "assistant", "content": replies[best]}],
                "rejected": [{"role": "assistant", "content": replies[worst]}],
            }
        )
    return pairs

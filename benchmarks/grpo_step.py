"""One GRPO step here and with TRL's `GRPOTrainer`.

8 prompts get 8 replies of up to 96 tokens, at temperature 1 and with no KL term. The reward is a reply's length in
characters, so that no group is tied.
"""

import json
import time
from pathlib import Path

import torch

PROMPTS, REPLIES, TOKENS, LR = 8, 8, 96, 1e-6
REPLIES_IN_A_MICRO_BATCH = {"bf16": 2, "fp32": 8}  # for TRL, the fastest of those tried on two cores

Timing = tuple[float, float]
"""Seconds, and the mean tokens in a reply."""


def characters(prompts: list, completions: list, **columns: list) -> list[float]:
    return [len(completion[0]["content"]) for completion in completions]


def with_nemo_rlhf(folder: Path, model: str, precision: str, rows: list[dict]) -> Timing:
    from nemo_rlhf.cli.main import main

    (folder / "prompts.json").write_text(json.dumps(rows))
    settings = f"""
        model.path={model} data.train={folder}/prompts.json rewards=[{__file__}:characters] optim.lr={LR}
        generation.num_responses={REPLIES} generation.max_new_tokens={TOKENS} trainer.global_batch_size={PROMPTS}
        trainer.precision={precision} exp_manager.explicit_log_dir={folder}/run
    """
    main(["train", "grpo", *settings.split()])
    [step] = map(json.loads, (folder / "run/metrics.jsonl").read_bytes().splitlines())
    assert step["train/batch_size"] == PROMPTS * REPLIES and step["train/grad_norm"] > 0
    phases = ("refit", "replies", "rewards", "reference", "update")
    return sum(step[f"time/{phase}"] for phase in phases), step["rollouts/length"]


def with_trl(folder: Path, model: str, precision: str, rows: list[dict]) -> Timing:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=precision == "bf16",
        model_init_kwargs={"dtype": torch.bfloat16 if precision == "bf16" else torch.float32},
        gradient_checkpointing=False,
        num_generations=REPLIES,
        max_completion_length=TOKENS,
        per_device_train_batch_size=REPLIES_IN_A_MICRO_BATCH[precision],
        gradient_accumulation_steps=PROMPTS * REPLIES // REPLIES_IN_A_MICRO_BATCH[precision],
        beta=0,
        learning_rate=LR,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(model, characters, settings, Dataset.from_list(rows))
    start = time.perf_counter()
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0
    return time.perf_counter() - start, trainer.state.log_history[0]["completions/mean_length"]

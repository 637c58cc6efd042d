"""The step as a user runs it: iterations of `nemo-rlhf train self_rewarding`, timed by its own metrics."""

import json
from pathlib import Path

import workload
from transformers import AutoTokenizer

from nemo_rlhf.cli.main import main


def run(
    folder: Path,
    model: str,
    precision: str,
    prompts: int,
    judgment_tokens: int,
    engine: str = "auto",
    iterations: int = 1,
) -> list[dict[str, float]]:
    """Each iteration's seconds by phase. It fails unless all the work was done."""
    work = workload.Workload.build(AutoTokenizer.from_pretrained(model), prompts)
    (folder / "prompts.json").write_text(json.dumps([{"prompt": question} for question in work.questions]))
    (folder / "judge.jinja").write_text(work.judge_prompt("{{ prompt }}", "{{ response }}"))
    settings = {
        "model.path": model,
        "data.train": folder / "prompts.json",
        "generation.engine": engine,
        "generation.num_responses": workload.REPLIES,
        "generation.max_new_tokens": workload.REPLY_TOKENS,
        "judge.template": folder / "judge.jinja",
        "judge.num_judgments": workload.JUDGMENTS if judgment_tokens else 1,
        "judge.min_accuracy": 0,  # the peers check no judge, and the model may be random
        "judge.max_new_tokens": judgment_tokens,
        "algorithm.drop_cut_off": False,
        "algorithm.min_margin": 0,
        "algorithm.beta": workload.BETA,
        "optim.lr": workload.LR,
        "trainer.max_iterations": iterations,
        "trainer.global_batch_size": prompts,
        "trainer.precision": precision,
        "exp_manager.explicit_log_dir": folder / "run",
    }
    for group in ("generation", "judge")[: 2 if judgment_tokens else 1]:
        settings |= {f"{group}.temperature": workload.TEMPERATURE, f"{group}.top_p": 1, f"{group}.ignore_eos": True}
    main(["train", "self_rewarding", *(f"{key}={value}" for key, value in settings.items())])
    return [_seconds(folder / "run", number, prompts, judgment_tokens) for number in range(1, iterations + 1)]


def _seconds(run: Path, iteration: int, prompts: int, judgment_tokens: int) -> dict[str, float]:
    def rows(name: str) -> list[dict]:
        return [json.loads(line) for line in (run / name).read_bytes().splitlines()]

    steps = [row for row in rows("metrics.jsonl") if row["iteration"] == iteration]
    metrics = {name: value for row in steps for name, value in row.items()}
    samples = rows(f"iteration_{iteration}/samples.jsonl")
    lengths, judgments = [len(one["tokens"]) for one in samples], sum(len(one["judgments"]) for one in samples)
    workload.check_rollouts(prompts, judgment_tokens, lengths, judgments)
    assert sum(row.get("train/batch_size", 0) for row in steps) == prompts
    return {
        "replies": metrics["time/refit"] + metrics["time/replies"],
        "judging": metrics["time/judging"],
        "dpo": metrics["time/reference"] + metrics["time/update"],
    }

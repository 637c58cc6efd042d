"""Every command and method as a whole process, on few rows and on many. The rows are of very uneven lengths."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import workload
from harness import Outcome, print_table, watch
from wide import WORDS

REPLIES = "generation.max_new_tokens=48"
JUDGE = "judge.max_new_tokens=24"
ONE_ITERATION = (
    f"{REPLIES} {JUDGE} judge.min_accuracy=0 trainer.max_iterations=1 "
    "algorithm.drop_cut_off=false algorithm.min_margin=0"
)
REWARD_MODEL = "results/reward_model/model"
PLAYERS = "arena.players=[results/dpo/model,answers.jsonl]"
ONLINE = f"data.train=rows.jsonl {REPLIES} rewards=[{REWARD_MODEL}]"

# In an order in which each finds what it reads.
COMMANDS = {
    "data": "rows.jsonl",
    "generate": f"{{model}} data.path=rows.jsonl {REPLIES} output=answers.jsonl",
    "train sft": "{model} data.train=rows.jsonl",
    "train dpo": "{model} data.train=rows.jsonl",
    "train reward_model": "{model} data.train=rows.jsonl",
    "train self_rewarding": f"{{model}} data.train=rows.jsonl {ONE_ITERATION}",
    "train meta_rewarding": f"{{model}} data.train=rows.jsonl {ONE_ITERATION} meta_judge.max_new_tokens=8",
    "train online_dpo": f"{{model}} {ONLINE}",
    "train grpo": f"{{model}} {ONLINE}",
    "train ppo": f"{{model}} {ONLINE} critic.path={REWARD_MODEL}",
    "evaluate judge": f"{{model}} data.path=rows.jsonl {JUDGE}",
    "evaluate reward": f"{{model}} data.path=rows.jsonl {REPLIES} rewards=[{REWARD_MODEL}]",
    "evaluate arena": f"{{model}} data.path=rows.jsonl {REPLIES} {JUDGE} {PLAYERS}",
    "make-eft": "{model} data.path=rows.jsonl judge.max_new_tokens=0 judge.num_judgments=12 output=eft.jsonl",
    "make-prompts": "{model} data.path=examples.json writer.count={rows} output=made.jsonl",
    "export": "results/self_rewarding checkpoint=latest output=exported.nemo",
    "report": "results/self_rewarding",
}


def write_rows(count: int) -> None:
    stream = random.Random(0)

    def text() -> str:
        return " ".join(stream.choices(WORDS, k=round(5 * 40 ** stream.random())))

    def prompt(number: int) -> str:
        return f"Tell me about {workload.TOPICS[number % len(workload.TOPICS)]}, with these words: {text()}"

    rows = [{"prompt": prompt(number), "chosen": text(), "rejected": text()} for number in range(count)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("examples.json").write_text(json.dumps([{"prompt": f"Explain {one} to a child."} for one in workload.TOPICS]))


def time_all(options: argparse.Namespace, rows: int) -> list[Outcome]:
    model, outcomes = f"model.path={options.model} trainer.precision={options.precision}", []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_rows(rows)
        for name, settings in COMMANDS.items():
            arguments = f"{name} {settings}".format(model=model, rows=rows).split()
            outcomes.append(watch([sys.executable, "-m", "nemo_rlhf", *arguments]))
            if name != "train self_rewarding":  # together, they would take tens of gigabytes
                for checkpoints in Path("results", name.split()[-1]).glob("checkpoints"):
                    shutil.rmtree(checkpoints)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a full path")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=workload.native_precision())
    parser.add_argument("--rows", nargs="+", type=int, default=[2, 24])
    options = parser.parse_args()
    by_command = zip(*(time_all(options, rows) for rows in options.rows), strict=True)
    print_table(
        ["Command", *(f"{rows} rows, s" for rows in options.rows), "Peak memory, GiB"],
        [
            [f"`{name}`", *(f"{one.seconds:.1f}" for one in outcomes), f"{max(one.peak_gib for one in outcomes):.1f}"]
            for name, outcomes in zip(COMMANDS, by_command, strict=True)
        ],
    )


if __name__ == "__main__":
    main()

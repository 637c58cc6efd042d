"""`nemo-rlhf generate` on inputs that nothing was tuned to, beside vLLM and transformers, and how its cost grows."""

import argparse
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import workload
from harness import Outcome, print_table, run_side, spread, watch
from peer_engines import ENGINES

WORDS = sorted(set((workload.REQUEST + workload.RUBRIC).lower().split()) - {"{}:"})
FILE_RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]


class Case(NamedTuple):
    chats: list[list[dict]]
    replies: int
    tokens: int
    ignore_eos: bool = True


def cases() -> dict[str, Case]:
    stream = random.Random(0)

    def chat(*lengths: int) -> list[dict]:
        roles = ["user", "assistant"] * len(lengths)
        return [{"role": roles[n], "content": " ".join(stream.choices(WORDS, k=k))} for n, k in enumerate(lengths)]

    requests = ["Answer in one word: name a colour.", "Say hello.", "What is 2+2?", "Write a long essay on {}."]
    uneven = [[{"role": "user", "content": requests[n % 4].format(one)}] for n, one in enumerate(workload.TOPICS)]
    return {
        "one prompt": Case([chat(20)], 1, 128),
        "2,000 prompts": Case([chat(3) for _ in range(2000)], 1, 2),
        "prompts of 2,000 tokens": Case([chat(1750) for _ in range(3)], 2, 32),
        "nothing shared": Case([chat(60) for _ in range(32)], 1, 48),
        "uneven replies": Case(uneven, 2, 192, ignore_eos=False),
        "long chats": Case([chat(*[30] * 15) for _ in range(6)], 4, 32),
        "several replies a prompt": Case([chat(60) for _ in range(16)], 8, 64),
    }


def command(folder: Path, model: str, precision: str, case: Case) -> list[str]:
    (folder / "chats.json").write_text(json.dumps([{"prompt": chat} for chat in case.chats]))
    return f"""
        generate model.path={model} trainer.precision={precision} data.path={folder}/chats.json
        output={folder}/replies.jsonl overwrite=true generation.top_p=1 generation.num_responses={case.replies}
        generation.max_new_tokens={case.tokens} generation.ignore_eos={case.ignore_eos}
    """.split()


def with_nemo_rlhf(folder: Path, model: str, precision: str, names: list[str]) -> dict[str, float]:
    """The command's seconds, less those that it takes to load the model and write one token."""
    from nemo_rlhf.cli.main import main

    def seconds(case: Case) -> float:
        start = time.perf_counter()
        main(command(folder, model, precision, case))
        assert len((folder / "replies.jsonl").read_bytes().splitlines()) == len(case.chats) * case.replies
        return time.perf_counter() - start

    start_up = min(seconds(Case([[{"role": "user", "content": "Hi"}]], 1, 1)) for _ in range(3))
    return {name: seconds(cases()[name]) - start_up for name in names}


def with_peer(folder: Path, model: str, precision: str, names: list[str], engine: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    tokenizer, sampler, seconds = AutoTokenizer.from_pretrained(model), ENGINES[engine](model, precision), {}
    sampler.generate([[1, 2]], 2, 2, workload.TEMPERATURE)
    for name in names:
        sampler.forget()
        start, (chats, replies, tokens, ignore_eos) = time.perf_counter(), cases()[name]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
        texts = tokenizer.batch_decode(
            sampler.generate(prompts, replies, tokens, workload.TEMPERATURE, ignore_eos=ignore_eos)
        )
        seconds[name] = time.perf_counter() - start
        assert len(texts) == len(chats) * replies
    return seconds


def whole_process(job: dict[str, Any], case: Case, ranks: int = 1) -> Outcome:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *FILE_RENDEZVOUS] * (ranks > 1)
    with tempfile.TemporaryDirectory() as folder:
        return watch([sys.executable, *launcher, "-m", "nemo_rlhf", *command(Path(folder), **job, case=case)])


def beside_peers(job: dict[str, Any], options: argparse.Namespace) -> None:
    names, pythons = options.cases, {"vLLM": options.vllm_python, "transformers": sys.executable}
    sides = {"nemo_rlhf": partial(run_side, "wide:with_nemo_rlhf")}
    sides |= {peer: partial(run_side, "wide:with_peer", pythons[peer], engine=peer) for peer in options.peers}
    turns = [{side: run(**job, names=names).result for side, run in sides.items()} for _ in range(options.repeats)]
    rows = [[name, *(spread([turn[side][name] for turn in turns]) for side in sides)] for name in names]
    print_table(["Seconds", *sides], rows)


def as_processes(job: dict[str, Any], _: argparse.Namespace) -> None:
    several, (chat, *_), chunk = "several replies a prompt", cases()["one prompt"].chats, cases()["2,000 prompts"].chats
    outcomes = {
        "`--help`": watch([sys.executable, "-m", "nemo_rlhf", "train", "self_rewarding", "--help"]),
        "one token": whole_process(job, Case([chat], 1, 1)),
        several: whole_process(job, cases()[several]),
        "the same on two ranks": whole_process(job, cases()[several], ranks=2),
        "the same with transformers": run_side("wide:with_peer", **job, names=[several], engine="transformers"),
        "one chunk of prompts": whole_process(job, Case(chunk[:16], 8, 16)),
        "ten chunks": whole_process(job, Case(chunk[:160], 8, 16)),
    }
    rows = [[name, f"{one.seconds:.1f}", f"{one.peak_gib:.2f}"] for name, one in outcomes.items()]
    print_table(["Whole process", "Seconds", "Peak GiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=workload.native_precision())
    parser.add_argument("--vllm-python", help="the interpreter of vLLM's environment")
    parser.add_argument("--peers", nargs="*", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--cases", nargs="+", choices=cases(), default=list(cases()))
    parser.add_argument("--only", choices=["beside_peers", "as_processes"])
    parser.add_argument("--repeats", type=int, default=1, help="turns that each side takes beside the peers")
    options = parser.parse_args()
    for part in (beside_peers, as_processes):
        if options.only in (None, part.__name__):
            part({"model": options.model, "precision": options.precision}, options)


if __name__ == "__main__":
    main()

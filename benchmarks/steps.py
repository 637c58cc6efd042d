"""The self-rewarding, DPO and GRPO steps, here and with the fastest peers. The sides take turns in fresh processes."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

import grpo_step
import torch
import workload
from harness import Outcome, print_table, run_side, spread

from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.engines.native.linear import Linear
from nemo_rlhf.pretrained import Pretrained

# The fastest of those tried on two cores.
TRL_DPO = {"bf16": {"pairs_at_once": [1], "attention": "eager"}, "fp32": {"pairs_at_once": [2]}}
Row = tuple[str, str, float, float]
"""The work, the peer, our seconds and the peer's."""


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._job = options, {"model": options.model, "precision": options.precision}
        self.processes: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.phases: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def self_rewarding(self) -> Iterator[Row]:
        job, engine = self._job | {"prompts": workload.PROMPTS}, self._options.engine
        tokens, python = workload.JUDGMENT_TOKENS, {"python": self._options.vllm_python} if engine == "vLLM" else {}
        [ours] = self._note("nemo_rlhf", run_side("with_nemo_rlhf:run", **job, judgment_tokens=tokens))
        peer = run_side("with_peers:rollouts", **python, **job, engine=engine, judgment_tokens=[tokens, 0])
        reasoned, direct = self._note(engine, peer, [one["seconds"] for one in peer.result])
        [our_direct] = run_side("with_nemo_rlhf:run", **job, judgment_tokens=0).result
        trl = run_side("with_peers:dpo", **self._job, **TRL_DPO[job["precision"]], pairs=peer.result[0]["pairs"])
        [dpo] = self._note("TRL", trl, [{"dpo": trl.result[0]}])
        for phase, seconds in ours.items():
            self.phases[phase].append((seconds, (reasoned | dpo)[phase]))

        yield "The self-rewarding step", f"{engine} with TRL", _total(ours), _total(reasoned | dpo)
        yield "The same with direct judging", f"{engine} with TRL", _total(our_direct), _total(direct | dpo)
        yield "Its replies and judging alone", engine, _total(ours) - ours["dpo"], _total(reasoned)
        yield "The DPO step", "TRL", ours["dpo"], dpo["dpo"]

    def grpo(self) -> Iterator[Row]:
        data = self._options.data
        questions = [row.opening for row in read_rows(data)] if data else map(workload.REQUEST.format, workload.TOPICS)
        rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions][: grpo_step.PROMPTS]
        ours, trl = (run_side(f"grpo_step:with_{side}", **self._job, rows=rows).result for side in ("nemo_rlhf", "trl"))
        print(f"GRPO's replies had {ours[1]:.1f} tokens here and {trl[1]:.1f} with TRL.")
        yield "The GRPO step", "TRL", ours[0], trl[0]

    def _note(self, side: str, outcome: Outcome, timed: Any = None) -> list[dict[str, float]]:
        timed = timed or outcome.result
        self.processes[side].append((outcome.seconds - sum(map(_total, timed)), outcome.peak_gib))
        return timed


def _total(phases: dict[str, float]) -> float:
    return sum(phases.values())


def matrix_peak(dtype: torch.dtype) -> float:
    """Operations a second in the fastest of some large products, by torch or by the engine's kernel."""
    inputs, best = torch.randn(2048, 2048, dtype=dtype), 0.0
    plain, packed = Linear(inputs), Linear(inputs)
    packed.pack()
    for product in [plain, packed] * 10:
        start = time.perf_counter()
        product(inputs)
        best = max(best, 2 * len(inputs) ** 3 / (time.perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=workload.native_precision())
    parser.add_argument("--engine", choices=["vLLM", "transformers"], default="vLLM", help="the peer that samples")
    parser.add_argument("--vllm-python", help="the interpreter of vLLM's environment")
    parser.add_argument("--data", help="a file whose first prompts GRPO takes, such as GSM8K's")
    parser.add_argument("--only", choices=["self_rewarding", "grpo"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    comparison, times, peak = Comparison(options), defaultdict(list), 0.0
    for part in [comparison.self_rewarding, comparison.grpo] * options.repeats:
        # Often, since a shared machine can be at half its speed for a while.
        peak = max(peak, matrix_peak(torch.bfloat16 if options.precision == "bf16" else torch.float32))
        for work, peer, *seconds in part() if options.only in (None, part.__name__) else ():
            times[work, peer].append(seconds)

    print(f"\n{options.model} in {options.precision} on {torch.get_num_threads()} threads, {options.repeats} runs each")
    print_table(
        ["Work", "Peer", "nemo_rlhf, s", "Peer, s", "Ratio"],
        [[*names, *_compared(runs)] for names, runs in times.items()],
    )
    source = Pretrained(options.model)
    work = workload.Workload.build(source.tokenizer, workload.PROMPTS)
    operations = work.operations(source.tokenizer, source.config, workload.JUDGMENT_TOKENS)
    print_table(
        ["Phase", "nemo_rlhf, s", "Peer, s", "Ratio", f"Our share of the peak, {peak / 1e9:.0f} GFLOP/s"],
        [
            [phase, *_compared(runs), f"{operations[phase] / median(ours for ours, _ in runs) / peak:.0%}"]
            for phase, runs in comparison.phases.items()
        ],
    )
    print_table(
        ["Process", "Start-up and saving, s", "Peak memory, GiB"],
        [[side, *map(spread, map(list, zip(*runs, strict=True)))] for side, runs in comparison.processes.items()],
    )


def _compared(runs: list) -> list[str]:
    ours, theirs = map(list, zip(*runs, strict=True))
    return [spread(ours), spread(theirs), f"{median(theirs) / median(ours):.2f}"]


if __name__ == "__main__":
    main()

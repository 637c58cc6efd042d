"""The experiment's files. Those that exist are kept, so that a stopped experiment goes on where it was."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby, islice
from pathlib import Path
from random import Random
from typing import Any

import task
from contrasts import Contrasts
from seed_examples import Curriculum, seed_examples

from nemo_rlhf.data.files import read_json_values
from nemo_rlhf.training.atomic import write_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = 40


def nemo_rlhf(*arguments: object, ranks: int = 1) -> None:
    """Show a command and run it."""
    print("\n$ nemo-rlhf", *arguments, flush=True)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "nemo_rlhf", *map(str, arguments)]
    if status := subprocess.run(command, env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}).returncode:
        sys.exit(status)


@dataclass(frozen=True)
class Data:
    folder: Path
    constraints: Sequence[str]

    def prompts(self, split: str, count: int, seed: str = "") -> Path:
        return self._file(split, islice(task.requests(split, self.constraints, seed), count))

    def seed_examples(self, own_replies: int, curriculum: Curriculum) -> Path:
        return self._file("seed", seed_examples(self._own(own_replies), self.constraints, curriculum))

    def contrasting_pairs(self, own_replies: int, count: int) -> Path:
        """For a reward model: a reply that passes, and its like with one flaw."""
        contrast, flaws = (
            Contrasts(self._own(own_replies), Random(0)),
            cycle(["disobeys"] * 3 + ["too_short", "cut_off"]),
        )
        cases = (
            contrast(constraint, next(flaws), blatancy=0.1) for constraint in islice(cycle(self.constraints), count)
        )
        rows = ({"prompt": good.request["prompt"], "chosen": good.reply, "rejected": bad.reply} for good, bad in cases)
        return self._file("contrasts", rows)

    def judge_pairs(self, split: str, prompts: int) -> Path:
        """One passing and one failing reply of the initial model, as it wrote them. No reply is in two pairs."""
        requests = islice(task.requests(split, self.constraints, "judge"), prompts)
        replies = self._replies(f"{split}_judge", requests, 6, MAX_NEW_TOKENS)

        def pairs() -> Iterator[dict[str, Any]]:
            for _, members in groupby(replies, key=lambda reply: reply["prompt_index"]):
                group = list(members)
                request = {name: group[0][name] for name in ("topic", "constraint", "word")}
                request["prompt"] = group[0]["prompt"][0]["content"]
                flaws = {
                    one["completion"]: task.flaw(request, one["completion"], one["finish_reason"]) for one in group
                }
                passing, failing = ([text for text in flaws if bool(flaws[text]) == fails] for fails in (False, True))
                for chosen, rejected in zip(passing, failing, strict=False):
                    yield request | {"chosen": chosen, "rejected": rejected, "flaw": flaws[rejected]}

        return self._file(f"{split}_pairs", pairs())

    def _own(self, count: int) -> list[dict[str, Any]]:
        return self._replies("own", islice(task.requests("train", self.constraints, "own"), count), 1, 56)

    def _replies(self, name: str, requests: Iterable[task.Request], samples: int, tokens: int) -> list[dict[str, Any]]:
        output = self.folder / f"{name}_replies.jsonl"
        if not output.exists():
            files = f"model.path={MODEL}", f"data.path={self._file(f'{name}_prompts', requests)}", f"output={output}"
            sizes = f"generation.num_responses={samples}", f"generation.max_new_tokens={tokens}"
            nemo_rlhf("generate", *files, *sizes, "generation.prompts_per_chunk=160")
        return [row for _, row in read_json_values(str(output))]

    def _file(self, name: str, rows: Iterable[dict[str, Any]]) -> Path:
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            write_lines(path, rows)
        return path

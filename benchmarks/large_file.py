"""Time and memory from the start of `nemo-rlhf train` to its first rollouts, for files of many prompts.

python tests/tiny.py /tmp/tiny && python benchmarks/large_file.py /tmp/tiny/model
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import workload

SETTINGS = {
    "grpo": ["rewards=[think_format]", "trainer.global_batch_size=8"],
    "self_rewarding": ["judge.max_new_tokens=0", "judge.min_accuracy=0"],
}
FIRST_ROLLOUTS = {"grpo": "rollouts/step_0.jsonl", "self_rewarding": "iteration_1/samples.jsonl"}


def write_prompts(path: Path, count: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            topic = f"{workload.TOPICS[number % len(workload.TOPICS)]} {number}"
            file.write(json.dumps({"prompt": workload.REQUEST.format(topic), "id": number}) + "\n")


def measure(method: str, model: str, data: Path, run: Path) -> str:
    command = [sys.executable, "-m", "nemo_rlhf", "train", method, f"model.path={model}", f"data.train={data}"]
    command += [f"exp_manager.explicit_log_dir={run}", "generation.max_new_tokens=8", *SETTINGS[method]]
    started, peak = time.monotonic(), 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as job:
        try:
            while not (run / FIRST_ROLLOUTS[method]).exists():
                if job.poll() is not None:
                    sys.exit(f"This ended before its first rollouts: {' '.join(command)}")
                peak = max(peak, job.memory_info().rss)
                time.sleep(0.1)
            return f"{time.monotonic() - started:.1f} s, {sum(job.cpu_times()[:2]):.1f} CPU s, {peak / 2**30:.2f} GiB"
        finally:
            if job.poll() is None:
                job.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--method", choices=SETTINGS, default="grpo")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    options = parser.parse_args()
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_prompts(data := Path(folder, "prompts.jsonl"), rows)
            figures = measure(options.method, options.model, data, Path(folder, "run"))
            print(f"{rows:>9,} rows, {data.stat().st_size / 1e6:.0f} MB: {figures}", flush=True)

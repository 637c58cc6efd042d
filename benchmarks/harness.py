"""Runs one side of a comparison in a fresh process, in any environment, and watches its time and memory."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil


class Outcome(NamedTuple):
    result: Any
    seconds: float
    """Of the whole process."""
    peak_gib: float
    """Resident, in it and its children together."""


def run_side(function: str, python: str = sys.executable, **arguments: Any) -> Outcome:
    """`function` is `module:name`. It gets a `folder` of its own, and what goes in and out must suit JSON."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arguments.json").write_text(json.dumps(arguments))
        outcome = watch([python, __file__, function, folder])
        return outcome._replace(result=json.loads(Path(folder, "result.json").read_bytes()))


def watch(command: list[str]) -> Outcome:
    start, peak = time.perf_counter(), 0
    variables = os.environ | {"PATH": os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"]])}
    variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # torchrun would open a store on every interface
    process = psutil.Popen(command, stdout=sys.stderr, env=variables)
    while process.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            process.wait(0.2)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed.")
    return Outcome(None, time.perf_counter() - start, peak / 2**30)


def spread(values: list[float]) -> str:
    """The median, and half the range."""
    return f"{median(values):.1f}" + (f" ± {(max(values) - min(values)) / 2:.1f}" if len(values) > 1 else "")


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    own = Path(sys.argv[2])
    result = pkgutil.resolve_name(sys.argv[1])(folder=own, **json.loads((own / "arguments.json").read_bytes()))
    (own / "result.json").write_text(json.dumps(result))

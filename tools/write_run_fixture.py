"""Write the paused runs that every later version must resume: tests/fixtures/format_N.

One is within an iteration and one within an online round, so together they have every kind of saved state. What is left
of them samples nothing, and so comes out the same on any machine, but for rounding.
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tiny
from runs import logged

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.train import train
from nemo_rlhf.errors import Paused
from nemo_rlhf.training.run_folder import FORMAT_VERSION
from nemo_rlhf.world import World

ROOT = Path(__file__).resolve().parents[1]
MODEL = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
SETTINGS = """
    model.path=model data.train=prompts.jsonl generation.engine=native generation.num_responses=2 optim.lr=1e-2
    generation.max_new_tokens=4 trainer.precision=fp32 exp_manager.create_tensorboard_logger=false
"""
RUNS = {
    "self_rewarding": """judge.template=judge.jinja judge.max_new_tokens=0 judge.num_judgments=1 algorithm.min_margin=0
        judge.min_accuracy=0
        algorithm.drop_cut_off=false trainer.max_iterations=1 trainer.global_batch_size=1""",
    "grpo": "rewards=[rewards.py:code_points] algorithm.beta=0.1 algorithm.passes=3 trainer.global_batch_size=3",
}
REWARD = "def code_points(completions, **_):\n    return [sum(map(ord, text)) for text in completions]\n"


def launch(world: World, method: str, folder: str, *more: str) -> None:
    settings = [*SETTINGS.split(), *RUNS[method].split(), f"exp_manager.explicit_log_dir={folder}", *more]
    with suppress(Paused):
        train(method, load_config(METHODS[method], settings), world)


def write(world: World) -> None:
    """Into the working folder, from which all their paths start."""
    tiny.write_model("model", num_key_value_heads=1, **MODEL)
    tiny.write_rows("prompts.jsonl", [{"prompt": f"{n} + 1?"} for n in range(3)])
    Path("judge.jinja").write_text("Grade this from 0 to 5.\n{{ prompt }}\n{{ response }}")
    Path("rewards.py").write_text(REWARD)
    norms = {}
    for method in RUNS:
        launch(world, method, "whole")
        norms[method] = [norm for _, norm in logged(Path("whole"), "train/grad_norm")]
        assert len(norms[method]) == 3 and all(norms[method]), norms
        shutil.rmtree("whole")
        while not Path(method, "checkpoints").exists():
            launch(world, method, method, "trainer.max_time=00:00:00:00")
        for spare in ("report.html", ".lock"):
            Path(method, spare).unlink()
    Path("gradient_norms.json").write_text(json.dumps(norms, indent=2) + "\n")


def main() -> None:
    sys.dont_write_bytecode = True
    folder = ROOT / f"tests/fixtures/format_{FORMAT_VERSION}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    world = World()
    with chdir(folder):
        write(world)
    world.leave()
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for path, content in files.items():
        assert not any(str(own).encode() in content for own in (ROOT, sys.prefix)), f"{path} names this machine's paths"
    print(f"Wrote {len(files)} files of {sum(map(len, files.values())) / 1024:.0f} KiB in all to {folder}")


if __name__ == "__main__":
    main()

"""Whole runs of a tiny model, and what they leave behind."""

from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from unittest import mock

import tiny
import torch
from safetensors.torch import load_file

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.main import TOOL_FUNCTIONS
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.tool_schemas import TOOLS
from nemo_rlhf.cli.train import trainer_for
from nemo_rlhf.errors import Paused

SELF_REWARDING = """
    judge.template={files}/judge.jinja judge.max_new_tokens=4 judge.num_judgments=2 generation.max_new_tokens=6
    generation.prompts_per_chunk=4 algorithm.drop_cut_off=false algorithm.min_margin=0 trainer.max_iterations=2
    judge.min_accuracy=0
"""
ONLINE = "rewards=[{files}/rewards.py:capitals] generation.max_new_tokens=8"
SETTINGS = dict.fromkeys(["self_rewarding", "meta_rewarding"], SELF_REWARDING)
SETTINGS |= dict.fromkeys(["online_dpo", "grpo", "ppo"], ONLINE)
TRAIN_FILES = {"sft": "sft", "dpo": "pairs", "reward_model": "pairs"}


def command(files, folder, settings="", method="self_rewarding"):
    """Seven rows in batches of three make three steps an epoch."""
    overrides = f"""
        model.path={files}/model data.train={files}/{TRAIN_FILES.get(method, "prompts")}.jsonl
        exp_manager.explicit_log_dir={folder}
        exp_manager.create_tensorboard_logger=false trainer.global_batch_size=3 trainer.precision=fp32 optim.lr=1e-3
        {SETTINGS.get(method, "")} {settings}
    """
    return ["train", method, *overrides.format(files=files).split()]


@cache  # a run in pieces gives the same command many times, and Hydra takes longer than a step
def _config(method, *overrides):
    return load_config(METHODS[method], list(overrides))


def train(world, files, folder, settings="", method="self_rewarding"):
    config = _config(*command(files, folder, settings, method)[1:])
    with suppress(Paused), trainer_for(method, config, world) as trainer:
        trainer.fit()


def logged(folder, name):
    return [(row["step"], row[name]) for row in tiny.read_rows(folder / "metrics.jsonl") if name in row]


def steps_of(folder, name):
    return [step for step, _ in logged(folder, name)]


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def assert_same_run(a, b):
    def lasting_metrics(folder):
        rows = tiny.read_rows(folder / "metrics.jsonl")
        return [
            {name: row[name] for name in row if not name.startswith(("time/", "refit/", "memory/"))} for row in rows
        ]

    torch.testing.assert_close(weights(a), weights(b), atol=0, rtol=0)
    assert lasting_metrics(a) == lasting_metrics(b)
    for path in [*a.glob("iteration_*/*.jsonl"), *a.glob("rollouts/*")]:
        assert path.read_bytes() == (b / path.relative_to(a)).read_bytes()


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def use(world, command, settings):
    """Run one of the commands that do not train."""
    function = resolve_name(f"nemo_rlhf.cli.{TOOL_FUNCTIONS[command][0]}")
    function(load_config(TOOLS[command], ["trainer.precision=fp32", *settings.split()]), world)

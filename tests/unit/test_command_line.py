"""Config files, `--version`, the exit of a process, and the resources that a launch uses."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import psutil
import pytest

from nemo_rlhf import hardware
from nemo_rlhf.cli import main as command_line
from nemo_rlhf.errors import Paused
from nemo_rlhf.launcher import LOCAL_TORCHRUN
from nemo_rlhf.training import metrics
from nemo_rlhf.training.settings import ExperimentSettings

ROOT = Path(__file__).parents[2]
SETTINGS = "model: {path: m}\ndata: {train: t}\n"
LISTENER_SCRIPT = """
import psutil
from nemo_rlhf.world import World

world = World()
connections = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
addresses = world.gather(lambda: {item.laddr.ip for item in connections if item.status == psutil.CONN_LISTEN})
if world.is_main:
    print(*set.union(*addresses))
world.leave()
"""


def parse_command(*arguments):
    """Return the config with which `train sft` would run."""
    with mock.patch.multiple(
        command_line, _run_model=mock.DEFAULT, _collect_garbage_less=mock.DEFAULT, _set_up_output=mock.DEFAULT
    ) as mocks:
        command_line.main(["train", "sft", *map(str, arguments)])
    return mocks["_run_model"].call_args.args[1]


@pytest.mark.parametrize("name", ["job.yml", "job"])
def test_yml_config_composes_with_defaults(tmp_path, name):
    (tmp_path / "base.yaml").write_text(SETTINGS + "optim: {lr: 0.5, warmup_steps: 3}\n")
    (tmp_path / "job.yml").write_text("defaults: [base, _self_]\noptim: {lr: 0.25}\n", encoding="utf-8-sig")
    config = parse_command("--config-path", tmp_path, "--config-name", name, "trainer.seed=4")
    assert (config.optim.lr, config.optim.warmup_steps, config.trainer.seed) == (0.25, 3, 4)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("data: {system: café}".encode("latin-1"), r"job\.yaml.*is not UTF-8"),
        (SETTINGS.encode("utf-16"), r"job\.yaml.*is not UTF-8"),
        (b"defaults: [latin]", "is not UTF-8"),
        (b"- a\n- b", "must be a mapping"),
        (b"3", "Cannot read the settings"),
        (SETTINGS.encode() + b"hydra: {run: {dir: out}}", r"hydra\.run has no effect"),
    ],
)
def test_unusable_config_file_is_named(tmp_path, contents, message):
    (tmp_path / "latin.yaml").write_bytes("data: {system: café}".encode("latin-1"))
    (tmp_path / "job.yaml").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        parse_command("--config-name", tmp_path / "job")


@pytest.mark.parametrize("override", ["hydra.run.dir=out", "+hydra.job.chdir=true", "hydra/launcher=x", "~hydra.run"])
def test_hydra_override_is_rejected(override):
    with pytest.raises(SystemExit, match=r"hydra.* has no effect.*exp_manager\.explicit_log_dir"):
        parse_command("model.path=m", "data.train=t", override)


def test_version_option_prints_installed_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        command_line.main(["--version"])
    assert capsys.readouterr().out == f"nemo-rlhf {version('nemo_rlhf')}\n"


def test_fast_exit_prints_no_leak_report():
    pytest.importorskip("triton")
    script = """
import atexit, gc, sys
from nemo_rlhf.cli.shutdown import register_fast_exit

atexit.register(lambda: print("frozen:", gc.get_freeze_count() > 1000, file=sys.stderr))
register_fast_exit()
import triton
sys.exit("error: message")
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: message\nfrozen: True\n")


def test_documented_torchrun_command_listens_on_loopback_only(tmp_path):
    assert LOCAL_TORCHRUN in (ROOT / "docs/user-guide/clusters.md").read_text()
    (tmp_path / "listeners.py").write_text(LISTENER_SCRIPT)
    launcher = LOCAL_TORCHRUN.replace("torchrun", f"{shlex.quote(sys.executable)} -m torch.distributed.run")
    command = ["env", *shlex.split(launcher), "--nproc-per-node", "2", tmp_path / "listeners.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.stdout == "127.0.0.1\n", result.stderr


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}, 4096),
        ("0::/", {"memory.max": "2048"}, 2048),
        ("5:cpu:/other\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": "1024"}, 1024),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_host_memory_obeys_cgroup_limit(tmp_path, monkeypatch, membership, limits, expected):
    for name, text in {"membership": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert hardware.get_host_memory_bytes() == (expected or psutil.virtual_memory().total)


def test_slurm_script_requests_all_memory():
    assert "#SBATCH --mem=0" in (ROOT / "examples/slurm/train.sbatch").read_text().splitlines()


@pytest.mark.parametrize(("error", "exit_code"), [(Paused, 0), (OSError, 1)])
def test_wandb_run_is_finished_at_pause_and_failure(tmp_path, monkeypatch, error, exit_code):
    logger = type("WandbLogger", (mock.Mock,), {})()
    monkeypatch.setattr(metrics, "_open_loggers", lambda *_: [logger])
    with suppress(error), metrics.MetricLog(tmp_path, ExperimentSettings(), {}, 0, writes=True):
        raise error
    logger.experiment.finish.assert_called_once_with(exit_code=exit_code)

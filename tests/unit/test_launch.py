"""Slurm's variables, the loggers of a resumed run, and the doctor."""

import json

import pytest
from engines import stand_in
from ranks import on_ranks
from runs import spy
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from nemo_rlhf.cli import doctor
from nemo_rlhf.cli.tool_schemas import DoctorConfig
from nemo_rlhf.cli.trial import Trial
from nemo_rlhf.errors import UserError
from nemo_rlhf.launcher import ranks_from_slurm
from nemo_rlhf.training.metrics import MetricLog
from nemo_rlhf.training.settings import ExperimentSettings

BATCH = {
    "ENVIRONMENT": "BATCH",
    "SLURM_JOB_ID": "120034",
    "SLURM_NTASKS": "20",
    "SLURM_PROCID": "0",
    "SLURM_NODELIST": "gpu[07-08,11]",
    "SLURM_TASKS_PER_NODE": "8(x2),4",
}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "17", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}


def test_a_slurm_task_becomes_a_rank():
    assert ranks_from_slurm(STEP) == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu07",
        "MASTER_PORT": "15034",
    }
    smaller_step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_NODEID": "0",
        "MASTER_PORT": "9",
    }
    found = ranks_from_slurm(STEP | smaller_step)
    assert [found[name] for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")] == ["2", "127.0.0.1", "9"]


@pytest.mark.parametrize(
    "variables",
    [{}, BATCH, STEP | {"RANK": "3"}, STEP | {"SLURM_PTY_PORT": "1"}, STEP | {"SLURM_STEP_NUM_TASKS": "1"}],
    ids=["no_slurm", "batch_script", "torchrun", "shell", "one_task"],
)
def test_a_process_that_waits_for_no_others_is_left_alone(variables):
    assert ranks_from_slurm(variables) == {}


def launch_twice(folder, **settings):
    settings = ExperimentSettings(create_tensorboard_logger=False, **settings)
    for step in (1, 2):
        with MetricLog(folder, settings, {"trainer": {"max_time": step}}, step - 1, writes=True) as log:
            log.write(step, 1, {"train/loss": 1 / step})
        yield log


def test_tensorboard_has_each_step_once_after_a_kill(tmp_path):
    for saved, steps in [(0, [1, 2, 3]), (1, [2])]:
        log = MetricLog(tmp_path, ExperimentSettings(), {}, saved, writes=True)  # and never closed
        for step in steps:
            log.write(step, 1, {"loss": step})
    events = EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("loss")] == [1, 2]


def test_a_resumed_run_goes_on_with_its_mlflow_run(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    list(launch_twice(tmp_path, create_mlflow_logger=True))
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("nemo_rlhf").experiment_id])
    assert [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, "train/loss")] == [
        (1, 1),
        (2, 0.5),
    ]


def test_a_resumed_run_goes_on_with_its_wandb_run(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with spy(wandb.Run, "finish") as finish:
        for _ in launch_twice(tmp_path, create_wandb_logger=True):
            assert wandb.run is None
    ids = [call.args[0].id for call in finish.call_args_list]
    assert ids == list(json.loads((tmp_path / "logger_runs.json").read_text()).values()) * 2


def examine(world, folder, method, arguments):
    return list(getattr(Trial(folder), method)(*arguments))


def test_the_doctor_passes_a_sound_engine_and_fails_one_that_keeps_its_memory(capsys, monkeypatch, tmp_path):
    def try_quickly(method, *arguments, timeout, in_a_child=doctor._try):
        """One trial in a fresh interpreter is enough: each spends seconds on the same imports."""
        if "trtllm" in arguments:
            return in_a_child(method, *arguments, timeout=timeout)
        for finding in on_ranks(1, examine, tmp_path, method, arguments)[0]:
            doctor._show(*finding)

    monkeypatch.setattr(doctor, "_try", try_quickly)
    with stand_in(fault="leak:2"), pytest.raises(UserError, match=r"do not work here: trtllm\.$"):
        doctor.doctor(DoctorConfig(engines=("native", "trtllm")))
    machine, native, trtllm = capsys.readouterr().out.split("\n\n")
    assert "megatron-core" in machine and "runs use" in machine
    assert native.count("of the actor's") == native.count("keeps the memory") == 2 and native.endswith("works")
    assert (
        trtllm.count("of the actor's") == 2 and trtllm.count("GiB came back") == 1 and "Unloading gave back" in trtllm
    )

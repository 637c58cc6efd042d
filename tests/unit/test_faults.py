"""Signals, kills, a full disk and too little memory, each brought about in the processes of a real job."""

import multiprocessing
import os
import random
import re
import resource
import signal
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import tiny
from jobs import before_call, launch
from kills import kill_and_resume
from ranks import on_ranks, start_process
from runs import assert_same_run, command, steps_of, train

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.child import Child
from nemo_rlhf.cli import watch
from nemo_rlhf.cli.shortages import explaining_shortages
from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Completion, Prompt, as_tokens
from nemo_rlhf.rewards import deadline
from nemo_rlhf.rewards.functions import FunctionReward
from nemo_rlhf.training.loop import Trainer

PAUSED = 75
EVERY_STEP = "trainer.save_interval=1"


def sft(files, folder, ranks, prepare=None, settings=""):
    """Three steps."""
    return launch(ranks, command(files, folder, settings, "sft"), prepare)


@pytest.fixture(scope="module")
def twin(files, tmp_path_factory):
    on_ranks(1, train, files, folder := tmp_path_factory.mktemp("twin"), "", "sft")
    return folder


def test_kills_in_a_chunk_a_save_and_an_export_lose_only_what_was_not_saved(files, tmp_path):
    settings = "trainer.max_iterations=1 trainer.save_interval=2 judge.max_new_tokens=0 judge.num_judgments=1"
    kill_and_resume(files, tmp_path, "self_rewarding", 1, settings, ["chunk", "save", "export"], random.Random(0))


def signal_group(number):
    os.killpg(0, number)


def terminate_and_kill_during_validation(_):
    before_call(MegatronActor, "train", 2, partial(signal_group, signal.SIGTERM))
    before_call(MegatronActor, "logprobs", 2, partial(signal_group, signal.SIGKILL))


def test_a_stop_saves_before_a_validation_that_outlasts_the_grace(world, files, tmp_path):
    settings = "data.validation={files}/sft.jsonl trainer.val_check_interval=2"
    ending = sft(files, tmp_path / "killed", 1, terminate_and_kill_during_validation, settings)
    assert ending.statuses == [-signal.SIGKILL] and (tmp_path / "killed/checkpoints/iteration_1_step_2").is_dir()
    for name in ("killed", "whole"):
        train(world, files, tmp_path / name, settings, "sft")
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def terminate_the_second_rank_as_it_writes(rank):
    own_writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"  # release 0.21 takes torch's
    writer = import_module(own_writer if find_spec(own_writer) else "torch.distributed.checkpoint.filesystem")

    def check_sockets():
        listening = [one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN]
        assert {address.ip for address in listening} == {"127.0.0.1"}, listening
        assert rank or int(os.environ["MASTER_PORT"]) in {address.port for address in listening}

    before_call(MegatronActor, "train", 1, check_sockets)
    if rank == 1:
        before_call(writer, "_write_item", 1, partial(signal_group, signal.SIGTERM))


def test_sigterm_to_one_rank_saves_and_stops_all_and_they_listen_on_loopback_alone(files, tmp_path):
    settings = f"{EVERY_STEP} model.pipeline_model_parallel_size=2"
    statuses, output = sft(files, tmp_path, 2, terminate_the_second_rank_as_it_writes, settings)
    assert statuses == [PAUSED] * 2 and output.count("Stopped by SIGTERM. The same command will resume") == 1, output
    assert steps_of(tmp_path, "train/loss") == [1, 2] and (tmp_path / "checkpoints/iteration_1_step_2").exists()


def end_a_busy_pool():
    """As a reward might. The worker must not take the pool's SIGTERM for a request to save."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [600])
        pool.apply_async(abs, [0]).wait(0.2)


def press_ctrl_c(times, rank):
    before_call(Trainer, "_step", 1, end_a_busy_pool)
    for _ in range(times):
        before_call(MegatronActor, "train", 1, partial(signal_group, signal.SIGINT))


def test_ctrl_c_saves_and_stops_and_a_second_does_not_wait(files, tmp_path, twin):
    statuses, output = sft(files, tmp_path, 1, partial(press_ctrl_c, 1))
    assert statuses == [PAUSED] and "Stopped by SIGINT" in output and "Traceback" not in output
    assert sft(files, tmp_path, 1, partial(press_ctrl_c, 2)).statuses == [-signal.SIGINT]
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["iteration_1_step_1"]
    on_ranks(1, train, files, tmp_path, "", "sft")
    assert_same_run(twin, tmp_path)


def kill_the_first_rank_while_the_second_is_busy(rank):
    def stay_busy():
        psutil.Popen(["sleep", "600"])
        time.sleep(600)

    def die():
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    before_call(MegatronActor, "train", 2, stay_busy if rank else die)


def test_when_a_rank_dies_a_busy_one_ends_with_its_children_and_the_lock_is_free(files, tmp_path):
    statuses, output = sft(files, tmp_path, 2, kill_the_first_rank_while_the_second_is_busy, EVERY_STEP)
    assert statuses == [-signal.SIGKILL, 1] and "error: Another rank has died" in output and "Traceback" not in output
    assert "process" in (tmp_path / ".lock").read_text()
    on_ranks(1, train, files, tmp_path, "", "sft")
    assert steps_of(tmp_path, "train/loss") == [1, 2, 3]


def limit(kind, most):
    resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def leave_little_memory(rank):
    watch.SECONDS_TO_UNWIND = 0.2
    before_call(Trainer, "_step", 1, lambda: limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**26))


def test_a_rank_without_memory_tells_the_one_that_waits_for_it(files, tmp_path):
    """The one row's activations take 250 MiB at a time. The other replica has nothing to compute."""
    model = tiny.write_model(tmp_path / "wide", intermediate_size=2**14, hidden_size=8, num_hidden_layers=1)
    short, long = (
        tiny.write_rows(tmp_path / f"{n}.jsonl", [{"prompt": "a", "completion": "b" * n}]) for n in (2, 2000)
    )
    on_ranks(1, train, files, tmp_path / "compiles", f"model.path={model} data.train={short}", "sft")  # without a limit
    statuses, output = sft(files, tmp_path / "run", 2, leave_little_memory, f"model.path={model} data.train={long}")
    assert statuses == [1, 1] and output.count("\nerror: ") == 1 and "Traceback" not in output, output
    assert re.search(r"Memory ran out: .*allocate.*\n.*model\.token_budget", output)


def fill_the_disk(owner, name, number, rank):
    before_call(owner, name, number, partial(limit, resource.RLIMIT_FSIZE, 20_000))


@pytest.mark.parametrize(
    ("ranks", "owner", "name", "number", "kept"),
    [(2, MegatronActor, "save", 2, "iteration_1_step_1"), (1, Pretrained, "export", 1, "iteration_1_step_3")],
)
def test_a_full_disk_is_named_and_the_last_checkpoint_stays(files, tmp_path, twin, ranks, owner, name, number, kept):
    settings = f"{EVERY_STEP} exp_manager.keep_checkpoints=1"
    statuses, output = sft(files, tmp_path, ranks, partial(fill_the_disk, owner, name, number), settings)
    assert statuses == [1] * ranks and output.count("\nerror: ") == 1, output
    assert re.search("The disk is full.*\nFree some space", output) and "Traceback" not in output, output
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [kept] and not list(tmp_path.rglob("*.partial"))
    if ranks == 1:
        on_ranks(1, train, files, tmp_path, "", "sft")
        assert_same_run(twin, tmp_path)


def test_only_a_shortage_is_explained_as_one(tmp_path):
    with pytest.raises(UserError, match=r"The disk is full.*No space left"), explaining_shortages():
        Path("/dev/full").write_text("a device that is always full")
    with pytest.raises(FileNotFoundError), explaining_shortages():
        (tmp_path / "gone").read_text()


def train_until_a_child_fails(world, files, folder):
    child = Child("The engine", "builtins:str", 60, os.environ)
    before_call(MegatronActor, "train", 1, partial(child.call, "generate"))
    with pytest.raises(UserError, match="The engine failed in generate") as failure:
        train(world, files, folder, "", "sft")
    return str(failure.value), child._folder


def test_a_failed_childs_log_moves_to_the_runs_folder(files, tmp_path):
    [(message, scratch)] = on_ranks(1, train_until_a_child_fails, files, tmp_path)
    [log] = tmp_path.glob("failures/*/output.log")
    assert f"Its output is in {log}." in message and "AttributeError" in log.read_text() and not scratch.exists()


REWARDS = """
import os, re, signal, subprocess, sys, time

def raises_on_the_second_rank(completions, **_):
    return [1 / (1 - int(os.environ["RANK"])) for _ in completions]

def exits(**_):
    sys.exit(0)

def waits_for_a_child(**_):
    child = subprocess.Popen(["sleep", "600"])
    open(__file__ + ".pid", "w").write(str(child.pid))
    while True:
        try:
            child.wait()
        except Exception:
            pass

def backtracks(**_):
    re.fullmatch("(a+)+b", "a" * 99)

def takes_the_alarm(**_):
    signal.alarm(0)
    time.sleep(600)

waits_for_a_child.timeout = backtracks.timeout = takes_the_alarm.timeout = 0.2
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "faulty.py").write_text(REWARDS)
    return tmp_path / "faulty.py"


def score(name):
    prompts, replies = [Prompt("?", as_tokens([5]))], [Completion(as_tokens([6]), "!", "stop")]
    FunctionReward(name, prompts, lambda function, items: function(items))(prompts, replies, [0])


def test_a_reward_that_raises_on_one_rank_ends_all_with_its_line(files, tmp_path, rewards):
    statuses, output = launch(
        2, command(files, tmp_path / "run", f"rewards=[{rewards}:raises_on_the_second_rank]", "grpo")
    )
    assert statuses == [1, 1] and output.count("failed at line 5: ZeroDivisionError") == 1 and "Traceback" not in output


def test_a_reward_that_hangs_or_exits_is_an_error_and_leaves_no_child(rewards):
    for name, message in [
        ("exits", r"failed at line 8: SystemExit\(0\)"),
        ("backtracks", r"hung at line 20: .* 0\.2 seconds.*backtracks\.timeout = SECONDS"),
        ("waits_for_a_child", "hung at line 15"),
    ]:
        with pytest.raises(UserError, match=message):
            score(f"{rewards}:{name}")
    pid = int(rewards.with_suffix(".py.pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).wait(5) == -signal.SIGKILL


def score_without_patience(name, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    deadline.SECONDS_TO_GIVE_WAY = 0.1
    score(name)


def test_a_reward_that_cannot_be_interrupted_ends_its_rank_with_a_traceback(rewards, tmp_path):
    process = start_process(score_without_patience, f"{rewards}:takes_the_alarm", tmp_path / "log")
    process.join(60)
    process.kill()
    assert process.exitcode == 1 and "line 24 in takes_the_alarm" in (tmp_path / "log").read_text()

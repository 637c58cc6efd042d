"""Repeating or changing the command of a run that has stopped or is complete."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from ranks import on_ranks
from runs import logged, spy, steps_of, train

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.errors import UserError
from nemo_rlhf.training import atomic, completion
from nemo_rlhf.training.run_folder import RunFolder
from nemo_rlhf.training.user_files import copy_user_files

REWARD_SOURCE = """
def score(completions, **_):
    return [float(sum(map(ord, text))) for text in completions]
"""


def snapshot_files(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_config(directory):
    return yaml.safe_load((directory / "config.yaml").read_text())


def fail_at_step(step):
    original = MegatronActor.train
    calls = []

    def train_or_fail(*arguments):
        calls.append(None)
        if len(calls) == step:
            raise OSError("injected failure")
        return original(*arguments)

    return mock.patch.object(MegatronActor, "train", train_or_fail)


def repeat_and_extend(world, files, directory):
    run = directory / "run"
    write_files(directory, {"checks.py": REWARD_SOURCE + "import scale_table\n", "scale_table.py": "SCALE = 1\n"})
    settings = f"rewards=[{directory}/checks.py:score] trainer.max_steps=1"
    train(world, files, run, settings, "grpo")
    user_files = {"model/notes.txt": "notes", "model/gguf/q4.gguf": "quantized", "iteration_1/model/eval.json": "{}"}
    write_files(run, user_files)

    expected = snapshot_files(run)
    with spy(MegatronActor, "__init__") as load_actor, mock.patch.object(completion, "log") as log:
        train(world, files, run, f"{settings} trainer.save_interval=7", "grpo")
        assert "is complete after 1 steps" in log.info.call_args.args[1]
        assert log.info.call_args.args[1].endswith("no effect: trainer.save_interval.")
        with pytest.raises(UserError, match=r"is complete.*\n  optim\.lr: 0\.001 then, 0\.0001 now"):
            train(world, files, run, f"{settings} optim.lr=1e-4", "grpo")
        write_files(directory, {"scale_table.py": "SCALE = 2\n"})
        with pytest.raises(UserError, match=r"is complete.*\n  the source code of rewards\.score"):
            train(world, files, run, settings, "grpo")
        assert snapshot_files(run) == expected

        (run / "status.json").unlink()  # as in the runs of earlier versions
        with pytest.raises(UserError, match="is complete"):
            train(world, files, run, settings, "grpo")
    assert load_actor.call_count == 0

    train(world, files, run, f"{settings} trainer.max_steps=2", "grpo")
    assert steps_of(run, "train/loss") == [1, 2]
    assert (run / "model/model.safetensors").read_bytes() != expected[run / "model/model.safetensors"][0]
    assert {name: (run / name).read_text() for name in user_files} == user_files
    assert {path.read_text() for path in run.glob("code/rewards.score/*/scale_table.py")} == {
        "SCALE = 1\n",
        "SCALE = 2\n",
    }
    [change] = read_config(run)["changes"]
    assert (change["step"], change["name"]) == (1, "sha256.code.rewards.score")


def test_complete_run_is_unchanged_and_extension_keeps_user_files(files, tmp_path):
    on_ranks(1, repeat_and_extend, files, tmp_path)


def fail_final_export_of_extension(world, files, run):
    train(world, files, run, "trainer.max_steps=1", "sft")
    publish = atomic.publish

    def publish_or_fail(path):
        if path == run / "model":
            raise OSError("injected failure")
        publish(path)

    with mock.patch.object(atomic, "publish", publish_or_fail), pytest.raises(OSError, match="injected"):
        train(world, files, run, "", "sft")
    train(world, files, run, "", "sft")


def test_run_with_stale_final_model_is_not_complete(files, tmp_path):
    on_ranks(1, fail_final_export_of_extension, files, tmp_path)
    final_weights = (tmp_path / "model/model.safetensors").read_bytes()
    assert final_weights == (tmp_path / "iteration_1/model/model.safetensors").read_bytes()
    assert json.loads((tmp_path / "status.json").read_text())["step"] == 3


def change_config_before_first_checkpoint(world, files, directory):
    run = directory / "run"
    write_files(directory, {"checks.py": REWARD_SOURCE})
    settings = f"rewards=[{directory}/checks.py:score]"
    with fail_at_step(1), pytest.raises(OSError, match="injected"):
        train(world, files, run, f"{settings} trainer.seed=5", "grpo")
    shutil.rmtree(run / "rollouts")  # as if it had failed before sampling
    write_files(run, {"logger_runs.json": '{"key": "old"}', "judge_check/step_0.jsonl": "{}", "job.log": "log"})
    with fail_at_step(3), pytest.raises(OSError, match="injected"):
        train(world, files, run, settings, "grpo")
    assert read_config(run / "attempts/1")["trainer"]["seed"] == 5
    assert (run / "attempts/1/judge_check/step_0.jsonl").exists() and (run / "job.log").exists()
    assert not (run / "logger_runs.json").exists()
    assert read_config(run)["sha256"]["code.rewards.score"] == hashlib.sha256(REWARD_SOURCE.encode()).hexdigest()

    expected = snapshot_files(run)
    for override in ("optim.lr=1e-4", "algorithm.beta=0.5"):
        with pytest.raises(UserError, match=f"differs in:\n  {override.partition('=')[0]}"):
            train(world, files, run, f"{settings} {override}", "grpo")
    assert snapshot_files(run) == expected

    write_files(directory, {"checks.py": REWARD_SOURCE + "# corrected\n"})
    train(world, files, run, f"{settings} trainer.max_steps=1", "grpo")
    assert steps_of(run / "attempts/2", "train/loss") == [1, 2]
    assert (run / "attempts/2/rollouts/step_0.jsonl").read_bytes() == expected[run / "rollouts/step_0.jsonl"][0]
    assert steps_of(run, "train/loss") == [1]


def test_changed_config_before_first_checkpoint_destroys_nothing(files, tmp_path):
    on_ranks(1, change_config_before_first_checkpoint, files, tmp_path)


def diverge_and_lower_learning_rate(world, files, run):
    settings = "optim.schedule=constant trainer.max_epochs=2"
    train(world, files, run, f"{settings} trainer.max_steps=1", "sft")
    skip_every_step = mock.patch.object(MegatronActor, "train", return_value={"skipped": 1.0})
    with skip_every_step, pytest.raises(UserError, match="diverged"):
        train(world, files, run, f"{settings} trainer.max_skipped_steps=1", "sft")
    for override in ("optim.lr=2e-3", "optim.clip_grad=0", "optim.clip_grad=2", "optim.weight_decay=0.1"):
        with pytest.raises(UserError, match=f"differs in:\n  {override.partition('=')[0]}"):
            train(world, files, run, f"{settings} {override}", "sft")
    for max_steps in (2, 3):
        train(world, files, run, f"{settings} optim.lr=1e-4 optim.clip_grad=0.5 trainer.max_steps={max_steps}", "sft")


def test_diverged_run_resumes_with_lower_learning_rate(files, tmp_path):
    on_ranks(1, diverge_and_lower_learning_rate, files, tmp_path)
    assert logged(tmp_path, "train/lr") == [(1, 1e-3), (2, 1e-4), (3, 1e-4)]
    assert read_config(tmp_path)["changes"] == [
        {"step": 1, "name": "optim.lr", "from": 1e-3, "to": 1e-4},
        {"step": 1, "name": "optim.clip_grad", "from": 1.0, "to": 0.5},
    ]


@pytest.mark.parametrize(
    ("contents", "is_accepted"),
    [
        ({"metrics.jsonl": '{"step": 0, "judge_check/passed": 0}\n{"st'}, True),
        ({"iteration_0/judge_check.json": "{}", "iteration_1/reference_logprobs.json": "{}"}, True),
        ({"metrics.jsonl": '{"step": 0}\n{"step": 1}\n'}, False),
        ({"rollouts/step_0.jsonl": "{}"}, False),
        ({"iteration_1/samples.jsonl": "{}"}, False),
        ({"checkpoints/.iteration_1_step_1.replaced/position.json": "{}"}, False),
    ],
)
def test_other_config_is_accepted_only_without_steps_and_samples(tmp_path, contents, is_accepted):
    description = {"format_version": 1, "judge": {"cue": "Score:", "min_accuracy": None, "calibration": "auto"}}
    write_files(tmp_path, {"config.yaml": yaml.safe_dump(description), **contents})
    run = RunFolder(tmp_path)
    run.check(description | {"judge": {"cue": "Score:", "min_accuracy": 0.5, "calibration": "never"}})
    if is_accepted:
        run.check(description | {"judge": {"cue": "Grade:"}})
    else:
        with pytest.raises(UserError, match=r"judge\.cue"):
            run.check(description | {"judge": {"cue": "Grade:"}})


def test_export_keeps_user_files_but_not_stale_weights(tmp_path):
    stale = {"model.safetensors": "old", "model-00003-of-00003.safetensors": "old", "adapter/config.json": "old"}
    kept = {"model_fp8.safetensors": "user", "adapter/notes.md": "user", ".gitattributes": "user"}
    exported = {"model-00001-of-00001.safetensors": "new", "adapter/config.json": "new"}
    write_files(tmp_path / "model", stale | kept)
    (tmp_path / "model/link").symlink_to("missing")
    write_files(temporary_directory := atomic.draft_folder(tmp_path / "model"), exported)
    copy_user_files(tmp_path / "model", temporary_directory)
    atomic.publish(tmp_path / "model")
    actual = {str(path.relative_to(tmp_path / "model")): path.read_text() for path in snapshot_files(tmp_path)}
    assert actual == kept | exported
    assert (tmp_path / "model/link").readlink() == Path("missing")


@pytest.mark.parametrize(("rename_count", "expected"), [(0, "old"), (1, "old"), (2, "new"), (3, "new")])
def test_publish_recovers_from_crash_after_each_rename(tmp_path, rename_count, expected):
    run = tmp_path / "run"
    write_files(run, {"model/weights": "old"})
    write_files(atomic.draft_folder(run / "model"), {"weights": "new"})
    crash_states = [shutil.copytree(run, tmp_path / "0")]
    rename = Path.rename

    def rename_and_copy(source, target):
        rename(source, target)
        crash_states.append(shutil.copytree(run, tmp_path / str(len(crash_states))))
        return target

    with mock.patch.object(Path, "rename", rename_and_copy):
        atomic.publish(run / "model")
    crashed = crash_states[rename_count]
    atomic.remove_leftovers(crashed)
    assert (crashed / "model/weights").read_text() == expected
    assert [path.name for path in crashed.iterdir()] == [path.name for path in run.iterdir()] == ["model"]

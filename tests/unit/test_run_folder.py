"""What a run makes of its folder: damage, the lock, another layout, and the folders of an earlier version."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import tiny
import torch
from pytest import approx
from ranks import on_ranks
from runs import assert_same_run, logged, steps_of, train, weights

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.train import train as train_as_configured
from nemo_rlhf.errors import UserError
from nemo_rlhf.training import checkpoints
from nemo_rlhf.training.lock import locked
from nemo_rlhf.training.reference import ReferenceFile
from nemo_rlhf.training.run_folder import RunFolder, differences
from nemo_rlhf.training.sample_log import SampleLog

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(checkpoint):
    """In a weight, so that the file still loads."""
    path = max(checkpoint.glob("*.distcp"), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def resume_after_damage(world, files, folder):
    warnings = []
    checkpoints.log.warning = lambda message, *arguments: warnings.append(message % arguments)
    saves = "trainer.save_interval=1 exp_manager.keep_checkpoints=4"
    train(world, files, folder / "whole", saves, "dpo")
    run = shutil.copytree(folder / "whole", folder / "damaged")
    for name in ("model", "checkpoints/iteration_1_step_3"):
        shutil.rmtree(run / name)
    flip_a_bit(run / "checkpoints/iteration_2_step_0")
    (run / "checkpoints/iteration_1_step_2/position.json").write_text("")
    train(world, files, run, saves, "dpo")
    assert_same_run(folder / "whole", run)

    for name in ("model", "checkpoints/iteration_1_step_3", "checkpoints/iteration_2_step_0"):
        shutil.rmtree(run / name)
    (run / "iteration_1/reference_logprobs.json").write_text("")
    with pytest.raises(UserError, match=r"reference_logprobs\.json is missing or damaged.*backup"):
        ReferenceFile(run / "iteration_1/reference_logprobs.json", world).read()
    train(world, files, run, saves, "dpo")  # DPO's reference is the initial model, so it is computed again
    assert_same_run(folder / "whole", run)
    for name in ("model", "checkpoints/iteration_1_step_3", "checkpoints/iteration_2_step_0"):
        shutil.rmtree(run / name)
    (run / "checkpoints/iteration_1_step_2/sha256.json").unlink()
    (run / "checkpoints/iteration_1_step_1/.metadata").unlink()
    before = contents(run)
    with pytest.raises(UserError, match=r"Every checkpoint is damaged:\n.*sha256\.json is missing.*\n.*\.metadata is"):
        train(world, files, run, saves, "dpo")
    assert contents(run) == before
    return warnings


def test_a_damaged_checkpoint_gives_way_to_the_one_before_it(files, tmp_path):
    [[flipped, emptied]] = on_ranks(1, resume_after_damage, files, tmp_path)
    assert ".distcp has changed" in flipped and "position.json has changed" in emptied
    assert "Going back to iteration_1_step_1" in flipped
    assert (tmp_path / "damaged/checkpoints/damaged_iteration_2_step_0/position.json").exists()


@pytest.mark.parametrize(
    ("name", "size", "message"), [("samples.jsonl", -9, "has 5 of its 6 lines"), ("collected.json", 0, "is damaged")]
)
def test_a_damaged_collection_is_refused(tmp_path, name, size, message):
    folder = shutil.copytree(FORMAT_1 / "self_rewarding/iteration_1", tmp_path / "iteration_1")
    (folder / name).write_bytes((folder / name).read_bytes()[:size])
    with pytest.raises(UserError, match=f"{name} {message}.*backup"):
        SampleLog(folder).resume()


def lose_the_metrics_and_a_checkpoint(world, files, folder):
    train(world, files, folder, "trainer.max_epochs=2 trainer.max_steps=2", "sft")
    (folder / "metrics.jsonl").unlink()
    train(world, files, folder, "trainer.max_epochs=2 trainer.save_interval=4 exp_manager.keep_checkpoints=3", "sft")
    for name in ("model", "checkpoints/iteration_1_step_6", "checkpoints/iteration_2_step_0"):
        shutil.rmtree(folder / name)
    train(world, files, folder, "trainer.max_epochs=2", "sft")


def test_metrics_that_were_deleted_begin_again_and_repeat_no_step(files, tmp_path):
    on_ranks(1, lose_the_metrics_and_a_checkpoint, files, tmp_path)
    assert steps_of(tmp_path, "train/loss") == [2, 3, 4, 5, 6]


def train_in_a_busy_folder(world, files, folder):
    with pytest.raises(UserError, match=r"Another job is running in .*: process \d+ on "):
        train(world, files, folder, "", "sft")


def test_a_second_job_is_refused_and_a_dead_one_on_another_host_holds_nothing(files, tmp_path):
    (tmp_path / ".lock").write_text("process 1 on another-host")
    with locked(tmp_path):
        on_ranks(1, train_in_a_busy_folder, files, tmp_path)
    assert contents(tmp_path) == {tmp_path / ".lock": b""}


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml", ".bashrc", ".notes.partial"])
def test_a_folder_that_is_not_a_runs_is_neither_locked_nor_cleaned(tmp_path, name):
    (tmp_path / name).write_text("mine: true")
    with pytest.raises(UserError, match="not a run's"), RunFolder(tmp_path).claimed({}, ()):
        pass
    assert contents(tmp_path) == {tmp_path / name: b"mine: true"}


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("format_version: 2")
    with pytest.raises(UserError, match="has format 2, and this version reads format 1"):
        RunFolder(tmp_path).check({})


def test_a_setting_that_is_new_since_the_run_began_may_stay_at_its_default():
    earlier = {"optim": {"lr": 0.1}}
    now = {"optim": {"lr": 0.5, "eps": 1e-8}, "critic": {"template": None}, "sha256": {"critic.template": "5e"}}
    assert list(differences(earlier, now, ["optim.lr", "optim.eps", "critic.template"])) == ["optim.lr"]
    assert list(differences(earlier, now)) == ["optim.lr", "optim.eps", "sha256.critic.template"]
    assert not differences(*({"model": {"expert_model_parallel_size": size}} for size in (1, 2)))


def test_a_validation_set_that_is_gone_is_a_difference():
    earlier, now = ({"sha256": {f"data.validation.{name}": "5e" for name in names}} for names in ("ab", "a"))
    assert list(differences(earlier, now)) == ["sha256.data.validation.b"]


def test_the_replies_of_steps_that_were_lost_are_forgotten(tmp_path):
    run = RunFolder(tmp_path)
    for path in [run.rollouts(9), run.rollouts(10), run.validation(10, "replies"), run.validation(11, "replies")]:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    run.forget_after(10, validated_step=10)
    assert set(contents(tmp_path)) == {run.rollouts(9), run.validation(10, "replies")}


def start_alone(world, files, folder):
    train(world, files, folder / "whole", "", "dpo")
    train(world, files, folder / "moved", "trainer.max_steps=1", "dpo")


def test_a_run_goes_on_under_another_layout(files, tmp_path):
    on_ranks(1, start_alone, files, tmp_path)
    on_ranks(2, train, files, tmp_path / "moved", "model.tensor_model_parallel_size=2", "dpo")
    torch.testing.assert_close(weights(tmp_path / "moved"), weights(tmp_path / "whole"), atol=2e-5, rtol=0)


def resume_fixture(world, folder, methods):
    with chdir(folder):
        for method in methods:
            config = (path := Path(method, "config.yaml")).read_text()
            path.write_text(older := config.replace("  shuffle: true\n", ""))  # as if that setting had come later
            assert older != config
            train_as_configured(method, load_config(METHODS[method], ["trainer.max_time=null"], path), world)


def test_the_folders_of_format_1_resume(tmp_path):
    """Never write them again to make this pass: users have such folders."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "moved")
    expected = json.loads((folder / "gradient_norms.json").read_bytes())
    assert [len(tiny.read_rows(folder / method / "metrics.jsonl")) for method in expected] == [1, 1]
    on_ranks(1, resume_fixture, folder, list(expected))
    for method, norms in expected.items():
        assert [norm for _, norm in logged(folder / method, "train/grad_norm")] == approx(norms, rel=1e-4)

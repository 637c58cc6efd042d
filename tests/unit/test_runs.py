"""Whole runs of a tiny model."""

import math
import shutil
from datetime import date
from unittest import mock

import pytest
import tiny
import torch
from ranks import on_ranks
from runs import assert_same_run, logged, spy, steps_of, train, weights

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.engines.native.engine import NativeEngine
from nemo_rlhf.errors import UserError
from nemo_rlhf.training import run_folder
from nemo_rlhf.training.sample_log import SampleLog


def count_refits_and_actors(world, files, folder, settings):
    with spy(NativeEngine, "refit") as refit, spy(MegatronActor, "__init__") as actors:
        with spy(NativeEngine, "generate") as generate, spy(MegatronActor, "train") as step:
            step.side_effect = lambda *arguments, real=step.side_effect: (
                pytest.fail("the engine is loaded") if generate.call_args[0][0]._loaded else real(*arguments)
            )
            train(world, files, folder, settings)
        return refit.call_count, actors.call_count


@pytest.mark.parametrize(("settings", "refits"), [("", 2), ("data.validation={files}/sft.jsonl", 3)])
def test_one_refit_for_each_version_that_generates_and_no_reference_model(files, tmp_path, settings, refits):
    assert on_ranks(1, count_refits_and_actors, files, tmp_path, settings) == [(refits, 1)]
    losses = dict(logged(tmp_path, "train/loss"))
    assert [losses[1], losses[4]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert abs(losses[3] - math.log(2)) > 1e-4
    rates = [rate for _, rate in logged(tmp_path, "train/lr")]
    assert rates[:3] == rates[3:] == pytest.approx([1e-3, 7.75e-4, 3.25e-4])
    gaps = [gap for _, gap in logged(tmp_path, "refit/logprob_gap")]
    assert len(gaps) == refits and max(gaps) < 1e-5
    samples = tiny.read_rows(tmp_path / "iteration_2/samples.jsonl")
    assert len(samples) == 28 and all(len(sample["judgments"]) == 2 for sample in samples if sample["score"])
    pairs = tiny.read_rows(tmp_path / "iteration_2/pairs.jsonl")
    assert [pair["chosen"] for pair in pairs] == [one["completion"] for one in samples if one["outcome"] == "chosen"]


def run_whole_and_in_pieces(world, files, folder, settings, method):
    train(world, files, folder / "whole", settings, method)
    launches = 0
    while not (folder / "pieces/model").exists():  # with no time at all, it stops after each chunk, step and iteration
        train(world, files, folder / "pieces", settings + " trainer.max_time=00:00:00:00", method)
        launches += 1
    return launches


@pytest.mark.parametrize(
    ("ranks", "method", "settings", "launches"),
    [
        (2, "self_rewarding", "model.pipeline_model_parallel_size=2", 10),
        (
            1,
            "self_rewarding",
            "data.seed={files}/sft.jsonl seed_stage.global_batch_size=4 data.validation={files}/sft.jsonl "
            "data.judge_validation={files}/pairs.jsonl trainer.val_check_interval=2 trainer.select_by=val/score",
            12,
        ),
        (2, "dpo", "trainer.max_epochs=2 trainer.precision=bf16 data.validation={files}/pairs.jsonl", 6),
    ],
)
def test_a_run_stopped_everywhere_ends_like_one_that_was_not(files, tmp_path, ranks, method, settings, launches):
    assert on_ranks(ranks, run_whole_and_in_pieces, files, tmp_path, settings, method) == [launches] * ranks
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")


def rows_in_two_launches(world, files, folder):
    rows = tiny.write_rows(folder / "rows.jsonl", tiny.read_rows(files / "sft.jsonl")[:4])
    settings = f"data.train={rows} trainer.global_batch_size=2 trainer.max_epochs=2"
    with spy(MegatronActor, "train") as step:
        for run, limit in [("whole", -1), ("pieces", 2), ("pieces", -1)]:
            train(world, files, folder / run, f"{settings} trainer.max_steps={limit}", "sft")
    return [one.prompt.tobytes() for call in step.call_args_list for one in call.args[1]]


def test_resuming_between_epochs_takes_the_next_in_an_order_of_its_own(files, tmp_path):
    [rows] = on_ranks(1, rows_in_two_launches, files, tmp_path)
    whole, pieces = rows[:8], rows[8:]
    assert whole == pieces and whole[:4] != whole[4:] and len(set(whole[:4]) & set(whole[4:])) == 4


def crash_and_resume(world, files, folder):
    train(world, files, folder / "whole")
    for owner, name, lasts in [(SampleLog, "append", 1), (MegatronActor, "train", 2), (MegatronActor, "save", 1)]:
        with spy(owner, name) as failing, pytest.raises(OSError, match="crash"):

            def call(*arguments, real=failing.side_effect, failing=failing, lasts=lasts):
                if failing.call_count > lasts:
                    raise OSError("crash")
                return real(*arguments)

            failing.side_effect = call
            train(world, files, folder / "crashed")
        with (folder / "crashed/iteration_1/samples.jsonl").open("a") as file:
            file.write('{"half a line' * (name == "append"))
    train(world, files, folder / "crashed")


def test_crashes_in_collection_training_and_saving_lose_nothing(files, tmp_path):
    on_ranks(1, crash_and_resume, files, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "crashed")


VALIDATE = "data.validation={files}/sft.jsonl trainer.val_check_interval=2 trainer.limit_val_batches=1"


@pytest.mark.parametrize(
    ("max_steps", "validated", "iterations"),
    [(-1, [0, 2, 3, 4, 6], 2), (2, [0, 2], 1), (3, [0, 2, 3], 1), (5, [0, 2, 3, 4, 5], 2), (99, [0, 2, 3, 4, 6], 2)],
)
@pytest.mark.parametrize("validation", ["", VALIDATE], ids=["alone", "validated"])
def test_runs_end_rightly(files, tmp_path, max_steps, validated, iterations, validation):
    on_ranks(1, train, files, tmp_path, f"trainer.max_steps={max_steps} {validation}")
    assert steps_of(tmp_path, "train/loss") == list(range(1, validated[-1] + 1))
    assert steps_of(tmp_path, "val/score") == steps_of(tmp_path, "val/nll") == (validated if validation else [])
    assert steps_of(tmp_path, "step") == list(range(0 if validation else 1, validated[-1] + 1))
    assert len(list(tmp_path.glob("iteration_*"))) == iterations
    assert len(list(tmp_path.glob("checkpoints/*"))) == (1 if max_steps == 2 else 2)
    torch.testing.assert_close(weights(tmp_path), weights(tmp_path / f"iteration_{iterations}"), atol=0, rtol=0)


def extend(world, files, folder):
    train(world, files, folder / "whole")
    for limit in ("trainer.max_steps=2", "trainer.max_steps=2", "trainer.max_iterations=1", "", ""):
        train(world, files, folder / "extended", limit)
    config = (folder / "extended/config.yaml").read_text()
    with pytest.raises(UserError, match="already past"):
        train(world, files, folder / "extended", "trainer.max_iterations=1")
    assert (folder / "extended/config.yaml").read_text() == config


def test_raising_a_limit_continues_a_finished_run(files, tmp_path):
    on_ranks(1, extend, files, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "extended")


def select_best(world, files, folder):
    """The reward peaks at the second of an iteration's three steps."""
    (folder / "peak.py").write_text(
        "values = iter([9, 1, 5, 2])\ndef reward(completions, **_):\n    return [next(values, 0)] * len(completions)\n"
    )
    best = f"validation.reward={folder}/peak.py:reward trainer.select_by=val/reward trainer.val_check_interval=1"
    train(world, files, folder / "best", f"{VALIDATE} {best}")
    train(world, files, folder / "two_steps", "trainer.max_steps=2")


def test_the_best_checkpoint_is_the_iterations_model_and_the_next_ones_start(files, tmp_path):
    on_ranks(1, select_best, files, tmp_path)
    torch.testing.assert_close(weights(tmp_path / "best/iteration_1"), weights(tmp_path / "two_steps"), atol=0, rtol=0)
    # Adam's first step moves each weight by the learning rate at most, and the next two by 1.1 times that together.
    moved = [(a - weights(tmp_path / "best")[name]).abs().max() for name, a in weights(tmp_path / "two_steps").items()]
    assert 1e-3 < max(moved) < 2.12e-3


def train_without_pairs(world, files, folder):
    train(world, files, folder / "margin", "algorithm.min_margin=9")
    with pytest.raises(UserError, match="no judgment has had a readable score"):
        train(world, files, folder / "junk", "judge.score=sampled")


def test_an_iteration_without_pairs_trains_on_nothing(files, tmp_path):
    on_ranks(2, train_without_pairs, files, tmp_path)
    assert logged(tmp_path / "margin", "pairs/dropped/small_margin") == [(0, 7), (0, 7)]
    assert logged(tmp_path / "margin", "train/loss") == []
    torch.testing.assert_close(weights(tmp_path / "margin"), weights(files), atol=0, rtol=0)


def train_with_stale_engine(world, files, folder):
    refit, first = NativeEngine.refit, list(weights(files).items())
    with mock.patch.object(NativeEngine, "refit", lambda engine, _: refit(engine, first)):
        train(world, files, folder)


def test_stale_weights_in_the_engine_stop_the_run(files, tmp_path):
    with pytest.raises(UserError, match="wrong weights"):
        on_ranks(1, train_with_stale_engine, files, tmp_path)
    assert (tmp_path / "iteration_1/model").exists() and not (tmp_path / "iteration_2").exists()


def misuse_folder(world, files, folder):
    run = folder / "run"
    train(world, files, run, "trainer.max_steps=1", "sft")
    other_rows = tiny.write_rows(folder / "other.jsonl", [{"prompt": "a", "completion": "b"}])
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for settings, cause in [
        (f"model.path={tiny.write_model(folder / 'other', seed=1)}", r"contents of model\.path"),
        (f"data.train={other_rows}", r"contents of data\.train"),
        ("optim.lr=0.5", r"optim\.lr: 0\.001 then, 0\.5 now"),
        (f"exp_manager.explicit_log_dir={folder}", "not a run's"),
        ("algorithm.beta=0.5", "does not apply to this command"),
        ("trainer.val_check_interval=2", "has no effect"),
    ]:
        with pytest.raises(UserError, match=cause):
            train(world, files, run, settings, "sft")
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    next(run.glob("checkpoints/*/*.distcp")).unlink()
    with pytest.raises(UserError, match=r"Every checkpoint is damaged:\n.*distcp is missing"):
        train(world, files, run, "", "sft")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint"):
        train(world, files, run, "", "sft")


def test_a_folder_is_continued_only_by_its_own_run(files, tmp_path):
    on_ranks(1, misuse_folder, files, tmp_path)


def resume_on_another_day(world, files, folder):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = {"default": "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML, "tool_use": tiny.CHATML}
    model = f"model.path={tiny.write_model(folder / 'dated', tokenizer)}"
    with mock.patch.object(run_folder, "date", wraps=date, today=lambda: date(2001, 2, 3)):
        train(world, files, folder / "whole", model, "dpo")
        train(world, files, folder / "pieces", f"{model} trainer.max_steps=1", "dpo")
    train(world, files, folder / "pieces", model, "dpo")


def test_a_template_that_prints_the_date_keeps_the_runs_first_day(files, tmp_path):
    on_ranks(1, resume_on_another_day, files, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")

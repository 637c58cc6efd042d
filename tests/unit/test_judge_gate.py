"""Whole runs in which the judge is checked, calibrated, or stops the run."""

from contextlib import contextmanager
from itertools import batched
from random import Random
from unittest import mock

import pytest
import tiny
from pytest import approx
from ranks import on_ranks
from runs import assert_same_run, logged, steps_of, train

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.train import train as train_from_config
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Judgment, Score
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.training.loop import Trainer

CHECKED = "judge.min_accuracy=null trainer.max_iterations=1"
BUILT_IN_RUBRIC = f"{CHECKED} judge.template=null calibration.num_prompts=16 generation.prompts_per_chunk=16"
CALIBRATION_STEPS = 3
JUDGES = ("judge", "pairwise_judge", "reference_judge")


@contextmanager
def fake_judge(is_accurate):
    """A judge that ranks each two responses by their position while `is_accurate(step)`, and at random otherwise."""
    trainers = []
    real_fit = Trainer.fit

    def fit(trainer):
        trainers.append(trainer)
        real_fit(trainer)

    def score_responses(judge, prompts, responses, seeds):
        values = [Random(seed).uniform(0, 5) for seed in seeds]
        if is_accurate(trainers[-1].journal.position.step):
            values = [value for pair in batched(values, 2) for value in (5 - pair[0] / 50, pair[-1] / 50)[: len(pair)]]
        return [Score(value, (Judgment("", value, "in_range", 1.0),)) for value in values]

    with mock.patch.object(Trainer, "fit", fit), mock.patch.object(Judge, "__call__", score_responses):
        yield


def train_with_defaults(world, files, run_directory):
    """Only the calibration and the judgments are shortened."""
    overrides = f"""
        model.path={files}/model data.train={files}/prompts.jsonl exp_manager.explicit_log_dir={run_directory}
        exp_manager.create_tensorboard_logger=false calibration.num_prompts=12 judge.max_new_tokens=4
    """
    with pytest.raises(UserError) as error:
        train_from_config("self_rewarding", load_config(METHODS["self_rewarding"], overrides.split()), world)
    return str(error.value)


def test_random_weight_judge_stops_run_before_any_pair(files, tmp_path):
    [message] = on_ranks(1, train_with_defaults, files, tmp_path)
    assert "iteration 1 trains nothing" in message
    assert "judge.min_accuracy=0" in message
    assert logged(tmp_path, "judge_check/passed") == [(0, 0), (3, 0)]
    assert not logged(tmp_path, "train/chosen_reward")
    assert not (tmp_path / "iteration_1/samples.jsonl").exists()
    assert not (tmp_path / "model").exists()


def train_with_own_rubric(world, files, run_directory):
    with pytest.raises(UserError, match="of its probability is on scores in range"):
        train(world, files, run_directory, CHECKED)
    assert not logged(run_directory, "train/loss")
    train(world, files, run_directory, "trainer.max_iterations=1")


def test_own_rubric_is_never_calibrated_and_check_can_be_skipped(files, tmp_path):
    on_ranks(1, train_with_own_rubric, files, tmp_path)
    assert steps_of(tmp_path, "train/loss") == [1, 2, 3]
    assert not (tmp_path / "iteration_0").exists()


def train_whole_and_in_pieces(world, files, directory, settings, first_accurate_step):
    with fake_judge(lambda step: step >= first_accurate_step):
        train(world, files, directory / "whole", settings)
        for _ in range(20):
            train(world, files, directory / "pieces", f"{settings} trainer.max_time=00:00:00:00")
            if (directory / "pieces/model").exists():
                break


@pytest.mark.parametrize(
    ("settings", "first_accurate_step", "expected_checks"),
    [
        ("", CALIBRATION_STEPS, [(0, 0), (3, 1), (6, 1)]),
        ("data.seed={files}/sft.jsonl", 1 + CALIBRATION_STEPS, [(1, 0), (4, 1), (7, 1)]),
        ("generation.prompts_per_chunk=4", 0, [(0, 1), (3, 1)]),
    ],
    ids=["calibrated", "seeded_and_calibrated", "passes_at_once"],
)
def test_judge_is_calibrated_only_if_it_fails_and_resumes_exactly(
    files, tmp_path, settings, first_accurate_step, expected_checks
):
    on_ranks(1, train_whole_and_in_pieces, files, tmp_path, f"{BUILT_IN_RUBRIC} {settings}", first_accurate_step)
    run_directory = tmp_path / "whole"
    assert logged(run_directory, "judge_check/passed") == expected_checks
    assert (run_directory / "iteration_0/model").exists() == (first_accurate_step > 0)
    assert len(tiny.read_rows(run_directory / "iteration_1/pairs.jsonl")) == 7
    assert_same_run(run_directory, tmp_path / "pieces")
    if first_accurate_step:
        calibration_steps = slice(first_accurate_step - CALIBRATION_STEPS, first_accurate_step)
        learning_rates = [lr for _, lr in logged(run_directory, "train/lr")[calibration_steps]]
        assert learning_rates == approx([0.06 / 32 * step / 3 for step in (1, 2, 3)])
        held_out, calibration = (
            {str(row["prompt"]) for row in tiny.read_rows(run_directory / f"judge_check/{name}_responses.jsonl")}
            for name in ("held_out", "calibration")
        )
        assert not held_out & calibration


def train_with_decaying_judge(world, files, run_directory):
    settings = f"{CHECKED} data.judge_validation={files}/pairs.jsonl trainer.max_iterations=3"
    with fake_judge(lambda step: step == 0), pytest.raises(UserError) as error:
        train(world, files, run_directory, settings)
    return str(error.value)


def test_judge_that_decays_on_labelled_pairs_stops_next_iteration(files, tmp_path):
    messages = on_ranks(2, train_with_decaying_judge, files, tmp_path)
    for message in messages:
        assert "iteration 2 trains nothing" in message
        assert "7 labelled pairs" in message
        assert str(tmp_path / "iteration_1/model") in message
    assert logged(tmp_path, "judge_check/passed") == [(0, 1), (3, 0)]


def train_online_with_judges(world, files, directory):
    rows = [{"prompt": f"What follows {index}?", "answer": index + 1} for index in range(7)]
    settings = f"data.train={tiny.write_rows(directory / 'answers.jsonl', rows)}"
    for group in JUDGES:
        with pytest.raises(UserError, match=rf"{group} failed: (?s:.*){group}\.min_accuracy=0"):
            train(world, files, directory / group, f"{settings} rewards=[{group}] {group}.max_new_tokens=0", "grpo")


def test_online_method_checks_each_kind_of_judge(files, tmp_path):
    on_ranks(1, train_online_with_judges, files, tmp_path)
    for group in JUDGES:
        assert logged(tmp_path / group, f"{group}_check/passed") == [(0, 0)]
        assert not logged(tmp_path / group, "train/loss")
    for row in tiny.read_rows(tmp_path / "reference_judge/judge_check/step_0.jsonl"):
        own_answer, other_answer = map(int, row["responses"])
        assert row["prompt"][0]["content"] == f"What follows {own_answer - 1}?"
        assert other_answer != own_answer


def train_with_verifier(world, files, run_directory):
    (verifier := run_directory.parent / "verifier.py").write_text(
        "def score_length(prompts, completions, trainer_state, log_metric, **columns):\n"
        "    log_metric('step', trainer_state.global_step)\n"
        "    return [sum(map(ord, text)) % 10 / 10 for text in completions]\n"
    )
    train(world, files, run_directory, f"{CHECKED} judge.verifier={verifier}:score_length trainer.max_iterations=2")


def test_verifier_that_scores_everything_needs_no_judge(files, tmp_path):
    on_ranks(1, train_with_verifier, files, tmp_path / "run")
    assert logged(tmp_path / "run", "pairs/count") == [(1, 7), (4, 7)]
    logged_steps = [
        value
        for row in tiny.read_rows(tmp_path / "run/metrics.jsonl")
        for name, value in row.items()
        if name.startswith("logged/")
    ]
    assert logged_steps == [0, 3]


def test_forced_calibration_is_refused_for_own_rubric():
    overrides = ["model.path=m", "data.train=d", "judge.template=t.jinja", "judge.calibration=always"]
    with pytest.raises(UserError, match="built-in rubric"):
        load_config(METHODS["self_rewarding"], overrides)

"""The loop loses no work to a failed export, a non-finite step, an unavailable server or a long reference pass."""

import json
from itertools import count
from unittest import mock

import pytest
from ranks import on_ranks
from runs import assert_same_run, logged, spy, steps_of, train

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.errors import ServiceUnavailableError, UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.weighted import WeightedRewards
from nemo_rlhf.training import reference


def replace_calls(owner, name, call_numbers, replacement):
    """Patch a method so that the calls in `call_numbers`, counted from 1, run `replacement()` instead."""
    real_method = getattr(owner, name)
    counter = count(1)

    def method(*arguments, **options):
        return replacement() if next(counter) in call_numbers else real_method(*arguments, **options)

    return mock.patch.object(owner, name, method)


def resume_after_failed_export(world, files, directory):
    train(world, files, directory / "whole", method="sft")
    with mock.patch.object(Pretrained, "export", side_effect=OSError("disk full")), pytest.raises(OSError):
        train(world, files, directory / "failed", method="sft")
    with spy(MegatronActor, "train") as train_step:
        train(world, files, directory / "failed", method="sft")
    return train_step.call_count


def test_failed_export_loses_no_step(files, tmp_path):
    assert on_ranks(1, resume_after_failed_export, files, tmp_path) == [0]
    assert_same_run(tmp_path / "whole", tmp_path / "failed")


def train_with_non_finite_steps(world, files, directory):
    settings = "trainer.max_epochs=3 trainer.max_skipped_steps=2 trainer.save_interval=1"

    def skip_steps(*steps):
        return replace_calls(MegatronActor, "train", steps, lambda: {"skipped": 1.0})

    with skip_steps(2, 3, 5, 6):
        train(world, files, directory / "recovers", settings, "sft")
    with skip_steps(2, 3, 4), pytest.raises(UserError, match=r"last 3 steps(?s:.*)lower optim\.lr"):
        train(world, files, directory / "diverges", settings, "sft")
    train(world, files, directory / "diverges", f"{settings} optim.lr=1e-4", "sft")
    with skip_steps(1, 2, 3), pytest.raises(UserError, match="last 3 steps"):
        train(world, files, directory / "learns_nothing", method="sft")


def test_non_finite_steps_are_skipped_up_to_limit_and_run_resumes_with_lower_lr(files, tmp_path):
    on_ranks(1, train_with_non_finite_steps, files, tmp_path)
    assert steps_of(tmp_path / "recovers", "train/skipped") == [2, 3, 5, 6]
    assert steps_of(tmp_path / "recovers", "train/loss") == [1, 4, 7, 8, 9]
    assert steps_of(tmp_path / "diverges", "train/loss") == list(range(1, 10))
    first_lr, second_lr, *_ = (lr for _, lr in logged(tmp_path / "diverges", "train/lr"))
    assert first_lr == 1e-3
    assert 9e-5 < second_lr < 1e-4


def resume_after_outage(world, files, directory, method, owner, failing_call, settings):
    def raise_outage():
        raise ServiceUnavailableError("429: insufficient_quota")

    train(world, files, directory / "whole", settings, method)
    with replace_calls(owner, "__call__", [failing_call], raise_outage), spy(MegatronActor, "train") as train_step:
        train(world, files, directory / "paused", settings, method)
        assert not (directory / "paused/model").exists()
        train(world, files, directory / "paused", settings, method)
    return train_step.call_count


@pytest.mark.parametrize(
    ("method", "owner", "failing_call", "settings", "step_count"),
    [
        ("self_rewarding", Judge, 4, "", 6),
        ("grpo", WeightedRewards, 3, "", 3),
        (
            "grpo",
            WeightedRewards,
            4,
            "algorithm.passes=2 data.validation={files}/sft.jsonl trainer.val_check_interval=1",
            6,
        ),
    ],
    ids=["collection", "online_round", "validation_within_round"],
)
def test_unavailable_server_pauses_run_without_repeating_steps(
    files, tmp_path, method, owner, failing_call, settings, step_count
):
    assert on_ranks(1, resume_after_outage, files, tmp_path, method, owner, failing_call, settings) == [step_count]
    assert_same_run(tmp_path / "whole", tmp_path / "paused")


def train_dpo_in_stages(world, files, directory):
    def count_references():
        logprobs = json.loads((directory / "staged/iteration_1/reference_logprobs.json").read_bytes())["logprobs"]
        return sum(sums is not None for sums in logprobs)

    settings = "trainer.global_batch_size=1"
    train(world, files, directory / "whole", settings, "dpo")
    reference_counts = []
    with mock.patch.object(reference, "BATCHES_PER_CHUNK", 2), spy(MegatronActor, "logprobs") as compute_logprobs:
        for limits in ("trainer.max_steps=3 trainer.max_time=00:00:00:00", "trainer.max_steps=3", ""):
            train(world, files, directory / "staged", f"{settings} {limits}", "dpo")
            reference_counts.append(count_references())
    return reference_counts, compute_logprobs.call_count


def test_reference_pass_is_limited_to_planned_steps_and_resumes(files, tmp_path):
    assert on_ranks(1, train_dpo_in_stages, files, tmp_path) == [([2, 3, 7], 7)]
    assert logged(tmp_path / "whole", "train/loss") == logged(tmp_path / "staged", "train/loss")

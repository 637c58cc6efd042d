"""Whole runs with judge pairs, with written prompts, and from another run."""

import math
import re

import pytest
import tiny
import torch
import yaml
from huggingface_hub import ModelCard
from ranks import on_ranks
from runs import assert_same_run, logged, spy, train, weights

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.engines.native.engine import NativeEngine
from nemo_rlhf.errors import UserError

# A random model writes no cue, but now and then a digit.
DIGITS = "judge.parser=([0-5]) judge.max_new_tokens=20 judge.num_judgments=3"
VERDICTS = "meta_judge.score=sampled meta_judge.labels=[1,2] meta_judge.parser=([12]) meta_judge.max_new_tokens=40"
META = f"{DIGITS} {VERDICTS} algorithm.judge_pair_share=[0.5,0] algorithm.loss=ipo"
WRITER = "writer.count=3 writer.min_words=1 writer.max_new_tokens=40 writer.stop=[a,b,c,d] writer.num_examples=3"


def in_pieces(world, files, folder, settings, method="self_rewarding"):
    while not (folder / "model").exists():
        train(world, files, folder, f"{settings} trainer.max_time=00:00:00:00", method)


def run_meta(world, files, folder):
    train(world, files, folder / "whole", META, "meta_rewarding")
    in_pieces(world, files, folder / "pieces", META, "meta_rewarding")
    train(world, files, folder / "share_0", f"{DIGITS} algorithm.judge_pair_share=0", "meta_rewarding")
    train(world, files, folder / "self", DIGITS)
    pairs = f"data.train={folder}/whole/iteration_1/pairs.jsonl algorithm.loss=ipo trainer.global_batch_size=99"
    train(world, files, folder / "dpo", pairs, "dpo")


def test_meta_rewarding_resumes_exactly_and_at_share_0_is_self_rewarding(files, tmp_path):
    on_ranks(1, run_meta, files, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    assert_same_run(tmp_path / "share_0", tmp_path / "self")
    ((_, judge_pairs),) = logged(tmp_path / "whole", "judge_pairs/count")
    samples = tiny.read_rows(tmp_path / "whole/iteration_1/samples.jsonl")
    assert sum(sample["judge_outcome"] == "paired" for sample in samples) == judge_pairs > 0
    # At the start a pair's IPO loss is (1 / 2β)², and a judge pair's DPO loss ln 2.
    expected = (7 * 25 + judge_pairs * math.log(2)) / (7 + judge_pairs)
    assert logged(tmp_path / "dpo", "train/loss") == [(1, pytest.approx(expected))]


def branch_out(world, files, folder):
    seed = "data.seed={files}/sft.jsonl"
    train(world, files, folder / "parent", seed)
    origin = f"{seed} branch.run={folder}/parent"
    train(world, files, folder / "again", f"{origin} branch.iteration=1")
    train(
        world, files, folder / "twig", f"{seed} branch.run={folder}/again branch.iteration=0 trainer.max_iterations=1"
    )
    with spy(NativeEngine, "refit") as refit:
        reuse = f"{origin} branch.iteration=1 branch.reuse_samples=true"
        in_pieces(world, files, folder / "reused", reuse)
        train(world, files, folder / "repaired", f"{reuse} algorithm.length_control=0.49 algorithm.min_margin=0.3")
    assert refit.call_count == 0

    other_model = tiny.write_model(folder / "other", seed=1)
    for settings, method, cause in [
        (f"{reuse} judge.temperature=0.2", "self_rewarding", r"judge\.temperature: 0\.7 then, 0\.2 now"),
        (f"{reuse} data.prompts_per_iteration=2", "self_rewarding", "prompts_per_iteration"),
        (reuse, "meta_rewarding", "ran no meta-judge"),
        (f"{reuse} branch.iteration=2 trainer.max_iterations=3", "self_rewarding", "finished collection"),
        (f"{origin} branch.iteration=1 seed_stage.lr=0.5", "self_rewarding", r"seed_stage\.lr"),
        (f"{origin} branch.iteration=1 model.path={other_model}", "self_rewarding", r"contents of model\.path"),
        (f"{origin} branch.iteration=3 trainer.max_iterations=4", "self_rewarding", "has finished: iteration_0, "),
        (f"{origin} branch.iteration=1 data.seed=gone.jsonl", "self_rewarding", "Cannot read gone"),
        (f"branch.run={files} branch.iteration=1", "self_rewarding", "not a run's folder"),
        (f"{reuse} exp_manager.explicit_log_dir={folder}/parent", "self_rewarding", "folder of its own"),
    ]:
        with pytest.raises(UserError, match=cause):
            train(world, files, folder / "refused", settings, method)
    assert not (folder / "refused").exists()


def test_a_branch_goes_on_as_its_parent_did_and_can_pair_its_samples_again(files, tmp_path):
    on_ranks(1, branch_out, files, tmp_path)
    for run, original in [("again", "parent"), ("reused", "parent"), ("twig", "parent/iteration_1")]:
        torch.testing.assert_close(weights(tmp_path / run), weights(tmp_path / original), atol=0, rtol=0)
    before, after = (tiny.read_rows(tmp_path / run / "iteration_2/samples.jsonl") for run in ("parent", "repaired"))
    assert [one | {"outcome": 0} for one in before] == [one | {"outcome": 0} for one in after]
    assert [one["outcome"] for one in before] != [one["outcome"] for one in after]


def write_prompts(world, files, folder):
    train(world, files, folder / "whole", WRITER)
    in_pieces(world, files, folder / "pieces", WRITER)
    other = world.once(lambda: tiny.write_model(folder / "writer", seed=1))
    train(world, files, folder / "other", f"{WRITER} writer.model={other} trainer.max_iterations=1")


def test_a_run_writes_new_prompts_for_each_iteration_and_keeps_them(files, tmp_path):
    on_ranks(2, write_prompts, files, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    asked = []
    for folder in ("whole/iteration_1", "whole/iteration_2", "other/iteration_1"):
        written = [row["prompt"] for row in tiny.read_rows(tmp_path / folder / "prompts.jsonl")]
        assert [row["prompt"] for row in tiny.read_rows(tmp_path / folder / "samples.jsonl")[::4]] == written
        asked += [turns[0]["content"] for turns in written]
    assert len(set(asked)) == 9


def test_a_run_and_its_models_say_how_they_were_made(files, tmp_path):
    on_ranks(1, train, files, tmp_path, "data.seed={files}/sft.jsonl data.validation= trainer.max_iterations=1")
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert set(config["sha256"]) == {"model.path", "data.train", "data.seed", "judge.template", "chat.template"}
    assert re.fullmatch("[0-9a-f]{64}", config["versions"]["nemo_rlhf_source"])
    assert (tmp_path / "templates/judge.jinja").read_text() == (files / "judge.jinja").read_text()
    assert load_config(METHODS["meta_rewarding"], [], tmp_path / "config.yaml").judge.max_new_tokens == 4

    card = ModelCard.load(tmp_path / "model/README.md")
    assert card.data.tags == ["nemo_rlhf", "self_rewarding"]
    assert "after 4 steps" in card.text and "iteration 1" in card.text and config["sha256"]["data.train"] in card.text
    assert str(files) not in card.text and str(tmp_path) not in card.text
    assert str(files) not in (tmp_path / "report.html").read_text()
    assert "seed stage alone" in (tmp_path / "iteration_0/model/README.md").read_text()

"""Whole runs of online DPO, GRPO, PPO and a reward model."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from pytest import approx
from ranks import on_ranks
from runs import assert_same_run, logged, spy, steps_of, train, use, weights
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.engines.native.engine import NativeEngine
from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards.reward_model import RewardModel

PP2 = "model.pipeline_model_parallel_size=2"


def values(folder, name):
    return [value for _, value in logged(folder, name)]


def whole_and_in_pieces(world, files, folder, settings, method):
    train(world, files, folder / "whole", settings, method)
    while not (folder / "pieces/model").exists():  # with no time at all, a launch takes one step
        train(world, files, folder / "pieces", f"{settings} trainer.max_time=00:00:00:00", method)


@pytest.mark.parametrize(
    ("ranks", "method", "settings", "steps"),
    [
        (
            1,
            "online_dpo",
            "trainer.max_epochs=2 algorithm.beta=[0.1,0.5] algorithm.reference_interval=2 generation.temperature=0.8 "
            "algorithm.average_log_probs=true",
            6,
        ),
        (1, "grpo", "algorithm.beta=0.1 algorithm.refit_interval=2 algorithm.passes=2 optim.schedule=cosine", 6),
        (2, "ppo", f"{PP2} algorithm.mini_batches=2 algorithm.reference_interval=1 critic.lr=1e-2", 5),
    ],
)
def test_a_run_stopped_after_every_step_ends_like_one_that_was_not(files, tmp_path, ranks, method, settings, steps):
    on_ranks(ranks, whole_and_in_pieces, files, tmp_path, settings, method)
    whole = tmp_path / "whole"
    assert_same_run(whole, tmp_path / "pieces")
    assert steps_of(whole, "train/loss") == list(range(1, steps + 1)) and min(values(whole, "train/entropy")) > 1
    at_the_reference = [abs(kl) < 1e-5 for kl in values(whole, "train/kl")]
    if method == "online_dpo":
        assert at_the_reference == [True, False] * 3 and values(whole, "train/loss")[::2] == approx(
            [math.log(2)] * 3, abs=1e-5
        )
    elif method == "grpo":
        assert at_the_reference == [True] + [False] * 5 and steps_of(whole, "rollouts/reward") == [1, 5]
        assert values(whole, "train/clipped")[::4] == [0, 0] and max(values(whole, "train/clipped")) > 0
        assert values(whole, "train/lr") == sorted(values(whole, "train/lr"), reverse=True)
    else:
        assert at_the_reference == [True, False, True, False, True]
        assert values(whole, "critic/value")[0] == 0 and all(values(whole, "critic/value")[1:])


def counted(world, files, folder, settings, method):
    with spy(NativeEngine, "refit") as refit, spy(MegatronActor, "__init__") as actors:
        with spy(MegatronActor, "logprobs") as reads:
            train(world, files, folder, settings, method)
        return refit.call_count, actors.call_count, reads.call_count - refit.call_count  # each refit reads its probes


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        ("grpo", "", (3, 1, 0)),
        ("grpo", "algorithm.refit_interval=3", (1, 1, 1)),
        ("online_dpo", "algorithm.reference_free=true", (3, 1, 0)),
        ("ppo", "algorithm.beta=0", (3, 2, 3)),
    ],
)
def test_refits_models_and_forward_passes_are_only_those_that_are_needed(files, tmp_path, method, settings, expected):
    assert on_ranks(1, counted, files, tmp_path, settings, method) == [expected]
    assert not logged(tmp_path, "train/kl")


def first_batches(world, files, folder, settings, method):
    with spy(MegatronActor, "train") as step:
        train(world, files, folder, f"{settings} trainer.max_steps=2 exp_manager.rollouts_interval=1", method)
    return [call.args[1] for call in step.call_args_list]


def test_ppos_advantages_come_from_the_reward_the_kl_and_the_critic(files, tmp_path):
    settings = "algorithm.lam=1 algorithm.whiten=false algorithm.beta=0.5 generation.temperature=0.6 critic.lr=1e-2"
    settings += " generation.num_responses=4"
    [[*_, batch]] = on_ranks(1, first_batches, files, tmp_path, settings, "ppo")
    for one, row in zip(batch, tiny.read_rows(tmp_path / "rollouts/step_1.jsonl"), strict=True):
        charged = 0.5 * (one.old_logprobs - one.reference_logprobs)
        returns = row["reward"] - charged[::-1].cumsum()[::-1]
        assert abs(charged).max() > 1e-3 and abs(one.old_values).max() > 1e-3
        assert (one.returns, one.advantages) == (approx(returns), approx(returns - one.old_values))
        assert one.old_logprobs == approx(one.engine_logprobs, abs=1e-4)  # both are at the temperature


def two_passes(world, files, folder):
    with spy(MegatronActor, "train") as step:
        settings = "trainer.global_batch_size=7 algorithm.passes=2 algorithm.mini_batches=2 generation.num_responses=2"
        train(world, files, folder, settings, "ppo")
    return [call.args[1] for call in step.call_args_list[::2]]  # the others are the critic's


def test_each_pass_deals_the_prompts_anew_and_whitening_spans_the_batch(files, tmp_path):
    [steps] = on_ranks(1, two_passes, files, tmp_path)
    a, b, c, d = ({one.prompt.tobytes() for one in step} for step in steps)
    assert [len(step) for step in steps] == [8, 6, 8, 6] and len(a | b) == len(c | d) == 7 and a != c
    means = [one.advantages.mean() for one in steps[0] + steps[1]]
    every = np.concatenate([one.advantages for one in steps[0] + steps[1]])
    assert (every.mean(), every.std(ddof=1)) == approx((0, 1), abs=1e-4) and np.ptp(means) > 1


def test_the_policy_judges_pairs_and_validation_meets_the_rows_own_replies(files, tmp_path):
    judge = "score=sampled labels=[1,2] parser=([12]) max_new_tokens=60 template={files}/pairwise.jinja min_accuracy=0"
    settings = " ".join(f"pairwise_judge.{one}" for one in judge.split()) + " rewards=[pairwise_judge]"
    on_ranks(
        1, train, files, tmp_path, settings + " data.validation={files}/sft.jsonl trainer.max_steps=1", "online_dpo"
    )
    rows = tiny.read_rows(tmp_path / "rollouts/step_0.jsonl")
    unreadable = [not set(text) & set("12") for row in rows for text in row["judgments"]]
    [logged_share] = values(tmp_path, "rollouts/unreadable_judgments")
    assert len(unreadable) == 36 and 0 < sum(unreadable) / 36 <= logged_share < 1
    assert {row["reward"] for row in tiny.read_rows(tmp_path / "validation/step_0_replies.jsonl")} - {None}


@pytest.mark.parametrize("mode", ["subtract", "replace"])
def test_only_replies_without_an_end_are_penalised_and_ties_are_not_trained_on(files, tmp_path, mode):
    settings = f"algorithm.missing_eos_penalty=3 algorithm.missing_eos={mode} generation.stop=[a,b,c,d,e]"
    [[pairs, _]] = on_ranks(1, first_batches, files, tmp_path, settings, "online_dpo")
    rows = tiny.read_rows(tmp_path / "rollouts/step_0.jsonl")
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    for row in rows:
        earned = row["rewards"]["capitals"]
        assert row["reward"] == (earned if row["finish_reason"] == "stop" else earned * (mode == "subtract") - 3)
    groups = [[row["reward"] for row in rows[start : start + 4]] for start in (0, 4, 8)]
    assert [pair.scores for pair in pairs] == [(max(one), min(one)) for one in groups if max(one) > min(one)]


def test_steps_without_pairs_change_nothing_and_lasting_silence_stops_the_run(files, tmp_path):
    on_ranks(2, train, files, tmp_path / "ties", "rewards=[{files}/rewards.py:constant]", "online_dpo")
    assert (
        values(tmp_path / "ties", "train/batch_size") == [0] * 3
        and values(tmp_path / "ties", "rollouts/tied") == [1] * 3
    )
    torch.testing.assert_close(weights(tmp_path / "ties"), weights(files), atol=0, rtol=0)
    with pytest.raises(UserError, match="For 5 rounds, no reply has had a reward"):
        on_ranks(1, train, files, tmp_path / "none", "rewards=[{files}/rewards.py:nothing] trainer.max_epochs=9", "ppo")


def learn(world, files, folder):
    sets = "data.validation.seen={files}/prompts.jsonl data.validation.other={files}/sft.jsonl"
    watched = "validation.temperature=0 validation.max_new_tokens=4 validation.rewards=[{files}/rewards.py:constant]"
    for method in ("online_dpo", "grpo", "ppo"):
        train(
            world,
            files,
            folder / method,
            f"{sets} {watched} trainer.max_epochs=4 optim.lr=1e-2 generation.num_responses=8",
            method,
        )


def test_each_method_raises_its_reward_and_validates_on_named_sets(files, tmp_path):
    on_ranks(1, learn, files, tmp_path)
    for method in ("online_dpo", "grpo", "ppo"):
        run = tmp_path / method
        first, *_, last = values(run, "rollouts/reward")
        assert last > first + 1, method
        assert steps_of(run, "val/seen/reward") == [0, 12] and values(run, "val/other/rewards/constant") == [1, 1]
        assert values(run, "val/seen/reward") == values(run, "val/seen/rewards/capitals")
        assert max(values(run, "val/other/length")) <= 4 and (run / "validation/step_12_other_replies.jsonl").exists()
        assert sorted(path.name for path in run.glob("rollouts/*")) == ["step_0.jsonl", "step_10.jsonl"]


def reward_model_then_ppo(world, files, folder):
    held_out = "data.validation={files}/pairs.jsonl model.tensor_model_parallel_size=2"
    train(world, files, folder / "rm", f"{held_out} trainer.max_epochs=3", "reward_model")
    # A second judge, and everything taking turns on the device.
    judge = "judge.model={files}/model judge.max_new_tokens=0 judge.template={files}/judge.jinja generation.offload=all"
    with spy(RewardModel, "offload") as offload, spy(NativeEngine, "unload") as unload:
        train(
            world,
            files,
            folder / "ppo",
            f"rewards=[{folder}/rm/model,0.1*judge] critic.path={folder}/rm/model {judge} judge.min_accuracy=0",
            "ppo",
        )
    train(world, files, folder / "self", f"rewards=[judge,2*{folder}/rm/model] trainer.max_iterations=1")
    use(
        world,
        "evaluate reward",
        f"model.path={files}/model data.path={files}/sft.jsonl rewards={folder}/rm/model "
        f"generation.max_new_tokens=4 output={folder}/out.json",
    )
    return offload.call_count, len({call.args[0] for call in unload.call_args_list})


def test_a_reward_model_loads_in_transformers_and_drives_ppo_and_self_rewarding(files, tmp_path):
    assert on_ranks(2, reward_model_then_ppo, files, tmp_path) == [(3, 2)] * 2
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "rm/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "rm/model")

    def score(prompt, reply):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        ids = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}], return_tensors="pt")
        return model(**ids).logits.item()

    chosen = [score(row["prompt"], row["chosen"]) for row in tiny.read_rows(files / "pairs.jsonl")]
    assert values(tmp_path / "rm", "val/accuracy") == [0.5, 1]
    assert values(tmp_path / "rm", "val/chosen_reward")[-1] == approx(sum(chosen) / 7, abs=1e-5)
    for row in tiny.read_rows(tmp_path / "ppo/rollouts/step_0.jsonl"):
        assert row["rewards"]["rm"] == approx(score(row["prompt"], row["completion"]), abs=1e-4)
        assert row["reward"] == approx(row["rewards"]["rm"] + 0.1 * row["rewards"]["judge"])
    assert values(tmp_path / "ppo", "critic/value")[0] != 0
    for row in tiny.read_rows(tmp_path / "self/iteration_1/samples.jsonl"):
        assert row["score"] == approx(row["rewards"]["judge"] + 2 * row["rewards"]["rm"]) and row["judgments"]
    assert logged(tmp_path / "self", "rewards/rm/success") and json.loads((tmp_path / "out.json").read_text())["reward"]
    assert str(tmp_path) not in (tmp_path / "self/model/README.md").read_text()


def refusals(world, files, folder, cases):
    for method, settings, message in cases:
        with (
            mock.patch.object(MegatronActor, "__init__", side_effect=AssertionError),
            pytest.raises(UserError, match=message),
        ):
            train(world, files, folder / "run", settings, method)


def test_mistakes_are_refused_before_a_model_loads(files, tmp_path):
    other = tiny.write_model(tmp_path / "other", tiny.sentencepiece_tokenizer())
    cases = [
        ("grpo", "rewards=[maths_answer]", "There is no reward 'maths_answer'.*math_answer"),
        ("grpo", "rewards=[math_answer]", "needs the column `answer`"),
        ("grpo", "rewards=[reference_judge]", "needs the column `answer`"),
        ("grpo", "rewards=[{files}/model]", "no weights for a reward head"),
        ("grpo", "rewards=[a.py:f,b.py:f]", "two rewards would be logged as 'f'"),
        ("grpo", "rewards=[a.py:f] validation.rewards=[b.py:f]", "validation.rewards would be logged as 'f'"),
        ("self_rewarding", "judge.verifier=math_answer", "needs the column `answer`"),
        ("self_rewarding", "validation.reward=math_answer data.validation={files}/prompts.jsonl", "needs the column"),
        ("grpo", "rewards=[]", "at least 1"),
        ("grpo", "generation.num_responses=1", "2 or more"),
        ("grpo", "generation.temperature=0", "above 0"),
        ("grpo", "algorithm.reference_interval=2", "no effect without a reference"),
        ("grpo", "judge.num_judgments=2", "unless judge is among the rewards"),
        ("grpo", "rewards=[judge] judge.server=http://127.0.0.1:1/v1", "needs the model's name"),
        ("grpo", "rewards=[judge] judge.server=http://me:key@127.0.0.1:1 judge.model=m", r"^judge\.server is refused"),
        ("ppo", "rewards=[pairwise_judge]", "needs its rows to give another"),
        ("ppo", "algorithm.mini_batches=4", "cannot exceed"),
        ("ppo", f"critic.path={other}", "same vocabulary"),
        ("meta_rewarding", "judge.model={files}/model", "own judging"),
    ]
    on_ranks(1, refusals, files, tmp_path, cases)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("rewards", "advantages"), [([-1, -3, None], [1, -1]), ([2, None, None], [])])
def test_a_missing_reward_is_no_part_of_the_baseline(world, files, tmp_path, rewards, advantages):
    (tmp_path / "given.py").write_text(f"def given(prompts, completions, **_):\n    return {rewards}\n")
    settings = f"rewards=[{tmp_path}/given.py:given] generation.num_responses=3 algorithm.advantage=centred"
    with spy(MegatronActor, "train") as step:
        train(world, files, tmp_path / "run", f"{settings} trainer.global_batch_size=1 trainer.max_steps=1", "grpo")
    assert [one.advantages[0] for one in step.call_args.args[1] if one.advantages.any()] == advantages
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "run").values())

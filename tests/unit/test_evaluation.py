"""Intervals, agreement and the arena, against hand-worked values."""

import math

import numpy as np
import pytest
from scripted import QUESTION, Answering, given, model_of

from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.agreement import agreement
from nemo_rlhf.evaluation.arena import by_model, by_reward, play, standings
from nemo_rlhf.evaluation.intervals import by_prompt, mean, paired_difference
from nemo_rlhf.evaluation.validation import held_out_rewards, judge_accuracy
from nemo_rlhf.records import Prompt, Ranking, Sampling, Score
from nemo_rlhf.rewards.settings import PairwiseSettings


def prompt(number):
    return Prompt([{"role": "user", "content": str(number)}], None)


def test_an_interval_is_as_wide_as_the_prompts_make_it_however_many_samples_each_has():
    once = mean(by_prompt((n, n % 2) for n in range(400)))
    assert once == pytest.approx((0.5, 0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006)
    assert mean(by_prompt((n, n % 2) for n in range(400) for _ in range(9))) == pytest.approx(once)


def test_pairing_removes_what_the_prompts_have_in_common():
    before, after = by_prompt((n, n) for n in range(50)), by_prompt((n, n + 1) for n in range(10, 99))
    assert paired_difference(after, before) == pytest.approx((1, 1, 1))
    assert paired_difference(after, {}) is None
    assert paired_difference({0: [1, 1, 1], 1: [0]}, {0: [0, 0, 0], 1: [0]}).value == 0.75  # as the means differ


def test_agreement_matches_a_hand_worked_case():
    rankings = [Ranking(prompt(0), ["aaa", "b", "cc"]), Ranking(prompt(1), ["a", "b"]), Ranking(prompt(2), ["aa", "b"])]
    figures = agreement(rankings, [[5, 1, 3], [2, 2], [None, 4]])
    assert {name: estimate.value for name, estimate in figures.items()} == pytest.approx(
        {
            "accuracy": (1 + 1 + 0 + 0.5 + 0.5) / 5,
            "length_baseline": (1 + 1 + 0 + 0.5 + 1) / 5,
            "gain_over_length": -0.1,
            "ties": 0.2,
            "unscored": 0.2,
            "spearman": 0.5 / 3,  # 1 − 6 · 2 / (3 · 8) on the first prompt, and 0 on the others
            "kendall": 1 / 3 / 3,
        }
    )
    assert "spearman" not in agreement(rankings[1:], [[2, 1], [1, 2]])


def test_validation_counts_ties_and_missing_scores_as_halves():
    def judge(prompts, replies, seeds):
        return [Score(None if reply.text == "?" else float(reply.text)) for reply in replies]

    rankings = [Ranking(QUESTION, pair) for pair in ("21", "30", "12", "22", "2?")]
    assert judge_accuracy(Answering(None, None), judge, rankings, seed=0, chunk=2).metrics == {"judge_accuracy": 0.6}


def test_validation_keeps_logged_metrics_extras_and_template_fields(chat):
    def score_for_training(prompts, responses, seeds):
        return [Score(1.0), Score(3.0, logged_metrics={"digits": 4.0}, extras={"parsed": "7"})]

    def score_for_monitoring(prompts, responses, seeds):
        return [Score(0.0, logged_metrics={"words": count}) for count in (1.0, 2.0)]

    columns = {"chat_template_kwargs": {"mode": "fast"}}
    prompts = [Prompt(QUESTION.conversation, QUESTION.tokens, columns)] * 2
    sampler = Answering(chat, lambda _: "7")
    result = held_out_rewards(sampler, Sampling(), score_for_training, score_for_monitoring, 0, 2, "", prompts)
    assert result.metrics == {"reward": 2, "logged/digits": 4, "logged/words": 1.5, "length": 2}
    last_row = result.rows["replies"][1]
    assert (last_row["extras"], last_row["chat_template_kwargs"]) == ({"parsed": "7"}, {"mode": "fast"})


def arena(answers, referee):
    first_wins = play([prompt(n) for n in range(len(answers[0]))], [given(*own) for own in answers], referee, 0, 50)
    return standings(first_wins, np.array([[len(text) for text in own] for own in answers], dtype=float).T)


def scoring(value):
    return by_reward(lambda prompts, replies, seeds: [Score(value(reply.text)) for reply in replies])


def test_the_arena_matches_a_hand_worked_case():
    """a beats b 10 to 5, b beats c 10 to 5, and a beats c 12 to 3: strengths of 4, 2 and 1."""
    orders = ["321"] * 7 + ["312"] * 3 + ["231"] * 2 + ["132"] + ["123"] * 2
    result = arena(list(zip(*orders * 10, strict=True)), scoring(int))
    rates = [match["win_rate"].value for match in result.matches.values()]
    assert rates == pytest.approx([2 / 3, 4 / 5, 2 / 3])
    assert [player["win_rate"].value for player in result.players] == pytest.approx([11 / 15, 1 / 2, 4 / 15])
    step = 400 * math.log10(2)
    assert [player["elo"].value for player in result.players] == pytest.approx(
        [1000 + step, 1000, 1000 - step], abs=0.1
    )
    controlled = [match["length_controlled_win_rate"].value for match in result.matches.values()]
    assert controlled == pytest.approx(rates, abs=2e-3)  # all the answers are equally long
    _, low, high = result.matches[0, 1]["win_rate"]
    assert high - low == pytest.approx(2 * 1.96 * math.sqrt(2 / 9 / 150), abs=0.02)


@pytest.mark.parametrize("shortest", [30, 101], ids=["mostly longer", "always longer"])
def test_length_control_undoes_a_judge_that_only_likes_length(shortest):
    random = np.random.default_rng(0)
    answers = [["x" * n for n in random.integers(*bounds, 300)] for bounds in [(shortest, 200), (10, 100)]]
    match = arena(answers, scoring(len)).matches[0, 1]
    assert match["win_rate"].low > 0.75
    assert match["length_controlled_win_rate"].value == pytest.approx(0.5, abs=0.05)


def test_length_control_keeps_a_lead_that_length_does_not_explain():
    random = np.random.default_rng(0)
    leads = random.normal(40, 60, 2000).round()
    chance = 1 / (1 + np.exp(-math.log(3) - 2 * np.tanh(leads / np.sqrt(np.mean(leads**2)))))
    first_wins = np.full((2000, 2, 2), 0.5)
    first_wins[:, 0, 1], first_wins[:, 1, 0] = chance, 1 - chance
    match = standings(first_wins, np.stack([300 + leads, np.full(2000, 300)], axis=1)).matches[0, 1]
    assert match["win_rate"].value > 0.8
    assert match["length_controlled_win_rate"].value == pytest.approx(0.75, abs=0.005)


def test_a_judge_that_always_names_the_first_slot_favours_no_player(chat):
    sampler = Answering(chat, lambda _: "Winner: A")
    result = arena([["one", "two"], ["uno", "dos"]], by_model(PairwiseSettings(score="sampled"), model_of(sampler)))
    assert (result.matches[0, 1]["win_rate"], result.first_slot.value) == ((0.5, 0.5, 0.5), 1)
    assert sum("<reply A>\none" in asked for asked in sampler.asked) == 1 and len(sampler.asked) == 4


def test_a_meeting_without_a_verdict_is_left_out_and_counted():
    result = arena([["2", "2", "?", "5"], ["1", "1", "3", "5"]], scoring({"1": 1, "2": 2, "3": 3}.get))
    assert (result.matches[0, 1]["win_rate"].value, result.undecided) == (pytest.approx(2.5 / 3), 1)
    with pytest.raises(UserError, match="no prompt with a verdict"):
        arena([["a"], ["b"]], scoring(lambda _: None))

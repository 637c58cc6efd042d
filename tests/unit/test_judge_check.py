"""The judge check's statistics, its corrupted pairs, and the pairs that it drops as noise."""

import math
from collections import Counter
from itertools import islice

import pytest
from pytest import approx
from scipy.stats import binomtest

from nemo_rlhf.algorithms.self_rewarding import SelfRewardingIteration
from nemo_rlhf.algorithms.settings import SelfRewardingSettings
from nemo_rlhf.evaluation import judge_check
from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.records import Completion, Judgment, Prompt, Score, as_tokens
from nemo_rlhf.synthesis.corruptions import AnsweredPrompt, build_corrupted_pairs, is_degenerate, trim_to_sentence
from nemo_rlhf.synthesis.general_prompts import iter_general_prompts


def make_score(value, mass=1.0):
    return Score(value, (Judgment("", value, "in_range", mass),))


def make_groups(correct_count, wrong_count):
    return [[make_score(4), make_score(1)]] * correct_count + [[make_score(1), make_score(4)]] * wrong_count


def make_prompt(text):
    return Prompt([{"role": "user", "content": text}], as_tokens([1]))


@pytest.mark.parametrize(("correct_count", "wrong_count"), [(3, 0), (40, 24), (0, 9)])
def test_accuracy_interval_matches_scipy_wilson(correct_count, wrong_count):
    expected = binomtest(correct_count, correct_count + wrong_count).proportion_ci(method="wilson")
    accuracy = judge_check.estimate_accuracy(make_groups(correct_count, wrong_count))
    assert (accuracy.low, accuracy.high) == approx((expected.low, expected.high), abs=1e-4)


@pytest.mark.parametrize(
    ("correct_count", "wrong_count", "passed", "message"),
    [(56, 8, True, "88%"), (48, 16, False, "needs 80%"), (3, 0, False, "not distinguishable from chance")],
)
def test_accuracy_must_reach_minimum_and_exclude_chance(correct_count, wrong_count, passed, message):
    finding = judge_check.check_accuracy(make_groups(correct_count, wrong_count), 0.8, "pairs", 0.0)
    assert finding.passed == passed
    assert message in finding.summary


def test_scoring_stops_early_only_for_clear_failure():
    coin_flips = make_groups(1, 1) * 32
    assert len(judge_check.collect_until_failure(iter(coin_flips), 0.8)) == 16
    assert len(judge_check.collect_until_failure(iter(make_groups(3, 1) * 16), 0.8)) == 64


@pytest.mark.parametrize(
    ("values", "mass", "noise", "passed"),
    [([1, 4], 0.9, 0.5, True), ([1, 4], 0.1, 0.5, False), ([1, 4], 0.9, 1.2, False), ([3, 3], 0.9, 0.0, False)],
    ids=["consistent", "out_of_range", "noisy", "constant"],
)
def test_consistency_needs_scores_in_range_and_spread_above_noise(values, mass, noise, passed):
    groups = [[make_score(value, mass) for value in values]] * 24
    assert judge_check.check_consistency(groups, noise).passed == passed


def test_noise_estimates_match_hand_worked_values():
    # Sample variances of 1 and 3 pool to 2, and a mean of three judgments has a third of that.
    assert judge_check.estimate_sampling_noise([[1, 2, 3], [0, 0, 3], [5]], 3) == approx(math.sqrt(2 / 3))
    # The quartiles are 0.1 and 0.3 whatever the outlier, and a normal distribution's lie 1.349 deviations apart.
    groups = [[make_score(5), make_score(value)] for value in (0, 0.1, 0.2, 0.3, 5)]
    assert judge_check.estimate_label_noise(groups) == approx(0.2 / 1.349, rel=1e-3)


@pytest.mark.parametrize(
    ("scores", "judge_noise", "noise_margin", "outcome"),
    [
        ([make_score(4.0), make_score(3.2)], 0.3, 2, "within_noise"),  # 2 × √2 × 0.3 = 0.85
        ([make_score(4.0), make_score(3.1)], 0.3, 2, "chosen"),
        ([make_score(4.0), make_score(3.2)], 0.3, 0, "chosen"),
        ([Score(4.0), make_score(3.2)], 0.3, 2, "chosen"),  # a verifier's score is exact: 2 × 0.3 = 0.6
        ([Score(5.0), Score(0.0)], math.inf, 2, "chosen"),
        ([Score(5.0), make_score(0.0)], math.inf, 2, "within_noise"),
    ],
)
def test_pair_within_noise_is_dropped_and_counted(scores, judge_noise, noise_margin, outcome):
    responses = [Completion(as_tokens([5]), text, "stop") for text in "ab"]
    settings = SelfRewardingSettings(noise_margin=noise_margin)
    iteration = SelfRewardingIteration(
        1,
        [make_prompt("?")],
        lambda _: responses,
        2,
        lambda *_: scores,
        settings,
        0,
        Stopwatch(),
        judge_noise=judge_noise,
    )
    selection = iteration.select(iteration.collect(range(1)))
    assert selection.outcomes[0] == outcome
    assert selection.metrics.get("pairs/dropped/within_noise", 0) == (outcome == "within_noise")


def test_corrupted_response_never_comes_from_same_topic_or_near_duplicate_prompt():
    requests = {
        "a": ("Please write me a long story about cats", "cats"),
        "b": ("Please write me a long story about kittens", "kittens"),
        "c": ("Facts on cats", "cats"),
        "d": ("Please add 2 and 3", "sum"),
        "e": ("Translate bonjour", "French"),
    }
    answers = [
        AnsweredPrompt(make_prompt(request), f"{name} one two three four five six", topic)
        for name, (request, topic) in requests.items()
    ]
    donors = {"random_prompt": set(), "similar_prompt": set()}
    for seed in range(20):
        first, second, *_ = build_corrupted_pairs(answers, seed)
        donors[first.corruption].add(first.corrupted[0])
        donors[second.corruption].add(second.corrupted[0])
    assert donors == {"random_prompt": {"d", "e"}, "similar_prompt": {"d"}}


def test_corruptions_are_mixed_and_loops_keep_the_length():
    answers = [
        AnsweredPrompt(make_prompt(f"topic{index}"), " ".join(f"w{index}x{n}" for n in range(40)), str(index))
        for index in range(12)
    ]
    looping = AnsweredPrompt(make_prompt("loop"), "I am a bot. " * 4, "loop")
    pairs = build_corrupted_pairs([looping, *answers], 0)
    assert Counter(pair.corruption for pair in pairs) == {"random_prompt": 6, "similar_prompt": 4, "loop": 2}
    for pair in pairs:
        assert is_degenerate(pair.corrupted) == (pair.corruption == "loop")
        assert len(pair.corrupted.split()) == 40


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected"),
    [
        ("It is blue. It is wet. And th", "length", "It is blue. It is wet."),
        ("It is blue. It is wet. And th", "stop", "It is blue. It is wet. And th"),
        ("Steps:\n1. Boil the water\n2. Ad", "length", "Steps:\n1. Boil the water"),
        ("Yes. And a very long unfinished cla", "length", "Yes. And a very long unfinished cla"),
    ],
)
def test_truncated_response_is_trimmed_to_a_sentence(text, finish_reason, expected):
    assert trim_to_sentence(Completion(as_tokens([]), text, finish_reason)) == expected


def test_held_out_general_prompts_share_no_topic_with_calibration():
    held_out, calibration = (dict(islice(iter_general_prompts(flag), 1000)) for flag in (True, False))
    assert len(held_out) == 64
    assert len(calibration) > 150
    assert not held_out.keys() & calibration.keys()
    assert all(topic in prompt for topic, prompt in calibration.items())

"""Advantages and online losses, worked by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from nemo_rlhf.objectives.advantages import generalised_advantages, group_advantages, whiten
from nemo_rlhf.objectives.losses import PreferenceLoss, RankingLoss
from nemo_rlhf.objectives.online_losses import OnlinePreferenceLoss, PolicyLoss, ValueLoss
from nemo_rlhf.records import Example, Trajectory, as_tokens
from nemo_rlhf.terms import mean_terms


@pytest.mark.parametrize(
    ("baseline", "expected"), [("centred", [-2, 0, 2]), ("standardised", [-1, 0, 1]), ("leave_one_out", [-3, 0, 3])]
)
def test_group_advantages(baseline, expected):
    assert group_advantages([1, 3, 5], baseline) == approx(expected, abs=1e-6)
    assert group_advantages([0.35] * 8, baseline).tolist() == [0] * 8
    assert group_advantages([0.1 + 0.2, 0.3], baseline).tolist() == [0, 0]
    assert group_advantages([2], baseline).tolist() == [0]
    assert np.abs(group_advantages([0.35] * 7 + [0], baseline)).max() < 2.5


def test_gae_puts_the_reward_on_the_last_token():
    assert generalised_advantages(np.array([0, 0, 1.0]), np.zeros(3), 1, 0.5).tolist() == [0.25, 0.5, 1]
    # δ = (0 + 0.5 × 4 − 1, 6 − 4)
    assert generalised_advantages(np.array([0, 6.0]), np.array([1, 4.0]), 0.5, 0.5).tolist() == [1.5, 2]


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=9))
def test_at_lambda_1_an_advantage_is_the_discounted_return_less_the_value(steps):
    rewards, values = map(np.array, zip(*steps, strict=True))
    returns = [sum(0.9**n * reward for n, reward in enumerate(rewards[start:])) for start in range(len(steps))]
    assert generalised_advantages(rewards, values, 0.9, 1) == approx(returns - values, abs=1e-9)


def test_whitening_keeps_the_difference_between_replies():
    low, high = whiten([np.array([0.0, 0]), np.array([3.0])])
    assert [*low, *high] == approx([-(3**-0.5)] * 2 + [2 * 3**-0.5], abs=1e-5)
    assert whiten([np.array([5.0])])[0].tolist() == [0]


def evaluate(loss, outputs, entropy=None, **arrays):
    """The loss of one reply, its gradient by token, and what is logged."""
    outputs = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)
    arrays = {name: np.array(values, dtype=float) for name, values in arrays.items()}
    example = Trajectory(as_tokens([1]), (as_tokens([1] * len(outputs)),), **arrays)
    terms = loss(example, [outputs], [torch.zeros(len(outputs)) if entropy is None else entropy])
    (terms["loss"] / loss.count(example)).backward()
    logged = mean_terms({name: value.item() for name, value in terms.items()}, loss.count(example))
    return logged.pop("loss"), outputs.grad.tolist(), logged


def test_each_bound_clips_only_a_move_that_would_gain():
    ratios, advantages = [1.5, 1.5, 0.5, 0.5, 1.25], [1, -1, 1, -1, 1]
    loss, gradient, logged = evaluate(
        PolicyLoss(clip_low=0.2, clip_high=0.3), np.log(ratios), old_logprobs=[0] * 5, advantages=advantages
    )
    assert loss == approx(-(1.3 - 1.5 + 0.5 - 0.8 + 1.25) / 5) and logged["clipped"] == approx(0.4)
    assert gradient == approx([0, 1.5 / 5, -0.5 / 5, 0, -1.25 / 5])


def test_a_sequences_ratio_is_the_geometric_mean_of_its_tokens():
    by_sequence, held = PolicyLoss(ratio="sequence"), {"old_logprobs": [0, 0], "advantages": [2, 2]}
    assert evaluate(by_sequence, np.log([2.42, 0.5]), **held)[:2] == (approx(-2.2), approx([-1.1, -1.1]))
    assert evaluate(by_sequence, np.log([8, 0.5]), **held)[:2] == (approx(-2.4), [0, 0])
    assert evaluate(by_sequence, [0, 0], old_logprobs=[0, 0], advantages=[1, -1])[1] == [-0.5, 0.5]


def test_importance_weights_are_capped_and_carry_no_gradient():
    new = [-1.0] * 3
    engine = new - np.log([1, 1.9, 3])
    _, gradient, logged = evaluate(PolicyLoss(importance_cap=2), new, engine_logprobs=engine, advantages=[1] * 3)
    assert gradient == approx([-1 / 3, -1.9 / 3, -2 / 3]) and logged["capped"] == approx(1 / 3)


def test_kl_is_zero_and_flat_at_the_reference_and_is_not_importance_weighted():
    loss, still = PolicyLoss(kl_weight=0.5, importance_cap=2), {"advantages": [0], "engine_logprobs": [-9]}
    assert evaluate(loss, [-1.0], reference_logprobs=[-1], **still)[:2] == (0, [0])
    value, gradient, logged = evaluate(loss, [-1.0], reference_logprobs=[-1 + math.log(2)], **still)
    assert (value, gradient, logged["kl"]) == (approx(0.5 * (1 - math.log(2))), approx([-0.5]), approx(1 - math.log(2)))


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize(("advantage", "expected"), [(1, -1.2), (0, 0), (-1, math.exp(20))])
def test_overflowing_ratio_is_clamped(ratio, advantage, expected):
    loss, gradient, _ = evaluate(PolicyLoss(ratio=ratio), [-1.0], old_logprobs=[-1000], advantages=[advantage])
    assert loss == approx(expected)
    assert gradient == [0]


@pytest.mark.parametrize(
    ("log_ratio", "expected_kl", "expected_gradient"),
    [(1000, 10, 0), (-1000, 10, 0), (2, math.exp(2) - 3, 1 - math.exp(2)), (-9, math.exp(-9) + 8, 1 - math.exp(-9))],
)
def test_kl_is_clamped_only_above_its_limit(log_ratio, expected_kl, expected_gradient):
    reference = [log_ratio - 1001]
    loss, gradient, logged = evaluate(PolicyLoss(kl_weight=1), [-1001.0], reference_logprobs=reference, advantages=[0])
    assert [loss, logged["kl"], *gradient] == approx([expected_kl, expected_kl, expected_gradient])


@pytest.mark.parametrize(("averaging", "expected"), [("token", 0.1), ("sequence", 0.5), ("constant", 0.025)])
def test_the_three_averages_and_logged_means_that_are_by_token_in_all(averaging, expected):
    """One token with a loss of 1, and nine with none."""
    loss, totals, count = PolicyLoss(averaging=averaging, max_new_tokens=20), {}, 0
    for advantages in ([-1.0], [0.0] * 9):
        example = Trajectory(as_tokens([1]), (as_tokens([1] * len(advantages)),), advantages=np.array(advantages))
        terms = loss(example, [torch.zeros(len(advantages))], [-torch.tensor(advantages)])
        totals = {name: totals.get(name, 0) + value.item() for name, value in terms.items()}
        count += loss.count(example)
    assert mean_terms(totals, count) == approx({"loss": expected, "entropy": 0.1, "clipped": 0})


def test_a_critic_gains_nothing_by_moving_past_the_clip():
    loss, gradient, logged = evaluate(ValueLoss(0.2), [0.5, -0.5, 0.1], old_values=[0] * 3, returns=[1] * 3)
    assert loss == approx((0.8**2 + 1.5**2 + 0.9**2) / 6) and logged["clipped"] == approx(1 / 3)
    assert gradient == approx([0, -1.5 / 3, -0.9 / 3])
    assert evaluate(ValueLoss(None), [0.5], old_values=[0], returns=[1])[:2] == (0.125, [-0.5])


def test_online_dpo_with_and_without_a_reference():
    logprobs, entropies = (
        [torch.tensor([-1.0, -1]), torch.tensor([-4.0])],
        [torch.tensor([1.0, 3]), torch.tensor([5.0])],
    )
    loss = OnlinePreferenceLoss(PreferenceLoss("dpo", beta=0.5), 1.0, entropy_weight=0.1)
    pair = as_tokens([1]), (as_tokens([1, 1]), as_tokens([1]))
    terms = loss(Example(*pair, reference=(-2, -4)), logprobs, entropies)
    logged = mean_terms({name: value.item() for name, value in terms.items()}, 1)
    assert (logged["loss"], logged["kl"], logged["entropy"]) == approx((math.log(2) - 0.2, 0, 3))
    free = loss(Example(*pair), logprobs, entropies)
    assert free["loss"].item() == approx(math.log(1 + math.exp(-1)) - 0.2) and "token/kl" not in free


def test_bradley_terry_reads_the_last_outputs():
    terms = RankingLoss(centering=0.1)(None, [torch.tensor([9.0, 2]), torch.tensor([9.0, 9, 1])])
    assert terms["loss"].item() == approx(math.log(1 + math.exp(-1)) + 0.9) and terms["accuracy"] == 1

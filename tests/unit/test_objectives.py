import math
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rlhf.algorithms.offline import preference_loss
from nemo_rlhf.algorithms.settings import LossName, PreferenceSettings
from nemo_rlhf.objectives.losses import PAIR_LOSSES
from nemo_rlhf.objectives.pairing import Candidate, choose_pair
from nemo_rlhf.records import Example
from nemo_rlhf.training.schedule import Schedule

# The log-ratios are 1 and -1, so z = 2 and βz = 1 at β = 0.5. The scores are 4 apart, so g = 2 at a scale of 0.5.
LOGPROBS = [torch.tensor([-1.0, -2.0]), torch.tensor([-1.0, -1.0, -1.0, -3.0])]
PAIR = Example(None, (None, None), scores=(5.0, 1.0), reference=(-4.0, -5.0))
P1, P2 = 1 / (1 + math.exp(-1)), 1 / (1 + math.exp(-2))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "dpo"}, -math.log(P1)),
        ({"loss": "scale"}, -4 * math.log(P1)),
        ({"loss": "ipo"}, (2 - 1) ** 2),
        ({"loss": "rpo_sq"}, (1 - 2) ** 2),
        ({"loss": "rpo_bwd_kl"}, P2 * math.log(P2 / P1) + (1 - P2) * math.log((1 - P2) / (1 - P1))),
        ({"loss": "rpo_fwd_kl"}, P1 * math.log(P1 / P2) + (1 - P1) * math.log((1 - P1) / (1 - P2))),
        ({"sft_weight": 0.2}, -math.log(P1) + 0.2 * 1.5),
        ({"loss": "ipo", "average_log_probs": True}, (1 / 2 + 1 / 4 - 1) ** 2),
    ],
)
def test_losses_match_hand_worked_values(settings, expected):
    loss = preference_loss(PreferenceSettings(beta=0.5, reward_scale=0.5, **settings))
    assert loss(PAIR, LOGPROBS)["loss"].item() == pytest.approx(expected)


@pytest.mark.parametrize("name", get_args(LossName))
@pytest.mark.parametrize("z", [-1e4, 1e4])
def test_losses_stay_finite_far_from_the_reference(name, z):
    z = torch.tensor(z, requires_grad=True)
    loss = PAIR_LOSSES[name](z, 0.1, torch.tensor(100.0))
    assert loss.isfinite() and torch.autograd.grad(loss, z)[0].isfinite()


@pytest.mark.parametrize(
    ("candidates", "length_control", "min_margin", "expected"),
    [
        ([(5, 900, 0), (4.9, 100, 0), (1, 200, 0)], 0.1, 0, (1, 2)),
        ([(5, 900, 0), (4.9, 100, 0), (1, 200, 0)], 0, 0, (0, 2)),
        ([(5, 10, 0), (1, 10, 0), (1.4, 50, 0), (1.5, 90, 0)], 0.1, 0, (0, 2)),
        ([(4, 10, 2), (4, 90, 1), (2, 90, 3), (2, 10, 0)], 0, 0, (1, 3)),
        ([(0.3, 1, 0), (0.2, 1, 0)], 0, 0.1, (0, 1)),
        ([(5, 900, 0), (4, 100, 0), (1, 200, 0)], 0.3, 3.5, "small_margin"),
        ([(3, 1, 0), (3, 2, 1)], 0, 0, "tie"),
        ([(3, 1, 0)], 0, 0, "too_few_scores"),
    ],
)
def test_pairs_match_hand_worked_cases(candidates, length_control, min_margin, expected):
    assert choose_pair([Candidate(*one) for one in candidates], length_control, min_margin) == expected


@given(st.lists(st.builds(Candidate, st.floats(0, 5), st.integers(1, 9), st.floats(0, 1))), st.floats(0, 0.49))
def test_the_chosen_reply_always_outscores_the_rejected_one(candidates, length_control):
    pair = choose_pair(candidates, length_control, 0)
    scores = [candidate.score for candidate in candidates]
    if isinstance(pair, str):
        assert max(scores, default=0) - min(scores, default=0) < 1e-8
    else:
        assert scores[pair[0]] > scores[pair[1]]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.7, 0.4]), ("cosine", [1, 0.775, 0.325])],
)
def test_schedules(decay, rates):
    schedule = Schedule(epochs=2, batch_size=3, peak_lr=1, decay=decay, min_lr_ratio=0.1, warmup_steps=2, seed=0)
    assert [schedule.lr(step, 5) for step in range(5)] == pytest.approx([0.5, 1, *rates])
    batches = schedule.batches(7)
    first, second = ([index for batch in epoch for index in batch] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(7)) and first != second

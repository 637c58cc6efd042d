"""Stochastic rounding to bf16, against exact arithmetic."""

import math

import pytest
import torch

from nemo_rlhf import rounding
from nemo_rlhf.rounding import (
    RoundingKeys,
    cast_weight,
    derive_rounding_keys,
    merge_low_rank,
    offset_master_weights,
    round_stochastically,
)

SIZE = 256
KEYS = derive_rounding_keys(0, "weight", SIZE)


def sample_weight(*shape, seed=0):
    return 0.02 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def compute_masters(weight, keys=KEYS):
    masters = weight.float()
    offset_master_weights(masters, keys, weight.shape[1])
    return masters


def project(actual, expected):
    return (actual * expected).sum().item() / expected.square().sum().item()


def test_offsets_preserve_every_bf16_value():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(SIZE, SIZE)
    for actual in (compute_masters(values).bfloat16(), round_stochastically(values.float(), KEYS)):
        assert torch.equal(actual.isnan(), values.isnan())
        assert torch.equal(actual.view(torch.int16)[~values.isnan()], values.view(torch.int16)[~values.isnan()])


def test_largest_offsets_do_not_reach_a_tie():
    weight = torch.full((1024, 1024), 1 + 2**-7, dtype=torch.bfloat16)  # odd, so a tie would round away from it
    masters = compute_masters(weight, derive_rounding_keys(0, "weight", 1024))
    assert (masters - weight).aminmax() == (-(2**-8) + 2**-23, 2**-8 - 2**-23)
    assert torch.equal(masters.bfloat16(), weight)


@pytest.mark.parametrize("initial", [1.0, -0.25, 1.5, 2 - 2**-7])
@pytest.mark.parametrize("relative_update", [2**-11, -(2**-11)])
def test_small_update_is_unbiased_on_both_sides_of_a_power_of_two(initial, relative_update):
    weight = torch.full((SIZE, SIZE), initial, dtype=torch.bfloat16)
    update = initial * relative_update
    trained = (compute_masters(weight) + update).bfloat16()
    rounded = round_stochastically(weight.float() + update, KEYS)
    for actual in (trained, rounded):
        assert actual.double().mean().item() - initial == pytest.approx(update, rel=0.05)


def test_offsets_are_independent_across_seeds_names_rows_and_columns():
    def compute_offsets(seed, name):
        weight = torch.full((SIZE, SIZE), 1.5, dtype=torch.bfloat16)
        offsets = compute_masters(weight, derive_rounding_keys(seed, name, SIZE)) - 1.5
        return offsets / offsets.std()

    offsets = compute_offsets(0, "a")
    for other in (compute_offsets(1, "a"), compute_offsets(0, "b"), offsets.roll(1, 0), offsets.roll(1, 1), offsets.T):
        assert abs((offsets * other).mean()) < 0.02
    # A matrix of independent entries with unit variance has a spectral norm of 2 sqrt(n).
    assert torch.linalg.matrix_norm(offsets, 2) < 2.1 * math.sqrt(SIZE)


def test_shards_and_chunks_match_whole_tensor(monkeypatch):
    values = sample_weight(SIZE, 37)
    expected_masters = compute_masters(values.bfloat16()).flatten()
    expected_rounded = round_stochastically(values, KEYS)
    monkeypatch.setattr(rounding, "CPU_CHUNK_ELEMENTS", 100)
    for start, stop in [(0, 5), (5, 37), (40, 41), (50, 1000), (1000, values.numel())]:
        masters = values.bfloat16().float().flatten()[start:stop]
        offset_master_weights(masters, KEYS, 37, start)
        assert torch.equal(masters, expected_masters[start:stop])
    shard_keys = RoundingKeys(KEYS.rows[3::2], first_column=11)
    assert torch.equal(round_stochastically(values[3::2, 11:], shard_keys), expected_rounded[3::2, 11:])


def test_merge_keeps_small_low_rank_update():
    weight = sample_weight(SIZE, SIZE).bfloat16()
    b = sample_weight(SIZE, 4, seed=1) / 100
    a = sample_weight(4, SIZE, seed=2)
    merged = merge_low_rank(weight, b, a, KEYS)
    assert project(merged.float() - weight, b @ a) == pytest.approx(1, abs=0.05)
    assert torch.equal(merge_low_rank(weight, 0 * b, a, KEYS), weight)
    torch.testing.assert_close(merge_low_rank(weight.float(), b, a, KEYS), weight + b @ a, atol=1e-8, rtol=0)


def test_cast_keeps_small_fp32_update_and_otherwise_rounds_to_nearest():
    values = sample_weight(SIZE, SIZE)
    initial = values.bfloat16()
    update = 1e-5 * sample_weight(SIZE, SIZE, seed=1).sign()
    actual = cast_weight("weight", initial + update, torch.bfloat16)
    assert project(actual.float() - initial, update) == pytest.approx(1, abs=0.05)
    for weight in (values, values.half(), values[0], initial, initial.float()):
        assert torch.equal(cast_weight("weight", weight, torch.bfloat16), weight.bfloat16())
    assert torch.equal(cast_weight("weight", initial + update, torch.float32), initial + update)

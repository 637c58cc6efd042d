"""bf16 training keeps updates below its rounding step, identically in every parallel layout."""

from unittest.mock import patch

import pytest
import runs
import tiny
import torch
from actors import DPO, PP2, TP2, build, make_pairs
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.cli.export import export
from nemo_rlhf.cli.export_schema import ExportConfig
from nemo_rlhf.objectives.losses import RankingLoss
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.rounding import derive_rounding_keys, merge_low_rank, offset_master_weights

PAIRS = make_pairs(2)
MASTER_SHIFT = 2**-10  # relative to the weight: an eighth to a quarter of a bf16 step


def write_bf16_model(directory, write=tiny.write_model, **config):
    """Write a model with the dtype and the weight scale of a pretrained one."""
    write(directory, initializer_range=0.02, **config)
    file = directory / "model.safetensors"
    save_file({name: weight.bfloat16() for name, weight in load_file(file).items()}, file, {"format": "pt"})
    return str(directory)


def assert_bitwise_equal(actual, expected):
    assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def compute_retained_fraction(initial, actual, expected):
    """Project the update from `initial` to `actual` on the update from `initial` to `expected`."""
    actual_update, expected_update = (
        torch.cat([(weights[name].double() - initial[name].double()).flatten() for name in initial])
        for weights in (actual, expected)
    )
    return (actual_update.dot(expected_update) / expected_update.dot(expected_update)).item()


def get_masters(actor):
    return [masters.detach() for _, masters in actor._optimizer._weights()]


@pytest.mark.parametrize("lora_rank", [0, 16])
def test_bf16_export_retains_fp32_update(world, files, tmp_path, lora_rank):
    path = write_bf16_model(tmp_path / "model", hidden_size=64)
    settings = f"model.path={path} model.lora_rank={lora_rank} optim.lr=1e-6 trainer.max_epochs=4 trainer.seed=5"
    for precision in ("fp32", "bf16"):
        runs.train(world, files, tmp_path / precision, f"{settings} trainer.precision={precision}", "sft")
    assert len(runs.logged(tmp_path / "bf16", "train/loss")) == 12
    initial = runs.weights(tmp_path)
    actual = runs.weights(tmp_path / "bf16")
    expected = runs.weights(tmp_path / "fp32")
    assert {weight.dtype for weight in actual.values()} == {torch.bfloat16}
    assert 0.85 < compute_retained_fraction(initial, actual, expected) < 1.15

    reloaded = dict(build(world, str(tmp_path / "fp32/model"), {}, None, torch.bfloat16).weights())
    assert 0.85 < compute_retained_fraction(initial, reloaded, expected) < 1.15

    export(str(tmp_path / "bf16"), ExportConfig(output=str(tmp_path / "exported/model"), checkpoint="latest"), world)
    assert_bitwise_equal(runs.weights(tmp_path / "exported"), actual)


def test_lora_initialization_follows_trainer_seed(world, files, tmp_path):
    factors = []
    for index, seed in enumerate([1, 1, 2]):
        # B is zero, so the first step leaves A at its initial value.
        settings = f"model.lora_rank=2 trainer.max_steps=1 trainer.seed={seed}"
        runs.train(world, files, tmp_path / str(index), settings, "sft")
        adapter = load_file(tmp_path / str(index) / "model/adapter/adapter_model.safetensors")
        factors.append(torch.cat([weight.flatten() for name, weight in sorted(adapter.items()) if "lora_A" in name]))
    assert torch.equal(factors[0], factors[1])
    assert abs(torch.cosine_similarity(factors[0], factors[2], dim=0)) < 0.2


def compute_shifted_weights(weights, seed):
    """Apply `shift_masters` to whole Hugging Face tensors."""
    for name, weight in weights:
        masters = weight.float()
        offset_master_weights(masters, derive_rounding_keys(seed, name, len(weight)), weight.shape[1:].numel())
        yield name, (masters * (1 + MASTER_SHIFT)).bfloat16()


def shift_masters(actor, loss=DPO):
    """Apply an update that, unlike a gradient's, is bitwise the same in every layout."""
    for masters in get_masters(actor):
        masters.mul_(1 + MASTER_SHIFT)
    actor.train(PAIRS, loss, lr=0.0)


def check_full_training(world, path, layout, distributed, checkpoint_directory):
    def assert_local_parameters_match(weights):
        frozen.set_weights(weights)
        assert_bitwise_equal(actor._model.named_parameters(), frozen._model.named_parameters())

    optim = OptimSettings(distributed=distributed)
    actor = build(world, path, layout, optim, torch.bfloat16, seed=3)
    frozen = build(world, path, layout, None, torch.bfloat16)
    initial = list(actor.weights())
    assert_bitwise_equal(initial, Pretrained(path).weights())
    actor.train(PAIRS, DPO, lr=0.0)
    assert_local_parameters_match(initial)

    actor.reset_optimizer()  # must keep the offsets
    shift_masters(actor)
    assert_local_parameters_match(compute_shifted_weights(initial, seed=3))

    actor.train(PAIRS, DPO, lr=1e-5)
    checkpoint_directory.mkdir(exist_ok=True)
    actor.save(str(checkpoint_directory))
    resumed = build(world, path, layout, optim, torch.bfloat16, seed=3)
    resumed.load(str(checkpoint_directory))
    for model in (actor, resumed):
        model.train(PAIRS, DPO, lr=1e-5)
    assert_close(get_masters(resumed), get_masters(actor), atol=0, rtol=0)
    assert_local_parameters_match(resumed.weights())  # the stream has one copy of each tied or replicated weight


def check_lora(world, path, layout):
    actor = build(world, path, layout | {"lora_rank": 3}, OptimSettings(), torch.bfloat16, seed=3)
    expected = dict(Pretrained(path).weights())
    assert_bitwise_equal(actor.weights(), expected)
    initial_factors = actor.adapter().weights
    shift_masters(actor)
    expected_factors = dict(compute_shifted_weights(initial_factors.items(), seed=3))
    for name, factor in actor._adapters._iter_factors():
        assert torch.equal(factor, expected_factors[name])

    actor.train(PAIRS, DPO, lr=1e-4)
    factors = actor.adapter().weights
    for name, weight in expected.items():
        if (a := factors.get(name.replace(".weight", ".lora_A.weight"))) is not None and weight.ndim == 2:
            b = factors[name.replace(".weight", ".lora_B.weight")]
            expected[name] = merge_low_rank(weight, 2 * b, a, derive_rounding_keys(3, name, len(weight)))
    assert_bitwise_equal(actor.weights(), expected)


def check_layout(world, path, layout, output_directory):
    for distributed in (True, False):
        check_full_training(world, path, layout, distributed, output_directory / f"distributed_{distributed}")
    check_lora(world, path, layout)


@pytest.mark.parametrize(
    ("rank_count", "config", "layout"),
    [
        (4, {"family": "qwen2", "vocab_size": 259}, TP2 | PP2),
        (2, {}, {}),
        (4, tiny.EXPERTS, {"expert_model_parallel_size": 2}),
    ],
    ids=["tp2_pp2", "dp2", "ep2_dp4"],
)
def test_rounding_is_independent_of_layout_and_resume(tmp_path, rank_count, config, layout):
    path = write_bf16_model(tmp_path / "model", **config)
    on_ranks(rank_count, check_layout, path, layout, tmp_path)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_scalar_head_retains_small_update(world, tmp_path, lora_rank):
    path = write_bf16_model(tmp_path, tiny.write_reward_model)
    source = Pretrained(path, scalar_head=True)
    settings = ActorSettings(path=path, lora_rank=lora_rank)
    actor = MegatronActor(source, settings, OptimSettings(), world, torch.bfloat16, seed=3)
    shift_masters(actor, RankingLoss())
    head = dict(actor.weights())["score.weight"]
    assert torch.equal(head, dict(compute_shifted_weights(source.weights(), seed=3))["score.weight"])
    assert not torch.equal(head, source.tensor("score.weight"))


@pytest.mark.parametrize("distributed", [True, False])
def test_checkpoint_without_offsets_keeps_its_masters(world, files, tmp_path, distributed):
    path = str(files / "model")
    optim = OptimSettings(distributed=distributed)
    with patch("nemo_rlhf.actor.optimizer.offset_master_weights"):
        saved = build(world, path, {}, optim, torch.bfloat16)
    saved.train(PAIRS, DPO, lr=1e-6)
    saved.save(str(tmp_path))
    resumed = build(world, path, {}, optim, torch.bfloat16)
    assert_bitwise_equal(resumed.weights(), ((name, weight.bfloat16()) for name, weight in Pretrained(path).weights()))
    resumed.load(str(tmp_path))
    assert_close(get_masters(resumed), get_masters(saved), atol=0, rtol=0)

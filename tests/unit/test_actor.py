"""The actor against transformers and torch.optim, on real ranks."""

import math
from contextlib import nullcontext
from dataclasses import replace

import oracle
import pytest
import tiny
import torch
from actors import DPO, PP2, TP2, arrays, build, make_pairs, oracle_loss, products_by_torch
from ranks import on_ranks
from safetensors.torch import load_file
from torch.testing import assert_close

from nemo_rlhf.actor.settings import OptimSettings
from nemo_rlhf.objectives.losses import LikelihoodLoss
from nemo_rlhf.training.reference import compute_sequence_logprobs, with_reference

LAYOUTS = {
    "one": (1, {}),
    "tp2": (2, TP2),
    "pp2": (2, PP2),
    "dp2": (2, {}),
    "tp2_pp2": (4, TP2 | PP2),
    "tp2_pp2_sp_recompute": (4, TP2 | PP2 | {"sequence_parallel": True, "recompute_activations": True}),
    "dp2_pp2": (4, PP2),
    "more_tp_than_key_heads": (4, {"tensor_model_parallel_size": 4}),
}


@pytest.fixture(scope="module")
def models(files, tmp_path_factory):
    odd = {"vocab_size": 259, "tie_word_embeddings": False, "rope_parameters": tiny.LLAMA3_ROPE, "head_dim": 16}
    return [str(files / "model"), tiny.write_model(tmp_path_factory.mktemp("odd"), **odd)]


def check_losses_and_gradients(world, models, layout, batches=((1, 5), (50, 5), (4096, 5), (4096, 1))):
    for path in models:
        model = oracle.load(path)
        for budget, count in batches:
            plain = OptimSettings(clip_grad=0, distributed=False)
            actor, pairs = build(world, path, layout | {"token_budget": budget}, plain), make_pairs(count)
            singles = [replace(pair, completions=pair.completions[:1]) for pair in pairs]
            for name, loss, examples in [("sft", LikelihoodLoss(), singles), ("dpo", DPO, pairs)]:
                model.zero_grad()
                expected = oracle_loss(model, examples, name)
                expected.backward()
                metrics = actor.train(examples, loss, lr=0.0)
                assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
                norm = torch.nn.utils.get_total_norm([one.grad for one in model.parameters()])
                assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
                gradients = dict(actor._weight_map.stream(lambda weight: weight.main_grad))
                assert_close(gradients, {key: one.grad for key, one in model.named_parameters()}, atol=1e-5, rtol=0)

            # The reference comes from other batches than the step does, so that its rounding differs.
            scored = with_reference(pairs, [compute_sequence_logprobs(actor, [pair])[0] for pair in pairs])
            assert actor.train(scored, DPO, lr=0.0)["loss"] == pytest.approx(math.log(2), abs=1e-5)

        frozen, pairs = build(world, path, layout, None), make_pairs(3)
        expected = [[oracle.logprobs(model, pair.prompt, reply, 0.5) for reply in pair.completions] for pair in pairs]
        assert_close(frozen.logprobs(pairs, temperature=0.5), expected, atol=5e-5, rtol=0)
        assert frozen.logprobs([]) == []
        assert_close(dict(frozen.weights()), load_file(f"{path}/model.safetensors"), atol=0, rtol=0)


def check_both_kinds_of_products(world, models, layout):
    check_losses_and_gradients(world, models, layout)
    with products_by_torch():
        check_losses_and_gradients(world, models, layout, [(50, 5)])


@pytest.mark.parametrize("name", LAYOUTS)
def test_losses_and_gradients_match_transformers(models, name):
    ranks, layout = LAYOUTS[name]
    on_ranks(ranks, check_both_kinds_of_products, models, layout)


def train_steps(world, path, layout, distributed, batches, load_from=None, save_to=None):
    optim = OptimSettings(weight_decay=0.1, clip_grad=0.05, betas=(0.8, 0.9), distributed=distributed)
    actor = build(world, path, layout, optim)
    if load_from:
        actor.load(load_from)
    norms = [actor.train(make_pairs(count), DPO, lr=1e-3)["grad_norm"] for count in batches]
    if save_to:
        actor.save(save_to)
    return norms, arrays(actor.weights())


@pytest.mark.parametrize(
    ("first", "second", "distributed"), [("dp2", "tp2_pp2", True), ("tp2", "dp2_pp2", True), ("pp2", "dp2", False)]
)
def test_clipped_adamw_matches_torch_across_a_checkpoint_and_a_change_of_layout(
    models, tmp_path, first, second, distributed
):
    path = models[1] if first == "tp2" else models[0]
    model, expected_norms = oracle.load(path), []
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.9))
    for count in (3, 1, 5, 2):
        optimizer.zero_grad()
        oracle_loss(model, make_pairs(count), "dpo").backward()
        expected_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05).item())
        optimizer.step()

    ranks, layout = LAYOUTS[first]
    early, _ = on_ranks(ranks, train_steps, path, layout, distributed, (3, 1), None, str(tmp_path))[0]
    ranks, layout = LAYOUTS[second]
    late, weights = on_ranks(ranks, train_steps, path, layout, distributed, (5, 2), str(tmp_path))[-1]
    assert min(expected_norms) > 0.05
    assert early + late == pytest.approx(expected_norms, rel=1e-4)
    assert_close(weights, arrays((key, one.detach()) for key, one in model.named_parameters()), atol=2e-5, rtol=0)


def check_master_weights(world, path, folder):
    """Each step moves a norm's weight by 1e-4, and near 1 the values of bf16 lie 4e-3 or more apart."""
    examples, loss = make_pairs(1), LikelihoodLoss()
    actor = build(world, path, {}, OptimSettings(), torch.bfloat16)
    before = arrays(actor.weights())["model.norm.weight"]
    for _ in range(4):
        for _ in range(15):  # too few to reach the next value of bf16 without the earlier steps' remainder
            actor.train(examples, loss, lr=1e-4)
        actor.save(folder)
        actor = build(world, path, {}, OptimSettings(), torch.bfloat16)
        actor.load(folder)
    assert next(iter(actor.weights()))[1].dtype == torch.bfloat16
    assert (arrays(actor.weights())["model.norm.weight"] != before).mean() > 0.5


def check_bf16_gradients(world, path):
    model, pairs = oracle.load(path), make_pairs(5)
    oracle_loss(model, pairs, "dpo").backward()
    for products in (nullcontext, products_by_torch):
        with products():
            actor = build(world, path, {"token_budget": 50}, OptimSettings(distributed=False), torch.bfloat16)
            actor.train(pairs, DPO, lr=0.0)
        for name, found in actor._weight_map.stream(lambda weight: weight.main_grad):
            assert torch.cosine_similarity(found.flatten(), model.get_parameter(name).grad.flatten(), dim=0) > 0.99


def test_bf16_gradients_point_as_transformers_do_with_both_kinds_of_products(models):
    on_ranks(1, check_bf16_gradients, models[0])


def test_small_updates_add_up_in_bf16_and_survive_a_checkpoint(models, tmp_path):
    on_ranks(2, check_master_weights, models[0], str(tmp_path))


def check_save_after_reset(world, path, folder, layout, distributed):
    optim, sizes = OptimSettings(distributed=distributed), []
    saved, loaded = (build(world, path, layout, optim, torch.bfloat16) for _ in range(2))
    for actor, count in ((saved, 3), (loaded, 1)):
        actor.train(make_pairs(count), DPO, lr=1e-3)
    for name in ("trained", "reset"):
        (folder / name).mkdir(exist_ok=True)
        saved.save(str(folder / name))
        sizes.append(sum(file.stat().st_size for file in (folder / name).glob("*.distcp")))
        saved.reset_optimizer()
    loaded.load(str(folder / "reset"))
    for actor in (saved, loaded):
        actor.train(make_pairs(2), DPO, lr=1e-3)
    assert_close(dict(loaded.weights()), dict(saved.weights()), atol=0, rtol=0)
    assert sizes[1] < 0.6 * sizes[0]


@pytest.mark.parametrize(("ranks", "layout", "distributed"), [(4, PP2, True), (1, {}, True), (1, {}, False)])
def test_a_reset_optimizer_is_saved_without_its_moments(tmp_path, ranks, layout, distributed):
    path = tiny.write_model(tmp_path / "model", vocab_size=301)  # so that the tied embedding's bucket is padded
    on_ranks(ranks, check_save_after_reset, path, tmp_path, layout, distributed)


class NanGradientLoss(LikelihoodLoss):
    """A loss of 0 whose gradient is NaN."""

    def __call__(self, example, logprobs, entropies):
        return {"loss": (0 * logprobs[0].sum()).abs().sqrt()}


def check_reset(world, path):
    used, fresh = (build(world, path, {}, OptimSettings()) for _ in range(2))
    used.train(make_pairs(3), DPO, lr=0.0)
    used.reset_optimizer()
    for actor in (used, fresh):
        actor.train(make_pairs(2), DPO, lr=1e-3)
    assert_close(dict(used.weights()), dict(fresh.weights()), atol=0, rtol=0)
    version = used.version
    for loss in (DPO, NanGradientLoss()):
        assert used.train([replace(make_pairs(1)[0], reference=(math.nan, 0.0))], loss, lr=1e-3) == {"skipped": 1.0}
    assert used.version == version
    for actor in (used, fresh):  # neither the weights nor Adam's moments have seen it
        actor.train(make_pairs(2), DPO, lr=1e-3)
    assert_close(dict(used.weights()), dict(fresh.weights()), atol=0, rtol=0)


def test_reset_optimizer_matches_new_optimizer_and_non_finite_step_is_skipped(models):
    on_ranks(2, check_reset, models[0])

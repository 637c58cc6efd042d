"""Each model family against transformers: in the actor, in the engine after a refit, and in its export."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch
from actors import DPO, PP2, TP2, arrays, build, make_pairs, oracle_loss, products_by_torch
from engines import make_requests, open_engine
from ranks import on_ranks
from runs import train
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig

from nemo_rlhf.actor.layout import layers_by_stage
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Sampling

EP4 = {"expert_model_parallel_size": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny.write_model(tmp_path_factory.mktemp(name), **config) for name, config in tiny.FAMILIES.items()}


def check_actor(world, path, layout, count=4):
    model, pairs = oracle.load(path), make_pairs(count)
    actor = build(world, path, layout | {"token_budget": 60}, OptimSettings(clip_grad=0, distributed=False))
    expected = [[oracle.logprobs(model, pair.prompt, reply) for reply in pair.completions] for pair in pairs]
    assert_close(actor.logprobs(pairs), expected, atol=5e-5, rtol=0)
    (loss := oracle_loss(model, pairs, "dpo")).backward()
    metrics, gradients = actor.train(pairs, DPO, lr=0.0), oracle.gradients(model)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-5)
    assert_close(dict(actor._weight_map.stream(lambda weight: weight.main_grad)), gradients, atol=1e-5, rtol=0)
    return actor


def check_families(world, models, folder):
    for name, path in models.items():
        actor, export = check_actor(world, path, TP2 | PP2), folder / name
        export.mkdir(exist_ok=True)
        world.write_on_main(lambda weights: Pretrained(path).export(weights, {2}, export), actor.weights())  # noqa: B023


def test_gradients_match_at_tp2_pp2_and_the_export_has_the_bits_that_were_loaded(models, tmp_path):
    on_ranks(4, check_families, models, tmp_path)
    for name, path in models.items():
        assert_close(*(load_file(f"{one}/model.safetensors") for one in (tmp_path / name, path)), atol=0, rtol=0)
        assert_close(*(oracle.next_probabilities(oracle.load(one), range(99)) for one in (tmp_path / name, path)))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_the_engine_matches_after_a_refit(world, models, tmp_path, name):
    trained, requests = tiny.write_model(tmp_path, seed=1, **tiny.FAMILIES[name]), make_requests()[:8]
    _, engine = open_engine(world, models[name], engine="native", token_budget=100)
    engine.refit(build(world, trained, {}, None).weights())
    model = oracle.load(trained)
    samples = engine.generate(requests, Sampling(max_new_tokens=12, top_p=1.0))  # the oracle does not truncate
    for request, sample in zip(requests, samples, strict=True):
        expected = oracle.logprobs(model, request.prompt, sample.tokens, 0.7).detach()
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


def check_split_experts(world, path, layout, save_to):
    check_actor(world, path, layout, count=1)  # one replica has nothing of its own to do
    check_actor(world, path, layout | {"recompute_activations": True})
    with products_by_torch():
        check_actor(world, path, layout)
    actor = build(world, path, layout, OptimSettings(clip_grad=0.05))
    actor.train(make_pairs(3), DPO, lr=1e-3)
    actor.save(save_to)
    actor.train(make_pairs(2), DPO, lr=1e-3)
    return arrays(actor.weights())


def resume(world, path, layout, load_from):
    actor = build(world, path, layout, OptimSettings(clip_grad=0.05))
    actor.load(load_from)
    actor.train(make_pairs(2), DPO, lr=1e-3)
    return arrays(actor.weights())


def test_split_experts_match_and_resume_in_another_layout(tmp_path):
    path, saved = tiny.write_model(tmp_path / "model", **tiny.EXPERTS), tmp_path / "saved"
    saved.mkdir()
    model = oracle.load(path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    for count in (3, 2):
        optimizer.zero_grad()
        oracle_loss(model, make_pairs(count), "dpo").backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    expected = arrays(oracle.stored((name, one.detach()) for name, one in model.named_parameters()).items())
    assert_close(on_ranks(4, check_split_experts, path, TP2 | EP4, str(saved))[-1], expected, atol=5e-5, rtol=0)
    assert_close(on_ranks(2, resume, path, PP2, str(saved))[-1], expected, atol=5e-5, rtol=0)


def test_a_critic_whose_experts_need_another_layout_is_refused(models, files, tmp_path):
    with pytest.raises(UserError, match="both or neither have experts"):
        settings = f"critic.path={models['qwen3_moe']} model.tensor_model_parallel_size=2"
        on_ranks(2, train, files, tmp_path, settings, "ppo")


def test_layers_that_do_not_divide_are_spread_with_the_head_counted():
    smol = AutoConfig.for_model(
        "llama", num_hidden_layers=30, hidden_size=576, intermediate_size=1536, num_attention_heads=9,
        num_key_value_heads=3, vocab_size=49152,
    )  # fmt: skip
    # The head has as many weights as 8 layers, and takes 0.6 of the tokens: 34.8 layers' work in all.
    assert layers_by_stage(smol, 2) == [17, 13] and layers_by_stage(smol, 4) == [8, 9, 9, 4]
    assert all(sum(split := layers_by_stage(smol, n)) == 30 and len(split) == n and min(split) for n in range(1, 31))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama3", {"model_type": "gemma2"}, "'gemma2' are not supported. Supported: llama, mistral"),
        ("llama3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"mlp_only_layers=\[0\]"),
        ("mistral", {"architectures": ["MistralForTokenClassification"]}, "MistralForTokenClassification"),
    ],
)
def test_what_would_be_computed_otherwise_is_refused_by_name(models, tmp_path, name, change, message):
    config = json.loads(Path(models[name], "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        Pretrained(str(tmp_path))


def test_a_layout_is_refused_with_those_that_would_do(models):
    settings = ActorSettings(path="", expert_model_parallel_size=3)
    for name, sizes in [("qwen3_moe", "1, 2"), ("qwen3", "1")]:
        with pytest.raises(UserError, match=rf"expert_model_parallel_size=3.*\[{sizes}\]"):
            settings.check_layout(Pretrained(models[name]).config, 6)
    with pytest.raises(UserError, match="exceeds the model's 2 layers"):
        replace(settings, pipeline_model_parallel_size=3).check_layout(Pretrained(models["qwen3"]).config, 3)

import math
import subprocess
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch
from engines import library_for, make_requests, open_engine, tokens_of
from paged import check_paged_attention
from runs import logged, train, weights
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.engines.native import graph_decoder
from nemo_rlhf.engines.native.engine import NativeEngine
from nemo_rlhf.engines.settings import EngineSettings
from nemo_rlhf.engines.sizing import engine_size
from nemo_rlhf.hardware import GIB, memory_in_use, release_cached_memory
from nemo_rlhf.objectives.losses import LikelihoodLoss
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.random_model import write_random_model
from nemo_rlhf.records import Example, Sampling, as_tokens
from nemo_rlhf.rewards.classifier import classify

EXAMPLES = [Example(request.prompt, (request.prompt[::-1][:150],)) for request in make_requests()]
FAMILIES = {"llama": {}} | {name: tiny.FAMILIES[name] for name in ("qwen2", "qwen3_moe")}
ENGINES = ["native", "trtllm", *["vllm"] * bool(find_spec("vllm"))]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU cannot rehearse it")


def build(world, path, dtype, **layout):
    optim = OptimSettings(clip_grad=0, weight_decay=0.1, distributed=layout.pop("distributed", True))
    return MegatronActor(Pretrained(str(path)), ActorSettings(path=str(path), **layout), optim, world, dtype)


def oracle_loss(model):
    return -torch.cat([oracle.logprobs(model, one.prompt, one.completions[0]) for one in EXAMPLES]).mean()


@pytest.mark.parametrize(
    ("family", "dtype", "recompute", "tolerance"),
    [
        ("llama", torch.float32, False, 2e-3),
        ("llama", torch.bfloat16, False, 0.1),
        ("llama", torch.bfloat16, True, 0.1),
        ("qwen2", torch.float32, False, 2e-3),
        ("qwen3_moe", torch.float32, False, 2e-3),
    ],
)
def test_the_loss_and_gradients_match_transformers(world, tmp_path, family, dtype, recompute, tolerance):
    model = oracle.load(path := write_random_model(tmp_path, **FAMILIES[family]))
    (expected := oracle_loss(model)).backward()
    actor = build(world, path, dtype, token_budget=700, recompute_activations=recompute, distributed=False)
    assert actor.train(EXAMPLES, LikelihoodLoss(), lr=0.0)["loss"] == pytest.approx(expected.item(), abs=tolerance)
    wanted = oracle.gradients(model)
    for name, gradient in actor._weight_map.stream(lambda weight: weight.main_grad):
        assert (gradient.cpu() - wanted[name]).norm() < tolerance * wanted[name].norm(), name


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_the_engine_matches_transformers(world, tmp_path, family, dtype, tolerance):
    source, requests = Pretrained(write_random_model(tmp_path, **FAMILIES[family])), make_requests()
    size = engine_size(EngineSettings(kv_cache_gib=0.1), source.config, dtype, None)
    engine = NativeEngine(source, Chat(source.tokenizer, [1]), size, world.device, dtype)
    engine.refit(source.weights())
    model, samples = (
        oracle.load(tmp_path),
        engine.generate(requests, Sampling(max_new_tokens=20, temperature=1, top_p=1)),
    )
    expected = [oracle.logprobs(model, r.prompt, s.tokens) for r, s in zip(requests, samples, strict=True)]
    found = np.concatenate([sample.logprobs for sample in samples])
    assert np.abs(found - torch.cat(expected).detach().numpy()).mean() < tolerance


def test_experts_give_the_same_bits_twice_and_train_in_bf16(world, tmp_path):
    many = tiny.EXPERTS | {"num_experts": 16, "num_experts_per_tok": 8}
    actor = build(world, write_random_model(tmp_path, **many), torch.bfloat16)
    assert_close(actor.logprobs(EXAMPLES), actor.logprobs(EXAMPLES), atol=0, rtol=0)
    first, second = (actor.train(EXAMPLES, LikelihoodLoss(), lr=1e-3)["loss"] for _ in range(2))
    assert first == pytest.approx(oracle_loss(oracle.load(tmp_path)).item(), abs=0.1) and second < first


@needs_gpu
def test_attention_holds_no_dense_mask(world, tmp_path):
    """For 32,768 tokens, one of single bytes would take 1 GiB."""
    actor = build(world, write_random_model(tmp_path, max_position_embeddings=2**15), torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actor.logprobs([Example(as_tokens(np.arange(2**15 - 8) % 250), (as_tokens(range(8)),))])
    assert torch.cuda.max_memory_allocated() - before < 0.5 * GIB


def test_a_reward_model_on_a_tree_matches_itself_on_each_text(world, files):
    model = AutoModelForSequenceClassification.from_pretrained(files / "model", num_labels=1)
    texts = [example.prompt for example in EXAMPLES]
    expected = [model(torch.tensor(text)[None].long()).logits.item() for text in texts]
    assert classify(model.to(world.device), texts) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("distributed", [True, False])
def test_the_optimizer_matches_torchs_across_offloading_and_a_checkpoint(world, files, tmp_path, distributed):
    model = oracle.load(files / "model")
    groups = [
        {"params": [one for one in model.parameters() if one.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer, initial = torch.optim.AdamW(groups, lr=1e-3), weights(files)
    for step in range(4):
        optimizer.zero_grad()
        oracle_loss(model).backward()
        optimizer.step()
        if step % 2 == 0:
            actor = build(world, files / "model", torch.float32, distributed=distributed)
        if step == 2:
            actor.load(str(tmp_path))
        for part in (actor.movable_optimizer, actor.movable_weights):
            part.offload()
        for part in (actor.movable_optimizer, actor.movable_weights):
            part.restore()
        actor.train(EXAMPLES, LikelihoodLoss(), lr=1e-3)
        if step == 1:
            actor.save(str(tmp_path))
    fused = next((name for name in ("transformer_engine", "apex") if find_spec(name)), "torch")
    assert actor.optimizer_name.startswith(fused)
    for name, weight in actor.weights():
        wanted = model.get_parameter(name).detach()
        assert (weight.cpu() - wanted).norm() < 0.02 * (wanted - initial[name]).norm(), name


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_the_decoding_kernel(dtype, tolerance):
    check_paged_attention("cuda", dtype, tolerance)


@needs_gpu
def test_graphs_replay_what_the_kernels_do_one_by_one(world, files, monkeypatch):
    def samples():
        session, engine = open_engine(world, files / "model", engine="native", kv_cache_gib=0.1)
        engine.refit(session.source.weights())
        return engine.generate(make_requests() * 9, Sampling(max_new_tokens=200, temperature=2, top_p=1))

    replayed = samples()
    monkeypatch.setattr(graph_decoder._Recorder, "__call__", lambda _, step: step)
    assert tokens_of(replayed) == tokens_of(samples()) and len({len(one.tokens) for one in replayed}) > 3


@needs_gpu
@pytest.mark.parametrize("name", ENGINES)
def test_memory_returns_over_three_cycles(world, tmp_path, name):
    def gib():
        release_cached_memory(world.device)
        return memory_in_use(world.device) / GIB

    path = write_random_model(tmp_path, hidden_size=1024, num_attention_heads=16, intermediate_size=8192)
    actor, asleep = build(world, path, torch.bfloat16), []
    state = 16 * sum(shape.numel() for shape in Pretrained(path).shapes.values()) / GIB
    with library_for(name), closing(open_engine(world, path, engine=name, kv_cache_gib=2)[1]) as engine:
        for _ in range(3):
            actor.train(EXAMPLES, LikelihoodLoss(), lr=1e-4)
            training = gib()
            actor.movable_optimizer.offload()
            assert training - gib() > 0.9 * state
            engine.refit(actor.weights())
            engine.generate(make_requests(), Sampling(max_new_tokens=4))
            awake = gib()
            engine.unload()
            asleep.append(gib())
            assert awake - asleep[-1] > 1.8
            actor.movable_optimizer.restore()
    assert asleep[2] - asleep[0] < 0.1, asleep


@pytest.mark.parametrize(("name", "lora_rank"), [*((name, 0) for name in ENGINES), ("native", 32)])
def test_self_rewarding_trains_and_resumes_with_everything_offloaded(world, files, tmp_path, name, lora_rank):
    settings = f"trainer.precision=bf16 generation.engine={name} generation.kv_cache_gib=0.5 generation.offload=all"
    settings += f" model.lora_rank={lora_rank}"
    with library_for(name):
        train(world, files, tmp_path, f"{settings} trainer.max_steps=2")
        train(world, files, tmp_path, settings)
    losses = dict(logged(tmp_path, "train/loss"))
    assert list(losses) == [1, 2, 3, 4, 5, 6] and [losses[1], losses[4]] == pytest.approx([math.log(2)] * 2, abs=0.02)
    with pytest.raises(AssertionError):
        assert_close(weights(tmp_path), weights(files), atol=2e-3, rtol=0, check_dtype=False)


@pytest.mark.parametrize(("method", "more"), [("grpo", "algorithm.beta=0.01"), ("ppo", "")])
def test_an_online_method_starts_on_policy_and_moves_the_weights(world, files, tmp_path, method, more):
    train(world, files, tmp_path, f"trainer.precision=bf16 generation.kv_cache_gib=0.5 {more}", method)
    assert all(gap < 0.1 for _, gap in logged(tmp_path, "refit/logprob_gap"))
    norms = [norm for _, norm in logged(tmp_path, "train/grad_norm")]
    assert len(norms) == 3 and all(map(math.isfinite, norms)) and max(norms) > 0


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
def test_nccl_at_tp2_pp2():
    subprocess.run(["bash", Path(__file__).parents[1] / "functional/test_self_rewarding.sh"], check=True)

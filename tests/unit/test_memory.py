"""Who holds device memory when, and the estimate of how much."""

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from engines import stand_in
from ranks import on_ranks
from runs import assert_same_run, logged, train
from transformers import LlamaConfig

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.offload import Offloaded
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.child import Child
from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.footprint import Device, Job, check_engine_fits, footprint, plan_memory
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.engines.settings import EngineSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import GIB
from nemo_rlhf.objectives.losses import LikelihoodLoss
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.random_model import write_random_model
from nemo_rlhf.records import Example, as_tokens

H100 = Device(True, 79.2 * GIB, torch.bfloat16)
CONF = Path(__file__).parents[2] / "examples/conf"
# The actor reads, saves and goes back to a checkpoint between the engine's turns.
BUSY = """
    data.validation={files}/sft.jsonl trainer.val_check_interval=2 trainer.select_by=val/score trainer.save_interval=2
    trainer.limit_val_batches=1 data.prompts_per_iteration=3 trainer.max_epochs=3 generation.num_responses=2
    generation.max_new_tokens=3
"""
CACHE = 2**19


def bytes_of(tensors):
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


def held_by(actor):
    """Found by walking over Megatron's objects, so that what the product's own lists forget counts too."""
    tensors, seen, todo = [], set(), [actor._model, actor._optimizer]
    while todo:
        if id(one := todo.pop()) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, torch.Tensor):
            tensors.append(one)
        elif isinstance(one, dict):
            todo += [*one, *one.values()]
        elif isinstance(one, list | tuple):
            todo += one
        elif type(one).__module__.startswith(("megatron", "nemo_rlhf.actor", "torch.optim")):
            todo += getattr(one, "__dict__", {}).values()
    return bytes_of(one for one in tensors if one.numel() > 16)


def peaks(world, files, folder, settings):
    """The most that the actor and the engine held together, looked at whenever either has taken memory."""
    actors, totals = [], []

    def looking(method):
        def look(*arguments):
            result = method(*arguments)
            engine = sum(json.loads(path.read_text()) for path in folder.glob("*.bytes"))
            totals.append((held_by(actors[0]), engine))
            return result

        return look

    def remember(actor, *arguments, build=MegatronActor.__init__, **options):
        actors.append(actor)
        build(actor, *arguments, **options)

    whole_stream = looking(lambda *arguments, stream=Child.stream: list(stream(*arguments)))
    with (
        stand_in(folder),
        mock.patch.object(MegatronActor, "__init__", remember),
        mock.patch.object(MegatronActor, "train", looking(MegatronActor.train)),
        mock.patch.object(Offloaded, "restore", looking(Offloaded.restore)),
        mock.patch.object(Child, "stream", whole_stream),
    ):
        train(
            world, files, folder / "run", f"generation.engine=trtllm generation.kv_cache_gib={CACHE / GIB} {settings}"
        )
    return max(map(sum, totals)), min(engine for _, engine in totals[3:])


def test_the_engine_and_the_optimizer_never_pass_the_budget_together(files, tmp_path):
    weights = 4 * sum(shape.numel() for shape in Pretrained(str(files / "model")).shapes.values())
    actor, engine, found = 4 * weights, weights + CACHE, {}
    for setting in ("offload=all", "offload=optimizer", "resident=true"):
        (folder := tmp_path / setting.partition("=")[2]).mkdir()
        [found[setting]] = on_ranks(1, peaks, files, folder, f"{BUSY} generation.{setting}")
    assert actor < engine
    assert found["offload=all"] == (engine, 0)
    assert found["offload=optimizer"] == pytest.approx((engine + weights, 0), abs=1024)  # Megatron pads its buffers
    assert found["resident=true"] == pytest.approx((engine + actor, engine), abs=2048)
    for name in ("refit", "rollout", "training", "saving"):
        assert logged(tmp_path / "all/run", f"memory/{name}_gib") and logged(
            tmp_path / "all/run", f"memory/{name}_seconds"
        )


def with_and_without_offloading(world, files, folder, settings):
    for offload in ("none", "all"):
        train(world, files, folder / offload, f"{BUSY} {settings} generation.offload={offload}")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, "trainer.precision=bf16"), (1, "optim.distributed=false trainer.precision=bf16"), (1, "")],
)
def test_offloading_changes_no_bit(files, tmp_path, ranks, settings):
    on_ranks(ranks, with_and_without_offloading, files, tmp_path, settings)
    assert_same_run(tmp_path / "none", tmp_path / "all")


def measure(world, path, layout, dtype):
    source, settings = Pretrained(path), ActorSettings(path=path, token_budget=512, **layout)
    actor = MegatronActor(source, settings, OptimSettings(), world, dtype)
    saved = []
    example = Example(as_tokens([5]), (as_tokens(n % 250 for n in range(512)),))
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        actor.train([example], LikelihoodLoss(), lr=0.0)
    activations = bytes_of([*saved, *actor._model.parameters()]) - bytes_of(actor._model.parameters())
    need = footprint(source, Job(settings, True, None, world.size), Device(False, GIB, dtype))
    held = held_by(actor)
    actor.movable_optimizer.offload()
    weights = held_by(actor)
    actor.movable_weights.offload()
    assert held_by(actor) == 0
    return need, weights, held - weights, activations


@pytest.mark.parametrize(
    ("layout", "dtype"), [({}, torch.bfloat16), ({"tensor_model_parallel_size": 2}, torch.float32)], ids=["dp2", "tp2"]
)
def test_the_estimate_is_near_what_a_rank_holds(tmp_path, layout, dtype):
    path = write_random_model(tmp_path, intermediate_size=896, num_hidden_layers=4)
    need, weights, optimizer, activations = on_ranks(2, measure, path, layout, dtype)[0]
    assert (need.weights, need.optimizer) == pytest.approx((weights, optimizer), rel=0.02)
    assert 0.8 * activations < need.activations < 1.1 * activations


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    """The published shapes, without weights."""
    sources = {}
    for name, (width, inner, layers, heads) in {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}.items():
        folder = tmp_path_factory.mktemp(name)
        LlamaConfig(
            vocab_size=128256,
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
        ).save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
        sources[name] = Pretrained(str(folder))
    return sources


def job(ranks, settings="", recipe=None, method="self_rewarding"):
    overrides = ["model.path=m", "data.train=t", "data.seed=s", *settings.split()]
    config = load_config(METHODS[method], overrides, recipe and CONF / f"{recipe}.yaml")
    return Job(config.model, config.optim.distributed, config.generation, ranks)


@pytest.mark.parametrize("method", ["self_rewarding", "meta_rewarding"])
@pytest.mark.parametrize(("size", "ranks"), [("8b", 8), ("70b", 32)])
def test_the_recipes_fit_their_gpus(llama3, method, size, ranks):
    recipe = job(ranks, recipe=f"{method}_{size}", method=method)
    recipe.model.check_layout(llama3[size].config, ranks)
    assert recipe.generation.engine == "trtllm" and plan_memory(llama3[size], recipe, H100) == "optimizer"


def test_the_least_offloading_that_fits_is_chosen(llama3):
    """8.03 billion weights at TP2 on 8 ranks: 7.5 GiB, 26.2 of optimizer, and 15 in the engine. 71.3 are usable."""
    split = "model.tensor_model_parallel_size=2 generation.kv_cache_gib="
    need = footprint(llama3["8b"], job(8, split + "20"), H100)
    assert [size / GIB for size in (need.weights, need.optimizer, need.engine)] == pytest.approx(
        [7.48, 26.18, 14.96], abs=0.01
    )
    chosen = [plan_memory(llama3["8b"], job(8, f"{split}{cache}"), H100) for cache in (22, 23, 48, 49, 56)]
    assert chosen == ["none", "optimizer", "optimizer", "all", "all"]


@pytest.mark.parametrize(
    ("size", "ranks", "settings"),
    [
        ("8b", 1, "generation.engine=native"),
        ("8b", 8, "generation.engine=trtllm generation.resident=true"),
        ("70b", 8, "generation.engine=native"),
        ("70b", 64, "generation.engine=vllm optim.distributed=false"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_layout_that_does(llama3, size, ranks, settings):
    with pytest.raises(UserError, match=r"needs about \d+") as refusal:
        plan_memory(llama3[size], job(ranks, settings), H100)
    more, advice = re.search(r"This would fit: (?:(\d+) ranks,?)?(.*)\. trainer", str(refusal.value)).groups()
    advised = job(int(more or ranks), f"{settings} {advice}")
    advised.model.check_layout(llama3[size].config, advised.ranks)
    assert plan_memory(llama3[size], advised, H100)


def test_a_model_too_large_for_a_laptop_or_for_one_gpu_is_refused(llama3, files, tmp_path):
    with pytest.raises(UserError, match="No layout would fit"):
        plan_memory(llama3["8b"], job(1, "generation.engine=native"), Device(False, 16 * GIB, torch.float32))
    settings = EngineSettings(engine="native")
    with pytest.raises(UserError, match=r"generation\.engine=trtllm generation\.tensor_parallel_size=4"):
        check_engine_fits(llama3["70b"], settings, H100)
    check_engine_fits(llama3["70b"], replace(settings, engine="trtllm", tensor_parallel_size=4), H100)
    with pytest.raises(UserError, match="recompute_activations=true"):
        on_ranks(1, train, files, tmp_path / "run", "trainer.device_memory_gib=0.004")
    assert not (tmp_path / "run").exists()

"""The memory that a job needs on each rank, counted before anything is loaded."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

import torch

from nemo_rlhf.actor.layout import expert_parallel_sizes, layer_width, layers_by_stage, tensor_parallel_sizes
from nemo_rlhf.actor.settings import HEAD_ROWS, ActorSettings
from nemo_rlhf.engines.settings import EngineSettings, Offload, RolloutSettings
from nemo_rlhf.engines.sizing import EngineSize, engine_size
from nemo_rlhf.errors import UserError
from nemo_rlhf.families import family_of
from nemo_rlhf.hardware import GIB
from nemo_rlhf.pretrained import Pretrained

log = logging.getLogger(__name__)

GPU_OVERHEAD = 0.1  # the share for CUDA contexts, NCCL, refit buckets and an engine's activations and graphs
GPUS_IN_A_NODE, MOST_RANKS = 8, 1024
OVERRULE = "trainer.device_memory_gib overrules the size that is assumed."


@dataclass(frozen=True)
class Device:
    is_gpu: bool
    total_bytes: float
    dtype: torch.dtype

    @property
    def usable_bytes(self) -> float:
        return self.total_bytes * (1 - GPU_OVERHEAD * self.is_gpu)

    def engine_size(self, settings: EngineSettings, config: Any) -> EngineSize:
        return engine_size(settings, config, self.dtype, self.total_bytes if self.is_gpu else None)


@dataclass(frozen=True)
class Job:
    model: ActorSettings
    shards_optimizer: bool
    generation: RolloutSettings | None
    ranks: int
    has_reference: bool = False
    has_critic: bool = False
    has_guests: bool = False
    """Reward models or other judges, whose sizes are not counted. The optimizer makes room for them."""

    @property
    def engine_stays(self) -> bool:
        return bool(self.generation and self.generation.resident)


@dataclass(frozen=True)
class Footprint:
    """Bytes on the fullest rank. `optimizer` includes the gradients, and `activations` are of a full micro-batch."""

    weights: float
    optimizer: float
    activations: float
    engine: float = 0
    cache: float = 0

    def peak(self, offload: Offload, engine_stays: bool) -> float:
        training = self.weights + self.optimizer + self.activations + engine_stays * (self.engine + self.cache)
        staying = {"none": self.weights + self.optimizer, "optimizer": self.weights, "all": 0}[offload]
        return max(training, self.engine + self.weights, self.engine + self.cache + staying)

    def __str__(self) -> str:
        return ", ".join(f"{name} {size / GIB:.3g}" for name, size in vars(self).items() if size)


def footprint(source: Pretrained, job: Job, device: Device) -> Footprint:
    config, size = source.config, device.dtype.itemsize
    tp, pp = job.model.tensor_model_parallel_size, job.model.pipeline_model_parallel_size
    ep, replicas = job.model.expert_ranks(config), job.ranks // (tp * pp)
    share = max(layers_by_stage(config, pp)) / config.num_hidden_layers / tp
    layers = share * sum(shape.numel() for name, shape in source.shapes.items() if ".layers." in name)
    experts = share * sum(shape.numel() for name, shape in source.shapes.items() if ".experts." in name)
    tables = (2 if pp == 1 and not config.tie_word_embeddings else 1) * config.vocab_size * config.hidden_size / tp
    parameters = layers + tables - experts * (1 - tp / ep)
    trained, sharded = parameters, (layers + tables) / replicas
    if job.model.lora_rank:
        targets = tuple(f"{name}.weight" for name in job.model.lora_targets_of(config))
        sides = sum(sum(shape) for name, shape in source.shapes.items() if name.endswith(targets))
        sharded = (trained := job.model.lora_rank * sides * share * tp) / replicas
    # In fp32: the gradient, two moments, and a master copy of bf16 weights.
    optimizer = 4 * trained + (12 if size < 4 else 8) * (sharded if job.shards_optimizer else trained)
    learners = 1 + job.has_critic  # a critic is taken to be of the policy's size
    weights, optimizer = (learners + job.has_reference) * parameters * size, learners * optimizer
    actor = Footprint(weights, optimizer, _activations(config, job.model, device))
    return replace(actor, **_engine(source, job.generation, device)) if job.generation else actor


def plan_memory(source: Pretrained, job: Job, device: Device) -> Offload:
    """The least offloading with which the job fits."""
    need = footprint(source, job, device)
    if offload := _offload_that_fits(source, job, device):
        level = logging.INFO if device.is_gpu else logging.DEBUG
        log.log(level, "Estimated GiB on each rank: %s. Offloaded for rollouts: %s.", need, offload)
        return offload
    peak = need.peak(_offloads(job, device)[-1], job.engine_stays)
    fitting = (one for one in _other_jobs(source, job, device) if _offload_that_fits(source, one, device))
    advice = f"This would fit: {_changes(job, other)}." if (other := next(fitting, None)) else "No layout would fit."
    raise UserError(
        f"The run needs about {peak / GIB:.3g} GiB on each rank, which has {device.usable_bytes / GIB:.3g} to use "
        f"({need}).\n{advice} {OVERRULE}"
    )


def bytes_to_resume(source: Pretrained, job: Job, device: Device) -> float:
    """On a rank's host. Megatron reads the fp32 weights and moments of all replicas, and then keeps its own share."""
    alone = replace(job, has_reference=False, has_critic=False, shards_optimizer=False)
    held = 16 if device.dtype.itemsize < 4 else 12
    return 12 * footprint(source, alone, device).optimizer / held * job.shards_optimizer


def check_engine_fits(source: Pretrained, settings: EngineSettings, device: Device) -> None:
    def need(settings: EngineSettings) -> float:
        return sum(_engine(source, settings, device).values())

    if need(settings) > device.usable_bytes:
        splits = (one for one in _engine_splits(source, settings, device) if need(one) <= device.usable_bytes)
        advice = "Take a smaller model or generation.kv_cache_gib."
        if split := next(splits, None):
            size = split.tensor_parallel_size
            settings_to_use = f"generation.engine={split.engine} generation.tensor_parallel_size={size}"
            advice = f"This would fit: {size} ranks, {settings_to_use}."
        raise UserError(
            f"{source.path} and its KV cache need about {need(settings) / GIB:.3g} GiB on each rank, which has "
            f"{device.usable_bytes / GIB:.3g} to use.\n{advice} {OVERRULE}"
        )


def _activations(config: Any, model: ActorSettings, device: Device) -> float:
    """What autograd keeps. A pipeline's first stage holds as many micro-batches as there are stages."""
    kind = "cuda" if device.is_gpu else "cpu"
    tokens, tp = model.budget_on(kind), model.tensor_model_parallel_size
    stream = config.hidden_size / (tp if model.sequence_parallel else 1)
    normed = stream if device.is_gpu else config.hidden_size  # a CPU keeps a product's inputs gathered
    layer = 2 * (stream + normed) + layer_width(config) / tp
    if (family := family_of(config)).experts:  # each keeps its own copy of its tokens
        layer += config.num_experts_per_tok * config.hidden_size / tp
    layer += family.qk_norm * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim / tp
    if model.recompute_activations:
        numbers, rows = config.num_hidden_layers * stream + layer, min(tokens, HEAD_ROWS[kind])
    else:
        numbers, rows = config.num_hidden_layers * layer, tokens
    size = device.dtype.itemsize
    for_each_logit = 4 * rows if device.is_gpu else size * (rows + config.hidden_size)  # a CPU packs the head anew
    return tokens * numbers * size + for_each_logit * config.vocab_size / tp


def _engine(source: Pretrained, settings: EngineSettings, device: Device) -> dict[str, float]:
    config = source.config
    packed_head = config.vocab_size * config.hidden_size if config.tie_word_embeddings and not device.is_gpu else 0
    weights = (sum(shape.numel() for shape in source.shapes.values()) + packed_head) * device.dtype.itemsize
    # On a CPU, the cache takes memory only as far as it is filled.
    cache = device.engine_size(settings, config).cache_bytes * device.is_gpu
    return {"engine": weights / settings.tensor_parallel_size, "cache": cache}


def _offloads(job: Job, device: Device) -> tuple[Offload, ...]:
    if job.generation and job.generation.offload != "auto":
        return (job.generation.offload,)
    return (
        get_args(Offload)[job.has_guests :] if job.generation and device.is_gpu and not job.engine_stays else ("none",)
    )


def _offload_that_fits(source: Pretrained, job: Job, device: Device) -> Offload | None:
    need = footprint(source, job, device)
    fitting = (one for one in _offloads(job, device) if need.peak(one, job.engine_stays) <= device.usable_bytes)
    return next(fitting, None)


def _other_jobs(source: Pretrained, job: Job, device: Device) -> Iterator[Job]:
    """The nearest first. On a CPU, more ranks would share the same memory."""
    config, generations = source.config, [job.generation]
    if job.generation:
        generations += _engine_splits(source, replace(job.generation, resident=False, offload="auto"), device)
    depths = range(1, config.num_hidden_layers + 1)
    layouts = sorted(product(_node_splits(config), depths), key=lambda layout: (layout[0] * layout[1], layout[1]))
    ranks = job.ranks
    while ranks <= (MOST_RANKS if device.is_gpu else job.ranks):
        for generation, recompute in product(generations, (job.model.recompute_activations, True)):
            for tp, pp in layouts:
                if ranks % (tp * pp) == ranks % (generation.tensor_parallel_size if generation else 1) == 0:
                    layout: dict[str, Any] = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
                    widest = expert_parallel_sizes(config, tp, ranks // pp)[-1]
                    layout["expert_model_parallel_size"] = widest if widest > tp else None
                    split = job.model.sequence_parallel and tp > 1
                    model = replace(job.model, **layout, recompute_activations=recompute, sequence_parallel=split)
                    yield replace(job, model=model, shards_optimizer=True, generation=generation, ranks=ranks)
        ranks = 1 << ranks.bit_length()


def _engine_splits(source: Pretrained, settings: Any, device: Device) -> list[Any]:
    external = "trtllm" if settings.engine == "native" else settings.engine
    sizes = _node_splits(source.config) if device.is_gpu else [settings.tensor_parallel_size]
    return [
        replace(settings, tensor_parallel_size=size, engine=external if size > 1 else settings.engine) for size in sizes
    ]


def _node_splits(config: Any) -> list[int]:
    return [size for size in tensor_parallel_sizes(config) if size <= GPUS_IN_A_NODE]


def _changes(job: Job, other: Job) -> str:
    def settings(job: Job) -> dict[str, Any]:
        groups = {"model": job.model, "generation": job.generation}
        named = {f"{group}.{key}": value for group, one in groups.items() if one for key, value in vars(one).items()}
        return named | {"optim.distributed": job.shards_optimizer}

    before = settings(job)
    changed = [
        f"{key}={json.dumps(value)}".replace('"', "") for key, value in settings(other).items() if value != before[key]
    ]
    return " ".join([f"{other.ranks} ranks" + "," * bool(changed)] * (other.ranks != job.ranks) + changed)

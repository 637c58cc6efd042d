"""Which engine a command uses, and how it is built."""

import logging
from dataclasses import replace
from importlib.metadata import packages_distributions, version
from typing import Any

import torch

from nemo_rlhf.actor.layout import tensor_parallel_sizes
from nemo_rlhf.cli.footprint import Device
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.engines.catalogue import LIBRARIES, choose_automatically, require_compatible, require_installed
from nemo_rlhf.engines.external.backend import Launch
from nemo_rlhf.engines.external.engine import ExternalEngine
from nemo_rlhf.engines.native.engine import NativeEngine
from nemo_rlhf.engines.replicas import Replicas
from nemo_rlhf.engines.settings import EngineSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.protocols import Engine
from nemo_rlhf.world import World

log = logging.getLogger(__name__)

SPARE_TOKENS = 256  # an external engine's cache comes in blocks, and keeps one or two for itself

_automatic_choices: dict[tuple[str, bool, torch.dtype], str] = {}


def choose_engine[Settings: EngineSettings](
    settings: Settings, source: Pretrained, device: Device, world: World
) -> Settings:
    """The same settings, checked, with an engine's name in the place of `auto`."""
    name: Any = settings.engine
    if name == "auto":
        name = world.once(lambda: _resolve_auto(source, device))
    world.gather(lambda: require_installed(name))
    require_compatible(name, source.config)
    if name == "trtllm" and device.is_gpu and device.dtype != torch.bfloat16:
        raise UserError("generation.engine=trtllm needs trainer.precision=bf16.")
    if (split := settings.tensor_parallel_size) > 1 and name == "native":
        raise UserError(
            "generation.tensor_parallel_size needs trtllm or vllm. The native engine is whole on each rank."
        )
    if split not in (allowed := [size for size in tensor_parallel_sizes(source.config) if world.size % size == 0]):
        raise UserError(
            f"generation.tensor_parallel_size={split} must divide the model's heads and the job's {world.size} ranks. "
            f"These do: {allowed}."
        )
    return replace(settings, engine=name)


def build_engine(
    chosen: EngineSettings, source: Pretrained, chat: Chat, max_length: int, device: Device, world: World, sleeps: bool
) -> Engine:
    size = device.engine_size(chosen, source.config)
    if chosen.engine == "native":
        return Replicas(NativeEngine(source, chat, size, world.device, device.dtype), world, chat.stop_texts)
    if size.cache_tokens <= 2 * SPARE_TOKENS:
        raise UserError(f"generation.kv_cache_gib={chosen.kv_cache_gib} holds only {size.cache_tokens} tokens.")
    launch = Launch(
        config=source.config_file(),
        dtype=str(device.dtype).removeprefix("torch."),
        on_gpu=device.is_gpu,
        tensor_parallel_size=chosen.tensor_parallel_size,
        max_length=min(max_length, size.cache_tokens - SPARE_TOKENS),
        max_samples=size.max_samples,
        token_budget=size.token_budget,
        cache_bytes=size.cache_bytes,
        cache_tokens=size.cache_tokens,
        stop_ids=sorted(chat.stop_ids),
        sleeps=sleeps,
    )
    local = ExternalEngine(LIBRARIES[chosen.engine], launch, chosen.engine_timeout, source, chat, world)
    return Replicas(local, world, chat.stop_texts, chosen.tensor_parallel_size, share_prompts=False)


def engine_version(name: str) -> str:
    distributions = packages_distributions().get(LIBRARIES[name].modules[0], []) if name in LIBRARIES else []
    return " ".join([name, *map(version, distributions[:1])])


def _resolve_auto(source: Pretrained, device: Device) -> str:
    """Choose and log once per model and device, because probing an engine imports it in a subprocess."""
    key = (source.config.to_json_string(), device.is_gpu, device.dtype)
    if key not in _automatic_choices:
        name, reason = choose_automatically(source.config, device.is_gpu, device.dtype == torch.bfloat16)
        log.info("The engine is %s: %s.", name, reason)
        _automatic_choices[key] = name
    return _automatic_choices[key]

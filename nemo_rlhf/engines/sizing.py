"""How large an engine is on this device."""

from dataclasses import dataclass
from typing import Any

import torch

from nemo_rlhf.data.settings import TOKEN_BUDGET
from nemo_rlhf.engines.settings import EngineSettings
from nemo_rlhf.hardware import GIB

MAX_SAMPLES = 1024  # under way in a replica; more add logits and graphs, and no speed


@dataclass(frozen=True)
class EngineSize:
    """The cache's bytes and a token's are those on one rank."""

    token_budget: int
    cache_bytes: int
    token_bytes: int

    @property
    def max_samples(self) -> int:
        return min(self.token_budget, MAX_SAMPLES)

    @property
    def cache_tokens(self) -> int:
        return self.cache_bytes // self.token_bytes


def engine_size(settings: EngineSettings, config: Any, dtype: torch.dtype, gpu_bytes: float | None) -> EngineSize:
    """Never taken from free memory, which would let other programs change a run's rounding."""
    default = gpu_bytes / 4 if gpu_bytes else 4 * GIB
    key_heads = max(1, config.num_key_value_heads // settings.tensor_parallel_size)
    return EngineSize(
        token_budget=settings.token_budget or TOKEN_BUDGET["cuda" if gpu_bytes else "cpu"],
        cache_bytes=int(settings.kv_cache_gib * GIB if settings.kv_cache_gib else default),
        token_bytes=2 * config.num_hidden_layers * key_heads * config.head_dim * dtype.itemsize,
    )

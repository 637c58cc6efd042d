from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Sampling

Offload = Literal["none", "optimizer", "all"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    engine: Literal["auto", "native", "trtllm", "vllm"] = "auto"
    """The rollout engine. On a GPU in bf16, `auto` picks the first usable of `trtllm`, `vllm` and `native`."""
    tensor_parallel_size: PositiveInt = 1
    """Ranks whose devices hold one replica of an external engine. It is independent of the actor's layout."""
    engine_timeout: PositiveFloat = 1800
    """Seconds in which an external engine must start, answer a call, or finish its next sample."""
    prompts_per_chunk: PositiveInt | None = None
    """Prompts that are finished and written to disk together. Default: 16 for each CPU rank, 256 for each GPU."""
    token_budget: PositiveInt | None = None
    """The most tokens in one pass of the engine. Default: 1024 on a CPU, 8192 on a GPU."""
    kv_cache_gib: PositiveFloat | None = None
    """Memory for each rank's KV cache. Default: 4 on a CPU, a quarter of a GPU's."""


@dataclass(frozen=True, kw_only=True)
class ReplySettings(EngineSettings, Sampling):
    pass


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(ReplySettings):
    num_responses: PositiveInt = 4
    """Replies for each prompt."""


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(GenerationSettings):
    offload: Literal["auto"] | Offload = "auto"
    """What waits on the host while the engine works: `none`, the `optimizer` with the gradients, or `all`."""
    resident: bool = False
    """Leave the engine on the device during training. Both must fit at once."""

    def __post_init__(self) -> None:
        if self.resident and self.offload not in ("auto", "none"):
            raise UserError("With generation.resident, all fits on the device at once, so generation.offload is none.")

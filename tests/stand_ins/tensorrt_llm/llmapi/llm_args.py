from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, PositiveInt


class ExecutorMemoryType(StrEnum):
    SAMPLER = "sampler"
    INIT_KV_CACHE = "_no_capture_init_kv_cache"
    MODEL_EXTRA = "model_extra"
    EXTRA_RESOURCES = "executor_extra"
    KV_CACHE = "kv_cache"
    MODEL_ENGINE_MAIN = "model"
    MODEL_WEIGHTS_MAIN = "model_weights"


class Strict(BaseModel, extra="forbid"):
    pass


class KvCacheConfig(Strict):
    enable_block_reuse: bool = True
    max_tokens: PositiveInt | None = None
    free_gpu_memory_fraction: float = 0.9
    use_kv_cache_manager_v2: bool = True


class CapacitySchedulerPolicy(StrEnum):
    MAX_UTILIZATION = "MAX_UTILIZATION"
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"


class SchedulerConfig(Strict):
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT


class CudaGraphConfig(Strict):
    enable_padding: bool = False
    max_batch_size: int = 0


class SleepConfig(Strict):
    restore_modes: dict[ExecutorMemoryType, Literal["NONE", "MEMSET", "CPU", "PINNED"]] = {"kv_cache": "NONE"}


class TorchLlmArgs(Strict):
    model: str
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"  # accepted, and config.json decides
    load_format: Literal["auto", "dummy"] = "auto"
    skip_tokenizer_init: bool = False
    tensor_parallel_size: PositiveInt = 1
    allreduce_strategy: Literal["AUTO", "NCCL"] = "AUTO"
    ray_worker_extension_cls: str = "tensorrt_llm.llmapi.rlhf_utils.WorkerExtension"
    max_batch_size: PositiveInt = 2048
    max_num_tokens: PositiveInt = 8192
    max_seq_len: PositiveInt | None = None
    max_input_len: PositiveInt = 1024
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    cuda_graph_config: CudaGraphConfig | None = None
    sleep_config: SleepConfig | None = None

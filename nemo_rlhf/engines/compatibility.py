"""Model configurations that an external engine cannot run or refit faithfully.

Each function takes a transformers config and returns the reason, or None if the engine supports it.
"""

from typing import Any

from nemo_rlhf.families import family_of


def find_trtllm_incompatibility(config: Any) -> str | None:
    if config.model_type == "mistral":
        return "it cannot refit model_type=mistral, whose loader does not accept weights in buckets"
    # A window that covers the whole context is full attention.
    windows = [window for window in family_of(config).windows(config) if window]
    if windows and min(windows) < config.max_position_embeddings:
        return f"it ignores sliding_window={min(windows)} for model_type={config.model_type}"
    if config.model_type == "qwen3_moe" and not config.norm_topk_prob:
        return "it always renormalizes the router's weights, and the model has norm_topk_prob=false"
    rope_type = config.rope_parameters["rope_type"]
    if config.model_type.startswith("qwen") and rope_type not in ("default", "yarn"):
        return f"it rejects rope_type={rope_type} for model_type={config.model_type}"
    return None


def find_vllm_incompatibility(config: Any) -> str | None:
    if len(set(family_of(config).windows(config))) > 1:
        return f"it does not support layer_types that mix sliding and full attention for model_type={config.model_type}"
    return None

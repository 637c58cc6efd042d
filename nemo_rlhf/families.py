"""The architectures that the actor and the native engine compute, each by how it differs from Llama."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rlhf.errors import UserError

Window = int | None
"""How many of the latest tokens one attends to, itself included. None is all."""


def _no_windows(config: Any) -> list[Window]:
    return [None] * config.num_hidden_layers


def _window_in_all_layers(config: Any) -> list[Window]:
    return [config.sliding_window] * config.num_hidden_layers


def _window_by_layer(config: Any) -> list[Window]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


@dataclass(frozen=True)
class Family:
    name: str
    """As transformers' classes begin."""
    windows: Callable[[Any], list[Window]] = _no_windows
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", _window_in_all_layers),
    "qwen2": Family("Qwen2", _window_by_layer, qkv_bias=True),
    "qwen3": Family("Qwen3", _window_by_layer, qk_norm=True),
    "qwen3_moe": Family("Qwen3Moe", _window_in_all_layers, qk_norm=True, experts=True),
}

# Fields that change the computation, with the values that are computed here. Any may be absent.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "quantization_config": (),
    "rope_type": ("default", "linear", "llama3", "yarn"),
    "partial_rotary_factor": (1,),
    "final_logit_softcapping": (),
    "attn_logit_softcapping": (),
    "is_causal": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise UserError(f"Models of type {config.model_type!r} are not supported. Supported: {', '.join(FAMILIES)}.")
    return FAMILIES[config.model_type]


def mlp_width(config: Any) -> int:
    """Of one expert, where there are several."""
    return config.moe_intermediate_size if family_of(config).experts else config.intermediate_size


def is_supported(config: Any) -> bool:
    """Whatever its head."""
    return config.model_type in FAMILIES and not any(_unsupported(config, SUPPORTED_VALUES))


def refuse_unsupported(config: Any, heads: tuple[str, ...]) -> None:
    """Refuse whatever would be computed differently from transformers. `heads` are the endings of class names."""
    classes = tuple([family_of(config).name + head] for head in heads)
    if objection := next(_unsupported(config, SUPPORTED_VALUES | {"architectures": classes}), None):
        raise UserError(f"The model's config has {objection}, which is not supported.")


def _unsupported(config: Any, supported: dict[str, tuple[Any, ...]]) -> Iterator[str]:
    fields = config.to_dict() | config.rope_parameters
    for name, values in supported.items():
        if fields.get(name) not in (None, *values):
            yield f"{name}={fields[name]!r}"
    if unknown := set(fields.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        yield f"layer_types of {sorted(unknown)}"

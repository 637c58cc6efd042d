"""A model's config and a layout, in Megatron's terms."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from nemo_rlhf.actor.layout import layers_by_stage
from nemo_rlhf.actor.settings import ActorSettings
from nemo_rlhf.families import family_of, mlp_width


def megatron_config(hf: Any, settings: ActorSettings, device: torch.device, dtype: torch.dtype) -> TransformerConfig:
    family, tp = family_of(hf), settings.tensor_model_parallel_size
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=mlp_width(hf),
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=hf.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=family.qkv_bias,
        qk_layernorm=family.qk_norm,
        # With dropout, the policy would differ from the reference and from the engine before any step.
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tp,
        sequence_parallel=settings.sequence_parallel or (family.experts and tp > 1),  # experts demand it
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths demand it, of a dense model too
        # Sum over micro-batches and replicas, then divide once by the count that the loss declares.
        calculate_per_token_loss=True,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        use_cpu_initialization=device.type == "cpu",
        perform_initialization=False,
        bias_activation_fusion=True,
        gradient_accumulation_fusion=device.type == "cuda" or dtype == torch.float32,
        **_stages(hf, settings.pipeline_model_parallel_size),
        **(_experts(hf, settings) if family.experts else {}),
        **(recompute if settings.recompute_activations else {}),
    )


def _stages(hf: Any, count: int) -> dict[str, Any]:
    stages = [["decoder"] * layers for layers in layers_by_stage(hf, count)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {"pipeline_model_parallel_size": count, "pipeline_model_parallel_layout": stages if count > 1 else None}


def _experts(hf: Any, settings: ActorSettings) -> dict[str, Any]:
    token_dispatcher.unpermute = _sum_of_experts
    return {
        "num_moe_experts": hf.num_experts,
        "moe_ffn_hidden_size": hf.moe_intermediate_size,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_pre_softmax": not hf.norm_topk_prob,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",  # a balancing term is no part of any method's loss
        "expert_model_parallel_size": settings.expert_ranks(hf),
        "expert_tensor_parallel_size": 1,
    }


def _sum_of_experts(outputs: Tensor, tokens: Tensor, restore_shape: torch.Size, **_: Any) -> Tensor:
    """Megatron's own adds up in bf16, and on a GPU in an order that varies, so two passes would differ."""
    return outputs[tokens.argsort(stable=True)].unflatten(0, (restore_shape[0], -1)).sum(dim=1)


def _accumulate(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
    """A weight's gradient goes straight into its fp32 sum, which spares writing it and reading it back."""
    widening: dict[str, Any] = {"out_dtype": total.dtype} if inputs.dtype != total.dtype else {}
    torch.addmm(total, output_gradient.flatten(0, -2).T, inputs.flatten(0, -2), out=total, **widening)


if not layers._grad_accum_fusion_available:  # Megatron expects this kernel from apex
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
    layers._grad_accum_fusion_available = True

"""Megatron-Core's GPT model, with attention and RoPE driven by a prefix tree."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rlhf.actor.head import token_logprobs
from nemo_rlhf.actor.linear import use_fastest_products
from nemo_rlhf.actor.megatron_config import megatron_config
from nemo_rlhf.actor.settings import HEAD_ROWS, ActorSettings
from nemo_rlhf.attention import attention_by_layer, rotate
from nemo_rlhf.attention.packing import Packed, padded
from nemo_rlhf.dispatch import fused_on_gpu, padded_length
from nemo_rlhf.kernels.training import Norm
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Readout


@dataclass
class _Tree(PackedSeqParams):
    """Megatron hands its packing parameters down to core attention, through recomputation too."""

    attention_by_layer: Any = None
    cos: Any = None
    sin: Any = None


class _CoreAttention(nn.Module):
    def __init__(self, *_: Any, layer_number: int, **__: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: _Tree, **__: Any
    ) -> Tensor:
        """The inputs are [token, 1, head, dim]."""
        tree = packed_seq_params
        positioned = _position(query, key, value, tree.cos, tree.sin)
        return tree.attention_by_layer[self._layer](*positioned).flatten(1).unsqueeze(1)


@fused_on_gpu
def _position(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    by_head = (states.transpose(0, 1).contiguous() for states in (rotate(key.squeeze(1), cos, sin), value.squeeze(1)))
    return rotate(query.squeeze(1), cos, sin), *by_head


class _Norm(nn.RMSNorm):
    """Megatron's own norm refuses sequence parallelism unless Transformer Engine is installed."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        return Norm.apply(hidden.contiguous(), self.weight, self.eps) if hidden.is_cpu else super().forward(hidden)


class TreeGPT(GPTModel):
    """This rank's part of the model, with its weights not yet set."""

    def __init__(self, source: Pretrained, settings: ActorSettings, device: torch.device, dtype: torch.dtype) -> None:
        config = megatron_config(source.config, settings, device, dtype)
        layer = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _Norm
        attention = layer.submodules.self_attention.submodules
        attention.core_attention = _CoreAttention
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = _Norm
        vocab_size = source.config.vocab_size
        super().__init__(
            config,
            TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=_Norm),
            vocab_size=vocab_size + -vocab_size % settings.tensor_model_parallel_size,
            max_sequence_length=source.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=source.config.tie_word_embeddings and not source.scalar_head,
            position_embedding_type="none",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        self._device, self._true_vocab_size, self._scalar_head = device, vocab_size, source.scalar_head
        if source.scalar_head and self.post_process:
            self.output_layer = nn.Linear(config.hidden_size, 1, bias=False, dtype=dtype)
        self.rotary, self._windows = source.rotary_embedding(), source.windows
        self.to(device)
        _mark_split_weights(self)
        use_fastest_products(self)

    def forward(self, batch: Packed, readout: Readout) -> Tensor:
        """Hidden states, or on the last stage a row for each target: its log-prob or value, and any entropy."""
        dtype = self.config.params_dtype
        length = padded_length(len(batch.tokens), dtype, self._device)
        length += -length % self.config.tensor_model_parallel_size
        tokens, positions = (padded(array, length, self._device)[None] for array in (batch.tokens, batch.positions))
        angles = self.rotary(torch.empty(0, dtype=dtype, device=self._device), positions)
        cos, sin = (part[0, :, None].contiguous() for part in angles)
        attention = attention_by_layer(batch.segments, length, self._device, self._windows)
        tree = _Tree(attention_by_layer=attention, cos=cos, sin=sin)
        hidden = self.embedding(tokens, positions) if self.pre_process else None
        if hidden is not None and self.config.recompute_granularity:
            hidden.requires_grad_(torch.is_grad_enabled())  # or a frozen embedding would switch recomputation off
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=tree)
        return self._read_out(hidden, batch, readout) if self.post_process else hidden

    def _read_out(self, hidden: Tensor, batch: Packed, readout: Readout) -> Tensor:
        # A scalar head is whole on each rank, so its gradients must not be summed over them as a vocabulary's are.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, not self._scalar_head)
        elif not self._scalar_head:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        length = padded_length(len(batch.targets), hidden.dtype, self._device)
        states = hidden.squeeze(1).index_select(0, padded(batch.readouts, length, self._device))
        if self._scalar_head:
            return nn.functional.linear(states.float(), self.output_layer.weight.float())[: len(batch.targets)]
        tied, size = self.share_embeddings_and_output_weights, HEAD_ROWS[self._device.type]
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        head = partial(token_logprobs, weight=weight, vocab_size=self._true_vocab_size, readout=readout)
        if self.config.recompute_granularity:
            head = partial(checkpoint, head, use_reentrant=False)
        chunks = zip(states.split(size), padded(batch.targets, length, self._device).split(size), strict=True)
        return torch.cat([head(*chunk) for chunk in chunks])[: len(batch.targets)]


def _mark_split_weights(model: nn.Module) -> None:
    """Megatron marks them only while it initialises them. Unmarked, they count on one rank alone in a norm."""
    split_along = {
        tensor_parallel.VocabParallelEmbedding: 0,
        tensor_parallel.ColumnParallelLinear: 0,
        tensor_parallel.RowParallelLinear: 1,
    }
    for module in model.modules():
        if type(module) in split_along and module.weight is not None:
            for weight in module.parameters():
                vars(weight).update(tensor_model_parallel=True, partition_dim=split_along[type(module)])

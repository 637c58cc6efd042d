"""How a model can be divided among ranks."""

from typing import Any

import numpy as np

from nemo_rlhf.families import family_of, mlp_width

READ_SHARE = 0.6  # of a batch's tokens, about so many are replies' and so pass through the vocabulary head


def tensor_parallel_sizes(config: Any) -> list[int]:
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    mlp_parts = config.num_experts if family_of(config).experts else config.intermediate_size
    return [
        size
        for size in range(1, heads + 1)
        if heads % size == mlp_parts % size == 0 and 0 in (key_heads % size, size % key_heads)
    ]


def expert_parallel_sizes(config: Any, tp: int, ranks_in_a_stage: int) -> list[int]:
    """Experts stay whole, so the tensor-parallel ranks share them out at the least."""
    if not family_of(config).experts:
        return [1]
    sizes = range(tp, ranks_in_a_stage + 1, tp)
    return [size for size in sizes if config.num_experts % size == ranks_in_a_stage % size == 0]


def layers_by_stage(config: Any, stages: int) -> list[int]:
    """For about the same work in each. The last has the head too, and the first holds the most activations."""
    layers = config.num_hidden_layers
    if stages == 1:
        return [layers]
    head = READ_SHARE * config.vocab_size / layer_width(config)
    last = int(np.clip(round((layers + head) / stages - head), 1, layers - stages + 1))
    return [(layers - last + stage) // (stages - 1) for stage in range(stages - 1)] + [last]


def layer_width(config: Any) -> int:
    """The weights that a token meets in a layer, over the hidden size."""
    experts = config.num_experts_per_tok if family_of(config).experts else 1
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    return attention + 3 * experts * mlp_width(config)

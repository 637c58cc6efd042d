"""One mapping between Megatron's shards and Hugging Face's tensors. Loading, export and refit all use it."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.protocols import Weights
from nemo_rlhf.rounding import RoundingKeys, cast_weight, derive_rounding_keys

# By the keys of `sharded_state_dict`, which do not depend on the layout or on the layers' implementation.
# A model has those of its family.
OUTER_WEIGHTS = {
    "model.embed_tokens.weight": "embedding.word_embeddings.weight",
    "model.norm.weight": "decoder.final_layernorm.weight",
    "lm_head.weight": "output_layer.weight",
    "score.weight": "output_layer.weight",
}
LAYER_WEIGHTS = {
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm.weight"],
    "self_attention.linear_qkv.weight": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "self_attention.linear_qkv.bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
    "self_attention.q_layernorm.weight": ["self_attn.q_norm.weight"],
    "self_attention.k_layernorm.weight": ["self_attn.k_norm.weight"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj.weight"],
    "mlp.linear_fc1.layer_norm_weight": ["post_attention_layernorm.weight"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.linear_fc2.weight": ["mlp.down_proj.weight"],
    "mlp.router.weight": ["mlp.gate.weight"],
}
EXPERT_WEIGHTS = {
    "mlp.experts.experts.linear_fc1.weight": ["gate_proj.weight", "up_proj.weight"],
    "mlp.experts.experts.linear_fc2.weight": ["down_proj.weight"],
}
LINEAR_LAYERS = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)


class Joined(NamedTuple):
    """One of Megatron's tensors: Hugging Face's `names`, joined along the rows, and interleaved in `groups`."""

    key: tuple[Any, ...]
    """With the numbers of its layer and its expert."""
    names: list[str]
    groups: int = 1

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], dim=1).flatten(0, 1)


class WeightMap:
    """Each shard is a slice of a `Joined`."""

    def __init__(self, model: Any, source: Pretrained) -> None:
        self._model, self._source = model, source
        self._entries = [
            entry
            for entry in model.sharded_state_dict().values()
            if isinstance(entry, ShardedTensor | ShardedTensorFactory)
        ]

    @torch.no_grad()
    def load(self, streamed: Weights = ()) -> None:
        """From another map's `stream`, or else from the model's files, of which a rank reads only what it needs."""
        held, arriving = self._held(), iter(streamed)
        for joined in self._tensors():
            given = dict(islice(arriving, len(joined.names)))
            if entry := held.get(joined.key):
                parts = {name: given[name] if given else self._source.tensor(name) for name in joined.names}
                whole = joined.join([cast_weight(name, part, entry.data.dtype) for name, part in parts.items()])
                for shard in _shards(entry):
                    # The vocabulary's padding lies beyond the end of `whole`.
                    piece = whole[_place(shard)]
                    shard.data[: len(piece)], shard.data[len(piece) :] = piece, 0

    def stream(self, of: Callable[[Tensor], Tensor] = Tensor.detach) -> Weights:
        """Every weight, or something `of` it such as its gradient, whole on every rank. All must read to the end."""
        held, like = self._held(), of(next(self._model.parameters()))
        for joined in self._tensors():
            shapes = [self._source.shapes[name] for name in joined.names]
            whole = like.new_zeros(sum(shape[0] for shape in shapes), *shapes[0][1:])
            for shard in _shards(held[joined.key], of) if joined.key in held else ():
                stage_copy, tensor_copy, _ = shard.replica_id
                if stage_copy == tensor_copy == 0:
                    piece = whole[_place(shard)]
                    piece.copy_(shard.data[: len(piece)])
            if (holders := _holders(joined)).size() > 1:
                # Each byte is zero on all ranks but one, so their sum is exact.
                dist.all_reduce(whole.view(torch.uint8), group=holders)
            parts = whole.unflatten(0, (joined.groups, -1)).split([rows // joined.groups for rows, *_ in shapes], dim=1)
            yield from zip(joined.names, (part.flatten(0, 1) for part in parts), strict=True)

    def projections(self) -> Iterator[tuple[Any, Joined, tuple[Tensor, slice]]]:
        """This rank's linear layers, and which rows and columns they hold of their parts laid one under another."""
        held = self._held()
        layers = {one.weight: one for one in self._model.decoder.modules() if isinstance(one, LINEAR_LAYERS)}
        for joined in self._tensors():
            if (entry := held.get(joined.key)) and entry.data in layers:
                heights = [self._source.shapes[name][0] for name in joined.names]
                rows, places = joined.join(torch.arange(sum(heights)).split(heights)), list(map(_place, _shards(entry)))
                yield layers[entry.data], joined, (torch.cat([rows[place[0]] for place in places]), places[0][1])

    def derive_rounding_keys(self, seed: int) -> dict[Tensor, RoundingKeys]:
        """Return the keys of each local parameter. Tied and replicated parameters get equal keys."""
        local_entries = self._held()
        keys = {}
        for joined in self._tensors():
            if entry := local_entries.get(joined.key):
                parts = [derive_rounding_keys(seed, name, self._source.shapes[name][0]).rows for name in joined.names]
                row_keys = joined.join(parts)
                slices = [_place(shard) for shard in _shards(entry)]
                local_keys = torch.cat([row_keys[rows] for rows, *_ in slices])
                vocabulary_padding = local_keys.new_zeros(len(entry.data) - len(local_keys))
                first_column = slices[0][1].start if entry.data.ndim > 1 else 0
                keys[entry.data] = RoundingKeys(torch.cat([local_keys, vocabulary_padding]), first_column)
        return keys

    def _tensors(self) -> Iterator[Joined]:
        config, shapes = self._source.config, self._source.shapes
        yield from (Joined((key,), [name]) for name, key in OUTER_WEIGHTS.items() if name in shapes)
        for layer in range(config.num_hidden_layers):
            for key, parts in LAYER_WEIGHTS.items():
                if (names := [f"model.layers.{layer}.{part}" for part in parts])[0] in shapes:
                    groups = config.num_key_value_heads if "linear_qkv" in key and len(names) > 1 else 1
                    yield Joined((f"decoder.layers.{key}", layer), names, groups)
            for expert in range(config.num_experts if self._source.family.experts else 0):
                for key, parts in EXPERT_WEIGHTS.items():
                    names = [f"model.layers.{layer}.mlp.experts.{expert}.{part}" for part in parts]
                    yield Joined((f"decoder.layers.{key}", layer, expert), names)

    def _held(self) -> dict[tuple[Any, ...], Any]:
        firsts = ((_shards(entry)[0], entry) for entry in self._entries)
        return {(first.key, *first.global_offset[: first.prepend_axis_num]): entry for first, entry in firsts}


def _shards(entry: Any, of: Callable[[Tensor], Tensor] = Tensor.detach) -> list[ShardedTensor]:
    entry = copy(entry)
    entry.data = of(entry.data)
    return entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]


def _holders(joined: Joined) -> dist.ProcessGroup:
    """Ranks that together hold one copy of it."""
    if len(joined.key) == 3:
        return parallel_state.get_expert_tensor_model_pipeline_parallel_group()
    return parallel_state.get_model_parallel_group()


def _place(shard: ShardedTensor) -> tuple[slice, ...]:
    offsets = shard.global_offset[shard.prepend_axis_num :]
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, shard.local_shape, strict=True))

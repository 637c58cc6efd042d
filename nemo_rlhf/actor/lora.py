"""Low-rank adapters (arXiv 2106.09685) on Megatron's joined and split projections."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_rlhf.actor.linear import linear
from nemo_rlhf.actor.settings import ActorSettings
from nemo_rlhf.actor.weights import Joined, WeightMap
from nemo_rlhf.pretrained import SCALAR_HEAD, Pretrained
from nemo_rlhf.rounding import RoundingKeys, derive_rounding_keys, merge_low_rank
from nemo_rlhf.seeds import derive_seed


class Adapter(nn.Module):
    """Adds `scale × B A` to each of the chosen projections that one of Megatron's linear layers joins.

    A and B are small, so every tensor-parallel rank holds them whole, just as PEFT stores them, and uses its part.
    """

    def __init__(
        self,
        layer: Any,
        joined: Joined,
        place: tuple[Tensor, slice],
        source: Pretrained,
        settings: ActorSettings,
        seed: int,
    ) -> None:
        super().__init__()
        self.names = [name for name in joined.names if name.split(".")[-2] in settings.lora_targets_of(source.config)]
        self.is_on, self._scale, rank = True, settings.lora_scale, settings.lora_rank
        self.a = nn.ParameterList(_initialize_a(seed, name, rank, source.shapes[name][1]) for name in self.names)
        self.b = nn.ParameterList(torch.zeros(source.shapes[name][0], rank) for name in self.names)
        self._heights = {name: source.shapes[name][0] for name in joined.names}
        self._rows, self._columns = place[0].to(layer.weight.device), place[1]
        self._splits_inputs = isinstance(layer, tensor_parallel.RowParallelLinear)
        self._splits_tokens = layer.config.sequence_parallel
        self.to(layer.weight)

    def factors(self) -> tuple[Tensor, Tensor]:
        """For this rank's shard of the weight."""
        chosen = dict(zip(self.names, self.b, strict=True))
        b = torch.block_diag(*(chosen.get(name, self.b[0].new_empty(rows, 0)) for name, rows in self._heights.items()))
        a = torch.cat(list(self.a))
        # A factor's gradients add up over the ranks wherever they differ in their part of it, or in their tokens.
        if self._splits_inputs or self._splits_tokens:
            a = tensor_parallel.copy_to_tensor_model_parallel_region(a)
        if not self._splits_inputs or self._splits_tokens:
            b = tensor_parallel.copy_to_tensor_model_parallel_region(b)
        return a[:, self._columns], self._scale * b[self._rows]

    def adapt(self, _: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, None]) -> tuple[Tensor, None]:
        if not self.is_on:
            return outputs
        a, b = self.factors()
        return outputs[0] + linear(self._exchange(linear(inputs[0], a)), b), None

    def _exchange(self, low_rank: Tensor) -> Tensor:
        """What Megatron does before a product that is split by outputs, or after one that is split by inputs."""
        if self._splits_inputs and self._splits_tokens:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
        if self._splits_inputs:
            return tensor_parallel.reduce_from_tensor_model_parallel_region(low_rank)
        if self._splits_tokens:
            return tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        return tensor_parallel.copy_to_tensor_model_parallel_region(low_rank)


class Adapters:
    """Freezes the model but for a scalar head, and gives it adapters. Without `lora_rank` it changes nothing."""

    def __init__(self, model: Any, weights: WeightMap, source: Pretrained, settings: ActorSettings, seed: int) -> None:
        self._by_weight: dict[Tensor, Adapter] = {}
        self._head: dict[str, Tensor] = {}
        self.targets = settings.lora_targets_of(source.config)
        if not settings.lora_rank:
            return
        model.requires_grad_(False)
        self._merge_keys = weights.derive_rounding_keys(seed)
        if source.scalar_head and model.post_process:
            self._head[SCALAR_HEAD] = model.output_layer.weight.requires_grad_(True)
        adapters = nn.ModuleDict()
        for layer, joined, place in weights.projections():
            if (adapter := Adapter(layer, joined, place, source, settings, seed)).names:
                layer.register_forward_hook(adapter.adapt)
                # Checkpoints know it by this name, which must not depend on the layout.
                adapters[adapter.names[0].replace(".", "_")] = self._by_weight[layer.weight] = adapter
        model.adapters = adapters

    @torch.no_grad()
    def merged(self, weight: Tensor) -> Tensor:
        if weight not in self._by_weight:
            return weight.detach()
        a, b = self._by_weight[weight].factors()
        return merge_low_rank(weight, b, a, self._merge_keys[weight])

    def local_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Of this pipeline stage, on one of its ranks, by the names that PEFT gives them in a model."""
        if parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_data_parallel_rank() == 0:
            yield from self._head.items()
            yield from self._iter_factors()

    def derive_rounding_keys(self, seed: int) -> dict[Tensor, RoundingKeys]:
        """Return the keys of each A and B of this pipeline stage."""
        return {factor: derive_rounding_keys(seed, name, len(factor)) for name, factor in self._iter_factors()}

    @contextmanager
    def off(self) -> Iterator[None]:
        self._switch(False)
        try:
            yield
        finally:
            self._switch(True)

    def _iter_factors(self) -> Iterator[tuple[str, Tensor]]:
        for adapter in self._by_weight.values():
            for name, a, b in zip(adapter.names, adapter.a, adapter.b, strict=True):
                yield name.replace(".weight", ".lora_A.weight"), a
                yield name.replace(".weight", ".lora_B.weight"), b

    def _switch(self, on: bool) -> None:
        for adapter in self._by_weight.values():
            adapter.is_on = on


def _initialize_a(seed: int, name: str, rank: int, inputs: int) -> Tensor:
    """Sample A from PEFT's distribution, identically on every rank and in every layout."""
    stream = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
    return torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=stream)

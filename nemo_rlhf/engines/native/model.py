"""The model, run on packed tokens against our KV cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nemo_rlhf.attention import Attention, Indices
from nemo_rlhf.engines.native.layers import Layer, norm
from nemo_rlhf.engines.native.linear import Linear
from nemo_rlhf.families import Window
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.protocols import Weights
from nemo_rlhf.rounding import cast_weight


class CachedModel:
    """Weights and a KV cache of up to `capacity` tokens. Dropping the object frees all of it."""

    def __init__(
        self, source: Pretrained, weights: Weights, capacity: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device, self.dtype, config = device, dtype, source.config
        places: dict[str, Tensor] = {}

        @torch.inference_mode()  # a kernel takes such a tensor faster
        def place(prefix: str, *names: str) -> Tensor:
            rows, columns = [source.shapes[prefix + name][0] for name in names], source.shapes[prefix + names[0]][1:]
            joined = torch.empty(sum(rows), *columns, device=device, dtype=dtype)
            places.update(zip((prefix + name for name in names), joined.split(rows), strict=True))
            return joined

        self._embedding, self._norm = place("model.", "embed_tokens.weight"), place("model.", "norm.weight")
        self._head = Linear(self._embedding if config.tie_word_embeddings else place("", "lm_head.weight"))
        self._layers = [Layer(config, partial(place, f"model.layers.{n}.")) for n in range(config.num_hidden_layers)]
        for name, tensor in source.checked(weights):
            with torch.inference_mode():
                places.pop(name).copy_(cast_weight(name, tensor, dtype))
        self._head.pack()
        for layer in self._layers:
            layer.pack()
        self._rotary, self._windows, self._eps = (
            source.rotary_embedding().to(device),
            source.windows,
            config.rms_norm_eps,
        )
        self.capacity, empty = capacity, self._norm.new_empty(2, config.num_key_value_heads, 0, config.head_dim)
        self._cache = [empty] * config.num_hidden_layers

    def reserve(self, slots: int) -> None:
        """Not before the first use, since the actor's weights may have to leave before the cache fits.

        A GPU's graphs need all of it to stay in place. On a CPU it grows, in blocks that training can use afterwards.
        """
        _, key_heads, held, dim = self._cache[-1].shape
        if slots > held:
            size = min(slots + slots // 4, self.capacity) if self.device.type == "cpu" else self.capacity
            for number, old in enumerate(self._cache):
                self._cache[number] = old.new_empty(2, key_heads, size, dim)
                self._cache[number][:, :, :held] = old[:, :, :held]

    def forward(
        self,
        attention: Callable[[Window], Attention],
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        only_to_cache: bool = False,
    ) -> Tensor:
        """The last hidden states. Keys and values go to `slots`; any tokens beyond those are padding.

        It never waits for the device, so a CUDA graph can record it.
        """
        attend = {window: attention(window) for window in set(self._windows)}
        hidden = self._embedding.index_select(0, tokens)
        cos, sin = (angles[0, :, None].contiguous() for angles in self._rotary(hidden, positions[None]))
        for layer, cache, window in zip(self._layers, self._cache, self._windows, strict=True):
            query = layer.project(hidden, cos, sin, cache, slots)
            if not (only_to_cache and layer is self._layers[-1]):
                layer.finish(hidden, attend[window](query, *cache.unbind()))
        return hidden

    def copy_slots(self, sources: Indices, targets: Indices) -> None:
        for cache in self._cache:
            cache[:, :, targets] = cache[:, :, sources]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(norm(hidden, self._norm, self._eps))

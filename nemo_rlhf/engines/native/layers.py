"""A decoder layer for inference, with its projections joined so that it takes few kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, rms_norm

from nemo_rlhf.attention import rotate
from nemo_rlhf.dispatch import fused_on_gpu, on_cpu
from nemo_rlhf.engines.native.linear import Linear, swiglu
from nemo_rlhf.families import family_of
from nemo_rlhf.kernels import layers as kernels

Place = Callable[..., Tensor]
"""Takes the names of some weights. Returns one tensor in which they will lie, joined along the rows."""


class Layer:
    def __init__(self, config: Any, place: Place) -> None:
        family, self._eps = family_of(config), config.rms_norm_eps
        self._attention_norm, self._mlp_norm = place("input_layernorm.weight"), place("post_attention_layernorm.weight")
        self._qkv = Linear(
            place(*(f"self_attn.{part}_proj.weight" for part in "qkv")),
            place(*(f"self_attn.{part}_proj.bias" for part in "qkv")) if family.qkv_bias else None,
        )
        self._head_norms = [place(f"self_attn.{part}_norm.weight") for part in "qk" if family.qk_norm]
        self._out = Linear(place("self_attn.o_proj.weight"))
        self._mlp = (Experts if family.experts else Mlp)(config, place)

    def pack(self) -> None:
        for part in (self._qkv, self._out, self._mlp):
            part.pack()

    def project(self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        """The queries, as [token, head, dim]. The keys and values go to their `slots` of the `cache`."""
        joined = self._qkv(norm(hidden, self._attention_norm, self._eps)).view(hidden.shape[0], -1, cos.shape[-1])
        return _position(joined, cos, sin, self._head_norms, self._eps, cache, slots)

    def finish(self, hidden: Tensor, attended: Tensor) -> None:
        self._out.add_to(hidden, attended.flatten(1))
        self._mlp.add_to(hidden, norm(hidden, self._mlp_norm, self._eps))


class Mlp:
    def __init__(self, _: Any, place: Place) -> None:
        self._gate_up = Linear(place("mlp.gate_proj.weight", "mlp.up_proj.weight"), is_gated=True)
        self._down = Linear(place("mlp.down_proj.weight"))

    def pack(self) -> None:
        self._gate_up.pack()
        self._down.pack()

    def add_to(self, hidden: Tensor, inputs: Tensor) -> None:
        self._down.add_to(hidden, self._gate_up(inputs))


class Experts:
    def __init__(self, config: Any, place: Place) -> None:
        def stacked(*parts: str) -> Tensor:
            names = (f"mlp.experts.{n}.{part}_proj.weight" for n in range(config.num_experts) for part in parts)
            return place(*names).unflatten(0, (config.num_experts, -1)).mT

        self._router, self._gate_up, self._down = place("mlp.gate.weight"), stacked("gate", "up"), stacked("down")
        self._top_k, self._renormalises = config.num_experts_per_tok, config.norm_topk_prob

    def pack(self) -> None:
        """A grouped product takes the weights as they are."""

    def add_to(self, hidden: Tensor, inputs: Tensor) -> None:
        shares, chosen = linear(inputs.float(), self._router.float()).softmax(dim=-1).topk(self._top_k)
        if self._renormalises:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self._router), device=inputs.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        activations = swiglu(grouped_mm(inputs[order // self._top_k], self._gate_up, offs=ends))
        outputs = grouped_mm(activations, self._down, offs=ends)[order.argsort()].unflatten(0, chosen.shape)
        hidden += torch.einsum("tk,tkh->th", shares.to(outputs.dtype), outputs)


@on_cpu(kernels.norm)
def norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(hidden, weight.shape, weight, eps)


@on_cpu(kernels.position)
def _position(
    joined: Tensor, cos: Tensor, sin: Tensor, head_norms: list[Tensor], eps: float, cache: Tensor, slots: Tensor
) -> Tensor:
    query, keys_and_values = _turned(joined, cos, sin, cache.shape[1], head_norms, eps)
    cache.flatten(0, 1).index_copy_(1, slots, keys_and_values[: len(slots)].transpose(0, 1))
    return query


@fused_on_gpu
def _turned(
    joined: Tensor, cos: Tensor, sin: Tensor, key_heads: int, head_norms: list[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    query, key, value = joined.split([joined.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    if head_norms:
        query = rms_norm(query, query.shape[2:], head_norms[0], eps)
        key = rms_norm(key, key.shape[2:], head_norms[1], eps)
    return rotate(query, cos, sin), torch.cat([rotate(key, cos, sin), value], dim=1)

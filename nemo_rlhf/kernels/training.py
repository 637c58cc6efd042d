"""A decoder layer's parts with their gradients. Each keeps only its inputs for the backward pass."""

from typing import Any

import torch
from numba import prange
from numpy import float32
from torch import Tensor

from nemo_rlhf.kernels import layers
from nemo_rlhf.kernels.compiling import kernel
from nemo_rlhf.kernels.numbers import put, sigmoid, summed, widened
from nemo_rlhf.kernels.products import Panels, add_outer_products, product

BLOCK = 64  # tokens whose terms of a weight's gradient one thread adds up


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        context.save_for_backward(hidden, weight)
        context.eps = eps
        return layers.norm(hidden, weight, eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight = context.saved_tensors
        d_hidden = torch.empty_like(hidden)
        rows, d_outputs, d_rows = (one.view(-1, len(weight)) for one in (hidden, gradient.contiguous(), d_hidden))
        by_block = torch.zeros(-(-len(rows) // BLOCK), len(weight), dtype=torch.float32)
        _through_norm(rows, weight, context.eps, d_outputs, d_rows, by_block)
        return d_hidden, by_block.sum(dim=0), None


class Product(torch.autograd.Function):
    """`inputs @ weight.T`. The weight's gradient goes straight into `total`, an fp32 sum, if there is one."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        context.total = total
        return Panels(weight)(inputs) if len(inputs) else inputs.new_empty(0, len(weight))  # an expert may be idle

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (inputs, weight), gradient, total, d_weight = context.saved_tensors, gradient.contiguous(), context.total, None
        if not len(gradient):
            return gradient.new_empty(0, weight.shape[1]), None, None
        if inputs is not None:
            if total is None:
                total = d_weight = torch.zeros_like(weight, dtype=torch.float32)
            add_outer_products(total, gradient, inputs)
        return product(gradient, weight) if context.needs_input_grad[0] else None, d_weight, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_up: Tensor) -> Tensor:
        context.save_for_backward(gate_up)
        output = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        _swiglu(gate_up.flatten(0, -2), output.flatten(0, -2))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (gate_up,) = context.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        _through_swiglu(*(one.flatten(0, -2) for one in (gate_up, gradient.contiguous(), d_gate_up)))
        return d_gate_up


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return layers.rotate(states, cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return Rotation.apply(gradient.contiguous(), cos, -sin), None, None


def accumulate(total: Tensor, term: Tensor) -> None:
    """`total += term`, for which torch would first make an fp32 copy of a bf16 term."""
    _accumulate(term.contiguous().view(-1, term.shape[-1]), total.view(-1, term.shape[-1]))


@kernel
def _through_norm(hidden: Any, weight: Any, eps: float, gradient: Any, d_hidden: Any, d_weights: Any) -> None:
    for block in prange(len(d_weights)):
        d_weight = d_weights[block]
        for token in range(block * BLOCK, min((block + 1) * BLOCK, len(hidden))):
            row, d_output, d_row, along = hidden[token], gradient[token], d_hidden[token], float32(0)
            scale = layers.inverse_rms(row, eps)
            for place in range(len(row)):
                term = widened(d_output[place]) * scale * widened(row[place])
                d_weight[place] += term
                along = summed(along, term * widened(weight[place]))
            pull = scale * along / float32(len(row))
            for place in range(len(row)):
                d_normed = widened(d_output[place]) * widened(weight[place])
                put(d_row, place, scale * (d_normed - pull * widened(row[place])))


@kernel
def _swiglu(gate_up: Any, output: Any) -> None:
    for token in prange(len(output)):
        row = output[token]
        gates, ups = gate_up[token, : len(row)], gate_up[token, len(row) :]
        for place in range(len(row)):
            gate = widened(gates[place])
            put(row, place, gate * sigmoid(gate) * widened(ups[place]))


@kernel
def _through_swiglu(gate_up: Any, gradient: Any, d_gate_up: Any) -> None:
    half = gradient.shape[1]
    for token in prange(len(gradient)):
        gates, ups, d_outputs = gate_up[token, :half], gate_up[token, half:], gradient[token]
        d_gates, d_ups = d_gate_up[token, :half], d_gate_up[token, half:]
        for place in range(half):
            gate, d_output = widened(gates[place]), widened(d_outputs[place])
            opening = sigmoid(gate)
            put(d_gates, place, d_output * widened(ups[place]) * opening * (float32(1) + gate * (float32(1) - opening)))
            put(d_ups, place, d_output * gate * opening)


@kernel
def _accumulate(term: Any, total: Any) -> None:
    for number in prange(len(term)):
        given, row = term[number], total[number]
        for place in range(len(row)):
            row[place] += widened(given[place])

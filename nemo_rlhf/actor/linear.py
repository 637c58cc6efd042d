"""The actor's products with a weight: by our kernel where that is the faster one, and else as torch and Megatron do."""

from typing import Any

from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from nemo_rlhf.dispatch import takes_panels
from nemo_rlhf.kernels.training import Product


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    if not takes_panels(weight.device, weight.dtype):
        return nn.functional.linear(inputs, weight)
    outputs = Product.apply(inputs.flatten(0, -2).contiguous(), weight.contiguous(), vars(weight).get("main_grad"))
    return outputs.unflatten(0, inputs.shape[:-1])


def use_fastest_products(model: Any) -> None:
    for layer in model.modules():
        is_linear = isinstance(layer, ColumnParallelLinear | RowParallelLinear) and layer.weight is not None
        if is_linear and takes_panels(layer.weight.device, layer.weight.dtype):
            layer._forward_impl = _split_product


def _split_product(
    input: Tensor, weight: Tensor, bias: Tensor | None, allreduce_dgrad: bool, sequence_parallel: bool, **options: Any
) -> Tensor:
    """With Megatron's names for its arguments."""
    if sequence_parallel:
        input = gather_from_sequence_parallel_region(input, group=options["tp_group"])
    elif allreduce_dgrad:
        input = copy_to_tensor_model_parallel_region(input, group=options["tp_group"])
    output = linear(input, weight)
    return output if bias is None else output + bias

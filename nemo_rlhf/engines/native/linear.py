"""A product with a fixed weight, in the form that is fastest on this device for the few rows of decoding."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from nemo_rlhf.dispatch import fused_on_gpu, on_cpu, takes_panels
from nemo_rlhf.hardware import has_bf16
from nemo_rlhf.kernels.products import Panels
from nemo_rlhf.kernels.training import SwiGlu


class Linear:
    """A gated weight is the gate's above the other's, and gives their SwiGLU."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False) -> None:
        self._weight: Tensor | Panels = weight
        self._bias, self._is_gated = bias, is_gated

    def pack(self) -> None:
        """Once the weight has its values."""
        weight = self._weight
        assert isinstance(weight, Tensor)
        if takes_panels(weight.device, weight.dtype):
            self._weight = Panels(weight, self._is_gated)
        elif _has_onednn(weight.device, weight.dtype):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 128)

    def __call__(self, inputs: Tensor) -> Tensor:
        if isinstance(self._weight, Tensor):
            outputs = (_onednn_linear if self._weight.is_mkldnn else linear)(inputs, self._weight, self._bias)
            return swiglu(outputs) if self._is_gated else outputs
        if self._bias is None:
            return self._weight(inputs)
        self._weight.add_to(outputs := self._bias.repeat(len(inputs), 1), inputs)
        return outputs

    def add_to(self, hidden: Tensor, inputs: Tensor) -> None:
        if isinstance(self._weight, Panels):
            self._weight.add_to(hidden, inputs)
        elif self._weight.is_mkldnn:
            hidden += self(inputs)
        else:
            hidden.addmm_(inputs, self._weight.T)


@on_cpu(SwiGlu.apply)
@fused_on_gpu
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate).mul_(up)


def _has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cpu" and torch.backends.mkldnn.is_available() and (dtype == torch.float32 or has_bf16(device))
    )


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")

import torch
from torch import Tensor

from nemo_rlhf.dispatch import on_cpu
from nemo_rlhf.kernels.training import Rotation


@on_cpu(Rotation.apply)
def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. `states` are [token, head, dim], and `cos` and `sin` [token, 1, dim]."""
    first, second = states.chunk(2, dim=-1)
    return torch.addcmul(states * cos, torch.cat([-second, first], dim=-1), sin)

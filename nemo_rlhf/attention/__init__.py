"""Causal attention over a prefix tree whose distinct tokens lie side by side."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_rlhf.attention.flex import FlexAttention
from nemo_rlhf.attention.in_place import InPlaceAttention
from nemo_rlhf.attention.rotary import rotate
from nemo_rlhf.attention.spans import Indices, Span
from nemo_rlhf.families import Window

__all__ = ["Attention", "Indices", "Span", "attention_by_layer", "rotate", "tree_attention"]

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The query and the result are [token, head, dim]; the key and the value are [key head, slot, dim]."""


def tree_attention(segments: Sequence[Span], length: int, device: torch.device, window: Window = None) -> Attention:
    """The segments are runs of tokens in prefix order. The keys of each are its ancestors' and then, last, its own."""
    if device.type == "cuda":
        return FlexAttention(segments, length, device, window)
    return InPlaceAttention(segments, length, window)


def attention_by_layer(
    segments: Sequence[Span], length: int, device: torch.device, windows: Sequence[Window]
) -> list[Attention]:
    by_window = {window: tree_attention(segments, length, device, window) for window in set(windows)}
    return [by_window[window] for window in windows]

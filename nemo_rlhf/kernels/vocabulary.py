"""Softmaxes over a vocabulary, whose rows are so long that torch's fp32 copies of them would leave the CPU's cache."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from nemo_rlhf.kernels.compiling import kernel
from nemo_rlhf.kernels.numbers import exp, largest, put, summed, to_softmax, widened


def probabilities(logits: Tensor, temperature: float) -> Tensor:
    output = torch.empty_like(logits, dtype=torch.float32)
    _probabilities(logits, float32(1 / temperature), output)
    return output


def log_sum(logits: Tensor) -> Tensor:
    return Summary.apply(logits, torch.zeros(len(logits), dtype=torch.long), 1.0)[:, 2]


class Summary(torch.autograd.Function):
    """For each row of `logits / temperature`: its target's log-prob, its entropy and its log-sum-exp.

    The backward pass writes over the logits, which are a step's largest tensor.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        summary, context.scale = torch.empty(len(logits), 3, dtype=torch.float32), float32(1 / temperature)
        _summarise(logits, targets, context.scale, summary)
        context.save_for_backward(logits, targets, summary)
        return summary

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, summary = context.saved_tensors
        _to_gradient(logits, targets, context.scale, summary, gradient.contiguous())
        torch.autograd.graph.increment_version(logits)  # so that whatever else had kept them raises
        return logits.detach(), None, None


@kernel
def _probabilities(logits: Any, scale: float32, output: Any) -> None:
    for number in prange(len(logits)):
        given, row = logits[number], output[number]
        for token in range(len(row)):
            row[token] = widened(given[token])
        to_softmax(row, scale)


@kernel
def _summarise(logits: Any, targets: Any, scale: float32, summary: Any) -> None:
    for number in prange(len(logits)):
        row = logits[number]
        highest, total, moment = largest(row), float32(0), float32(0)
        for token in range(len(row)):
            shifted = scale * (widened(row[token]) - highest)
            weight = exp(shifted)
            total, moment = summed(total, weight), summed(moment, weight * shifted)
        summary[number, 0] = scale * (widened(row[targets[number]]) - highest) - np.log(total)
        summary[number, 1] = np.log(total) - moment / total
        summary[number, 2] = np.log(total) + scale * highest


@kernel
def _to_gradient(logits: Any, targets: Any, scale: float32, summary: Any, gradient: Any) -> None:
    for number in prange(len(logits)):
        row, target = logits[number], targets[number]
        entropy, log_sum = summary[number, 1], summary[number, 2]
        d_logprob, d_entropy, d_log_sum = gradient[number, 0], gradient[number, 1], gradient[number, 2]
        for token in range(len(row)):
            logprob = scale * widened(row[token]) - log_sum
            through_sum = exp(logprob) * (d_log_sum - d_logprob - d_entropy * (logprob + entropy))
            put(row, token, scale * (through_sum + (d_logprob if token == target else float32(0))))

"""Temperature, top-k and top-p sampling, with each row drawing from a random stream of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import pad

from nemo_rlhf.dispatch import fused_on_gpu, on_cpu
from nemo_rlhf.kernels import nucleus, vocabulary
from nemo_rlhf.records import Sampling, Tokens

BLOCK = 128
TOP_TOKEN_COUNT = 256  # covers the nucleus of most rows
ROWS_PER_SORT = 64  # bounds the memory for sorting the other rows


def penalise_repeats(logits: Tensor, seen: Sequence[Tokens], penalty: float) -> None:
    rows = np.repeat(np.arange(len(seen)), list(map(len, seen)))
    places = tuple(torch.from_numpy(one).to(logits.device, torch.long) for one in (rows, np.concatenate(seen)))
    repeats = logits[places]
    logits[places] = torch.where(repeats < 0, repeats * penalty, repeats / penalty)


def sample(logits: Tensor, sampling: Sampling, streams: Sequence[Generator]) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and its log-probability under the distribution that it was drawn from."""
    if sampling.is_greedy:
        tokens = logits.argmax(dim=-1, keepdim=True)
        return tokens[:, 0], logits.gather(-1, tokens)[:, 0] - _log_sum(logits)

    weights = _probabilities(logits, sampling.temperature)
    if 0 < sampling.top_k < logits.shape[-1]:
        weights = weights * (weights >= weights.topk(sampling.top_k).values[:, -1:])
        weights /= weights.sum(dim=-1, keepdim=True)
    if sampling.top_p == 1:
        tokens = _draw(weights, streams)
        return tokens[:, 0], weights.gather(-1, tokens)[:, 0].log()
    tokens = _draw_from_nucleus(weights, sampling.top_p, streams)
    probabilities = weights.gather(-1, tokens)[:, 0] / _compute_nucleus_mass(weights, sampling.top_p)
    return tokens[:, 0], probabilities.log()


def logprobs_of(logits: Tensor, candidates: Tokens) -> Tensor:
    return logits[:, candidates] - _log_sum(logits)[:, None]


@on_cpu(vocabulary.log_sum)
@fused_on_gpu
def _log_sum(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(dim=-1)


@on_cpu(vocabulary.probabilities)
@fused_on_gpu
def _probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).softmax(dim=-1)


@on_cpu(nucleus.compute_nucleus_mass)
def _compute_nucleus_mass(weights: Tensor, top_p: float) -> Tensor:
    top_weights = weights.topk(min(TOP_TOKEN_COUNT, weights.shape[-1])).values
    thresholds = _find_nucleus_threshold(top_weights, top_p)
    incomplete_rows = (top_weights.double().sum(dim=-1) < top_p).nonzero()[:, 0]
    for start in range(0, len(incomplete_rows), ROWS_PER_SORT):
        rows = incomplete_rows[start : start + ROWS_PER_SORT]
        thresholds[rows] = _find_nucleus_threshold(weights[rows].sort(descending=True).values, top_p)
    return _sum_from_threshold(weights, thresholds)


def _find_nucleus_threshold(sorted_weights: Tensor, top_p: float) -> Tensor:
    last_index = (sorted_weights.double().cumsum(dim=-1)[:, :-1] < top_p).sum(dim=-1, keepdim=True)
    return sorted_weights.gather(-1, last_index)


@fused_on_gpu
def _sum_from_threshold(weights: Tensor, thresholds: Tensor) -> Tensor:
    return (weights * (weights >= thresholds)).sum(dim=-1)


def _draw_from_nucleus(weights: Tensor, top_p: float, streams: Sequence[Generator]) -> Tensor:
    """Top-p without sorting the vocabulary.

    A token is in the nucleus if the likelier ones hold less than `top_p`. If the one drawn is not, then the nucleus
    lies among those likelier ones, so draw again from them. The likeliest token is always in.
    """
    tokens = _draw(weights, streams)
    likelier = (weights - weights.gather(-1, tokens)).clamp_(min=0).sign_().mul_(weights)
    outside = (likelier.sum(dim=-1).double() >= top_p).nonzero()[:, 0]
    if len(outside):
        tokens[outside] = _draw_from_nucleus(likelier[outside], top_p, [streams[row] for row in outside.tolist()])
    return tokens


def _draw(weights: Tensor, streams: Sequence[Generator]) -> Tensor:
    """First a block of tokens and then one of them, since a running sum over the whole vocabulary is slow."""
    if padding := -weights.shape[-1] % BLOCK:
        weights = pad(weights, (0, padding))
    blocks = weights.unflatten(-1, (-1, BLOCK))
    # In (0, 1], so that the search lands on a token of positive weight.
    uniform = torch.from_numpy(1 - np.array([stream.random() for stream in streams]))[:, None]
    block, uniform = _search(blocks.sum(dim=-1), uniform.to(weights.device, non_blocking=True))
    return block * BLOCK + _search(blocks.take_along_dim(block[..., None], dim=1)[:, 0], uniform)[0]


def _search(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The place at which the running sum reaches `share` of the total, and how far into that place's weight."""
    cumulative = pad(weights.double(), (1, 0)).cumsum(dim=-1)
    goal = share * cumulative[:, -1:]
    after = torch.searchsorted(cumulative, goal).clamp_(1, weights.shape[-1])
    low, high = cumulative.gather(-1, after - 1), cumulative.gather(-1, after)
    return after - 1, (goal - low) / (high - low)

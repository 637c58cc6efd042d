"""Log-probs and entropy over a vocabulary that is split among the tensor-parallel ranks."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as copy_to_ranks
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as sum_over_ranks
from torch import Tensor
from torch.nn.functional import nll_loss

from nemo_rlhf.actor.linear import linear
from nemo_rlhf.dispatch import fused_on_gpu, on_cpu
from nemo_rlhf.kernels.vocabulary import Summary
from nemo_rlhf.records import Readout


def token_logprobs(states: Tensor, targets: Tensor, weight: Tensor, vocab_size: int, readout: Readout) -> Tensor:
    """A row for each target: its log-prob, and the entropy if that is wanted. `weight` is this rank's part."""
    group = parallel_state.get_tensor_model_parallel_group()
    first = len(weight) * group.rank()
    if first + len(weight) > vocab_size:  # the rest is padding
        weight = weight[: vocab_size - first]
    own = (targets - first).clamp(0, len(weight) - 1)
    logprob, entropy, log_sum = _within_part(linear(states, weight), own, readout, group.size() > 1)
    if log_sum is not None:
        share = _log_share(log_sum, group)
        logprob = sum_over_ranks(torch.where(own == targets - first, logprob + share, 0))
        entropy = None if entropy is None else sum_over_ranks(share.exp() * (entropy - share))
    if entropy is None:
        return logprob[:, None]
    return torch.stack([logprob, entropy if readout.entropy == "trained" else entropy.detach()], dim=1)


def _summarised(logits: Tensor, targets: Tensor, readout: Readout, is_split: bool) -> tuple[Tensor | None, ...]:
    logprob, entropy, log_sum = Summary.apply(logits, targets, readout.temperature).unbind(dim=1)
    return logprob, entropy if readout.entropy else None, log_sum if is_split else None


@on_cpu(_summarised)
@fused_on_gpu
def _within_part(
    logits: Tensor, targets: Tensor, readout: Readout, is_split: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As if this part were the whole vocabulary; and, if it is not, its log-sum-exp."""
    logits = logits.float() if readout.temperature == 1 else logits.float() / readout.temperature
    logprobs, entropy = logits.log_softmax(dim=-1), None
    if readout.entropy:
        counted = logprobs if readout.entropy == "trained" else logprobs.detach()
        entropy = -torch.linalg.vecdot(counted.exp(), counted)
    return -nll_loss(logprobs, targets, reduction="none"), entropy, logits.logsumexp(dim=-1) if is_split else None


def _log_share(log_sum: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Of the whole probability, what this rank's part holds."""
    highest = log_sum.detach().clone()
    dist.all_reduce(highest, dist.ReduceOp.MAX, group)
    # Each rank uses the total for its own share, so each one's gradient is a part of the total's.
    total = copy_to_ranks(sum_over_ranks((log_sum - highest).exp().clone()))  # it sums in place
    return log_sum - highest - total.log()

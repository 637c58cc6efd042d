"""The terms that a loss reports. Each is summed over a batch however that is split, and divided once."""

from collections.abc import Mapping

from torch import Tensor

from nemo_rlhf.records import Metrics

PER_TOKEN = "token/"


def per_token(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Terms to be logged as means over the batch's tokens, whatever the loss itself is divided by."""
    tokens = next(iter(values.values())).detach()
    return {PER_TOKEN + name: one.detach().double().sum() for name, one in values.items()} | {
        PER_TOKEN: tokens.new_tensor(len(tokens))
    }


def mean_terms(totals: Mapping[str, float], count: int) -> Metrics:
    return {
        name.removeprefix(PER_TOKEN): total / (totals[PER_TOKEN] if name.startswith(PER_TOKEN) else count)
        for name, total in totals.items()
        if name != PER_TOKEN
    }

"""Actors for tests, examples for them, and the losses that transformers gives those."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import oracle
import torch

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.settings import ActorSettings
from nemo_rlhf.objectives.losses import PreferenceLoss
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Example, as_tokens

TP2, PP2 = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
DPO = PreferenceLoss("dpo", beta=0.1)


@contextmanager
def products_by_torch():
    """As on a GPU, or on ARM: Megatron's own linear layers run, on batches that are padded."""
    padding = patch("nemo_rlhf.actor.model.padded_length", lambda tokens, *_: tokens + -tokens % 8)
    with patch("torch.backends.cpu.get_cpu_capability", lambda: "DEFAULT"), padding:
        yield


def make_pairs(count):
    """Prompts that share a beginning, replies that do too, and one pair longer than a piece of attention."""
    random = np.random.default_rng(0)

    def draw(low, high):
        return random.integers(0, 256, random.integers(low, high)).tolist()

    system, pairs = draw(6, 7), []
    for number in range(count):
        start = draw(0, 3)
        replies = tuple(as_tokens(start + draw(1, 12)) for _ in range(2))
        prompt = system + (draw(280, 281) if number == 2 else draw(0, 9))
        pairs.append(Example(as_tokens(prompt), replies, reference=tuple(-6.0 * len(reply) for reply in replies)))
    return pairs


def oracle_loss(model, examples, name):
    if name == "sft":
        return -torch.cat([oracle.logprobs(model, one.prompt, one.completions[0]) for one in examples]).mean()
    losses = []
    for pair in examples:
        chosen, rejected = (oracle.logprobs(model, pair.prompt, reply).sum() for reply in pair.completions)
        losses.append(-torch.sigmoid(0.1 * (chosen - pair.reference[0] - rejected + pair.reference[1])).log())
    return torch.stack(losses).mean()


def build(world, path, layout, optim, dtype=torch.float32, seed=0):
    return MegatronActor(Pretrained(path), ActorSettings(path=path, **layout), optim, world, dtype, seed=seed)


def arrays(weights):
    return {name: tensor.float().numpy().copy() for name, tensor in weights}

"""The online losses, entropy and the scalar head against transformers, on real ranks."""

import math
from dataclasses import replace

import numpy as np
import oracle
import pytest
import tiny
import torch
from actors import make_pairs, products_by_torch
from ranks import on_ranks
from test_actor import LAYOUTS
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.objectives.losses import PreferenceLoss, RankingLoss
from nemo_rlhf.objectives.online_losses import OnlinePreferenceLoss, PolicyLoss, ValueLoss
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Trajectory

PAIRS = make_pairs(4)
POLICY = {"temperature": 0.7, "clip_high": 0.3, "kl_weight": 0.2, "entropy_weight": 0.3, "importance_cap": 1.2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    policy, scalar = (
        tiny.write_model(tmp_path_factory.mktemp("policy"), vocab_size=259),
        tmp_path_factory.mktemp("scalar"),
    )
    tiny.write_reward_model(scalar)
    return policy, str(scalar)


def read(model, prompt, reply):
    """Log-probs and entropies."""
    ids = torch.tensor([*prompt, *reply]).long()
    distribution = torch.distributions.Categorical(logits=model(ids[None]).logits[0, len(prompt) - 1 : -1] / 0.7)
    return distribution.log_prob(ids[len(prompt) :]), distribution.entropy()


def values(model, prompt, reply):
    hidden = model.model(torch.tensor([[*prompt, *reply]]).long()).last_hidden_state
    return model.score(hidden)[0, len(prompt) - 1 : -1, 0]


def trajectories(policy, critic):
    random, found = np.random.default_rng(0), []
    for prompt, reply in ((pair.prompt, reply) for pair in PAIRS for reply in pair.completions):
        new, value = read(policy, prompt, reply)[0].detach().numpy(), values(critic, prompt, reply).detach().numpy()
        centres = dict.fromkeys(["engine_logprobs", "old_logprobs", "reference_logprobs"], new)
        centres |= {"advantages": 0 * new, "old_values": value, "returns": value}
        found.append(Trajectory(prompt, (reply,), **{k: random.normal(one, 0.3) for k, one in centres.items()}))
    return found


def policy_oracle(model, examples, by_sequence):
    replies = []
    for one in examples:
        new, entropy = read(model, one.prompt, one.completions[0])
        a, m, old, q = map(
            torch.tensor, (one.advantages, one.engine_logprobs, one.old_logprobs, one.reference_logprobs)
        )
        ratio = torch.exp(new - old)
        if by_sequence:
            ratio = ratio / ratio.detach() * math.exp((new.sum() - old.sum()).item() / len(new))
        surrogate = (
            torch.where(a > 0, ratio.clamp(max=1.3), ratio.clamp(min=0.8)) * a * torch.exp(old - m).clamp(max=1.2)
        )
        replies.append(0.2 * (torch.exp(q - new) - (q - new) - 1) - surrogate - 0.3 * entropy)
    return torch.stack([one.mean() for one in replies]).mean() if by_sequence else torch.cat(replies).mean()


def pair_oracle(model):
    losses = []
    for pair in PAIRS:
        (chosen, entropy), (rejected, _) = (read(model, pair.prompt, reply) for reply in pair.completions)
        margin = (chosen.sum() - pair.reference[0]) / len(chosen) - (rejected.sum() - pair.reference[1]) / len(rejected)
        losses.append(-torch.sigmoid(0.1 * margin).log() - 0.4 * chosen.mean() - 0.3 * entropy.mean())
    return torch.stack(losses).mean()


def value_oracle(model, examples):
    new = torch.cat([values(model, one.prompt, one.completions[0]) for one in examples])
    old, returns = (
        torch.tensor(np.concatenate([getattr(one, key) for one in examples])) for key in ("old_values", "returns")
    )
    return torch.max((new - returns) ** 2, (old + (new - old).clamp(-0.2, 0.2) - returns) ** 2).mean() / 2


def ranking_oracle(model):
    scores = [
        model(torch.tensor([[*pair.prompt, *one[:-1]]]).long()).logits[0, 0]
        for pair in PAIRS
        for one in pair.completions
    ]
    chosen, rejected = torch.stack(scores).view(-1, 2).T
    return (-torch.sigmoid(chosen - rejected).log() + 0.01 * (chosen + rejected) ** 2).mean()


def check(world, paths, layout):
    policy, critic = oracle.load(paths[0]), AutoModelForSequenceClassification.from_pretrained(paths[1])
    examples, sequence = trajectories(policy, critic), {"ratio": "sequence", "averaging": "sequence"}
    pair_loss = OnlinePreferenceLoss(PreferenceLoss("dpo", 0.1, sft_weight=0.4, average_log_probs=True), 0.7, 0.3)
    cases = [
        (policy, PolicyLoss(**POLICY), examples, lambda: policy_oracle(policy, examples, False)),
        (policy, PolicyLoss(**POLICY, **sequence), examples, lambda: policy_oracle(policy, examples, True)),
        (policy, pair_loss, PAIRS, lambda: pair_oracle(policy)),
        (critic, ValueLoss(0.2), examples, lambda: value_oracle(critic, examples)),
        (critic, RankingLoss(0.01), PAIRS, lambda: ranking_oracle(critic)),
    ]
    plain = OptimSettings(clip_grad=0, distributed=False)
    for budget in (1, 4096):
        settings = ActorSettings(path="", token_budget=budget, **layout)
        actors = {
            model: MegatronActor(Pretrained(path, scalar_head=model is critic), settings, plain, world, torch.float32)
            for model, path in zip((policy, critic), paths, strict=True)
        }
        for model, loss, batch, expected_loss in cases:
            model.zero_grad()
            (expected := expected_loss()).backward()
            metrics = actors[model].train(batch, loss, lr=0.0)
            gradients = {name: one.grad for name, one in model.named_parameters()}
            assert metrics["loss"] == pytest.approx(expected.item(), abs=2e-5)
            assert metrics["grad_norm"] == pytest.approx(
                torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-4
            )
            assert_close(
                dict(actors[model]._weight_map.stream(lambda one: one.main_grad)), gradients, atol=3e-5, rtol=0
            )

    logged = actors[policy].train(examples, PolicyLoss(temperature=0.7), lr=1e-2)["entropy"]
    assert logged == pytest.approx(
        torch.cat([read(policy, one.prompt, one.completions[0])[1] for one in examples]).mean().item(), abs=1e-5
    )
    reference = MegatronActor(Pretrained(paths[0]), replace(settings, token_budget=50), None, world, torch.float32)
    reference.set_weights(actors[policy].weights())
    assert_close(reference.logprobs(PAIRS), actors[policy].logprobs(PAIRS), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", LAYOUTS)
def test_losses_and_gradients_match_transformers(models, name):
    ranks, layout = LAYOUTS[name]
    on_ranks(ranks, check, models, layout)


def check_with_torchs_products(*arguments):
    with products_by_torch():
        check(*arguments)


def test_they_do_with_the_products_and_the_padding_of_a_gpu(models):
    on_ranks(2, check_with_torchs_products, models, LAYOUTS["tp2"][1] | {"sequence_parallel": True})

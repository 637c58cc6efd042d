import numpy as np
import pytest
import torch

from nemo_rlhf.engines.native import sampler
from nemo_rlhf.engines.native.sampler import sample
from nemo_rlhf.engines.stopping import finish
from nemo_rlhf.records import Sampling

PROBABILITIES = [0.15, 0.5, 0.0, 0.05, 0.3]
DRAWS = 20_000


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"top_p": 0.96}, PROBABILITIES),
        ({"top_p": 0.9}, [0.15, 0.5, 0, 0, 0.3]),
        ({"top_p": 0.79}, [0, 0.5, 0, 0, 0.3]),
        ({"top_p": 0.51}, [0, 0.5, 0, 0, 0.3]),
        ({"top_p": 0.49}, [0, 1, 0, 0, 0]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0, 0.3]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),  # 0.5 is 62.5% of what top-k leaves
        ({"temperature": 0.5}, [0.0225, 0.25, 0, 0.0025, 0.09]),
        ({"temperature": 0.5, "top_p": 0.9}, [0, 0.25, 0, 0, 0.09]),  # these two hold 93%
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies_match_hand_worked_distributions(settings, weights):
    logits = torch.tensor([PROBABILITIES]).log().expand(DRAWS, -1).clone()
    sampling = Sampling(**{"temperature": 1, "top_p": 1} | settings)
    tokens, logprobs = sample(logits, sampling, [np.random.default_rng(0)] * DRAWS)
    expected = np.array(weights) / sum(weights)
    if not sampling.is_greedy:
        np.testing.assert_allclose(logprobs.exp(), expected[tokens.numpy()], rtol=1e-5)
    four_sigma = 4 * np.sqrt(expected * (1 - expected) / DRAWS)
    assert (np.abs(np.bincount(tokens, minlength=5) / DRAWS - expected) <= four_sigma).all()


def test_a_large_vocabulary_is_sampled_from_exactly_its_nucleus():
    logits = 3 * torch.randn(1001, generator=torch.Generator().manual_seed(0))
    ranked, order = logits.softmax(-1).sort(descending=True)
    nucleus = set(order[ranked.cumsum(0) - ranked < 0.8].tolist())
    sampling = Sampling(temperature=1, top_p=0.8)
    tokens, _ = sample(logits.expand(5000, -1).clone(), sampling, [np.random.default_rng(0)] * 5000)
    assert set(tokens.tolist()) == nucleus


def test_importance_weights_recover_the_policy_on_the_kept_tokens():
    policy = np.array(PROBABILITIES)
    logits = torch.tensor([PROBABILITIES]).log().expand(DRAWS, -1).clone()
    tokens, logprobs = sample(logits, Sampling(temperature=1, top_p=0.7), [np.random.default_rng(0)] * DRAWS)
    importance_weights = policy[tokens.numpy()] / logprobs.exp().numpy()
    estimate = np.bincount(tokens, importance_weights, minlength=5) / DRAWS
    np.testing.assert_allclose(estimate, [0, 0.5, 0, 0, 0.3], atol=0.012)


@pytest.mark.parametrize("top_p", [1e-300, 0.31, 0.9, 0.999])
@pytest.mark.parametrize(
    "compute_mass", [sampler._compute_nucleus_mass, sampler._compute_nucleus_mass.__wrapped__], ids=["cpu", "gpu"]
)
def test_nucleus_mass_matches_its_definition(compute_mass, top_p):
    """The rows range from uniform to peaked, and rounding the logits creates ties."""
    logits = torch.randn(70, 701, generator=torch.Generator().manual_seed(0)) * torch.linspace(0, 2, 70)[:, None] ** 3
    probabilities = logits.round(decimals=1).softmax(-1)
    expected = []
    for row in probabilities.double().numpy():
        likelier_mass = (row[None] > row[:, None]) @ row
        expected.append(row[likelier_mass < top_p].sum())
    np.testing.assert_allclose(compute_mass(probabilities, top_p), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("stop", "text"), [(("lo w",), "say hel"), ((" w", "é!"), "say hello"), (("é!", "zz"), "say hello world ")]
)
def test_stop_strings_may_span_tokens_and_split_characters(chat, tokenizer, stop, text):
    ids = tokenizer.encode("say hello world é! more", add_special_tokens=False)
    ended = next(filter(None, (finish(ids[:n], [0.0] * n, Sampling(stop=stop), chat) for n in range(1, len(ids)))))
    assert (ended.text, ended.finish_reason) == (text, "stop")
    assert chat.decode(ended.tokens) == text + stop[0]

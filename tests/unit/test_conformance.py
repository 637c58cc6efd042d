"""What every engine must do, against transformers. It runs on a GPU if there is one, and with each installed engine."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
from engines import library_for, make_requests, open_engine, tokens_of
from scipy.stats import chisquare
from transformers import GenerationConfig, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.random_model import write_random_model
from nemo_rlhf.records import Request, Sampling, as_tokens

GREEDY = Sampling(max_new_tokens=12, temperature=0, ignore_eos=True)
RANDOM = Sampling(max_new_tokens=12, temperature=1.3, top_p=1, ignore_eos=True)
STOP_IDS = [1, *range(300, 320)]
NO_VLLM = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Tied, since a head that no name reaches is the easier one to leave stale. The doctor's model is not."""
    paths = [write_random_model(tmp_path_factory.mktemp("model"), seed, tie_word_embeddings=True) for seed in (0, 1)]
    GenerationConfig(eos_token_id=STOP_IDS).save_pretrained(paths[0])
    return [SimpleNamespace(path=path, weights=Pretrained(path).weights, oracle=oracle.load(path)) for path in paths]


@pytest.fixture(scope="module", params=["native", "trtllm", pytest.param("vllm", marks=NO_VLLM)])
def started(request, world, models):
    with library_for(request.param):
        session, engine = open_engine(world, models[0].path, engine=request.param, kv_cache_gib=0.25, token_budget=256)
        with closing(engine):
            tolerance = 1e-4 if session.dtype == torch.float32 else 0.2
            yield SimpleNamespace(name=request.param, engine=engine, chat=session.chat, tolerance=tolerance)


@pytest.fixture
def engine(started, models):
    started.engine.refit(models[0].weights())
    return started.engine


def assert_greedy(started, model):
    """In bf16 another token may win a near tie, so each is checked where it stands."""
    requests = make_requests()
    for request, completion in zip(requests, started.engine.generate(requests, GREEDY), strict=True):
        ids = torch.tensor([[*request.prompt, *completion.tokens]]).long()
        logprobs = model.oracle(ids).logits[0, len(request.prompt) - 1 : -1].detach().log_softmax(-1)
        assert len(completion.tokens) == 12 and completion.finish_reason == "length"
        for found in (completion.logprobs, logprobs[range(12), completion.tokens.tolist()]):
            np.testing.assert_allclose(found, logprobs.amax(-1), atol=started.tolerance)


def test_greedy_follows_the_weights_through_refits_with_and_without_unloading(started, engine, models):
    assert_greedy(started, models[0])
    engine.refit(models[1].weights())
    assert_greedy(started, models[1])
    engine.unload()
    engine.refit(models[0].weights())
    engine.unload()
    engine.refit(models[0].weights())
    assert_greedy(started, models[0])


def test_a_sender_may_reuse_its_buffer(started, engine, models):
    def through_one_buffer():
        buffer = torch.empty(320 * 256)
        for name, tensor in models[1].weights():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    engine.refit(through_one_buffer())
    assert_greedy(started, models[1])


def test_sampled_logprobs_are_at_the_temperature(started, engine, models):
    requests = make_requests()
    for request, completion in zip(requests, engine.generate(requests, RANDOM), strict=True):
        expected = oracle.logprobs(models[0].oracle, request.prompt, completion.tokens, 1.3).detach()
        np.testing.assert_allclose(completion.logprobs, expected, atol=started.tolerance)


def test_the_repetition_penalty_is_that_of_transformers(started, engine, models):
    requests, penalise = make_requests()[:6], RepetitionPenaltyLogitsProcessor(3.0)
    for request, one in zip(requests, engine.generate(requests, replace(RANDOM, repetition_penalty=3.0)), strict=True):
        ids, start = torch.tensor([[*request.prompt, *one.tokens]]).long(), len(request.prompt)
        logits = models[0].oracle(ids).logits.detach()
        expected = [
            (penalise(ids[:, :n], logits[:, n - 1])[0] / 1.3).log_softmax(-1)[ids[0, n]]
            for n in range(start, start + 12)
        ]
        np.testing.assert_allclose(one.logprobs, expected, atol=2 * started.tolerance)


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_p": 0.5}, {"top_k": 8, "top_p": 0.7}], ids=str)
def test_samples_follow_temperature_top_k_and_top_p(started, engine, models, cut):
    prompt, sampling = make_requests()[2].prompt, replace(RANDOM, max_new_tokens=1, temperature=0.8, **cut)
    tempered = (oracle.next_probabilities(models[0].oracle, prompt).log()[None] / 0.8).log_softmax(-1)
    kept = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 320)(None, tempered)).softmax(-1)[
        0
    ]
    completions = engine.generate([Request(prompt, seed) for seed in range(400)], sampling)
    counts = Counter(int(completion.tokens[0]) for completion in completions)
    inside = kept.nonzero()[:, 0].tolist()
    observed = np.array([counts[token] for token in inside])
    assert len(inside) > 2 and observed.sum() >= (400 if started.tolerance < 0.1 else 340)  # rounding moves the edge
    assert chisquare(observed, kept[inside].numpy() * observed.sum()).pvalue > 1e-4
    expected = kept.log()
    gaps = [one.logprobs[0] - expected[one.tokens[0]] for one in completions if one.tokens[0] in inside]
    assert np.abs(gaps).max() < 3 * started.tolerance


def test_top_k_of_one_reports_greedy_logprobs(started, engine, models):
    requests = make_requests()[:4]
    for request, completion in zip(requests, engine.generate(requests, replace(RANDOM, top_k=1)), strict=True):
        expected = oracle.logprobs(models[0].oracle, request.prompt, completion.tokens).detach()
        np.testing.assert_allclose(completion.logprobs, expected, atol=started.tolerance)


def test_samples_differ_within_a_call_between_seeds_and_after_a_refit(engine, models):
    prompt = make_requests()[2].prompt
    first = tokens_of(engine.generate([Request(prompt, seed) for seed in range(8)], RANDOM))
    engine.unload()
    engine.refit(models[0].weights())
    second = tokens_of(engine.generate([Request(prompt, seed) for seed in range(8, 16)], RANDOM))
    assert len(set(map(tuple, first + second))) == 16


def test_every_stop_token_ends_a_sample_and_stays_in_it(started, engine):
    requests = [replace(request, seed=100 * n + request.seed) for request in make_requests() for n in range(6)]
    completions = engine.generate(requests, replace(RANDOM, ignore_eos=False, max_new_tokens=8))
    for one in completions:
        stopped = one.tokens[-1] in STOP_IDS
        assert not set(one.tokens[:-1]) & set(STOP_IDS) and len(one.logprobs) == len(one.tokens)
        assert (one.finish_reason, True) == ("stop" if stopped else "length", stopped or len(one.tokens) == 8)
        assert one.text == started.chat.decode(one.tokens[: len(one.tokens) - stopped])
    assert len({one.tokens[-1] for one in completions if one.finish_reason == "stop"}) > 5
    assert any(set(one.tokens[:-1]) & set(STOP_IDS) for one in engine.generate(requests[:30], RANDOM))


def test_a_stop_string_ends_a_sample_at_the_token_that_completes_it(started, engine, models):
    requests, stops = make_requests(), ("e", "o", "acj")
    completions = engine.generate(requests, replace(RANDOM, max_new_tokens=70, stop=stops))
    for request, one in zip(requests, completions, strict=True):
        before, whole = started.chat.decode(one.tokens[:-1]), started.chat.decode(one.tokens)
        assert not any(stop in before for stop in stops)
        if starts := [whole.index(stop) for stop in stops if stop in whole]:
            assert (one.finish_reason, one.text) == ("stop", whole[: min(starts)])
        else:
            assert (one.finish_reason, len(one.tokens), one.text) == ("length", 70, whole)
        expected = oracle.logprobs(models[0].oracle, request.prompt, one.tokens, 1.3).detach()
        np.testing.assert_allclose(one.logprobs, expected, atol=started.tolerance)
    assert any(one.finish_reason == "stop" and len(one.tokens) > 32 for one in completions)


def test_next_token_logprobs_are_exact_however_unlikely_or_many(started, engine, models):
    prompts = [request.prompt for request in make_requests()] + [as_tokens(np.arange(1500) % 250)]
    expected = np.stack([oracle.next_probabilities(models[0].oracle, prompt).log() for prompt in prompts])
    for candidates in ([200, 4], range(319, 9, -1)):
        found = engine.next_token_logprobs(prompts, as_tokens(candidates))
        np.testing.assert_allclose(found, expected[:, list(candidates)], atol=2 * started.tolerance)
    assert engine.next_token_logprobs([], as_tokens([4])) == engine.generate([], GREEDY) == []


def test_a_request_that_cannot_fit_is_refused_and_the_engine_goes_on(started, engine, models):
    with pytest.raises(UserError, match=r"One sample needs \d+ tokens.*kv_cache_gib"):
        engine.generate(make_requests()[:1], replace(GREEDY, max_new_tokens=10**6))
    assert_greedy(started, models[0])


def test_an_unloaded_or_partly_refitted_engine_does_not_generate(started, engine, models):
    weights = list(models[0].weights())
    engine.unload()
    for sent, complaint in [
        (weights[:-1], r"left out model\.norm\.weight"),
        ([*weights, ("misspelt", weights[0][1])], "no place for"),
        ([(name, tensor[:-1]) for name, tensor in weights], "no place for"),
    ]:
        with pytest.raises(RuntimeError, match="no weights"):
            engine.generate(make_requests(), GREEDY)
        with pytest.raises(RuntimeError, match=complaint):
            engine.refit(sent)
    engine.refit(weights)
    assert_greedy(started, models[0])


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 24}


@NO_VLLM
@pytest.mark.parametrize(
    "config",
    [
        {"family": "mistral", "sliding_window": 24},
        {"family": "qwen2", "max_window_layers": 0, **SLIDING_WINDOW},
        {"family": "qwen3_moe", "norm_topk_prob": False, **EXPERTS, **SLIDING_WINDOW},
    ],
    ids=lambda config: config["family"],
)
def test_vllm_matches_transformers_on_models_that_trtllm_rejects(world, tmp_path, config):
    path = write_random_model(tmp_path, **config)
    session, engine = open_engine(world, path, engine="vllm", kv_cache_gib=0.25, token_budget=256)
    with closing(engine):
        engine.refit(session.source.weights())
        tolerance = 1e-4 if session.dtype == torch.float32 else 0.2
        assert_greedy(SimpleNamespace(engine=engine, tolerance=tolerance), SimpleNamespace(oracle=oracle.load(path)))

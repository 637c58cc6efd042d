"""What the native engine promises beyond test_conformance.py."""

import weakref
from dataclasses import replace

import numpy as np
import oracle
import pytest
import tiny
import torch
from actors import products_by_torch
from engines import make_requests, open_engine, tokens_of
from ranks import on_ranks
from transformers import TopPLogitsWarper

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.engines.external import handles
from nemo_rlhf.engines.native.engine import NativeEngine
from nemo_rlhf.engines.native.model import CachedModel
from nemo_rlhf.engines.replicas import Replicas
from nemo_rlhf.engines.settings import GenerationSettings
from nemo_rlhf.engines.sizing import engine_size
from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Sampling, as_tokens

GREEDY = Sampling(max_new_tokens=12, temperature=0, ignore_eos=True)
RANDOM = Sampling(max_new_tokens=12, temperature=1.3, top_p=0.9)
TOKEN_GIB = 2 * 2 * 2 * 8 * 4 / 2**30  # keys and values, layers, key heads, head size, bytes


def start(path, dtype=torch.float32, eos_ids=(), **settings):
    source = Pretrained(str(path))
    chat = Chat(source.tokenizer, {*source.eos_token_ids, *eos_ids})
    engine = NativeEngine(
        source,
        chat,
        engine_size(GenerationSettings(**settings), source.config, dtype, None),
        torch.device("cpu"),
        dtype,
    )
    engine.refit(source.weights())
    return engine


def assert_greedy_matches(engine, path):
    model, requests = oracle.load(path), make_requests()
    for request, completion in zip(requests, engine.generate(requests, GREEDY), strict=True):
        ids = torch.tensor(request.prompt)[None].long()
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=-1)
        assert completion.tokens.tolist() == expected[0, len(request.prompt) :].tolist()
        logprobs = oracle.logprobs(model, request.prompt, completion.tokens).detach()
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=2e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"token_budget": 7}, {"kv_cache_gib": 312 * TOKEN_GIB}], ids=["roomy", "budget", "small_cache"]
)
def test_greedy_matches_transformers_before_and_after_a_refit(files, tmp_path, settings):
    engine = start(files / "model", **settings)
    assert_greedy_matches(engine, files / "model")
    other = tiny.write_model(tmp_path, seed=1)
    engine.refit(Pretrained(other).weights())
    assert_greedy_matches(engine, other)


@pytest.mark.parametrize("has_onednn", [False, True][: 1 + torch.backends.mkldnn.is_available()])
def test_greedy_matches_transformers_on_a_cpu_that_leaves_the_products_to_torch(files, monkeypatch, has_onednn):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
    with products_by_torch():
        assert_greedy_matches(start(files / "model"), files / "model")


def test_the_cache_grows_with_its_use_and_is_freed_at_once(files):
    engine, first = start(files / "model"), max(make_requests(), key=lambda request: len(request.prompt))
    engine.generate([first], GREEDY)
    held = engine._model._cache[0].shape[2]
    assert_greedy_matches(engine, files / "model")  # which reads the first prompt's keys again
    assert held < min(2 * len(first.prompt), engine._model._cache[0].shape[2])
    caches = list(map(weakref.ref, engine._model._cache))
    engine.unload()
    assert all(cache() is None for cache in caches)


def test_an_untied_model_with_rows_that_its_tokenizer_lacks(tmp_path):
    path = tiny.write_model(tmp_path, vocab_size=400, tie_word_embeddings=False)
    engine = start(path)
    assert_greedy_matches(engine, path)
    assert max(map(max, tokens_of(engine.generate(make_requests(), GREEDY)))) >= 256


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_sampled_logprobs_are_at_the_temperature_and_renormalized_after_top_p(files, dtype, tolerance):
    model, requests = oracle.load(files / "model"), make_requests()
    completions = start(files / "model", dtype).generate(requests, RANDOM)
    expected = []
    for request, completion in zip(requests, completions, strict=True):
        ids = torch.tensor([[*request.prompt, *completion.tokens]]).long()
        logits = model(ids).logits[0, len(request.prompt) - 1 : -1] / 1.3
        nucleus_log_sum = TopPLogitsWarper(0.9)(None, logits).logsumexp(-1)
        expected.append(logits.gather(-1, ids[0, len(request.prompt) :, None])[:, 0] - nucleus_log_sum)
    found = np.concatenate([completion.logprobs for completion in completions])
    assert np.abs(found - torch.cat(expected).detach().numpy()).mean() < tolerance


def test_reading_on_from_samples_computes_only_the_new_tokens(files, monkeypatch):
    engine, model, requests = start(files / "model"), oracle.load(files / "model"), make_requests()
    computed, forward = [], engine._model.forward
    monkeypatch.setattr(engine._model, "forward", lambda **kw: computed.append(len(kw["slots"])) or forward(**kw))
    completions = engine.generate(requests, GREEDY)
    distinct = {tuple(request.prompt[:length]) for request in requests for length in range(1, len(request.prompt))}
    assert sum(computed) == len(distinct) + 12 * len({tuple(request.prompt) for request in requests})

    computed.clear()
    prompts = [
        np.concatenate([r.prompt, c.tokens[:5], as_tokens([9])]) for r, c in zip(requests, completions, strict=True)
    ]
    found = engine.next_token_logprobs(prompts, as_tokens([4, 200]))
    assert sum(computed) == len(set(map(tuple, prompts)))
    expected = [oracle.next_probabilities(model, prompt)[[4, 200]].log() for prompt in prompts]
    np.testing.assert_allclose(found, np.stack(expected), atol=2e-5)


@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_a_few_new_tokens_after_each_of_many_prefixes(tmp_path, family):
    engine, requests = start(tiny.write_model(tmp_path, **tiny.FAMILIES[family])), make_requests()
    engine.generate(requests, GREEDY)
    prompts = [
        np.concatenate([one.prompt, as_tokens([7, 8, n % 2, 9, 10][: 2 + n % 4])]) for n, one in enumerate(requests)
    ]
    model = oracle.load(tmp_path)
    expected = [oracle.next_probabilities(model, prompt)[[4, 200]].log() for prompt in prompts]
    np.testing.assert_allclose(engine.next_token_logprobs(prompts, as_tokens([4, 200])), np.stack(expected), atol=2e-5)


def sample_on_replicas(world, path):
    engine = Replicas(start(path), world)
    assert engine.generate([], RANDOM) == []
    assert len(engine.generate(make_requests()[:1], RANDOM)) == 1
    return tokens_of(engine.generate(make_requests(), RANDOM))


def test_samples_depend_on_the_seed_and_not_on_the_batch_or_the_ranks(files):
    engine, requests = start(files / "model"), make_requests()
    together = tokens_of(engine.generate(requests, RANDOM))
    assert len({tuple(tokens) for tokens in together}) == len(requests)
    assert [tokens_of(start(files / "model").generate([request], RANDOM))[0] for request in requests[:8]] == together[
        :8
    ]
    assert tokens_of(engine.generate(requests[::-1], RANDOM)) == together[::-1]
    assert tokens_of(start(files / "model", kv_cache_gib=312 * TOKEN_GIB).generate(requests, RANDOM)) == together
    for ranks in (2, 3):
        assert on_ranks(ranks, sample_on_replicas, files / "model") == [together] * ranks
    reseeded = engine.generate([replace(request, seed=request.seed + 100) for request in requests], RANDOM)
    assert all(a != b for a, b in zip(tokens_of(reseeded), together, strict=True))


def test_every_stop_token_ends_a_sample_and_stays_in_it(files):
    requests, sampling = make_requests(), replace(RANDOM, ignore_eos=True)
    unstopped = tokens_of(start(files / "model").generate(requests, sampling))
    stops = {2, unstopped[0][3], unstopped[1][11]}
    completions = start(files / "model", eos_ids=stops).generate(requests, RANDOM)
    for whole, completion in zip(unstopped, completions, strict=True):
        ends = [place for place, token in enumerate(whole) if token in stops]
        assert completion.tokens.tolist() == (whole[: ends[0] + 1] if ends else whole)
        assert completion.finish_reason == ("stop" if ends else "length")


def test_where_no_token_ends_a_turn_the_next_turns_text_does(world, files, tmp_path):
    requests, tokenizer = make_requests()[:1], tiny.byte_tokenizer()
    [whole] = start(files / "model").generate(requests, GREEDY)
    letter = next(one for one in whole.text[1:] if one.isascii() and one.isalpha())
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n" + letter + "\n{% endfor %}"
    session, engine = open_engine(world, tiny.write_model(tmp_path, tokenizer), engine="native")
    engine.refit(session.source.weights())
    [cut] = engine.generate(requests, replace(GREEDY, ignore_eos=False))
    assert (cut.text, cut.finish_reason) == (whole.text.partition(letter)[0], "stop")


def test_a_sample_that_cannot_fit_is_refused(files):
    with pytest.raises(UserError, match=r"needs 311 tokens.*holds 310.*kv_cache_gib"):
        start(files / "model", kv_cache_gib=310 * TOKEN_GIB).generate(make_requests(), GREEDY)


@pytest.mark.parametrize("engine", ["native", "external"])
def test_bf16_engine_keeps_small_update_in_fp32_weights(files, engine):
    """The update is an eighth of a bf16 step, which round-to-nearest would discard."""
    source = Pretrained(str(files / "model"))
    update = 2**-10
    weights = {name: torch.full(shape, 1 + update) for name, shape in source.shapes.items()}
    device = torch.device("cpu")
    if engine == "native":
        embedding = CachedModel(source, weights.items(), 8, device, torch.bfloat16)._embedding
    else:
        embedding = dict(next(handles.buckets(weights.items(), device, torch.bfloat16)))["model.embed_tokens.weight"]
    assert embedding.dtype == torch.bfloat16
    assert embedding.double().mean().item() - 1 == pytest.approx(update, rel=0.15)

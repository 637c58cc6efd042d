"""What a CPU can show of the code that only a GPU runs. tests/gpu has the rest."""

import functools
import inspect
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from engines import make_requests, open_engine, tokens_of
from hypothesis import given, settings
from hypothesis import strategies as st
from paged import plain_paged_attention
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_map_only

from nemo_rlhf.attention import flex, rotate
from nemo_rlhf.attention.in_place import InPlaceAttention
from nemo_rlhf.attention.packing import pack
from nemo_rlhf.engines.native import engine as native
from nemo_rlhf.engines.native import graph_decoder, layers
from nemo_rlhf.engines.native.model import CachedModel
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.records import Example, Sampling, as_tokens

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def visible_by_tiles(mask):
    """What a kernel sees: all of a full tile, what the rule lets through of a partial one, and nothing of the rest."""
    queries, keys = (torch.arange(size) for size in mask.seq_lengths)
    rule, seen = mask.mask_mod(None, None, queries[:, None], keys), torch.zeros(mask.seq_lengths, dtype=torch.int)
    for counts, columns, tiles in [
        (mask.kv_num_blocks, mask.kv_indices, rule),
        (mask.full_kv_num_blocks, mask.full_kv_indices, torch.ones_like(rule)),
    ]:
        for row, count in enumerate(counts[0, 0]):
            for column in columns[0, 0, row, :count]:
                tile = tuple(slice(n * flex.TILE, (n + 1) * flex.TILE) for n in (row, column))
                seen[tile] += tiles[tile]
    return seen


def assert_sees_the_tree(segments, length):
    attention = flex.FlexAttention(segments, length, CPU)
    seen = visible_by_tiles(attention._mask)
    by_slot = torch.zeros(len(seen), int(attention._slots.max()) + 1, dtype=torch.int).index_add_(
        1, attention._slots, seen
    )
    expected = torch.zeros_like(by_slot)
    for segment in segments:
        for later, query in enumerate(segment.queries[::-1]):
            expected[query, segment.keys[: len(segment.keys) - later]] = 1
    assert torch.equal(by_slot, expected)
    return attention


runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 150)), min_size=1, max_size=3)
texts = runs.map(lambda parts: as_tokens(token for token, count in parts for _ in range(count)))


@settings(max_examples=40)
@given(st.lists(st.builds(Example, texts, st.tuples(texts, texts)), min_size=1, max_size=3), st.integers(0, 9))
def test_the_block_mask_is_the_trees(examples, padding):
    batch = pack(examples)
    assert_sees_the_tree(batch.segments, len(batch.tokens) + padding)


def test_tiles_that_hold_nothing_are_skipped_and_a_shared_prompts_need_no_mask():
    batch = pack([Example(as_tokens([9] * 256), tuple(as_tokens([n] * 257) for n in range(4)))])
    mask = flex.FlexAttention(batch.segments, len(batch.tokens), CPU)._mask
    assert mask.kv_num_blocks.flatten().tolist() == [1] * 10  # the diagonal
    assert mask.full_kv_num_blocks.flatten().tolist() == [0, 1, *[2, 3] * 4]


def test_the_engine_gives_the_same_samples_with_the_gpus_attention_and_tables(world, files, monkeypatch):
    def samples():
        session, engine = open_engine(world, files / "model", engine="native", token_budget=11, kv_cache_gib=1e-4)
        engine.refit(session.source.weights())
        short = [request for request in make_requests() if len(request.prompt) < 64]
        return [
            one
            for requests in (short, make_requests())
            for one in engine.generate(requests, Sampling(max_new_tokens=9))
        ]

    expected, recorded = samples(), []
    decoder = functools.partial(
        graph_decoder.GraphDecoder, attend=plain_paged_attention, record=lambda step: recorded.append(step) or step
    )
    monkeypatch.setattr(graph_decoder, "MIN_WIDTH", 16)
    monkeypatch.setattr(native, "graph_decoder", lambda model, size, *_: decoder(model, size))
    monkeypatch.setattr(native, "tree_attention", lambda segments, length, *_: assert_sees_the_tree(segments, length))
    monkeypatch.setattr(flex, "_kernel", lambda: dense_flex)
    found = samples()
    assert tokens_of(found) == tokens_of(expected) and 2 < len(recorded) < 9
    np.testing.assert_allclose(
        *(np.concatenate([one.logprobs for one in side]) for side in (found, expected)), atol=2e-5
    )


def dense_flex(query, key, value, block_mask, enable_gqa, **_):
    mask = visible_by_tiles(block_mask).bool()
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=enable_gqa)


def test_torchs_flex_attention_takes_the_mask(monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    batch = pack([Example(request.prompt, (request.prompt[::-1],)) for request in make_requests()[:6]])
    length = len(batch.tokens)
    states = torch.randn(length, 4, 8), *torch.randn(2, 2, length, 8)
    found = flex.FlexAttention(batch.segments, length, CPU)(*states)
    torch.testing.assert_close(found, InPlaceAttention(batch.segments, length)(*states))


def test_the_gpus_element_wise_work_gives_the_kernels_numbers_and_traces_whole():
    torch.manual_seed(0)
    joined, gains, angles = torch.randn(5, 7, 16), torch.rand(2, 16), torch.randn(5, 1, 8).repeat(1, 1, 2)
    for function, arguments in [
        (rotate, (joined, angles.cos(), angles.sin())),
        (layers.norm, (joined, gains[0], 0.1)),
        (layers.swiglu, (joined,)),
    ]:
        torch.testing.assert_close(inspect.unwrap(function)(*arguments), function(*arguments))
        trace_whole(function, *arguments)
    trace_whole(layers._turned, joined, angles.cos(), angles.sin(), 2, list(gains), 0.1)


def trace_whole(function, *arguments):
    off_the_cpu = tree_map_only(torch.Tensor, lambda one: one.to("meta"), arguments)
    torch.compile(inspect.unwrap(function), backend="eager", fullgraph=True)(*off_the_cpu)


def test_a_gpu_caches_what_the_kernel_does():
    torch.manual_seed(0)
    joined, gains, angles = torch.randn(5, 7, 16), torch.rand(2, 16), torch.randn(5, 1, 8).repeat(1, 1, 2)
    caches, slots = torch.zeros(2, 2, 2, 9, 16), torch.tensor([8, 0, 3, 4])  # the last token is padding
    queries = [
        position(joined.clone(), angles.cos(), angles.sin(), list(gains), 0.1, cache, slots)
        for position, cache in zip([inspect.unwrap(layers._position), layers._position], caches, strict=True)
    ]
    torch.testing.assert_close(*zip(queries, caches, strict=True))


def test_a_decoding_step_never_reads_from_the_device(files):
    """A CUDA graph could not record that. On the meta device it raises."""
    source, meta = Pretrained(str(files / "model")), torch.device("meta")
    model = CachedModel(source, source.weights(), 64, meta, torch.bfloat16)
    model.reserve(1)
    table, inputs = torch.empty(9, 32, dtype=torch.int32, device=meta), torch.empty(3, 8, dtype=torch.long, device=meta)
    with torch.inference_mode():
        assert graph_decoder._step(model, plain_paged_attention, table, inputs).shape == (8, 32)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_the_decoding_kernel_in_tritons_interpreter():
    program = "import torch, paged; paged.check_paged_attention('cpu', torch.float32, 1e-5)"
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)

"""The CPU's kernels against torch in float64."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from engines import make_requests
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rlhf.attention.in_place import InPlaceAttention
from nemo_rlhf.attention.packing import pack
from nemo_rlhf.kernels import layers, training, vocabulary
from nemo_rlhf.kernels.products import Panels
from nemo_rlhf.records import Example

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def draw(dtype, *shapes, scale=1):
    torch.manual_seed(0)
    return [(scale * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]


def assert_rounds_to(found, exact):
    """No further off than rounding once to its precision, and fp32's arithmetic, explain."""
    for one, wanted in zip(found, exact, strict=True):
        rounding = 2**-8 if one.dtype == torch.bfloat16 else 0
        assert_close(one.double(), wanted.double(), rtol=rounding + 2e-5, atol=3e-6 * wanted.abs().max().item())


def exactly(tensors):
    return [one.detach().double().requires_grad_() for one in tensors]


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    assert torch.get_num_threads() == request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("dtype", "dim", "window", "threads"),
    [(torch.float32, 40, None, 1), (torch.float32, 40, 17, 3), (torch.bfloat16, 96, None, 4)],
    indirect=["threads"],
)
def test_attention_and_its_gradients(dtype, dim, window, threads):
    batch = pack([Example(request.prompt, (request.prompt[::-1][:30],)) for request in make_requests()])
    length = len(batch.tokens)
    *states, gradient = draw(dtype, (length, 6, dim), (2, length, dim), (2, length, dim), (length, 6, dim), scale=2)
    seen = torch.zeros(length, length, dtype=torch.bool)
    for segment in batch.segments:
        for later, token in enumerate(segment.queries[::-1]):
            seen[token, segment.keys[: len(segment.keys) - later][-(window or length) :]] = True
    query, key, value = exact = exactly(states)
    expected = scaled_dot_product_attention(query.transpose(0, 1), key, value, seen, enable_gqa=True).transpose(0, 1)
    found = InPlaceAttention(batch.segments, length, window)(*states)
    assert_rounds_to(
        [found, *torch.autograd.grad(found, states, gradient)],
        [expected, *torch.autograd.grad(expected, exact, gradient.double())],
    )


def turned(states, cos, sin):
    return apply_rotary_pos_emb(states, states, cos[:, 0], sin[:, 0])[0]


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate) * up


@both_precisions
def test_queries_and_keys_are_turned_and_values_are_not(dtype):
    joined, angles = draw(dtype, (5, 7, 40), (5, 1, 20), scale=60)
    cos, sin = (part.repeat(1, 1, 2) for part in (angles.cos(), angles.sin()))
    query, key, _ = turned(*exactly([joined, cos, sin])).split([3, 2, 2], dim=1)
    cache, slots = torch.zeros(2, 2, 9, 40, dtype=dtype), torch.tensor([8, 0, 3, 4, 1])
    found = layers.position(joined, cos, sin, [], 0, cache, slots)
    assert_rounds_to([found, *cache[:, :, slots].transpose(1, 2)], [query, key, joined[:, 5:]])


@both_precisions
@pytest.mark.parametrize("scale", [1, 60])
def test_a_layers_element_wise_work_and_its_gradients(dtype, scale):
    hidden, weight, angles = draw(dtype, (70, 3, 202), (202,), (70, 1, 101), scale=scale)
    cos, sin = (part.detach().repeat(1, 1, 2) for part in (angles.cos(), angles.sin()))
    for kernel, oracle, inputs, constants in [
        (training.Norm, lambda rows, gains, eps: rms_norm(rows, [202], gains, eps), [hidden, weight], [500.0]),
        (training.SwiGlu, swiglu, [hidden], []),
        (training.Rotation, turned, [hidden], [cos, sin]),
    ]:
        exact = exactly(inputs)
        found, expected = kernel.apply(*inputs, *constants), oracle(*exact, *constants)
        gradient = torch.randn_like(found)
        assert_rounds_to(
            [found, *torch.autograd.grad(found, inputs, gradient)],
            [expected, *torch.autograd.grad(expected, exact, gradient.double())],
        )


def test_a_bf16_gradient_is_added_in_fp32():
    (total,), (term,) = draw(torch.float32, (70, 33), scale=1000), draw(torch.bfloat16, (33, 70))
    expected = total + term.T
    training.accumulate(total, term.T)
    assert torch.equal(total, expected)


@both_precisions
@pytest.mark.parametrize(
    ("rows", "width", "height", "threads"), [(1, 64, 128, 1), (13, 33, 202, 3), (50, 10, 6, 4)], indirect=["threads"]
)
def test_products_with_a_weight(dtype, rows, width, height, threads):
    inputs, weight, total = (one.detach() for one in draw(dtype, (rows, width), (height, width), (rows, height)))
    product = inputs.double() @ weight.double().T
    expected = [product, swiglu(product), total + product]
    Panels(weight).add_to(total, inputs)
    assert_rounds_to([Panels(weight)(inputs), Panels(weight, is_gated=True)(inputs), total], expected)
    assert torch.equal(Panels(weight)(inputs[-1:]), Panels(weight)(inputs)[-1:])


@both_precisions
@pytest.mark.parametrize(
    ("rows", "width", "height", "threads"),
    [(1, 64, 128, 1), (301, 33, 203, 3), (4099, 70, 6, 2), (7, 130, 8195, 4)],
    indirect=["threads"],
)
def test_a_products_gradients(dtype, rows, width, height, threads):
    *factors, gradient = draw(dtype, (rows, width), (height, width), (rows, height))
    exact, total = exactly(factors), torch.ones(height, width)
    product = exact[0] @ exact[1].T
    d_inputs, d_weight = torch.autograd.grad(product, exact, gradient.double())
    found = training.Product.apply(*factors, None)
    assert_rounds_to([found, *torch.autograd.grad(found, factors, gradient)], [product, d_inputs, d_weight])
    training.Product.apply(*factors, total).backward(gradient)
    assert_rounds_to([total], [1 + d_weight])
    assert factors[1].grad is None
    for count in (rows, 0):  # a frozen weight, and an idle expert
        found = training.Product.apply(factors[0][:count], factors[1].detach(), None)
        (d_found,) = torch.autograd.grad(found, factors[0], gradient[:count])
        assert_rounds_to([d_found], [d_inputs * bool(count)])


@both_precisions
def test_a_vocabularys_summary_and_its_gradients(dtype):
    (logits,), (gradient,) = draw(dtype, (6, 50_001), scale=4), draw(torch.float32, (6, 3))
    targets = torch.tensor([0, 50_000, 7, 7, logits[4].argmax(), logits[5].argmin()])
    (exact,), found = exactly([logits]), vocabulary.Summary.apply(logits, targets, 0.7)
    chances = torch.distributions.Categorical(logits=exact / 0.7)
    expected = torch.stack([chances.log_prob(targets), chances.entropy(), (exact / 0.7).logsumexp(dim=1)], dim=1)
    assert_rounds_to(
        [*found.T, vocabulary.probabilities(logits, 0.7), *torch.autograd.grad(found, logits, gradient)],
        [*expected.T, chances.probs, *torch.autograd.grad(expected, exact, gradient.double())],
    )


@both_precisions
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 99, 199])
def test_a_number_that_is_not_finite_is_not_hidden(dtype, fault, place):
    rows = torch.ones(2, 200, dtype=dtype).index_put_(
        (torch.tensor(1), torch.tensor(place)), torch.tensor(fault, dtype=dtype)
    )
    for result in (
        vocabulary.Summary.apply(rows, torch.tensor([5, 5]), 1.0)[:, :1],
        vocabulary.probabilities(rows, 1.0),
        layers.norm(rows, rows[0], 1e-5),
        training.SwiGlu.apply(rows),
        Panels(rows[:1].repeat(2, 1), is_gated=True)(rows),
    ):
        assert result.isfinite().all(dim=1).tolist() == [True, False]


def test_the_process_that_compiles_gets_the_same_bits_as_later_ones(tmp_path):
    program = """if True:
        import torch
        from nemo_rlhf.kernels.vocabulary import Summary
        torch.manual_seed(0)
        logits = torch.randn(9, 301, requires_grad=True)
        Summary.apply(logits, torch.arange(9), 0.7).backward(torch.randn(9, 3))
        print(logits.grad.tolist())
    """
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert len({subprocess.check_output([sys.executable, "-c", program], env=variables) for _ in range(2)}) == 1


def test_a_token_that_is_ruled_out_has_no_chance_at_all():
    logits = torch.tensor([[-np.inf, 3.0, -1e30, 3.0]])
    assert vocabulary.probabilities(logits, 0.1).tolist() == [[0, 0.5, 0, 0.5]]

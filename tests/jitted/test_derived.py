"""The backward that `jit` derives when none is attached."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.workloads.attention import causal_attention
from loopwright.jitted import derived, runner
from loopwright.support.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("untuned_backward")
UNTUNED = {"emulate": True, "budget": 0, "like": {"none": 0}}


@pytest.fixture
def kernels(monkeypatch):
    """The pipeline of each kernel that a call asks for."""
    asked, load = [], runner.load
    monkeypatch.setattr(runner, "load", lambda pipeline, *rest: asked.append(pipeline) or load(pipeline, *rest))
    return asked


def layer(x, weight, labels):
    return np.tanh(x @ weight) * labels[:, None].astype(np.float32)


def their_layer(x, weight, labels):
    return (x @ weight).tanh() * labels[:, None]


@pytest.mark.slow
def test_gradients_match_pytorch_eagerly_through_the_operator_and_compiled(torch, draw):
    jitted = lw.jit(layer, **UNTUNED)
    x, weight, labels = draw(5, 6, requires_grad=True), draw(6, 4, requires_grad=True), (3 * draw(5)).int()
    operator, compiled = jitted.operator(x, weight, labels), torch.compile(jitted, fullgraph=True, backend="aot_eager")

    def outcome(function):
        result = function(x, weight, labels)
        return result, torch.autograd.grad(result.sin().sum(), (x, weight))

    for function in (jitted, operator, compiled):
        torch.testing.assert_close(outcome(function), outcome(their_layer))
    assert set(torch.library.opcheck(operator, (x, weight, labels)).values()) == {"SUCCESS"}


def test_only_the_needed_gradient_is_computed_and_a_broadcast_one_is_read_where_it_lies(torch, draw, kernels):
    def product(x, y):
        return x * y

    jitted, x, y = lw.jit(product, **UNTUNED), draw(3, 7, requires_grad=True), draw(3, 7)
    result = jitted(x, y)
    assert [saved.data_ptr() for saved in result.grad_fn.saved_tensors] == [y.data_ptr()]
    result.sum().backward()
    assert x.grad.equal(y)
    forward, backward = kernels
    assert forward == lw.trace(product, x, y)
    assert (len(backward.outputs), [spec.strides for spec in backward.inputs.values()]) == (1, [(0, 0), None])


def test_nothing_is_derived_under_no_grad_and_a_failure_waits_for_the_backward(torch, draw, monkeypatch):
    attempts = []

    def refuse(pipeline, wanted):
        attempts.append(wanted)
        raise ArgumentError("it has no derivative")

    monkeypatch.setattr(derived, "Split", refuse)
    shifted, x = lw.jit(lambda x: x + 1.25, **UNTUNED), draw(3, requires_grad=True)
    with torch.no_grad():
        assert not shifted(x).requires_grad and not attempts
    result = shifted(x)
    assert result.equal(x + 1.25)
    with pytest.raises(lw.Error, match=r"cannot be derived: it has no derivative\. Attach one with @lambda\.backward"):
        result.sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_unused_result_adds_nothing_to_the_gradients_even_where_its_slope_is_infinite(torch, draw, is_compiled):
    jitted = lw.jit(lambda x, y, z: (3 * x, (np.sqrt(x) * y).sum(), z + 1), **UNTUNED)
    x, y, z = torch.zeros_like(draw(4), requires_grad=True), draw(4, requires_grad=True), draw(4)
    assert [result.requires_grad for result in jitted(x, y, z)] == [True, True, False]

    def first(x, y):
        return jitted(x, y, z)[0]

    (torch.compile(first, fullgraph=True, backend="aot_eager") if is_compiled else first)(x, y).sum().backward()
    assert (x.grad.tolist(), y.grad) == ([3] * 4, None)


def test_attention_keeps_no_scores_for_autograd_and_is_as_accurate_as_pytorchs(torch, draw):
    *inputs, upstream = (draw(1, 1, 96, 32).bfloat16() for _ in range(4))

    def outcome(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        saved = [x.numel() for x in getattr(result.grad_fn, "saved_tensors", ())]
        return saved, torch.stack(torch.autograd.grad(result, leaves, upstream.to(dtype))).double()

    def theirs(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    saved, ours = outcome(lw.jit(causal_attention, **UNTUNED), torch.bfloat16)
    (_, narrow), (_, exact) = outcome(theirs, torch.bfloat16), outcome(theirs, torch.float64)
    assert sorted(saved) == [96] * 2 + [96 * 32] * 4
    assert (ours - exact).norm() < 1.5 * (narrow - exact).norm()

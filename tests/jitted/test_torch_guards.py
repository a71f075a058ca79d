"""Captured tensors, modules, backwards and `torch.compile` follow changes too, on the emulator and on the GPU."""

import copy
import gc
import itertools
import types
import weakref

import numpy as np
import pytest

import loopwright as lw
from support.consumers import need_module

need_module("torch")

UNTUNED = {"emulate": True, "budget": 0, "like": {"none": 0}}
SCALE = 2


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request, torch):
    torch.compiler.reset()
    return torch.ones(4, device=request.param, requires_grad=True)


@pytest.fixture
def model(torch, x):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Module()
            self.inner.k = torch.nn.Parameter(torch.tensor(2.0))

        def factor(self):
            return self.inner.k.item() if self.training else 3.0

        @lw.jit(**UNTUNED)
        def forward(self, x):
            return x * self.factor()

        @forward.backward(like=UNTUNED["like"])
        def _(self, gradient, x):
            return gradient * self.factor()

    return Model().to(x.device)


def value_and_slope(torch, function, x):
    y = function(x)
    return y[0].item(), torch.autograd.grad(y.sum(), x)[0][0].item()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_captured_tensor_is_followed_however_it_is_written(torch, x, dtype):
    k = torch.full((), 2, dtype=getattr(torch, dtype), device=x.device)
    scaled, seen = lw.jit(lambda x: x * float(k), **UNTUNED), []
    for change in (lambda: None, lambda: k.add_(1), lambda: k.data.sub_(1)):
        change()
        seen.append(scaled(x.detach())[0].item())
    k = k + 1
    assert [*seen, scaled(x.detach())[0].item()] == [2, 3, 2, 3]


@pytest.mark.gpu
def test_a_captured_cupy_array_is_followed():
    import cupy

    k, x = cupy.full(1, 2, "f4"), cupy.ones(4, "f4")
    scaled = lw.jit(lambda x: x * float(k[0]), budget=0)
    assert float(scaled(x)[0]) == 2
    k += 1
    assert float(scaled(x)[0]) == 3
    with pytest.raises(lw.Error, match=r"draws random numbers from cupy\.random"):
        lw.jit(lambda x: x * float(cupy.random.rand()), budget=0)(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_follows_its_mode_and_its_parameters(torch, x, model, compiled):
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    assert value_and_slope(torch, call, x) == (2, 2)
    model.eval()
    assert value_and_slope(torch, call, x) == (3, 3)
    model.train()
    assert value_and_slope(torch, call, x) == (2, 2)
    model.inner.k.data.fill_(3)
    assert value_and_slope(torch, call, x) == (3, 3)


def test_compiled_code_tells_instances_apart_and_binds_a_method_that_it_calls(torch, x, model):
    other = copy.deepcopy(model).eval()
    compiled = torch.compile(lambda module, x: module.forward(x), fullgraph=True, backend="eager")
    assert [compiled(module, x)[0].item() for module in (model, other, model)] == [2, 3, 2]


def test_a_module_is_copied_and_freed_like_any_other(torch, x, model):
    twin = copy.deepcopy(model).eval()
    assert [value_and_slope(torch, each, x) for each in (twin, model)] == [(3, 3), (2, 2)]
    assert twin.forward.operator(x) is not model.forward.operator(x)
    references = weakref.ref(twin), weakref.ref(twin.inner.k)
    del twin
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_sequence_of_modules_is_followed(torch, traces):
    class Scale(torch.nn.Module):
        k = 2

        def forward(self, x):
            return x * self.k

    layers, x = torch.nn.Sequential(Scale()), np.ones(4, "f4")
    jitted = lw.jit(lambda x: layers(x), emulate=True)
    assert [jitted(x)[0], jitted(x)[0], len(traces)] == [2, 2, 1]
    layers[0].k = 3
    assert jitted(x)[0] == 3
    layers.append(Scale())
    assert jitted(x)[0] == 6


@pytest.mark.parametrize("compiled", [False, True])
def test_a_forward_and_its_backward_each_follow_what_they_read(torch, x, compiled):
    settings, graphs = {"value": 2, "slope": 2}, []
    scaled = lw.jit(lambda x: x * settings["value"], **UNTUNED)
    scaled.backward(lambda gradient, x: gradient * settings["slope"], like=UNTUNED["like"])
    counting = torch.compile(scaled, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for settings["value"], settings["slope"] in [(2, 2), (2, 2), (2, 3), (3, 3), (2, 2)]:
        assert value_and_slope(torch, counting if compiled else scaled, x) == tuple(settings.values())
    assert len(graphs) == 3 * compiled


def test_a_write_by_the_compiled_code_itself_is_seen(torch, x, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2)
    settings, items, k, tensor = types.SimpleNamespace(k=2), {"k": 2}, 2, torch.tensor(2.0)

    def set_global():
        global SCALE
        SCALE = 3

    def set_cell():
        nonlocal k
        k = 3

    cases = [
        (lambda x: x * SCALE, set_global),
        (lambda x: x * k, set_cell),
        (lambda x: x * settings.k, lambda: setattr(settings, "k", 3)),
        (lambda x: x * getattr(settings, "new", 2), lambda: setattr(settings, "new", 3)),
        (lambda x: x * items["k"], lambda: items.update(k=3)),
        (lambda x: x * tensor.item(), lambda: tensor.add_(1)),
    ]
    for function, write in cases:
        torch.compiler.reset()
        jitted = lw.jit(function, **UNTUNED)
        compiled = torch.compile(lambda x, jitted=jitted, write=write: (write(), jitted(x))[1], backend="eager")
        assert compiled(x.detach())[0].item() == 3


def test_a_captured_array_stays_in_the_graph_and_is_followed(torch, x):
    table, stepped = np.full(4, 2, "f4"), x.detach().clone().mul_(1)
    jitted = lw.jit(lambda x: x * table, **UNTUNED)
    compiled = torch.compile(lambda x: jitted(x), fullgraph=True, backend="eager")
    for table[0] in (2, 3):
        assert compiled(stepped).tolist() == table.tolist()


def test_an_instance_that_the_compiled_code_makes_is_seen(torch, x):
    class Scale:
        k = 2

        def __init__(self, k):
            self.k = k

        forward = lw.jit(lambda self, x: x * self.k, **UNTUNED)

    assert torch.compile(lambda x: Scale(3).forward(x), backend="eager")(x.detach())[0].item() == 3


def test_what_no_guard_can_check_leaves_the_graph_or_is_refused(torch, x, tmp_path):
    path, factors = tmp_path / "k", itertools.count()
    jitted = lw.jit(lambda x: x * int(path.read_text()), **UNTUNED)
    compiled = torch.compile(lambda x: jitted(x), backend="eager")
    for k in (2, 3):
        path.write_text(str(k))
        assert compiled(x.detach())[0].item() == k
    counting = lw.jit(lambda x: x * next(factors), **UNTUNED)
    with pytest.raises(Exception, match=r"from an iterator \(count\) and differs from call to call"):
        torch.compile(lambda x: counting(x), backend="eager")(x)


def test_an_equal_device_shares_a_trace(torch, traces):
    jitted = lw.jit(lambda x, device: x * len(device.type), emulate=True)
    assert [jitted(np.ones(1, "f4"), torch.device(name))[0] for name in ("cpu", "cpu", "cuda")] == [3, 3, 4]
    assert len(traces) == 2


def test_a_captured_parameter_is_refused_with_advice(torch, x):
    weight = torch.nn.Parameter(x.detach())
    with pytest.raises(lw.Error, match="pass it as an argument"):
        lw.jit(lambda x: x * weight, **UNTUNED)(x)


def test_pytorchs_settings_are_followed(torch, x):
    scaled = lw.jit(lambda x: x * (2 if torch.is_grad_enabled() else 3), **UNTUNED)
    assert scaled(x.detach())[0].item() == 2
    with torch.no_grad():
        assert scaled(x)[0].item() == 3


def test_pytorchs_random_numbers_are_refused_unless_seeded_inside(torch, x):
    captured = torch.Generator()
    for draw in (
        lambda: torch.rand((), device=x.device),
        lambda: torch.empty((), device=x.device).normal_(),
        lambda: torch.rand((), generator=captured),
    ):
        with pytest.raises(lw.Error, match=r"draws random numbers.*pass them as an argument"):
            lw.jit(lambda x, draw=draw: x * draw().item(), **UNTUNED)(x)
    seeded = lambda x: x * torch.randint(2, 4, (), generator=torch.Generator().manual_seed(0)).item()  # noqa: E731
    assert lw.jit(seeded, **UNTUNED)(x).equal(seeded(x))

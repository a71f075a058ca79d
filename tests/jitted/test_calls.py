"""Calling a jitted function: signatures, layouts and mistakes. Kernels run on the emulator."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import loopwright as lw
from loopwright.jitted import runner
from loopwright.jitted.launchers import Loaded
from loopwright.measure.binaries.binary import emit
from support.running import normal

X, W = np.rint(normal(5, 12) * 3), np.rint(normal(12) * 3)


@lw.jit(emulate=True)
def weighted(x, weight, *, axis=1, bias=0.0):
    return (x * weight).sum(axis=axis) + bias


def counting(function, **options):
    """Return the function jitted, and a list that grows each time it is traced."""
    traces = []
    return lw.jit(lambda *x, **named: traces.append(named) or function(*x, **named), emulate=True, **options), traces


def test_keywords_defaults_and_static_values_reach_the_function():
    for result in (weighted(X, W), weighted(weight=W, x=X), weighted(X, axis=1, weight=W)):
        assert result.tolist() == (X @ W).tolist()
    assert weighted(X, W, bias=2.0, axis=0).tolist() == ((X * W).sum(axis=0) + 2).tolist()
    assert weighted(X, W, axis=0, bias=2).tolist() == ((X * W).sum(axis=0) + 2).tolist()


def test_a_signature_is_traced_once_and_tells_apart_what_python_holds_equal():
    identity, traces = counting(lambda x, static: x, widen=False)
    statics = [1, 1.0, True, 0.0, -0.0, float("nan"), (1,), (1.0,), [1], np.float32(1), None, slice(1), np.exp]
    for static in [*statics, *statics, float("nan")]:
        identity(W, static=static)
    assert [repr(named["static"]) for named in traces] == list(map(repr, statics))


def test_shapes_and_types_are_part_of_the_signature():
    total = lw.jit(emulate=True)(lambda x: x.sum(axis=-1))
    for x in (X, X[:3], X.astype(np.int32)):
        assert (total(x).dtype, total(x).tolist()) == (x.sum(axis=-1).dtype, x.sum(axis=-1).tolist())


def test_the_pipeline_is_the_one_that_trace_gives():
    assert weighted.kernel(weight=W, x=X).schedule.pipeline == lw.trace(weighted.__wrapped__, X, W)


def test_a_jitted_function_is_inlined_into_another():
    assert lw.trace(lambda x, weight: weighted(x, weight, axis=0).max(), X, W).reference(X, W) == (X * W).sum(0).max()


def test_scalar_and_empty_outputs_are_returned_in_a_tuple():
    results = lw.jit(emulate=True)(lambda scale, x: (scale * 2, x.sum(axis=0), x.sum(axis=1), x.sum()))(
        np.array(3, np.float32), X[:0]
    )
    assert isinstance(results, tuple)
    assert [result.tolist() for result in results] == [6, [0] * 12, [], 0]


def test_any_layout_is_taken():
    misaligned = np.concatenate([[0], X.ravel()], dtype=np.float32)[1:].reshape(X.shape)
    for x in (np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], X.shape), X.astype(">f4")):
        assert weighted(x, W).tolist() == (x @ W).tolist()
    with pytest.warns(UserWarning, match="'x' of weighted is a view that starts 4 bytes past a multiple of 16"):
        assert weighted(misaligned, W).tolist() == (X @ W).tolist()


def test_threads_may_share_a_first_call():
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: weighted(X + n, W, bias=7.0).tolist(), range(8))
    assert list(results) == [((X + n) @ W + 7).tolist() for n in range(8)]


def test_it_is_copied_and_pickled_as_a_function_is():
    assert (weighted.__name__, copy.deepcopy(weighted)) == ("weighted", weighted)
    assert b"weighted" in pickle.dumps(weighted)


class Foreign:
    def __dlpack__(self): ...


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lw.jit(np.negative)(X), "must be on the GPU, but are on the CPU.*emulate=True"),
        (lambda: weighted(X), "weighted.* cannot take these arguments: missing a required argument: 'weight'"),
        (lambda: weighted(X, W, axes=1), "unexpected keyword argument 'axes'"),
        (lambda: weighted(1.0, 2.0), "needs a PyTorch or CuPy array"),
        (lambda: weighted(X, [W, W]), "'weight', a list.*pass each as an argument of its own"),
        (lambda: weighted(X, W, axis={}), "'axis', a dict.*cannot be static"),
        (lambda: weighted(X, Foreign()), "'weight', a Foreign.*from_dlpack"),
        (lambda: weighted(X, W.astype(np.complex64)), "argument 'weight': unknown element type 'complex64'"),
        (lambda: weighted(X, W[:5]), r"(?s)broadcast.*test_calls\.py, line"),
        (lambda: lw.jit(budgte=1)(abs), "unknown option of jit 'budgte': did you mean 'budget'"),
        (lambda: lw.jit(resize_budget=-1)(abs), "resize_budget must be a whole number"),
        (lambda: lw.jit(allow="tf23")(abs), "did you mean 'tf32'"),
        (lambda: lw.jit(abs, emulate=True, strategy="nonsense"), "unknown strategy 'nonsense'"),
        (lambda: lw.jit(abs, emulate=True, model="nonsense"), "unknown model 'nonsense'"),
        (lambda: lw.jit(abs, emulate=True, model="missing.npz"), "missing.npz"),
        (lambda: lw.jit(abs, emulate=True, rules="nonsense"), "unknown set of rules 'nonsense'"),
        (lambda: lw.jit(abs, emulate=True, for_format="nonsense"), "unknown format 'nonsense'"),
        (lambda: lw.jit(abs, emulate=True, store=3), "store must be a path"),
        (lambda: lw.jit(abs, emulate=True, like=3), "like must be a result of tune"),
        (lambda: lw.jit(abs, emulate=True, pin={"nonsense": 1})(X), "nonsense"),
        (lambda: lw.jit(abs).backward(abs, strategy="nonsense"), "unknown strategy 'nonsense'"),
        (lambda: lw.jit(16), "expected a function, not int"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(lw.Error, match=cause):
        call()


def test_neither_library_is_imported_unless_its_arrays_are_used():
    script = (
        "import sys, numpy as np, loopwright as lw\n"
        "assert lw.jit(lambda x: x.sum(), emulate=True)(np.ones(3, 'f4')) == 3\n"
        "assert not {'torch', 'cupy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_results_are_allocated_on_the_arrays_gpu_whichever_is_current(monkeypatch):
    current, seen = [0], []

    @contextmanager
    def made_current():
        current.append(1)
        yield
        current.pop()

    place, schedule = runner.place_of({"x": X}), weighted.kernel(X, W).schedule
    vars(place).update(gpu=1, current_gpu=lambda: current[-1], made_current=made_current, stream=lambda: 7)
    place.allocator = lambda spec: lambda: seen.append(current[-1]) or np.empty(spec.shape)
    loaded = Loaded(schedule, emit(schedule)[1], lambda addresses, stream: seen.append(stream))
    monkeypatch.setattr(runner, "place_of", lambda arrays: place)
    monkeypatch.setattr(runner, "load", lambda *_: loaded)
    lw.jit(weighted.__wrapped__)(X, W)
    assert (set(seen[:-1]), seen[-1], current) == ({1}, 7, [0])

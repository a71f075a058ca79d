"""A user's own reducers go the same way as the built-in ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright.measure.runtime.device import resolve_target
from support.running import normal


def _merge_moments(a, b):
    count = a[0] + b[0]
    shift, share = b[1] - a[1], b[0] / np.maximum(count, 1)
    return count, a[1] + shift * share, a[2] + b[2] + shift * shift * a[0] * share


MOMENTS = lw.Reducer(
    (0.0, 0.0, 0.0),
    _merge_moments,
    lift=lambda x: (1.0, x, 0.0),
    finish=lambda s: (s[1], s[2] / s[0]),
    commutative=True,
)
RECURRENCE = lw.Reducer((1.0, 0.0), lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), finish=lambda state: state[1])


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_tuple_reducer_with_several_results(machine, axis):
    x = normal(37, 203) + 5
    for mean, variance in machine.results(lambda x: MOMENTS(x, axis=axis), x):
        assert_allclose(mean, x.mean(axis), rtol=1e-5)
        assert_allclose(variance, x.var(axis), rtol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reducer_that_does_not_commute_keeps_its_order(machine, axis):
    gain, offset = np.sign(normal(3, 2999, seed=1)), np.rint(normal(3, 2999) * 4)
    expected = np.zeros(3)
    for step in range(2999):
        expected = expected * gain[:, step] + offset[:, step]
    arrays = (gain, offset) if axis else (gain.T.copy(), offset.T.copy())
    for result in machine.results(lambda a, b: RECURRENCE(a, b, axis=axis), *arrays, samples=5):
        assert result.tolist() == expected.tolist()


def test_steps_that_would_break_the_order_are_refused():
    schedule = lw.Schedule(lw.trace(RECURRENCE, lw.spec(128), lw.spec(128))).split("reduce", "k", 32)
    with pytest.raises(lw.Error, match="does not commute"):
        lw.build(schedule.rfactor("reduce", "k_inner", "lane"))
    with pytest.raises(lw.Error, match="one unbroken run"):
        schedule.rfactor("reduce", "k_inner", "block")


@pytest.mark.parametrize(
    ("reducer", "cause"),
    [
        (lw.Reducer((0.0, 0.0), lambda a, b: a), "identity has 2 field"),
        (lw.Reducer(0.0, lambda a, b: (a, b)), "combine returned 2"),
        (lw.Reducer(0, lambda a, b: a + b / 2, lift=lambda x: 1), "start it at 0.0"),
        (lw.Reducer(0.0, lambda a, b: (a + b).sum()), "cannot reduce"),
    ],
)
def test_a_malformed_reducer_is_explained(reducer, cause):
    with pytest.raises(lw.Error, match=cause):
        lw.trace(reducer, lw.spec(8))


@pytest.mark.parametrize(("shape", "axis"), [((3, 2999), 1), ((2999, 6), 0), ((12_001,), 0)])
def test_a_linear_recurrence_as_a_scan(machine, shape, axis):
    gain, offset = np.sign(normal(*shape, seed=1)), np.rint(normal(*shape) * 4)
    state, expected = 0, []
    for a, b in zip(np.moveaxis(gain, axis, 0), np.moveaxis(offset, axis, 0), strict=True):
        expected.append(state := state * a + b)
    expected = np.moveaxis(np.array(expected), 0, axis)

    def function(a, b):
        return RECURRENCE.accumulate(a, b, axis=axis)

    assert (lw.trace(function, gain, offset).reference(gain, offset) == expected).all()
    for result in machine.results(function, gain, offset, samples=4):
        assert (result == expected).all()


@pytest.mark.parametrize(("cluster", "columns", "lanes"), [(1, 32, 32), (4, 8, 32), (2, 63, 8)])
def test_states_that_would_not_fit_in_shared_memory_are_exchanged_in_two_rounds(machine, cluster, columns, lanes):
    x = 1000 + normal(300, columns * lanes - 3)
    schedule = lw.Schedule(lw.trace(lambda x: x.var(axis=0), x), resolve_target("h100")).merge("var", "mean")
    schedule = schedule.split("mean", "i", lanes, inner="column").split("mean", "k", 32 // lanes, inner="lane")
    schedule = schedule.split("mean", "k", 16, inner="warp").split("mean", "k", cluster, inner="cluster")
    schedule = schedule.reorder("mean", ("cluster", "warp", "lane", "column", "k", "i")).unroll("mean", "i")
    schedule = schedule.bind("mean", "column", "lane").rfactor("mean", "lane", "lane").rfactor("mean", "warp", "warp")
    schedule = schedule.rfactor("mean", "cluster", "cluster") if cluster > 1 else schedule
    assert 2 * schedule.plan.launches[0].shared_bytes == 5 * 4 * columns * lanes * 16 * cluster > 227 * 1024
    assert_allclose(machine.run(lw.build(schedule), x), x.astype(float).var(axis=0), rtol=1e-5)

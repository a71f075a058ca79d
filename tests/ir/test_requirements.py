"""Where NumPy raises an error for the data, so do we, with the cause. Such a pipeline can still be checked."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.measure.check.blind_spots import blind_spots
from loopwright.measure.check.input_sets import expectations
from support.running import Emulated, normal, quietly_traced
from support.writing import assert_like_numpy

X, ROWS = np.arange(8, dtype=np.float32), normal(3, 4)
WITH_NAN, WITH_INFINITY = np.where(X == 3, np.nan, X), np.where(X == 3, np.inf, X)
WEIGHTS, BASES = np.float32([1, 2, 0, 3]), np.int32([2, 1, -1, 3])
CASES = {
    "a NaN": (lambda x: np.histogram(x, 4)[0], [X], [WITH_NAN], "not finite"),
    "an infinity": (lambda x: np.histogram_bin_edges(x, 4), [X], [WITH_INFINITY], "not finite"),
    "two axes": (lambda x, y: np.histogram2d(x, y, 2)[0], [X, X], [X, WITH_NAN], "not finite"),
    "reversed": (lambda x, y: np.histogram(x, 4, (0, y.max()))[0], [X, X], [X, -1 - X], "ends before it starts"),
    "narrow": (lambda x: np.histogram(x, 16)[0], [X], [X + 2**23], "too many bins"),
    "edges": (lambda x, e: np.histogram(x, e)[0], [X, X[::2]], [X, WEIGHTS], "out of order"),
    "edges of two axes": (lambda x, e: np.histogram2d(x, x / 2, e)[0], [X, X[::2]], [X, WEIGHTS], "out of order"),
    "digitize": (lambda x, e: np.digitize(x, e[1:]), [X, -X[::2]], [X, WEIGHTS], "out of order"),
    "whole edges": (lambda x, e: np.digitize(x, e), [X, np.sort(BASES)], [X, BASES], "out of order"),
    "average": (lambda x, w: np.average(x, 1, w), [ROWS, WEIGHTS], [ROWS, WEIGHTS - 1.5], "sum to zero"),
    "aweights": (lambda x, w: np.cov(x, aweights=w), [ROWS, WEIGHTS], [ROWS, WEIGHTS - 1], "negative"),
    "no weight": (lambda x, w: np.cov(x, aweights=w), [ROWS, WEIGHTS], [ROWS, WEIGHTS * 0], "sum to zero"),
    "fweights": (lambda x, w: np.cov(x, fweights=w), [ROWS, abs(BASES)], [ROWS, BASES], "negative"),
    "power": (lambda a, b: a**b, [BASES, abs(BASES)], [BASES, BASES], "negative power"),
    "power of 2": (lambda b: 2**b, [np.int8([0, 6])], [np.int8([0, -128])], "negative power"),
}


@pytest.mark.parametrize("case", CASES)
def test_what_numpy_raises_an_error_for_is_an_error_that_names_the_cause(case):
    function, good, bad, cause = CASES[case]
    with pytest.raises((ValueError, ZeroDivisionError)):
        function(*bad)
    pipeline = assert_like_numpy(function, *good, machine=Emulated())
    for run in pipeline.reference, lw.build(lw.Space(pipeline).default.schedule).emulate:
        with pytest.raises(lw.Error, match=cause):
            run(*bad)


@pytest.mark.parametrize("case", CASES)
def test_the_check_finds_inputs_that_meet_the_requirements(machine, case):
    function, good, *_ = CASES[case]
    pipeline = quietly_traced(function, *(lw.spec((*x.shape[:-1], 500), x.dtype) for x in good))
    sets = expectations(pipeline)
    assert not blind_spots(sets)
    machine.check(lw.Space(pipeline).default.schedule, sets)


def test_a_requirement_that_no_input_decides_is_tested_while_tracing():
    with pytest.raises(lw.Error, match="sum to zero"):
        lw.trace(lambda x: np.average(x, weights=[1.0, -1.0]), lw.spec(2))
    with pytest.raises(lw.Error, match="negative power"):
        lw.trace(lambda x: x ** np.int32([1, -1]), lw.spec(2, "int32"))
    assert "in_bounds" not in str(lw.trace(lambda x: x ** np.int32([1, 2]), lw.spec(2, "int32")))


def test_edges_that_are_computed_are_not_held_to_their_order():
    pipeline = lw.trace(lambda u, p: np.digitize(u, np.cumsum(p)), X, WEIGHTS)
    assert "in_bounds" not in str(pipeline)


def test_an_exponent_that_a_mask_leaves_out_may_be_negative(machine):
    def powers(a, b):
        kept, assigned, table = b >= 0, a.copy(), np.zeros((4, 4), a.dtype)
        assigned[kept] **= b[kept]
        np.power.outer(a, b, out=table, where=kept)
        return assigned, table, (2 ** b[kept]).sum(), np.power(a, b, out=a.copy(), where=kept)

    assert_like_numpy(powers, BASES + 1, BASES, machine=machine)

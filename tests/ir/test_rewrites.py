"""The one-pass rewrites find a sum by its algebra, however it is spelt, and keep NumPy's values."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.plan.variances import with_corrected_variances
from support.running import normal

EXPONENTIALS = {
    "exp2": lambda x, top, low, s, w: np.exp2(x - top),
    "scaled": lambda x, top, low, s, w: np.exp((x - top) * 0.5),
    "divided": lambda x, top, low, s, w: np.exp((x - top) / 3),
    "distributed": lambda x, top, low, s, w: np.exp(x * 2 - 2 * top),
    "negated": lambda x, top, low, s, w: np.exp(-(top - x)),
    "added": lambda x, top, low, s, w: np.exp(-top + x),
    "negative scale": lambda x, top, low, s, w: np.exp((top - x) * -0.25),
    "power": lambda x, top, low, s, w: 2 ** (x - top),
    "power of a half": lambda x, top, low, s, w: 0.5 ** (top - x),
    "minimum": lambda x, top, low, s, w: np.exp(low - x),
    "scaled by row": lambda x, top, low, s, w: np.exp((x - top) * s),
    "divided by row": lambda x, top, low, s, w: np.exp((low - x) / s),
    "distributed by row": lambda x, top, low, s, w: np.exp(x * s - top * s),
    "weights": lambda x, top, low, s, w: -(w * np.exp((x - top) * 0.5) * w) / 4,
    "weights and a scale by row": lambda x, top, low, s, w: np.exp((x - top) * s) * w * w,
}
SQUARES = {
    "reversed": lambda x, mean: (mean - x) ** 2,
    "square": lambda x, mean: np.square(x - mean),
    "absolute": lambda x, mean: abs(x - mean) ** 2,
    "scaled outside": lambda x, mean: (x - mean) ** 2 / 7,
    "scaled inside": lambda x, mean: (abs(x - mean) * 1e-3) ** 2,
    "negative": lambda x, mean: -0.5 * (x - mean) * (x - mean),
    "opposite signs": lambda x, mean: (mean - x) * (x - mean),
}


def exponential_sum(term):
    return lambda x, s, w: term(x, x.max(1, keepdims=True), x.min(1, keepdims=True), s, w).sum(1)


def square_sum(term):
    return lambda x: term(x, x.mean(1, keepdims=True)).sum(1)


def one_pass_decisions(pipeline):
    return [name for name in lw.Space(pipeline, "h100").default.answers if name.endswith(".one_pass")]


def rows_and_scales():
    """Ordinary rows and rows with each edge value, under scales of either sign and under edge scales."""
    rows, lowest = normal(12, 70), np.finfo(np.float32).min
    rows[1] += 1024
    rows[2, :40], rows[3, :40], rows[4, 33] = -np.inf, np.inf, np.nan
    rows[5], rows[6], rows[7], rows[8, :40] = -np.inf, np.inf, lowest, lowest
    rows[9], rows[10], rows[11] = np.sort(rows[9]), -np.sort(rows[10]), 3
    scales = np.float32([0.5, 2, -0.5, 0, np.inf, np.nan])
    return np.tile(rows, (len(scales), 1)), np.repeat(scales, len(rows))[:, None]


def results_in_one_pass(machine, function, *arrays, one_pass=True):
    pipeline = lw.trace(function, *arrays)
    (decision,) = one_pass_decisions(pipeline)
    inlined = {name: x for name, x in lw.Space(pipeline, "h100").default.answers.items() if name.endswith(".inline")}
    return machine.results(function, *arrays, pin={**inlined, decision: one_pass}, samples=machine.samples - 2)


@pytest.mark.parametrize("name", EXPONENTIALS)
def test_an_online_sum_of_exponentials_gives_numpys_values(machine, name):
    function, arrays = exponential_sum(EXPONENTIALS[name]), (*rows_and_scales(), normal(70))
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for result in results_in_one_pass(machine, function, *arrays):
        np.testing.assert_allclose(result, expected, rtol=3e-6)


@pytest.mark.parametrize("name", SQUARES)
def test_a_sum_of_squares_in_one_pass_is_accurate_far_from_zero(machine, name):
    function, x = square_sum(SQUARES[name]), 100 + np.float32(0.01) * normal(4, 300)
    x[1, 7], x[2, 9], x[3] = np.inf, np.nan, 5
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64))
    for result in results_in_one_pass(machine, function, x):
        np.testing.assert_allclose(result, expected, rtol=3e-6)


@pytest.mark.parametrize("name", ["reversed", "absolute"])
def test_two_passes_correct_a_variance_only_by_signed_deviations(machine, name):
    function, x = square_sum(SQUARES[name]), normal(3, 300)
    for result in results_in_one_pass(machine, function, x, one_pass=False):
        np.testing.assert_allclose(result, function(x.astype(np.float64)), rtol=3e-6)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, top, low, s, w: np.exp(top - x),
        lambda x, top, low, s, w: np.exp(x + top),
        lambda x, top, low, s, w: np.exp(x * 2 - top),
        lambda x, top, low, s, w: np.exp(x * 2 - top * 3),
        lambda x, top, low, s, w: np.exp((x - top) * w),
        lambda x, top, low, s, w: np.exp((x - top) * top),
        lambda x, top, low, s, w: np.exp((x - top) * 0),
        lambda x, top, low, s, w: np.exp(2 / (x - top)),
        lambda x, top, low, s, w: np.exp(x - top) * (x - top),
        lambda x, top, low, s, w: (x - top) ** 2.5,
    ],
)
def test_a_term_that_cannot_follow_a_running_maximum_is_not_merged(term):
    assert not one_pass_decisions(lw.trace(exponential_sum(term), *rows_and_scales(), normal(70)))


@pytest.mark.parametrize(
    "term",
    [
        lambda x, mean: abs(x - mean) * (x - mean),
        lambda x, mean: (x - mean) ** 4,
        lambda x, mean: (x + mean) ** 2,
        lambda x, mean: (x - mean * 2) ** 2,
        lambda x, mean: (x - mean) ** 2 * x,
    ],
)
def test_a_term_that_is_no_squared_deviation_is_not_merged(term):
    assert not one_pass_decisions(lw.trace(square_sum(term), normal(4, 300)))


@pytest.mark.parametrize(
    ("dtype", "terms", "is_corrected"),
    [("bf16", 4096, False), ("f16", 4096, False), ("f16", 16384, True), ("f32", 4096, True)],
)
def test_a_variance_is_spared_its_correction_only_where_its_mean_is_exact(dtype, terms, is_corrected):
    nests = lw.Schedule(lw.trace(lambda x: x.astype(np.float32).var(axis=1), lw.spec((4, terms), dtype))).nests
    assert (with_corrected_variances(nests) is not nests) == is_corrected


def test_a_variance_of_widened_narrow_floats_is_accurate_far_from_zero(machine):
    x = (1000 + np.random.default_rng(0).integers(0, 2, (4, 4096)) / 2).astype(np.float16)
    results = machine.results(lambda x: x.astype(np.float32).var(axis=1), x, pin={"var.one_pass": False})
    for result in results:
        np.testing.assert_allclose(result, x.astype(float).var(axis=1), rtol=1e-5)

"""Values on which GPU compilers are known to go wrong. Each holds under the default schedule and under random ones."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from support.running import as_tuple, normal

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
INF, NAN = np.inf, np.nan


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def assert_exactly(machine, function, arrays, expected=None, **options):
    with np.errstate(all="ignore"):
        expected = function(*arrays) if expected is None else expected
    for result in machine.results(function, *arrays, **options):
        for ours, right in zip(as_tuple(result), as_tuple(expected), strict=True):
            assert_array_equal(ours, right, strict=isinstance(right, np.ndarray | np.generic))


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.rint(3 * normal(*shape, seed=seed))


def test_tails_add_the_identity_and_not_padding(machine):
    def function(counting, negative, twos, positive, ones, zeros):
        totals = counting.sum(), negative.max(axis=1), twos.prod(), positive.min(), ones.mean()
        return *totals, (zeros + 1).sum(), np.exp(zeros).sum()

    arrays = np.arange(1, 49), -np.arange(3, 25).reshape(2, 11), [2] * 5, [9, 4, 7, 5, 8], [1] * 33, [0] * 37
    assert_exactly(machine, function, [np.array(a, F32) for a in arrays], (1176, [-3, -14], 32, 4, 1, 37, 37))


def test_odd_axes(machine):
    def function(x):
        return x.sum(axis=1), x.sum(), x.max(axis=(-1, 0), keepdims=True), x.sum(axis=(3, -4)), x.sum(axis=())

    assert_exactly(machine, function, [whole(5, 1, 3, 7)])


def test_empty_axes(machine):
    assert_exactly(machine, lambda x: (x.sum(axis=1), x.prod(axis=1), x.max(axis=0), x + 1), [whole(3, 0)])


@pytest.mark.parametrize("name", ["max", "argmax"])
def test_the_extreme_of_nothing_is_refused(name):
    with pytest.raises(lw.Error, match="axis of length 0"):
        lw.trace(lambda x: getattr(x, name)(axis=1), lw.spec((3, 0)))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_argmax_takes_the_first_of_ties_and_of_nans(machine, dtype):
    x = np.zeros((4, 301), dtype)
    x[0, [290, 77, 200]], x[1, [299, 131]], x[1, 5], x[2] = 4, NAN, INF, -INF
    x[3, :2] = -0.0
    expected = [77, 131, 0, 0]
    assert_exactly(machine, lambda x: (x.argmax(axis=1), (-x).argmin(axis=1)), [x], (expected, expected))


@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_a_nan_anywhere_is_the_extreme(machine, dtype):
    x = whole(67, 67).astype(dtype)
    np.fill_diagonal(x[1:], NAN)
    assert_exactly(machine, lambda x: (x.max(axis=1), x.min(axis=0), np.maximum(x, x.T)), [x])


def test_softmax_with_infinities_and_large_values(machine):
    x = normal(3, 5203)
    x[0, :5000], x[1], x[2] = -INF, x[1] + 10_000, -INF
    for result in machine.results(softmax, x):
        assert_array_equal(result[0, :5000], 0)
        assert_allclose(result[:2], softmax(x[:2].astype(float)), rtol=1e-4)
        assert np.isnan(result[2]).all()


def test_variance_far_from_zero(machine):
    x = 100 + F32(0.01) * normal(100_000)
    for result in machine.results(lambda x: x.var(), x):
        assert_allclose(result, x.astype(float).var(), rtol=0.01)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_narrow_floats_accumulate_in_float32(machine, dtype):
    assert_exactly(machine, lambda x: x.sum(dtype=F32), [np.ones(70_000, dtype)], F32(70_000))


def test_partial_sums_of_a_split_product_are_not_narrowed(machine):
    a = np.zeros((8, 512), F16)
    a[:, [0, 1, -1]] = 2048, 1, -2048
    assert_exactly(machine, np.matmul, [a, np.ones((512, 8), F16)], np.ones((8, 8), F16), pin={"matmul.split": 4})


def test_an_output_may_feed_another(machine):
    assert_exactly(machine, lambda x: (d := 2 * x, d.sum(1)), [whole(13, 37)])


def test_both_tails_of_two_split_axes_are_guarded(machine):
    x = whole(5, 7)
    schedule = lw.Schedule(lw.trace(lambda x: (x + 1).sum(), x)).split("sum", "k0", 4).split("sum", "k1", 4)
    schedule = schedule.rfactor("sum", "k0_inner", "lane").rfactor("sum", "k1_inner", "lane")
    assert machine.run(lw.build(schedule), x) == x.sum() + 35


def test_subnormals_are_not_flushed(machine):
    assert_exactly(machine, lambda x: x.sum(), [np.full(100, 1e-40, F32)])


def test_sums_of_integers_and_bools_are_exact_in_int64(machine):
    x = np.full((3, 1001), 2**31 - 1, np.int32)
    assert_exactly(machine, lambda x, mask: (x.sum(axis=1), mask.sum()), [x, normal(777) > 0])


def test_division_rounds_down_and_halves_round_to_even(machine):
    a, b, halves = np.arange(-9, 9, dtype=np.int32), np.array([[-4], [3]], np.int32), np.arange(-9, 9, dtype=F32) / 2
    assert_exactly(machine, lambda a, b, x: (a // b, a % b, np.round(x), x // -2, x % -2), [a, b, halves])


def test_a_nan_under_a_false_mask_does_not_leak(machine):
    x = whole(9, 50)
    assert_exactly(machine, lambda x, mask: np.where(mask, x, 0).sum(), [np.where(x > 1, NAN, x), x <= 1])


@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.mean(axis=0), lambda x: x - x.mean(axis=1), lambda x: x @ x.T, lambda x: x + x.T],
    ids=["column means", "row means", "gram", "symmetric"],
)
def test_equal_extents_are_not_the_same_axis(machine, function):
    assert_exactly(machine, function, [whole(32, 32)])


def test_an_epilogue_is_applied_once_under_split_k(machine):
    arrays = [whole(19, 300), whole(300, 21), whole(21)]
    assert_exactly(machine, lambda a, b, bias: np.maximum(a @ b + bias, 0), arrays, pin={"matmul.split": 4})


@pytest.mark.parametrize(("m", "k"), [(20, 1), (20, 7), (9, 4099), (1, 70)])
def test_thin_products_read_nothing_around_their_operands(machine, m, k):
    assert_exactly(machine, np.matmul, [whole(m, k), whole(k, 13)])


def test_more_batches_than_a_grid_has_rows(machine):
    x = whole(65_537, 2)
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(axis=1), x)).bind("sum", "i", "block")
    assert_array_equal(machine.run(lw.build(schedule), x), x.sum(axis=1))


def test_a_gather_wraps_negative_indices_and_clamps_the_rest(machine):
    x, at = whole(5, 9), np.array([[-1], [9], [-10], [2**40], [3]])
    assert_exactly(machine, lambda x, at: np.take_along_axis(x, at, 1)[:, 0], [x, at], x[range(5), [8, 8, 0, 8, 3]])

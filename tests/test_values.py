"""Values on which GPU compilers are known to go wrong. Each holds under the default schedule and under random ones."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.codegen.cuda import nvrtc
from loopwright.codegen.cuda.nvrtc import _run
from loopwright.measure.check.expectation import Expectation
from loopwright.measure.runtime.device import resolve_target
from support.fused_cases import softmax
from support.negations import ARRAYS, NEGATIONS, can_join_maxima, extremes_of
from support.running import as_tuple, normal

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
INF, NAN = np.inf, np.nan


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


@pytest.mark.parametrize("instruction", ["none", "mma", "wgmma"])
def test_partial_sums_of_a_split_product_are_not_narrowed(machine, instruction):
    a, pin = np.zeros((8, 512), F16), {"matmul.split": 4, "matmul.instruction": instruction}
    a[:, [0, 1, -1]] = 2048, 1, -2048
    assert_exactly(machine, np.matmul, [a, np.ones((512, 8), F16)], np.ones((8, 8), F16), pin=pin)


@pytest.mark.parametrize("instruction", ["none", "mma", "wgmma"])
@pytest.mark.parametrize("depth", [7, 72, 4099])
def test_a_product_keeps_nans_and_infinities_in_their_own_rows_and_columns(machine, instruction, depth):
    """What lies beside the slices is NaN too, and must not be taken for the zeros of a tail."""
    a, b = np.full((9, depth + 9), NAN, F16), np.full((depth + 9, 24), NAN, F16)
    a[:, :depth], b[:depth, :13] = np.sign(normal(9, depth)), np.sign(normal(depth, 13))
    a[2, depth - 1], a[4, 0], b[depth - 1, 5] = INF, NAN, -INF

    def function(a, b):
        return a[:, :depth] @ b[:depth, :13]

    with np.errstate(invalid="ignore"):
        expected = function(a.astype(float), b.astype(float)).astype(F16)
    assert_exactly(machine, function, [a, b], expected, pin={"matmul.instruction": instruction}, samples=1)


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_fp8_sums_are_promoted_to_float32(machine, instruction):
    """The tensor cores alone would lose each 1 beside 2¹⁶."""
    a, w = np.ones((2, 8, 1024), ml_dtypes.float8_e4m3fn)
    a[:, :128], w[:, :128], a[:, 0], w[:, 0] = 0, 0, 256, 256
    expected = np.full((8, 8), 2**16 + 896, F32)
    assert_exactly(machine, lambda a, w: a @ w.T, [a, w], expected, pin={"matmul.instruction": instruction})


def test_fp8_terms_align_by_their_exponent_fields(machine):
    """448 × 2⁻⁹ counts as 2⁸ × 2⁻⁶, so terms are cut to whole numbers of 2⁻¹¹."""
    a, w = np.zeros((2, 8, 32), ml_dtypes.float8_e4m3fn)
    a[:, :14], w[:] = 0.46875, 2.0**-9
    a[:, :2] = 448, -448
    pipeline = lw.trace(lambda a, w: a @ w.T, a, w)
    kernel = lw.build(lw.Space(pipeline, pin={"matmul.instruction": "wgmma"}).default.schedule)
    ours = machine.run(kernel, a, w)
    assert_array_equal(ours, np.full((8, 8), 12 * 2.0**-11, F32))
    expectation = Expectation(np, pipeline, [a.reshape(-1).view(np.uint8), w.reshape(-1).view(np.uint8)])
    assert not expectation.fault([ours.reshape(-1)])
    assert expectation.fault([np.zeros(64, F32)])


def test_fast_fp8_sums_are_not(machine):
    a = np.ones((8, 1024), ml_dtypes.float8_e4m3fn)
    a[:, 0] = 256
    pipeline = lw.trace(lambda a: a @ a.T, a, allow={"fast_fp8"})
    kernel = lw.build(lw.Space(pipeline, pin={"matmul.instruction": "wgmma", "matmul.split": 1}).default.schedule)
    assert (machine.run(kernel, a) < 2**16 + 128).all()


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_tf32_rounds_to_the_nearest(machine, instruction):
    a = np.full((8, 8), 1 + 2**-10 - 2**-13, F32)
    pipeline = lw.trace(lambda a, w: a @ w.T, a, a, allow={"tf32"})
    kernel = lw.build(lw.Space(pipeline, pin={"matmul.instruction": instruction}).default.schedule)
    assert_array_equal(machine.run(kernel, a, np.eye(8, dtype=F32)), F32(1 + 2**-10))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_argmin_of_a_product_takes_the_first_of_equals_and_any_nan(machine, dtype):
    x, centres = np.sign(normal(70, 8)).astype(dtype), np.sign(normal(150, 8, seed=1)).astype(dtype)
    x[3, 0] = NAN
    expected = (x.astype(float) @ centres.astype(float).T).argmin(axis=1)
    assert_exactly(machine, lambda x, c: (x @ c.T).argmin(axis=1), [x, centres], expected, pin={"matmul.fuse": True})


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


def test_a_gather_wraps_negative_indices(machine):
    x, at = whole(5, 9), np.array([[-1], [8], [-9], [0], [3]])
    assert_exactly(machine, lambda x, at: np.take_along_axis(x, at, 1)[:, 0], [x, at])


@pytest.mark.parametrize("length", [1, 33, 100_003])
def test_cumsum(machine, length):
    assert_exactly(machine, np.cumsum, [whole(length)])


def test_scans_down_the_columns_and_through_a_zero(machine):
    signs = np.sign(normal(3, 700))
    signs[1, 333] = 0
    assert_exactly(machine, lambda x, signs: (x.cumsum(axis=0), signs.cumprod(axis=1)), [whole(701, 13), signs])


def test_a_zero_outlasts_terms_whose_own_product_overflows(machine):
    x = np.full((4, 700), 2, F32)
    x[:3, 0], x[1, 500], x[2, 600] = 0, INF, NAN
    assert_exactly(machine, lambda x: x.cumprod(axis=1), [x])
    assert_exactly(machine, lambda x: x.prod(axis=1), [x])


def test_a_running_maximum_keeps_a_nan(machine):
    x = whole(2, 1500)
    x[1, 777] = NAN
    assert_exactly(machine, lambda x, n: (np.maximum.accumulate(x, 1), n.cumsum()), [x, np.full(999, 2**30, np.int32)])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_online_softmax_keeps_numpys_results(machine, dtype):
    x = normal(5, 5203)
    x[0, :5000], x[1], x[2], x[3, 99], x[4, -1] = -INF, x[1] + 10_000, -INF, NAN, INF
    x = x.astype(dtype)

    def function(x):
        return softmax(x), np.exp(x - x.max(axis=1, keepdims=True)).sum(axis=1)

    with np.errstate(invalid="ignore"):
        expected = function(x.astype(float))
    for results in machine.results(function, x, pin={"sum.one_pass": True}):
        for ours, right in zip(results, expected, strict=True):
            assert_allclose(ours.astype(float), right, rtol=1e-4 if dtype is F32 else 1e-2, atol=1e-30)


def test_a_weighted_online_sum_keeps_numpys_results(machine):
    x = np.full((5, 1000), np.finfo(F32).min)
    x[:4, 300:350], x[3, 7] = 1, NAN
    weights = x.copy()
    weights[1, 900], weights[2, 900] = INF, NAN

    def function(x, weights):
        return (np.exp(x - x.max(axis=1, keepdims=True)) * weights).sum(axis=1)

    expected = F32([50, NAN, NAN, NAN, -INF])
    assert_exactly(machine, function, [x, weights], expected, pin={"sum.one_pass": True}, samples=8)


def test_welford_keeps_numpys_results(machine):
    x = 10_000 + normal(4, 30_011)
    x[1, 7], x[2, 20_000], x[3] = INF, NAN, 12_345.5
    with np.errstate(invalid="ignore"):
        expected = x.astype(float).var(axis=1), x.astype(float).mean(axis=1)
    for var, mean in machine.results(lambda x: (x.var(axis=1), x.mean(axis=1)), x, pin={"var.one_pass": True}):
        assert_allclose(var, expected[0], rtol=0.01, atol=1e-4)
        assert_allclose(mean, expected[1], rtol=1e-5)


def test_a_variance_taken_a_term_at_a_time_is_nan_at_an_infinity(machine):
    x = F32([[1, INF, 2], [1, 2, -INF], [INF, 1, 2], [1, 2, 3]])
    schedule = lw.Schedule(lw.trace(lambda x: x.var(axis=1), x), resolve_target(None))
    assert_allclose(machine.run(lw.build(schedule.merge("var", "mean")), x), [NAN, NAN, NAN, 2 / 3], rtol=1e-6)


def test_a_product_is_the_same_number_to_all_its_readers(machine):
    """Fused into the subtraction alone, it would differ from its own maximum."""
    x = np.full((4, 64), -1e30, F32)
    assert_exactly(machine, lambda x: softmax(x * 0.3), [x], np.full((4, 64), 1 / 64, F32))


def test_returning_a_narrow_value_does_not_round_it_for_its_readers(machine):
    def function(x, y):
        top = (x * y).max(axis=1, keepdims=True)
        return top, (x * y == top).sum(axis=1)

    arrays = normal(6, 70, dtype=BF16), normal(6, 70, dtype=BF16, seed=1)
    assert machine.run(lw.build(lw.Schedule(lw.trace(function, *arrays))), *arrays)[1].tolist() == [1] * 6


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_number_that_is_selected_equals_itself(machine, dtype):
    def function(x):
        return (abs(np.clip(x, -0.1, 0.1)) > 0.1).sum(), (np.where(x > 0, x, 0.1) == 0.1).sum()

    x = normal(300, dtype=dtype)
    assert lw.trace(function, x).reference(x) == function(x)
    assert_exactly(machine, function, [x])


def test_dividing_a_row_by_one_number_rounds_as_division_does(machine):
    specials = [0, -0.0, INF, -INF, NAN, 3e38, 1, 6, 33, 2.0**-120]
    x = np.tile(np.append(normal(502), specials).astype(F32), (12, 1))
    divisors = np.array([3, 33, -0.1, 0, INF, NAN, 2.0**-140, 2.0**127, 7e-5, 1e30, 1, 49], F32)[:, None]
    schedule = lw.Schedule(lw.trace(np.divide, x, divisors)).bind("divide", "i", "block")
    kernel = lw.build(schedule)
    assert "lw_divide_by_invariant<true>" in kernel.source
    with np.errstate(all="ignore"):
        ours, right = machine.run(kernel, x, divisors), x / divisors
    is_tiny = abs(right) < 1e-37
    assert_array_equal(ours[~is_tiny], right[~is_tiny])
    assert_allclose(ours[is_tiny], right[is_tiny], rtol=2e-7, atol=3e-45)
    assert_array_equal(np.signbit(ours[right == 0]), np.signbit(right[right == 0]))


@pytest.mark.parametrize("negated", NEGATIONS.values(), ids=NEGATIONS)
def test_the_extreme_of_negated_integers_keeps_their_signs(machine, negated):
    function = extremes_of(negated)
    assert_exactly(machine, function, ARRAYS, lw.trace(function, *ARRAYS).reference(*ARRAYS), samples=1)


@pytest.mark.parametrize("negated", NEGATIONS.values(), ids=NEGATIONS)
@pytest.mark.parametrize("capability", [90, 100])
def test_beside_a_negation_the_assembler_is_shown_no_maxima_to_join(negated, capability):
    pipeline = lw.trace(lambda x, y: np.maximum(np.maximum(x, negated(x)), y), *[lw.spec(4096, "int32")] * 2)
    source = lw.build(lw.Space(pipeline, "h100").default.schedule).source
    ptx = nvrtc._run(source, [f"--gpu-architecture=compute_{capability}"], "PTX")[1].decode()
    assert not can_join_maxima(ptx)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [np.argmin, np.argmax])
def test_the_reference_on_a_gpu_picks_the_first_of_several_nans(function):
    import cupy

    x = np.where(np.random.default_rng(0).random((512, 96)) < 0.1, np.nan, 1).astype(np.float32)
    found = lw.trace(lambda x: function(x, axis=1), x).reference(cupy.asarray(x))
    np.testing.assert_array_equal(found.get(), function(x, axis=1))


def test_the_lowest_int16_wraps_when_it_is_negated_and_then_widened(machine):
    def negated(x):
        forms = -x, 0 - x, x * -1, np.where(x < 0, -x, x)
        return (*(each.astype(np.int32) for each in forms), -x < 0)

    x = np.int16([-32768, -32767, -1, 0, 5, 32767])
    kernel = lw.build(lw.Space(lw.trace(negated, x), "h100").default.schedule)
    np.testing.assert_array_equal(machine.run(kernel, x), negated(x))
    ptx = _run(kernel.source, ["--gpu-architecture=compute_90a", "--std=c++17"], "PTX")[1].decode()
    assert "lop3" in ptx

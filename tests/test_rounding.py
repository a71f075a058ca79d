"""Extra precision shows only as a rounding error, and regrouped sums are as accurate as NumPy's."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.ir.pipeline.serialization import fingerprint
from support.running import as_tuple, normal, quietly_traced

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
POSITIVE = abs(normal(2, 4096)) + F32(0.5)


def returned_and_read(x, y):
    product = x * y
    return product, np.isinf(product), product - x * 0, product.astype(F32)


def centred(x):
    mean = x.mean(axis=1, keepdims=True)
    return mean.T, x - mean


def z_scores(x):
    return abs(x - x.mean(axis=1, keepdims=True)) > 2 * x.std(axis=1, keepdims=True)


EXACT = {
    "equal squares": (lambda x, y: np.sqrt(np.maximum(x, y) ** 2 - x**2), *POSITIVE),
    "exact multiples": (lambda x: (x // 0.1, x % 0.1, x == 0.1), F16([0.1, 0.2, 0.4])),
    "a quotient's floor": (lambda x: np.floor(x / 0.1), np.arange(512, dtype=F32) / 10),
    "a cast to an integer": (lambda x: (x * 0.1 + 0.5).astype(np.int32), np.arange(2000).astype(F16)),
    "an overflow": (returned_and_read, F16([400, 2, 0.1]), F16([200, 4, 0.7])),
    "a sum that overflows": (lambda x: np.isinf(x.sum()), F16([40_000, 40_000])),
    "a product that is its row's maximum": (lambda x, y: (p := x * y + x) == p.max(), *POSITIVE),
    "ties for an extreme": (lambda x: ((x + 1000).argmax(1), (1000 - x).argmin(0)), normal(40, 70, dtype=F16)),
    "a scalar beyond the type": (lambda x: (x * 1e5, x + 1e-9, x / 1e-8), F16([0, 0.001, -0.25])),
    "a returned mean": (centred, np.rint(30 * normal(5, 7)).astype(F16)),
    "a returned view": (lambda x: ((y := x / 3)[::2], y.astype(F32)), np.arange(99).astype(F16)),
    "a sum of negative zeros": (lambda x: (1 / x.sum(), 1 / x[None].mean(axis=1)), F32([-0.0, -0.0])),
    "a running sum of negative zeros": (lambda x: (1 / x.cumsum(), 1 / x.cumsum(0)), -np.zeros((70, 90), F32)),
}


@pytest.mark.parametrize(("function", "arrays"), [(case[0], case[1:]) for case in EXACT.values()], ids=EXACT)
def test_kernels_and_the_reference_give_numpys_very_values(machine, function, arrays):
    with np.errstate(all="ignore"):
        expected = as_tuple(function(*arrays))
        reference = as_tuple(quietly_traced(function, *arrays).reference(*arrays))
        reference = tuple(ours.astype(right.dtype) for ours, right in zip(reference, expected, strict=True))
    for results in (reference, *machine.results(function, *arrays)):
        for ours, right in zip(as_tuple(results), expected, strict=True):
            assert_array_equal(ours, right, strict=True)


def test_an_inlined_sum_of_negative_zeros_is_positive(machine):
    x = F32([-0.0, -0.0])
    schedule = lw.Schedule(lw.trace(lambda x: 1 / x.sum(), x)).inline("sum")
    assert machine.run(lw.build(schedule), x) == np.inf


def test_a_reducers_own_functions_are_rounded_too(machine):
    legs = lw.Reducer(
        (0.0, 0.0),
        lambda a, b: (np.maximum(a[0], b[0]), np.maximum(a[1], b[1])),
        lift=lambda x: (x, x),
        finish=lambda state: np.sqrt(state[0] * state[0] - state[1] * state[1]),
        commutative=True,
    )
    for result in machine.results(lambda x: legs(x, axis=0), POSITIVE):
        assert_array_equal(result, 0)


def test_what_reaches_no_such_operation_is_left_alone():
    def function(x, y):
        return np.clip(np.where(x > 0, x * y + 0.1, x / 3), -1, 1).max(axis=1), (x * y + y).sum() > 0

    specs = [lw.spec((8, 64), "bfloat16")] * 2
    text = str(lw.trace(function, *specs))
    assert "rounded" not in text and text.count("bfloat16(") == 1  # the sum, as it is compared


def test_extra_precision_can_be_allowed_by_name():
    function, x, y = EXACT["equal squares"]
    loose = lw.trace(function, x, y, allow={"extra_precision"})
    assert "fmaf" in lw.build(lw.Schedule(loose)).source
    assert fingerprint(loose) != fingerprint(lw.trace(function, x, y))


@pytest.mark.parametrize(
    ("function", "dtype"), [(z_scores, "float32"), (lambda x: (x.var(axis=1), x.mean(axis=1)), "bfloat16")]
)
def test_rounding_for_other_readers_leaves_a_variance_its_one_pass(function, dtype):
    schedule = lw.Space(lw.trace(function, lw.spec((8, 4096), dtype)), pin={"var.one_pass": True}).default.schedule
    assert "merge" in [step.kind for step in schedule.steps]


@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize("offset", [5.2e6, 5_200_037, -3e4])
def test_a_variance_far_from_zero_is_as_accurate_as_numpys(machine, offset, one_pass):
    x = (offset + 3 * normal(8, 4096).astype(float)).astype(F32)
    for result in machine.results(lambda x: x.var(1), x, pin={"var.one_pass": one_pass}, samples=3):
        assert_allclose(result, x.astype(float).var(1), rtol=4e-4)


@pytest.mark.parametrize("one_pass", [True, False])
def test_a_variance_written_out_is_as_accurate_with_an_outlier_first(machine, one_pass):
    def function(x):
        return ((x - x.sum(0) / len(x)) ** 2).sum(0)

    x = (1e6 + normal(3000, 5).astype(float)).astype(F32)
    x[0, 0] = 0
    for result in machine.results(function, x, pin={"sum_2.one_pass": one_pass}):
        assert_allclose(result, function(x.astype(float)), rtol=4e-4)


@pytest.mark.parametrize("one_pass", [True, False])
def test_a_variance_is_never_negative_and_overflows_to_infinity(machine, one_pass):
    x = np.stack([np.full(1000, 0.1), np.full(1000, 12_345.678), 1e25 * normal(1000)]).astype(F32)
    for result in machine.results(lambda x: x.std(1), x, pin={"var.one_pass": one_pass}):
        assert 0 <= result[0] < 1e-8 and 0 <= result[1] < 1e-3 and result[2] == np.inf


def in_parts(schedule, loop, terms):
    return schedule.split("var", loop, terms).rfactor("var", loop, "block")


@pytest.mark.parametrize(
    "steps",
    [
        lambda s: s.cache_output("var"),
        lambda s: s.cache_output("var").cache_output("var_local"),
        lambda s: in_parts(s, "k", 64).cache_output("var"),
        lambda s: in_parts(in_parts(s, "k", 64), "part", 4),
    ],
)
def test_a_variance_stays_accurate_through_copies_and_partial_sums(machine, steps):
    x = 5_200_037 + 3 * normal(3, 1000)
    schedule = steps(lw.Schedule(lw.trace(lambda x: x.var(1), x)))
    assert_allclose(machine.run(lw.build(schedule), x), x.astype(float).var(1), rtol=2e-3)

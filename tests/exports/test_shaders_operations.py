"""Each scalar operation and conversion of the shaders' library against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.ir.algebra.ops import OPERATIONS
from support.browser import browser as browser
from support.scalar_cases import FLOATS, INTEGERS, NARROW, all_pairs, applying, every_value, hard_to_round, operations
from support.shader_runs import TARGETS, chromium_runner, runner

EPSILON = np.finfo(np.float32).eps


@pytest.fixture(params=["wgsl", "hlsl", "chromium", pytest.param("wgsl on a GPU", marks=pytest.mark.gpu)])
def run(request):
    language = "hlsl" if request.param == "hlsl" else "wgsl"
    page = request.getfixturevalue("browser") if request.param == "chromium" else None

    def run(function, *arrays):
        schedule = lw.Space(lw.trace(function, *arrays), TARGETS[language])
        schedule = schedule.walk(
            lambda name, _, default: 1 if name.endswith((".vector", ".rows")) else default
        ).schedule
        return (chromium_runner(page, schedule) if page else runner(schedule, language))(*arrays)

    with np.errstate(all="ignore"):
        yield run


def assert_each(run, functions, arrays, compare, wide):
    expected = applying(functions)(*(array.astype(wide) for array in arrays))
    failures = []
    for name, ours, right in zip(functions, run(applying(functions), *arrays), expected, strict=True):
        try:
            compare(name, ours, right)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)


def test_float_operations_keep_to_their_units_in_the_last_place(run):
    random = np.random.default_rng(0)
    spread = [random.standard_normal(2000) * scale for scale in (1e-4, 1, 5, 40)]
    spread += [1 + random.standard_normal(500) * 1e-3, 10 ** random.uniform(-30, 30, 2000)]
    first, second = np.concatenate(spread), np.concatenate([random.permutation(x) for x in spread[::-1]])
    arrays = [
        np.append(pairs, more).astype(np.float32)
        for pairs, more in zip(all_pairs(FLOATS, float), (first, second), strict=True)
    ]

    def compare(name, ours, right):
        tolerance = OPERATIONS[name].ulps * EPSILON
        assert_allclose(ours, right.astype(ours.dtype), rtol=tolerance, atol=np.finfo(np.float32).tiny)

    assert_each(run, operations({"any", "number", "float"}), arrays, compare, np.float64)


def test_quotients_and_roots_that_a_float_can_hold_are_exact(run):
    a, b = all_pairs(range(1, 200), np.float32)
    assert_array_equal(run(lambda top, square, b: (top / b, np.sqrt(square)), a * b, a * a, b), [a, a])


def test_dividing_by_a_constant_zero_matches_numpy(run):
    x = np.array([2, -3, 0], np.float32)
    assert_array_equal(run(lambda x: (x / 0, 1 / (x - x)), x), [x / 0, 1 / (x - x)])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_operations_match_numpy(run, dtype):
    functions = operations({"any", "number", "integer", "bits"}) | {"power": lambda a, b: a ** (b & 63)}
    limits = np.iinfo(dtype)
    arrays = all_pairs([*INTEGERS, limits.min, limits.max, limits.max // 12345, limits.min // 7], dtype)
    assert_each(run, functions, arrays, lambda _, ours, right: assert_array_equal(ours, right, strict=True), dtype)


def test_bool_operations_match_numpy(run):
    functions, arrays = operations({"any", "bits"}), all_pairs([False, True], bool)
    assert_array_equal(run(applying(functions), *arrays), applying(functions)(*arrays))


def test_conversions_match_numpy(run):
    whole = np.array([*INTEGERS, 2**24 + 1, 2**31, 2**40 + 2**16 + 1, -(2**40) - 2**16, 2**63 - 1, -(2**63)])
    real = np.resize(np.array([0, -0.0, 0.9, -2.5, 3e9, -7e17, 2**32], np.float32), whole.size)

    def function(whole, real):
        casts = [whole.astype(dtype) for dtype in (np.float32, np.float16, np.int32, bool)]
        return *casts, real.astype(np.int64), real.astype(bool), (real > 0).astype(np.float32)

    for ours, right in zip(run(function, whole, real), function(whole, real), strict=True):
        assert_array_equal(ours, right, strict=True)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_value_widens_and_every_tie_rounds_to_even(run, dtype):
    exact, values = every_value(dtype).astype(np.float32), hard_to_round(dtype)
    widened, rounded = run(lambda x, y: (x.astype(np.float32), y.astype(dtype)), every_value(dtype), values)
    assert_array_equal(widened, exact)
    assert_array_equal(rounded.astype(np.float32), values.astype(dtype).astype(np.float32))


def test_the_quick_functions_of_narrow_types_are_good_to_their_last_place(run):
    x = np.append(np.linspace(-16, 11, 2001), [-np.inf, np.inf, np.nan, 1e-4]).astype(np.float16)
    for ours, function in zip(run(lambda x: (np.exp(x), np.tanh(x)), x), (np.exp, np.tanh), strict=True):
        assert_allclose(ours, function(x.astype(float)), rtol=2**-10, atol=2**-24)

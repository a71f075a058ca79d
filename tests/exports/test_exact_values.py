"""Exports that pass through another compiler give NumPy's own float32 values, to the bit, at their edges."""

import contextlib
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.support.errors import ExportError
from support.browser import browser as browser
from support.consumers import need_module
from support.edge_values import ROUNDER, SPECIAL, RandomArithmetic, any_bits, edge_pairs, is_subnormal
from support.halide_exports import InHalide, exported
from support.running import SEEDS, as_tuple
from support.scalar_cases import all_pairs
from support.shader_runs import TARGETS, chromium_runner, runner
from support.triton_runs import Compiled, Interpreted, ahead_of_time

NEEDED = {"halide": ["halide"], "triton": ["triton", "torch"]}
ON_A_GPU = [pytest.param(f"{route} on a GPU", marks=pytest.mark.gpu) for route in ("wgsl", "hlsl", "halide", "triton")]


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    with contextlib.closing(Interpreted(tmp_path_factory.mktemp("triton"))) as opened:
        yield opened


@pytest.fixture(params=["wgsl", "hlsl", "chromium", "halide", "triton", *ON_A_GPU])
def run(request, tmp_path):
    """A function that exports a function of arrays, runs the export, and returns a tuple."""
    route, is_on_gpu = request.param.split()[0], request.param.endswith("GPU")
    for module in NEEDED.get(route, []):
        need_module(module)

    def run(function, *arrays):
        pipeline = lw.trace(function, *arrays)
        if route in ("halide", "triton"):
            kernel = lw.build(lw.Space(pipeline, "h100", rules=route).default.schedule)
            if route == "halide":
                return as_tuple(InHalide(is_on_gpu).run(kernel, *arrays))
            machine = Compiled(tmp_path) if is_on_gpu else request.getfixturevalue("interpreter")
            return as_tuple(machine.run(kernel, *arrays))
        schedule = lw.Space(pipeline, TARGETS.get(route, "browser")).default.schedule
        if route == "chromium":
            return chromium_runner(request.getfixturevalue("browser"), schedule)(*arrays)
        return runner(schedule, route)(*arrays)

    with np.errstate(all="ignore"):
        yield run


def assert_as_numpy(run, function, *arrays, where=...):
    """Assert that the export gives NumPy's values, including the signs of zeros but not those of NaNs."""
    for number, (ours, right) in enumerate(zip(run(function, *arrays), as_tuple(function(*arrays)), strict=True)):
        ours, right, message = ours.ravel()[where], np.ravel(right)[where], f"output {number}"
        assert ours.dtype == right.dtype, message
        ours, right = ours.astype(np.float64), right.astype(np.float64)
        assert_array_equal(ours, right, message)
        assert_array_equal(np.signbit(ours[right == 0]), np.signbit(right[right == 0]), f"signs of zeros in {message}")


@pytest.mark.slow
def test_a_quotient_is_rounded_before_its_floor_is_taken(run):
    x = np.arange(512, dtype=np.float32) / 10
    assert_as_numpy(run, lambda x: (np.floor(x / 0.1), (x / 0.1).astype(np.int32), np.round(x / 7, 2)), x)


def test_sums_and_products_are_not_regrouped(run):
    def function(x, y):
        return (x + ROUNDER) - ROUNDER, (x + y) - y, (x - y) + y, (x * 1e30) * 1e-30, -(y - x)

    assert_as_numpy(run, function, *edge_pairs(0))


def test_algebra_does_not_remove_a_nan_or_change_the_sign_of_a_zero(run):
    def function(x, y):
        masked = x * (y > 0), x * np.where(y > 0, np.float32(1), np.float32(0)), x * np.sign(y)
        return x * 0, x - x, x + -x, x / x, x + 0, 0 - x, 0 / x, x * np.zeros_like(y), *masked

    assert_as_numpy(run, function, *all_pairs(SPECIAL, np.float32))


def test_no_comparison_with_a_nan_is_true(run):
    def function(x, y):
        return ~(x < y), ~(x >= y), (x < y) | (x >= y), x == x, x != x, x - y < 0, x * x >= 0, np.where(x < y, x, y)

    assert_as_numpy(run, function, *all_pairs([x for x in SPECIAL if x != 1e-30], np.float32))


def test_a_cast_to_another_type_and_back_is_not_optimised_away(run):
    whole, real = np.array([2**24 + 1, -(2**30) - 1, 7], np.int32), np.array([-0.5, 2.5, 1e9], np.float32)

    def function(whole, real):
        return whole.astype(np.float32).astype(np.int32), real.astype(np.int32).astype(np.float32)

    assert_as_numpy(run, function, whole, real)


def test_terms_and_results_of_a_sum_keep_their_rounding(run):
    x = np.random.default_rng(0).integers(-400, 400, (6, 300)).astype(np.float32) / 8
    x[0, 17], x[1] = np.nan, -0.0

    def function(x):
        return ((x + ROUNDER) - ROUNDER).sum(1), (x * 0).sum(1), (x.sum(1) + ROUNDER) - ROUNDER, x.sum(1)

    assert_as_numpy(run, function, x)


def test_equal_squares_cancel_under_a_root(run):
    x, y = np.random.default_rng(0).uniform(0.1, 10, (2, 4096)).astype(np.float32)

    def function(x, y):
        return np.sqrt(np.maximum(x, y) ** 2 - x**2)

    assert_allclose(*run(function, x, y), function(x, y), rtol=2 * np.finfo(np.float32).eps)


def test_quotients_and_roots_that_are_compared_are_correctly_rounded(run):
    x, y = (np.append(edges, any_bits(seed, 20_000)) for seed, edges in enumerate(edge_pairs(1)))

    def function(x, y):
        quotient, root = x / y, np.sqrt(x)
        return quotient, root, quotient < root

    assert_as_numpy(run, function, x, y, where=~(is_subnormal(x) | is_subnormal(y) | is_subnormal(x / y)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_floor_division_and_remainders_are_numpys_or_are_refused_by_name(run, dtype, request):
    with (
        pytest.raises(ExportError, match="floor_divide") if "halide" in request.node.name else contextlib.nullcontext()
    ):
        x, y = (side.astype(dtype) for side in edge_pairs(2))
        assert_as_numpy(run, lambda x, y: (x // y, x % y, np.fmod(x, y), x // 0.1), x, y)


def test_float16_is_rounded_before_it_is_tested(run):
    x, y = np.array([0.1, 0.2, 0.4, 400, 2], np.float16), np.array([1, 1, 1, 200, 4], np.float16)

    def function(x, y):
        scaled = x * 200
        return np.floor(x / 0.1), scaled, np.isinf(scaled), np.isinf(x * y), x + y > y + 0.2

    assert_as_numpy(run, function, x, y)


def test_a_divisor_that_simplifies_to_zero_gives_an_infinity(run):
    def function(x):
        return x / 0, x / np.zeros_like(x), x / np.where(lw.arange(3) < 1, np.float32(0), x)

    x = np.array([2, -3, 0], np.float32)
    assert_array_equal(run(function, x), [x / 0, x / 0, [np.inf, 1, np.nan]])


@pytest.mark.parametrize(("dtype", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**40)])
def test_a_float_at_a_bad_index_is_nan(run, dtype, far):
    table, at = np.array([1, 2, 3], np.float32), np.array([0, -1, 3, -4, far, -far], dtype)
    assert_array_equal(*run(lambda table, at: table[at], table, at), [1, 3, *[np.nan] * 4])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("route", ["halide", "triton"])
def test_the_ptx_of_rounded_arithmetic_neither_fuses_nor_approximates(route, dtype, tmp_path):
    """The other tests run the exports on a CPU, which never does either, so this one reads the PTX."""
    for module in NEEDED[route]:
        need_module(module)
    spec = lw.spec(512, dtype)
    pipeline = lw.trace(lambda x, y: np.sqrt(x**2 - y**2) / y > 1, spec, spec)
    schedule = lw.Space(pipeline, "h100", rules=route).default.schedule
    if route == "halide":
        ptx = exported(schedule).ptx()
    else:
        (ptx,) = (kernel.asm["ptx"] for kernel in ahead_of_time(*lw.export(schedule, route, tmp_path), pipeline))
    assert set(re.findall(r"\b((?:fma|div|sqrt|rcp|rsqrt)\.\w+)\.", ptx)) == {"div.rn", "sqrt.rn"}
    # The assembler fuses a product and a sum that name no rounding.
    fusable = set(re.findall(r"\bmul\.f\d+\s+(%\w+),", ptx))
    assert not any(fusable & set(re.findall(r"%\w+", x)) for x in re.findall(r"\b(?:add|sub)\.f\d+\s.*", ptx))


@pytest.mark.parametrize("seed", range(max(1, SEEDS // 25)))
def test_random_arithmetic_that_reaches_a_step_function_matches_numpy(run, seed):
    function, arrays = RandomArithmetic(seed), edge_pairs(seed, 128)
    assert_as_numpy(run, function, *arrays, where=function.has_no_subnormal(*arrays))

"""Printed shaders give NumPy's results, through wgpu and in Chromium. `LOOPWRIGHT_TEST_SEEDS` sets how many."""

import functools
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.ir.algebra.dtypes import FLOAT64
from loopwright.ir.algebra.expr import walk
from loopwright.ir.hardware.target import D3D11, WEBGPU
from loopwright.measure.webgpu.loading import unsuited
from loopwright.support.errors import ScheduleError
from support.browser import browser as browser
from support.consumers import AWKWARD_NAMES
from support.fused_cases import softmax
from support.random_pipelines import random_pipeline
from support.random_steps import random_schedule
from support.running import SEEDS, check_with, normal
from support.shader_runs import TARGETS, check, chromium_runner, device, printed, rich_target, runner

languages = pytest.mark.parametrize("language", TARGETS)


def without_float64(seed):
    while True:
        pipeline = random_pipeline(seed)
        dtypes = [node.dtype for stage in pipeline.stages for node in walk(stage.body)]
        if FLOAT64 not in [*dtypes, *(spec.dtype for spec in (*pipeline.inputs.values(), *pipeline.output_specs))]:
            return pipeline
        seed += 100_003


def default(function, *inputs, target, pin=None):
    return lw.Space(lw.trace(function, *inputs), target, pin=pin).default.schedule


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_schedules_match_the_reference(seed):
    target, language = [(WEBGPU, "wgsl"), (D3D11, "hlsl"), (rich_target(), "wgsl")][seed % 3]
    check(lw.Space(without_float64(seed), target).sample(seed), language)


@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_random_steps_are_refused_or_right(seed):
    language = list(TARGETS)[seed % 2]
    schedule = random_schedule(without_float64(1100 + seed), TARGETS[language], seed)
    assert lw.Schedule.from_json(schedule.to_json()) == schedule
    if reason := unsuited(device().adapter, printed(schedule, language)):
        pytest.skip(reason)
    check(schedule, language)


@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_chromium_accepts_random_schedules_and_agrees(browser, seed):
    target = replace(WEBGPU, subgroup_lanes=4 * (seed % 2), dimension_workgroups=100)
    schedule = lw.Space(without_float64(3000 + seed), target).sample(seed)
    check_with(chromium_runner(browser, schedule), schedule)


@pytest.mark.parametrize("subgroup_lanes", [0, 4])
def test_chromium_accepts_shuffles_that_only_one_warp_needs(browser, subgroup_lanes):
    target = replace(WEBGPU, subgroup_lanes=subgroup_lanes)
    schedule = default(lambda x: x.argmax(1), normal(3, 2051), target=target, pin={"argmax.reduce_warps": 8})
    assert ("subgroups" in printed(schedule, "wgsl").features) == bool(subgroup_lanes)
    check_with(chromium_runner(browser, schedule), schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_schedules_match_the_reference_on_a_gpu(seed):
    check(lw.Space(without_float64(4000 + seed), rich_target() if seed % 2 else WEBGPU).sample(seed), "wgsl")


@languages
@pytest.mark.parametrize("transpose", ["stores", "loads"])
def test_a_ragged_product_with_an_epilogue_matches_the_reference(language, transpose):
    specs = normal(70, 36), normal(36, 50), normal(50)
    pin = {"matmul.transpose": transpose, "matmul.BK": 8}
    check(default(lambda a, b, c: np.maximum(a @ b + c, 0), *specs, target=TARGETS[language], pin=pin), language)


def test_a_products_registers_are_scalars_and_its_memory_is_vectors():
    source = printed(lw.Space(lw.workloads.get("sgemm_4096"), "webgpu").default.schedule, "wgsl").source
    body = source[source.index("@compute") :]
    assert ": array<" not in body.replace("array<f32, 4>", "")
    assert body.count("for (") == 1
    assert "in_b: array<vec4<f32>>" in source
    assert "out_matmul: array<vec4<f32>>" in source


@languages
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("function", [np.matmul, lambda a, b: (a * b).sum(1), lambda a, b: a.sum(1) + b[0]])
def test_the_inner_loop_of_a_product_or_a_sum_has_no_opaque_operand(language, dtype, function):
    square = lw.spec((8192, 8192), dtype)
    source = printed(default(function, square, square, target=TARGETS[language]), language).source
    updates = re.findall(r"(\w+_acc_\d+) = (.*\1.*)", source)
    assert sum("lw_opaque" not in update for _, update in updates) >= 4
    assert not any("lw_opaque" in update for _, update in updates if re.match(r"fma|mad", update))


@languages
def test_infinities_nans_and_ties_match_numpy(language):
    x = normal(5, 301)
    x[0, :290], x[1], x[2, [7, 200]], x[3, [9, 250]] = -np.inf, -np.inf, np.nan, 1e4

    def function(x):
        return softmax(x), x.argmax(1), x.min(1), np.where(x == x, x, 0).max(1)

    with np.errstate(all="ignore"):
        expected = function(x)
    for ours, right in zip(runner(default(function, x, target=TARGETS[language]), language)(x), expected, strict=True):
        assert_allclose(ours, right.ravel(), rtol=1e-5, strict=True)


@languages
def test_gathers_masks_tables_and_wide_sums_match_the_reference(language):
    x, at = normal(7, 33), np.array([[0], [-1], [32], [5], [-33], [17], [-2]])
    mask, counts, table = normal(7, 33) > 0.5, np.full(33, 2**30 + 1, np.int32), normal(33, seed=1)

    def function(x, at, mask, counts):
        return np.take_along_axis(x, at, 1), np.where(mask, table, x), mask & (x < 1), mask.sum(0), counts.sum()

    schedule = default(function, x, at, mask, counts, target=TARGETS[language])
    expected = schedule.pipeline.reference(x, at, mask, counts)
    for ours, right in zip(runner(schedule, language)(x, at, mask, counts), expected, strict=True):
        assert_array_equal(ours, np.ravel(right))


@languages
def test_reducing_an_empty_axis_gives_the_identity(language):
    x = normal(5, 0)
    total, product, empty = runner(
        default(lambda x: (x.sum(1), x.prod(1), x + 1), x, target=TARGETS[language]), language
    )(x)
    assert (total.tolist(), product.tolist(), empty.size) == ([0] * 5, [1] * 5, 0)


@languages
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_neighbours_write_parts_of_one_word(language, dtype):
    schedule = default(lambda x: x.max(1), normal(67, 21, dtype=dtype), target=TARGETS[language])
    assert printed(schedule, language).features == ()
    check(schedule, language)


def test_f16_is_used_only_where_the_target_has_it():
    schedule = default(lambda x: x.max(1), normal(67, 21, dtype=np.float16), target=rich_target())
    assert ("shader-f16" in printed(schedule, "wgsl").features) == rich_target().has_f16
    check(schedule, "wgsl")


@languages
def test_workgroups_beyond_one_dimensions_limit_spread_over_two(language):
    x = normal(65_537)
    schedule = lw.Schedule(lw.trace(lambda x: -x, x), TARGETS[language])
    (stage,) = schedule.pipeline.stages
    schedule = schedule.bind(stage.name, stage.axes[0].name, "block")
    assert printed(schedule, language).dispatches[0].workgroups == (32_769, 2, 1)
    assert_array_equal(runner(schedule, language)(x)[0], -x)


@pytest.mark.parametrize(
    ("function", "shape", "language"),
    [
        (np.cumsum, (100_003,), "wgsl"),
        (lambda x: np.maximum.accumulate(x, 0) + 1, (20_011, 3), "hlsl"),
        (lambda x: np.cumprod(x.astype(np.float16), 1), (2, 17_000), "wgsl"),
    ],
)
def test_a_long_scan_takes_launches_that_never_wait(function, shape, language):
    schedule = default(function, lw.spec(shape, "float32"), target=TARGETS[language])
    assert len(schedule.plan.launches) >= 3
    assert lw.Schedule.from_json(schedule.to_json()) == schedule
    check(schedule, language)


def test_chunk_and_outline_serve_cuda_too(machine):
    pipeline = lw.trace(lambda x, y: np.cumsum(x * y + 1, 1), normal(2, 103, 3), normal(103, 1))
    machine.check(lw.Schedule(pipeline).outline("cumsum", 2).chunk("cumsum", 10).chunk("cumsum_carries", 4))


def test_chunk_and_outline_say_why_they_are_not_legal():
    schedule = lw.Schedule(lw.trace(lambda x: np.cumsum(x).sum(), normal(100)))
    for step, reason in [
        (lambda: schedule.chunk("sum", 10), "not a scan"),
        (lambda: schedule.chunk("cumsum", 100), "shorter than the scan's 100 terms"),
        (lambda: schedule.outline("sum", 7), "has 1 parts"),
    ]:
        with pytest.raises(ScheduleError, match=reason):
            step()


@languages
def test_a_stage_with_more_arrays_than_one_launch_can_bind_is_still_right(language):
    def function(*arrays):
        total = functools.reduce(np.add, arrays)
        return total.sum(1), *(total * n for n in range(2, 12))

    check(default(function, *[normal(9, 13)] * 17, target=TARGETS[language]), language)


@languages
def test_any_name_is_harmless(language):
    names = (*AWKWARD_NAMES, "select", "f32", "let a: b", "for", "thread", "lw_zero", "vec4<f32>")
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(1), normal(3, 9)), TARGETS[language])
    for name in names:
        schedule = schedule.cache_output("sum", name)
    loop = schedule.nests[names[0]].loops[-1].name
    schedule = schedule.split(names[0], loop, 4, "*/ if").prefix(names[0], "in")
    assert printed(schedule, language).source.isascii()
    check(schedule, language)

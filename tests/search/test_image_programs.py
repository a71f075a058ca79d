"""What image programs need of the compiler: clamped edges, index formulas, planes, and groups of a sensible length."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright.datasets.workloads.applications import camera, filters, pyramids
from loopwright.datasets.workloads.applications.images import filtered
from loopwright.ir.pipeline import mask_conditions
from loopwright.ir.schedule.parts import cut
from support.running import normal

SHIELD = "blockIdx.z"


def default(function, *specs, **options):
    return lw.Space(lw.trace(function, *specs), "h100", **options).default.schedule


@pytest.mark.parametrize("widths", [2, (0, 3), ((5, 0), (1, 40))])
def test_an_edge_pad_is_one_load(machine, widths):
    def function(x):
        return np.pad(x, widths, "edge") * 2

    x = normal(9, 33)
    assert len(default(function, x).nests.by_name["multiply"].stage.loads) == 1
    for result in machine.results(function, x):
        assert_array_equal(result, function(x))


def test_a_flipped_edge_pad_is_shielded_from_the_assembler(machine):
    def function(x):
        return np.pad(x, 3, "edge")[::-1, ::-1] * 2

    x = normal(50, 60)
    assert SHIELD in lw.build(default(function, x)).source
    assert SHIELD not in lw.build(default(lambda x: np.pad(x, 3, "edge") * 2, x)).source
    for result in machine.results(function, x):
        assert_array_equal(result, function(x))


def test_only_the_kernels_at_risk_are_shielded():
    schedule = default(
        lambda x, y: (np.maximum(-x, x[0]), (3 * y).sum(0)), lw.spec(99, "int32"), lw.spec((9, 80), "int32")
    )
    _, *kernels = lw.build(schedule).source.split("__global__")
    assert sorted(SHIELD in kernel for kernel in kernels) == [False, True]


@pytest.mark.parametrize("places", [np.arange(300) // 8, np.arange(300) % 7, 2 * np.arange(19) + 1], ids=len)
def test_a_regular_index_array_is_arithmetic_and_no_table(machine, places):
    x = normal(40, 6)
    assert not lw.trace(lambda x: x[places] + 1, x).tables
    for result in machine.results(lambda x: x[places] + 1, x):
        assert_array_equal(result, x[places] + 1)


def test_a_thread_takes_all_planes_that_share_a_stage(machine):
    image = abs(normal(3, 40, 64)) + 1
    (launch,) = default(filters.unsharp, lw.spec((3, 1024, 1024))).plan.launches
    assert launch.blocks * launch.threads <= 1024 * 1024
    for result in machine.results(filters.unsharp, image):
        assert_allclose(result, filters.unsharp(image), rtol=1e-4, atol=1e-5)


def test_a_long_chain_is_cut_before_its_code_outgrows_the_instruction_cache():
    schedule = default(lambda x: filters.stencil_chain(x, 8), lw.spec((1024, 1024), "uint16"))
    stencils = [sum(name.startswith("add") and "window" not in name for name in x.members.own) for x in cut(schedule)]
    assert (sum(stencils), max(stencils)) == (8, 3)


def test_a_modest_volume_that_windows_read_is_stored_though_it_dwarfs_the_inputs():
    def function(x, y):
        return pyramids.halved(pyramids.halved(np.exp(x[:, None, None] * y))).sum(axis=0)

    small, large = (default(function, lw.spec(256), lw.spec((side, side))) for side in (128, 2048))
    assert max(nest.stage.nodes for nest in small.nests) < 400
    assert max(nest.stage.size for nest in large.nests) <= 16 * 2048**2


def test_tiles_keep_in_step_with_upsampling_and_every_grouping_is_legal():
    pipeline = lw.trace(camera.camera_pipe, lw.spec((1044, 1568), "uint16"))
    space = lw.Space(pipeline, "h100", pin={"minimum.in_reader": True, "minimum.memory": "shared"})
    sizes = [x for x in space.default.decisions if x.name.endswith((".vector", ".rows"))]
    assert [min(decision.choices) for decision in sizes] == [2, 2]
    assert all(space.sample(seed).plan.launches for seed in range(4))


def test_a_producer_whose_box_is_out_of_step_gets_a_kernel_of_its_own(monkeypatch):
    monkeypatch.setattr("loopwright.search.rules.windows.USUAL_PERIODS", ())
    answers = {"astype.inline": True, "where.inline": True, "minimum.memory": "shared", "where_2.memory": "register"}
    answers |= {"maximum.in_reader": True, "where_2.in_reader": True, "maximum.memory": "shared", "maximum.rows": 2}
    found = lw.Space(lw.workloads.get("camera_pipe"), "h100").complete(answers)
    assert (len(found.schedule.plan.launches), "maximum.alone.vector" in found.answers) == (3, True)


def test_a_window_too_wide_for_registers_is_read_lane_by_lane():
    answers = lw.Space(lw.trace(partial(filters.max_filter, radius=20), lw.spec((1024, 1536))), "h100").default.answers
    assert [value for name, value in answers.items() if name.endswith(".vector")][-1] == 1


def test_a_condition_on_a_chain_of_filters_is_spelt_out_once_for_each_stage(machine, monkeypatch):
    """Once for each load, it would take as many steps as the product of the filters' lengths."""

    def thresholded(image):
        for axis in (0, 1, 0, 1, 0):
            image = filtered(image, (1, 4, 6, 4, 1), axis) / 16
        return np.where(image > 0, image, 0).sum(1)

    pipeline = lw.trace(thresholded, image := normal(20, 24))
    stages = {stage.name: stage for stage in pipeline.stages}
    rewrites, rewrite = [], mask_conditions.rewrite
    monkeypatch.setattr(mask_conditions, "rewrite", lambda *arguments: rewrites.append(1) or rewrite(*arguments))
    mask_conditions.spelt_out(pipeline.stages[-1].body[0], stages, {})
    assert 5 <= len(rewrites) <= len(stages)
    assert_allclose(machine.run(lw.build(default(thresholded, image)), image), thresholded(image), atol=1e-5)


@pytest.mark.parametrize("method", ["sorted", "private", "atomic"])
@pytest.mark.parametrize("border", ["wrap", "edge"])
def test_a_grid_of_bins_can_be_padded_however_it_is_filled(machine, method, border):
    def padded_grid(image, levels):
        lands = levels.reshape(6, 4, 5, 4) == np.arange(3, dtype=np.int32).reshape(-1, 1, 1, 1, 1)
        return np.pad(np.where(lands, image.reshape(6, 4, 5, 4), 0).sum((2, 4)), [(0, 0), (0, 0), (1, 1)], border)

    arrays = normal(24, 20), np.random.default_rng(0).integers(0, 3, (24, 20), np.int32)
    space = lw.Space(lw.trace(padded_grid, *arrays, allow=["atomics"]), "h100", pin={"sum.method": method})
    assert_allclose(machine.run(lw.build(space.default.schedule), *arrays), padded_grid(*arrays), atol=1e-5)


def test_a_table_of_a_tiles_own_results_is_looked_up_in_a_later_kernel(machine):
    def equalised(x):
        across = (x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 3
        smooth = across[:, :-2] + across[:, 1:-1] - across[:, 2:]
        levels = np.clip((smooth * 4).astype(np.int32), 0, 3)
        return np.bincount(levels.ravel(), minlength=4).cumsum()[levels].astype(np.float32), smooth

    pins = {"subtract.inline": True, "minimum.inline": False, "bincount.method": "private"}
    machine.check(lw.Space(lw.trace(equalised, lw.spec((4, 22, 38))), "h100", pin=pins).default.schedule)

"""Stencils: how their stages are grouped, tiled and placed, and tilers that users write."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright.datasets.workloads.stencils import blur_chain, blur_once, diffuse_once, harris, unsharp_mask
from loopwright.ir.plan.nodes import Memory
from support.running import as_tuple, normal

STRIPS = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_tiler.py"))["strips"]


def default(function, *shapes, target="h100", **options):
    return lw.Space(lw.trace(function, *map(lw.spec, shapes)), target, **options).default


def kinds(schedule):
    return {step.kind for step in schedule.steps}


def colour_blur(x):
    rows = x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
    return rows[:-2] + 2 * rows[1:-1] + rows[2:]


def volume(x):
    for _ in range(2):
        x = x[2:, 1:-1, 1:-1] + x[:-2, 1:-1, 1:-1] + diffuse_once(x[1:-1])
    return x


def pyramid(x):
    return blur_once(blur_once(x)[::2, ::2])


def box_of_boxes(x):
    return sliding_window_view(sliding_window_view(x * x, (5, 5)).mean((2, 3)), (3, 3)).max((2, 3))


def smoothed_twice(x):
    """Each window's sum is read at one place only, and each step's input both by that sum and by the next step."""
    for _ in range(2):
        x = np.tanh(sliding_window_view(x, (3, 3)).sum((2, 3)) - 4 * x[1:-1, 1:-1])
    return x


def differences(x):
    grown = np.exp(x)
    return grown[1:] - grown[:-1]


def with_epilogue(x):
    edges = harris(blur_once(blur_once(x)))
    return edges, np.maximum(edges, 0) + 1


def gradients(x):
    smooth = blur_once(x)
    return smooth[1:-1, 2:] - smooth[1:-1, :-2], smooth[2:, 1:-1] - smooth[:-2, 1:-1]


def two_fields(x):
    u, v = x, x * x
    for _ in range(2):
        u, v = diffuse_once(u) - v[1:-1, 1:-1] / 8, diffuse_once(v) + u[1:-1, 1:-1] / 8
    return u, v


FILTERS = {
    "harris": (harris, (41, 150)),
    "blur_chain": (blur_chain, (50, 61)),
    "unsharp_mask": (unsharp_mask, (2, 23, 44)),
    "channels last": (colour_blur, (21, 37, 3)),
    "three dimensions": (volume, (9, 14, 24)),
    "downsampling": (pyramid, (39, 70)),
    "windows": (box_of_boxes, (30, 45)),
    "windows read at one place": (smoothed_twice, (30, 45)),
    "one dimension": (differences, (1001,)),
    "epilogue": (with_epilogue, (30, 48)),
    "two outputs": (gradients, (30, 48)),
    "two fields": (two_fields, (30, 48)),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_is_one_launch_and_gives_numpys_values(machine, name):
    function, shape = FILTERS[name]
    x, schedule = normal(*shape), default(function, shape).schedule
    (launch,) = schedule.plan.launches
    assert not any(buffer.memory is Memory.WORKSPACE for buffer in launch.buffers)
    pairs = zip(as_tuple(machine.run(lw.build(schedule), x)), as_tuple(function(x.astype(float))), strict=True)
    for result, expected in pairs:
        assert_allclose(result, expected, rtol=1e-4, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("target", ["h100", "rtx4090", "webgpu"])
@pytest.mark.parametrize("name", ["harris", "blur_chain", "three dimensions", "windows"])
def test_every_sampled_schedule_of_a_large_image_can_launch(name, target):
    function, shape = FILTERS[name]
    space = lw.Space(lw.trace(function, lw.spec([20 * extent for extent in shape])), target)
    for schedule in (space.default.schedule, *map(space.sample, range(3))):
        assert all(launch.threads <= space.target.block_threads for launch in schedule.plan.launches)


def test_a_long_chain_passes_through_shared_memory_every_few_stages_and_keeps_two_tiles():
    candidate = default(blur_chain, (8192, 8192))
    memories = [value for name, value in candidate.answers.items() if name.endswith(".memory")]
    assert memories == [*["register"] * 3, "shared"] * 3 + ["register"] * 3
    (launch,) = candidate.schedule.plan.launches
    assert launch.shared_bytes < 2 * 4 * (64 + 24) * (128 + 16)


def test_a_chain_whose_halo_outgrows_a_tile_is_cut_into_a_few_launches():
    def forty_blurs(x):
        for _ in range(5):
            x = blur_chain(x)
        return x

    assert 2 <= len(default(forty_blurs, (4096, 4096)).schedule.plan.launches) <= 5


@pytest.mark.parametrize(
    ("pin", "launches", "shared"),
    [
        ({"divide.inline": True}, 1, False),
        ({"divide.memory": "register"}, 1, False),
        ({"divide.memory": "shared"}, 1, True),
        ({"divide.in_reader": False}, 2, False),
    ],
)
def test_a_producer_has_four_homes(machine, pin, launches, shared):
    x, schedule = normal(37, 70), default(blur_once, (37, 70), pin=pin).schedule
    assert (len(schedule.plan.launches), schedule.plan.launches[-1].shared_bytes > 0) == (launches, shared)
    assert_allclose(machine.run(lw.build(schedule), x), blur_once(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (lambda e: e[:, :64] * e[:, 64:])(np.exp(x)),
        lambda x: (lambda e: e[:, ::2] * e[:, 1::2])(np.exp(x)),
        lambda x: blur_once(x).sum(),
    ],
    ids=["halves", "pairs", "summed"],
)
def test_what_gains_nothing_from_a_tile_is_still_inlined(function):
    assert not kinds(default(function, (4096, 128)).schedule) & {"compute_at", "cache_input"}


def test_a_producer_that_is_also_read_elsewhere_is_stored_once():
    def function(x):
        wide = blur_chain(x)
        return blur_chain(wide), wide.sum(axis=1)

    launches = default(function, (2048, 2048)).schedule.plan.launches
    assert sum(launch.shared_bytes > 4096 for launch in launches) == 2
    assert len(launches) == 3


def test_a_solvers_residual_is_summed_in_its_tiles(machine):
    def step(u):
        new = diffuse_once(u)
        return new, ((new - u[1:-1, 1:-1]) ** 2).sum()

    x, schedule = normal(45, 300), default(step, (45, 300)).schedule
    assert [any(b.tensor == "u" for b in launch.buffers) for launch in schedule.plan.launches] == [True, False]
    for result, expected in zip(machine.run(lw.build(schedule), x), step(x.astype(float)), strict=True):
        assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_a_lookup_in_a_tiles_halo_is_not_reported_as_a_bad_index(machine):
    def function(codes, table):
        return blur_once(table[7 - (codes + 1)])  # beyond the image, codes read as 0 or as nothing

    codes, table = np.arange(21 * 35, dtype=np.int32).reshape(21, 35) % 5 + 2, normal(5)
    schedule = lw.Space(lw.trace(function, codes, table), "h100").default.schedule
    assert "compute_at" in kinds(schedule)
    assert_allclose(machine.run(lw.build(schedule), codes, table), function(codes, table), rtol=1e-5, atol=1e-6)


def test_a_users_tiler_gets_producers_in_both_memories_and_an_epilogue(machine):
    x, candidate = normal(45, 70), default(with_epilogue, (45, 70), rules=[STRIPS])
    assert any(name.endswith(".strip") for name in candidate.answers)
    assert {"register", "shared"} <= set(candidate.answers.values())
    assert (len(candidate.schedule.plan.launches), "consume_at" in kinds(candidate.schedule)) == (1, True)
    for result, expected in zip(machine.run(lw.build(candidate.schedule), x), with_epilogue(x), strict=True):
        assert_allclose(result, expected, rtol=1e-3, atol=1e-5)


def test_a_tiler_that_passes_leaves_the_group_to_the_built_in_one():
    plain, passing = (default(unsharp_mask, (3, 64, 64), rules=rules) for rules in ("default", [STRIPS]))
    assert plain.schedule == passing.schedule


def test_a_tiler_of_a_reduction_gets_its_epilogue(machine):
    warp_a_row = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_rule.py"))["warp_a_row"]

    def function(x):
        total = x.sum(axis=1)
        return total, total * total

    x, schedule = normal(9, 100), default(function, (9, 100), rules=[lw.tiler(warp_a_row)]).schedule
    assert len(schedule.plan.launches) == 1
    assert_allclose(machine.run(lw.build(schedule), x), function(x), rtol=1e-4)


def test_a_plain_rule_is_still_given_each_stage_and_its_choice_stands():
    seen = []

    def first_alone(schedule, name, choose):
        seen.append(name)
        return schedule.bind(name, "i", "block") if name == "divide" else None

    launches = default(lambda x: blur_once(blur_once(x)), (64, 64), rules=[first_alone]).schedule.plan.launches
    assert (seen, [launch.stage for launch in launches]) == (["divide", "divide_2"], ["divide", "divide_4"])


def test_a_tiler_must_be_a_function_that_returns_a_schedule():
    with pytest.raises(lw.Error, match="takes a function"):
        lw.tiler("strips")
    with pytest.raises(lw.Error, match="must return a schedule or None, not int"):
        default(harris, (64, 64), rules=[lw.tiler(lambda schedule, name, choose: 3)])


def test_wrap_keeps_a_producers_box_from_growing_with_a_tail(machine):
    def function(x):
        first = differences(x)
        return first[1:] - first[:-1]

    x, last = normal(200), "subtract_2"
    tiled = (
        lw.Schedule(lw.trace(function, x)).split(last, "i", 32).bind(last, "i", "block").bind(last, "i_inner", "lane")
    )
    tiled = tiled.compute_at("subtract", last, "i", "shared")
    for schedule, extent in ((tiled, 65), (tiled.wrap("subtract", "i", 32), 34)):
        spread = schedule.split("subtract", "i", 32).bind("subtract", "i_inner", "lane")
        placed = spread.compute_at("exp", last, "i", "shared")
        assert placed.nests["exp"].loop("i").extent == extent
        assert_allclose(machine.run(lw.build(placed), x), function(x), rtol=1e-4, atol=1e-5)


def test_wrap_and_cache_input_refuse_what_would_be_wrong():
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(axis=1) * x[:, 0], lw.spec((8, 30))))
    with pytest.raises(lw.Error, match="only a tile"):
        schedule.wrap("sum", "i", 32)
    with pytest.raises(lw.Error, match="count some terms twice"):
        schedule.compute_at("sum", "multiply", None).wrap("sum", "k", 32)
    with pytest.raises(lw.Error, match="multiply"):
        schedule.cache_input("sum", "multiply")


def test_a_quotient_by_a_power_of_two_is_a_product_with_the_same_bits(machine):
    x = np.concatenate([normal(1000), np.float32([3e-45, 1e-38, 3e38, -0.0, np.inf, np.nan, 7e-45, -1e-44])])
    kernel = lw.build(lw.Space(lw.trace(lambda x: x / -4, x), "h100", pin={"divide.vector": 4}).default.schedule)
    assert "lw_divide_by_invariant" not in kernel.source
    result, is_number = machine.run(kernel, x), ~np.isnan(x)
    assert (result[is_number].tobytes(), np.isnan(result).sum()) == ((x / -4)[is_number].tobytes(), 1)

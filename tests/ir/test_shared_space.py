"""Tiles in shared memory use the same space when their lifetimes do not overlap."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.codegen.lower import lower
from loopwright.ir.plan import barriers, planner
from support import shader_runs
from support.running import normal
from support.stencil_tiles import blurred, chain, in_one_tile, tile_bytes, two_branches


def test_a_chain_of_sixteen_stencils_needs_only_its_two_largest_tiles(machine):
    schedule = in_one_tile(chain(16), lw.spec((30, 60)))
    (function,) = lower(schedule.plan).functions
    assert function.shared_bytes == tile_bytes(15) + tile_bytes(14)
    offsets = {buffer.tensor: offset for buffer, offset in function.shared_offsets.items()}
    assert offsets == {f"s{n}": n % 2 * tile_bytes(15) for n in range(15)}
    assert lw.build(schedule).source.count("__syncthreads") == 15
    machine.check(schedule)


def test_a_chain_is_legal_where_its_tiles_would_not_fit_side_by_side():
    schedule = in_one_tile(chain(16), lw.spec((30, 60)), target="webgpu")
    assert sum(map(tile_bytes, range(1, 16))) > schedule.target.block_shared_bytes
    assert schedule.plan.launches[0].shared_bytes == tile_bytes(15) + tile_bytes(14)


@pytest.mark.parametrize("length", [4, 5])
def test_a_space_is_reused_across_the_iterations_of_a_loop(machine, length):
    schedule = in_one_tile(chain(length), lw.spec((15, 90)), across="serial")
    assert schedule.plan.launches[0].shared_bytes == tile_bytes(length - 1) + tile_bytes(length - 2)
    machine.check(schedule)


def test_a_tile_with_a_late_reader_keeps_its_space(machine):
    def function(x):
        first = blurred(x, "first")
        third = blurred(blurred(first, "second"), "third")
        return lw.compute(third.shape, lambda i, j: third[i, j] - first[i + 1, j + 1], name="last")

    schedule = in_one_tile(function, lw.spec((15, 40)))
    assert schedule.plan.launches[0].shared_bytes == tile_bytes(2) + tile_bytes(1) + tile_bytes(0)
    machine.check(schedule)


def test_a_new_tile_waits_for_the_last_reads_of_the_old_one(machine):
    schedule = in_one_tile(two_branches, lw.spec((15, 40)))
    assert [(a.tensor, b.tensor) for a, b in schedule.plan.launches[0].aliases.items()] == [("right", "left")]
    machine.check(schedule)


def test_the_emulator_reports_a_race_if_barriers_ignore_the_sharing(monkeypatch):
    monkeypatch.setattr(planner, "with_barriers", lambda nodes, aliases: barriers.with_barriers(nodes, {}))
    kernel = lw.build(in_one_tile(two_branches, lw.spec((15, 40))))
    with pytest.raises(lw.Error, match="race"):
        kernel.emulate(normal(15, 40))


def test_a_tile_that_a_loop_reads_is_not_reused_inside_that_loop(machine):
    def function(x, y):
        scale = lw.compute((32,), lambda i: y[31 - i] + 1, name="scale")
        scaled = lw.compute((3, 32), lambda i, j: x[i, j] * scale[31 - j], name="scaled")
        flipped = lw.compute((3, 32), lambda i, j: scaled[i, 31 - j] + 1, name="flipped")
        return lw.compute((3, 32), lambda i, j: flipped[i, 31 - j] * 2, name="last")

    schedule = lw.Schedule(lw.trace(function, lw.spec((3, 32)), lw.spec(32))).bind("last", "j", "lane")
    for name in ("flipped", "scaled"):
        schedule = schedule.compute_at(name, "last", "i", "shared").bind(name, "j", "lane")
    schedule = schedule.compute_at("scale", "last", None, "shared").bind("scale", "i", "lane")
    assert schedule.plan.launches[0].shared_bytes == 3 * 32 * 4
    machine.check(schedule)


@pytest.mark.parametrize("language", ["wgsl", "hlsl"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_shader_declares_one_array_for_each_space(language, dtype):
    target = shader_runs.TARGETS[language]
    schedule = in_one_tile(chain(5), lw.spec((15, 70), dtype), across="serial", target=target)
    shaders = shader_runs.printed(schedule, language)
    assert shaders.source.count("var<workgroup>" if language == "wgsl" else "groupshared") == 2
    assert shaders.dispatches[0].workgroup_bytes == tile_bytes(4) + tile_bytes(3)
    shader_runs.check(schedule, language)

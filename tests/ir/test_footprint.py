"""The estimate of a kernel's registers and shared memory, against plans and against what NVRTC reported."""

import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.records import files
from loopwright.ir.hardware.target import TARGETS
from loopwright.ir.plan.footprint import WORKING_REGISTERS, Budget, Footprint, footprint
from loopwright.ir.plan.variances import with_corrected_variances
from loopwright.ir.plan.workgroups import Workgroup
from support.stencil_tiles import chain, in_one_tile, tile_bytes, two_branches

H100 = TARGETS["h100"]


def of(schedule, stage):
    return footprint(schedule.nests, stage, schedule.target)


def estimates(schedule):
    """Each launch of a stage, with its estimate."""
    return [(x, of(schedule, x.stage)) for x in schedule.plan.launches if x.stage in schedule.nests.by_name]


@pytest.fixture(scope="module")
def measured():
    """A sample of the shipped records, each with its schedule."""
    records = [record for record in files.read() if record.registers]
    return [(record, record.schedule) for record in random.Random(0).sample(records, 200)]


def test_threads_and_shared_memory_are_those_of_the_plan(measured):
    exact = 0
    for _, schedule in measured:
        for launch, estimate in estimates(schedule):
            assert estimate.threads == launch.threads
            if any(nest.stores_tiles for nest in schedule.nests):
                assert launch.shared_bytes <= estimate.shared_bytes <= 1.5 * launch.shared_bytes
            elif with_corrected_variances(schedule.nests) is schedule.nests:
                assert estimate.shared_bytes == launch.shared_bytes
                exact += launch.shared_bytes > 0
    assert exact > 100


def test_registers_are_near_those_that_nvrtc_reported(measured):
    """Kernels with a producer are left out: they report the registers that each thread starts with."""
    errors = [
        record.registers - max(estimate.registers for _, estimate in estimates(schedule))
        for record, schedule in measured
        if not record.spill_bytes and not any(launch.producer for launch in schedule.plan.launches)
    ]
    assert len(errors) > 100
    assert abs(np.median(errors)) <= 8
    assert np.median(np.abs(errors)) <= 16


@pytest.mark.parametrize("function", [chain(2), chain(16), two_branches])
@pytest.mark.parametrize("across", ["block", "serial"])
def test_tiles_share_space_as_in_the_plan(function, across):
    ((launch, estimate),) = estimates(in_one_tile(function, lw.spec((30, 90)), across=across))
    assert estimate.shared_bytes == launch.shared_bytes > 0


@pytest.mark.parametrize(("loop", "spaces"), [(None, 2), ("i", 3)])
def test_tiles_that_are_placed_in_each_other_share_space_as_in_the_plan(loop, spaces):
    schedule = lw.Schedule(lw.trace(chain(5), lw.spec((12, 40)))).bind("s4", "i", "block")
    schedule = schedule.compute_at("s3", "s4", "i", "shared").compute_at("s2", "s3", loop, "shared")
    schedule = schedule.compute_at("s1", "s2", None, "shared").compute_at("s0", "s1", None, "shared")
    ((launch, estimate),) = estimates(schedule)
    assert len(set(launch.shared_offsets.values())) == spaces
    assert estimate.shared_bytes == launch.shared_bytes


def test_a_shader_pays_a_whole_word_for_a_narrow_element():
    schedule = lw.Schedule(lw.trace(lambda x: x.T + 1, lw.spec((8, 32), "float16")), "webgpu").bind("add", "i", "lane")
    ((launch, estimate),) = estimates(schedule.cache("add", "x", None))
    assert estimate.shared_bytes == Workgroup(schedule.target, 1, 32, launch.allocated, (), 0).bytes == 8 * 32 * 4


def test_only_the_stages_placed_so_far_count():
    schedule = lw.Schedule(lw.trace(chain(5), lw.spec((30, 90)))).split("s4", "i", 8).split("s4", "j", 32)
    schedule = schedule.reorder("s4", ["j", "i_inner"]).bind("s4", "j_inner", "lane")
    taken = [of(schedule, "s4").shared_bytes]
    for name in ("s3", "s2", "s1"):
        schedule = schedule.compute_at(name, "s4", "j", "shared")
        taken.append(of(schedule, name).shared_bytes)
    assert taken == [0, tile_bytes(1), tile_bytes(1) + tile_bytes(2), tile_bytes(2) + tile_bytes(3)]


def test_a_thread_holds_its_accumulators_with_its_operands_and_their_next_values():
    schedule = lw.Schedule(lw.trace(np.matmul, lw.spec((8, 64)), lw.spec((64, 4))))
    schedule = schedule.reorder("matmul", ["k", "i", "j"]).unroll("matmul", "i").unroll("matmul", "j")
    assert of(schedule, "matmul").held_words == 8 * 4
    left = next(iter(schedule.pipeline.inputs))
    schedule = schedule.cache("matmul", left, "k", "register", name="column")
    assert of(schedule, "matmul").held_words == 8 * 4 + 8
    assert of(schedule.prefetch("column"), "matmul").held_words == 8 * 4 + 2 * 8


def test_an_epilogue_takes_over_the_registers_of_the_accumulators():
    def function(a, b):
        return np.exp(np.maximum(a @ b, 0))

    schedule = lw.Schedule(lw.trace(function, lw.spec((8, 64)), lw.spec((64, 4))))
    schedule = schedule.reorder("matmul", ["k", "i", "j"]).unroll("matmul", "i").unroll("matmul", "j")
    assert of(schedule.consume_at("exp", "matmul", None), "matmul").held_words == 8 * 4


@pytest.mark.parametrize(
    ("taken", "blocks", "left"),
    [
        (Footprint(4, False, 100, 1000), 1, (255 - 100, 227 * 1024 - 1000)),
        (Footprint(8, False, 100, 1000), 2, (128 - 100, 113 * 1024 - 1000)),
        (Footprint(8, True, 128, 0), 1, (232 - 128, 227 * 1024)),  # the producer hands over its registers
    ],
)
def test_a_budget_is_what_the_target_leaves(taken, blocks, left):
    assert Budget.after(taken, H100, blocks) == (left[0] - WORKING_REGISTERS, left[1])


def test_a_budget_fits_until_either_resource_runs_out():
    empty = Budget.of(H100, warps=32)
    assert empty == (64 - WORKING_REGISTERS, H100.block_shared_bytes)
    beyond = [(0, 0), (1, 0), (0, 1)]
    taken = [Footprint(32, False, empty.registers + words, empty.shared_bytes + more) for words, more in beyond]
    assert [Budget.after(each, H100).fits for each in taken] == [True, False, False]

"""Each path of each rule does what it says, and is right."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.workloads.catalogue import CATALOGUE
from loopwright.ir.plan.nodes import Memory, assigns
from loopwright.measure.check.input_sets import expectations
from support.fused_cases import CASES, layernorm_gradients, softmax


def input_bytes_read(schedule):
    """Counting each statement that goes over an input as one whole read of it."""
    launches = schedule.plan.launches
    reads = {
        (n, a.stage, r.buffer)
        for n, x in enumerate(launches)
        for a in assigns(x.body)
        for r in a.reads
        if not r.address.lookups
    }
    return sum(buffer.bytes for *_, buffer in reads if buffer.memory is Memory.INPUT)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_path(machine, name):
    case = CASES[name]
    space = case.space()
    default, known = space.default.schedule, expectations(space.pipeline)
    assert case.shows in str(default)
    assert sum(any(b.memory is Memory.INPUT for b in launch.buffers) for launch in default.plan.launches) == 1
    for schedule in (default, *map(space.sample, range(machine.samples - 1))):
        machine.check(schedule, known)


def test_a_layer_norms_gradients_take_one_pass(machine):
    for rows, columns in ((16384, 4096), (301, 200)):
        specs = lw.spec((rows, columns)), lw.spec((rows, columns)), lw.spec(columns)
        schedule = lw.Space(lw.trace(layernorm_gradients, *specs), "h100").default.schedule
        assert input_bytes_read(schedule) < 2.1 * specs[0].bytes
    machine.check(schedule)


@pytest.mark.parametrize(
    ("function", "is_offered"),
    [
        (lambda x: (x.max(), x.max(axis=1)), True),
        (lambda x: (x.T.sum(axis=(0, 1)), x.mean(axis=2)), True),
        (lambda x: (x.max(), x.min(axis=1)), False),
        (lambda x: (x.sum(), (x * x).sum(axis=1)), False),
        (lambda x: (x.sum(axis=(0, 1)), x.sum(axis=2)), False),
        (lambda x: (x[1:].sum(), x[:-1].sum(axis=1)), False),
        (lambda x: (x.argmax(), x.argmax(axis=1)), False),
    ],
)
def test_a_reduction_rolls_up_only_the_states_of_its_own_terms(machine, function, is_offered):
    schedule = lw.Space(lw.trace(function, lw.spec((6, 6, 6), "bf16"))).default.schedule
    assert any(step.kind == "roll_up" for step in schedule.steps) == is_offered
    machine.check(schedule)


MEMORY_BOUND = [name for name, w in CATALOGUE.items() if w.group in ("reduction", "fused", "scan")]


@pytest.mark.parametrize("name", MEMORY_BOUND)
def test_by_default_a_memory_bound_case_reads_each_input_once(name):
    pipeline = lw.workloads.get(name)
    schedule = lw.Space(pipeline, "h100").default.schedule
    assert input_bytes_read(schedule) <= sum(spec.bytes for spec in pipeline.inputs.values())


def test_a_card_with_no_clusters_is_offered_none():
    space = lw.Space(lw.workloads.get("softmax_long"), "a100")
    for seed in range(12):
        assert "cluster" not in lw.build(space.sample(seed)).source


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_packed_rows_move_in_whole_vectors_however_many_lanes_share_one(lanes):
    pin = {"max.packed": True, "max.lanes": lanes}
    (launch,) = lw.Space(lw.trace(softmax, lw.spec((4099, 33))), "h100", pin=pin).default.schedule.plan.launches
    assert {x.width for a in assigns(launch.body) for x in (*a.reads, *a.targets) if x.buffer.memory.is_global} == {4}


def test_a_streamed_tile_reads_nothing_of_the_next_one():
    pin = {"sum.packed": True, "sum.lanes": 1, "sum.warps": 4, "sum.streaming": "loads"}
    (launch,) = lw.Space(
        lw.trace(lambda x: x.sum(1), lw.spec((1024, 9))), "h100", pin=pin
    ).default.schedule.plan.launches
    (copy,) = (assign for assign in assigns(launch.body) if assign.stage == "x_shared")
    assert copy.targets[0].guards
    assert set(copy.targets[0].guards) <= set(copy.reads[0].guards)


def test_by_default_a_scan_that_is_only_reduced_never_reaches_memory():
    pipeline = lw.trace(lambda p, u: (p.cumsum(1) < u[:, None]).sum(1), lw.spec((4096, 32000)), lw.spec(4096))
    (launch,) = lw.Space(pipeline, "h100").default.schedule.plan.launches
    assert not any(buffer.memory is Memory.WORKSPACE for buffer in launch.buffers)


def test_a_stencils_producer_that_stays_out_of_its_reader_can_still_be_tiled(machine):
    def function(x):
        e = np.exp(x.T)
        return e[1:] + e[:-1]

    pin = {"exp.inline": False, "exp.in_reader": False, "exp.tiled": True}
    machine.check(lw.Space(lw.trace(function, lw.spec((40, 70))), pin=pin).default.schedule)


def test_a_tile_of_packed_rows_is_never_taller_than_the_array():
    pipeline = lw.trace(lambda x: x / x.sum(1, keepdims=True), lw.spec((300, 5)))
    candidate = lw.Space(pipeline, "h100").complete({"sum.packed": True, "sum.lanes": 1, "sum.warps": 16})
    assert candidate.answers["sum.warps"] == 8

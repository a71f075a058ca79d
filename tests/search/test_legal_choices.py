"""The space offers only what its target can launch."""

import random
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.workloads.layers import softmax
from loopwright.ir.hardware.target import TARGETS

SIX_SUMS = lw.Reducer(
    (0.0,) * 6,
    lambda a, b: tuple(p + q for p, q in zip(a, b, strict=True)),
    lift=lambda x: tuple(x * n for n in range(1, 7)),
    finish=sum,
)


def offered(space, name, answers=()):
    return next(d.choices for d in space.complete(dict(answers)).decisions if d.name == name)


@pytest.mark.parametrize(("target", "most"), [("rtx3090", 6), ("rtx5090", 6), ("h100", 7)])
def test_a_scan_parks_only_as_many_tiles_as_shared_memory_holds(target, most):
    space = lw.Space(lw.trace(lambda x: (np.cumsum(x).sum(), np.ptp(x, axis=0)), lw.spec((128, 515))), target)
    answers = {"cumsum.vector": 4, "cumsum.unroll": 2, "cumsum.scan_warps": 16, "cumsum.across": "blocks"}
    assert max(offered(space, "cumsum.parked", answers)) == most
    plan = space.complete(answers | {"cumsum.parked": 9}).schedule.plan
    assert most * 16384 < max(launch.shared_bytes for launch in plan.launches) <= space.target.block_shared_bytes


def test_a_product_is_offered_no_cluster_on_a_card_that_has_none():
    product, small = lw.workloads.get("bf16_4096"), TARGETS["h100"].with_clusters_up_to(1)
    assert offered(lw.Space(product, small), "matmul.cluster") == ("none",)
    assert offered(lw.Space(product, "h100"), "matmul.cluster") == ("none", "rows", "columns")


def test_a_shader_chunks_a_scan_only_if_it_can_bind_the_states():
    def space(length, target):
        return lw.Space(lw.trace(lambda x: SIX_SUMS.accumulate(x, axis=1), lw.spec((4, length))), target)

    assert offered(space(5000, "webgpu"), "accumulate.chunk") == (0,)
    assert len(space(5000, "webgpu").default.schedule.plan.launches) == 1
    with pytest.raises(lw.Error, match="scan 'accumulate' is too long for one workgroup, and its state has too many"):
        space(1 << 24, "webgpu")
    roomy = replace(TARGETS["webgpu"], bound_buffers=16, written_buffers=16)
    assert offered(space(5000, roomy), "accumulate.chunk") == (0, 256, 4096)


@pytest.mark.parametrize(
    "target",
    [TARGETS["rtx3090"], TARGETS["webgpu"], replace(TARGETS["h100"], sms=16).with_clusters_up_to(1)],
    ids=["rtx3090", "webgpu", "a MIG slice"],
)
def test_the_largest_choices_fit_a_small_target(target):
    generator = random.Random(0)

    def mostly_the_last(name, choices, default):
        return choices[-1] if generator.random() < 0.6 else generator.choice(choices)

    for name in ("full_cumsum", "softmax_long", "row_and_col_sum", "sgemm_1024", "bf16_4096"):
        space = lw.Space(lw.workloads.get(name), target)
        for _ in range(6):
            for launch in space.walk(mostly_the_last).schedule.plan.launches:
                assert launch.threads <= target.block_threads
                assert launch.cluster_blocks <= target.cluster_blocks


def test_early_loads_of_all_fused_stages_fit_in_a_thread():
    def function(x, y, z):
        return softmax(x + y + z), x.sum(axis=0)

    small = replace(TARGETS["webgpu"], workgroup_threads=128)
    space = lw.Space(lw.trace(function, *[lw.spec((65536, 1024), "float64")] * 3), small)
    answers = {"add.inline": False, "sum_2.vector": 2, "sum_2.fuse": True, "sum_2.lanes": 32, "sum_2.rows": 4}
    answers |= {"sum.one_pass": False, "sum_2.loads": "prefetched"}
    taken = [space.complete(answers | {"sum_2.unroll": unroll}) for unroll in (8, 16)]
    assert [each.answers["sum_2.loads"] for each in taken] == ["prefetched", "staged"]
    assert all(each.schedule.plan.launches for each in taken)


@pytest.mark.parametrize("hold", ["register", "parked"])
def test_a_peeled_row_is_held_however_its_remainder_simplifies(machine, hold):
    answers = {"exp.inline": True, "sum.one_pass": False, "max.peel": 32, "max.vector": 2, "max.fuse": True}
    answers |= {"max.hold": hold, "max.lanes": 32, "max.row_warps": 2, "max.rows": 2, "max.loads": "staged"}
    machine.check(lw.Space(lw.trace(softmax, lw.spec((40, 333))), "h200", pin=answers).default.schedule)

"""The steps that put one product inside another's sum refuse whatever would give a wrong result."""

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.workloads.layers import attention, small_mlp, softmax
from loopwright.support.errors import ScheduleError
from support.running import normal
from support.softmax_spellings import with_scores_inlined

SHAPES = [lw.spec((16, 16), "bfloat16"), lw.spec((56, 16), "bfloat16"), lw.spec((56, 16), "bfloat16")]


def in_tiles(schedule, root, columns=16):
    """Give the root tiles of 16 terms, by `mma`."""
    schedule = schedule.split(root, "i", 16, "m").split(root, "j", columns, "n").split(root, "k", 16, "t")
    return schedule.reorder(root, ["i", "j", "k", "m", "n", "t"]).tensorize(root, "mma")


def fused(schedule, root, followers):
    schedule = schedule.chain("matmul", root, "k").tensorize("matmul", "mma")
    for name in followers:
        schedule = schedule.consume_at(name, "matmul", None)
    for stage, tensor in (("matmul", "q"), ("matmul", "k"), (root, "v")):
        schedule = schedule.cache(stage, tensor, "k", swizzle=32, within=root)
    return schedule


def rescaled(function=attention):
    schedule = lw.Schedule(lw.trace(function, *SHAPES), "h100").inline("exp").inline("divide")
    return schedule.rescale("sum").rescale("matmul_2").inline("sum")


def test_attention_by_hand_is_one_launch(machine):
    root = "matmul_2_running"
    schedule = fused(in_tiles(rescaled(), root), root, ["multiply", "max", "sum_running"])
    schedule = schedule.consume_at("matmul_2", root, "j")
    assert len(schedule.plan.launches) == 1
    arrays = [normal(*spec.shape, dtype=ml_dtypes.bfloat16, seed=n) for n, spec in enumerate(SHAPES)]
    expected = attention(*(x.astype(float) for x in arrays))
    np.testing.assert_allclose(machine.run(lw.build(schedule), *arrays).astype(float), expected, atol=0.01)


def test_a_sum_that_reads_a_running_maximum_must_be_rescaled():
    def unnormalised(q, k, v):
        scores = q @ k.T
        return np.exp(scores - scores.max(-1, keepdims=True)) @ v

    schedule = in_tiles(lw.Schedule(lw.trace(unnormalised, *SHAPES), "h100"), "matmul_2")
    with pytest.raises(ScheduleError, match="'matmul_2' reads 'max' before that is complete; rescale it first"):
        lw.build(fused(schedule, "matmul_2", ["max", "exp"]))


def test_a_running_sum_cannot_be_read():
    def normalised(q, k, v):
        scores = q @ k.T
        return scores / scores.sum(-1, keepdims=True) @ v

    schedule = in_tiles(lw.Schedule(lw.trace(normalised, *SHAPES), "h100"), "matmul_2")
    with pytest.raises(ScheduleError, match="'sum' is read before it is complete"):
        lw.build(fused(schedule, "matmul_2", ["sum", "divide"]))


def test_values_under_a_running_maximum_cannot_be_returned():
    def with_weights(q, k, v):
        scores = q @ k.T
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights @ v, weights

    schedule = lw.Schedule(lw.trace(with_weights, *SHAPES), "h100").inline("exp").rescale("matmul_2")
    with pytest.raises(ScheduleError, match="'exp' needs the complete 'max'"):
        lw.build(fused(in_tiles(schedule, "matmul_2_running"), "matmul_2_running", ["max", "exp"]))


def test_a_part_of_a_sum_cannot_follow_the_maximum_of_the_whole():
    schedule = rescaled().split("matmul_2_running", "k", 32, "run").reorder("matmul_2_running", ["k", "i", "j"])
    schedule, root = schedule.rfactor("matmul_2_running", "k", "serial"), "matmul_2_running_partial"
    schedule = schedule.split(root, "run", 16, "t").reorder(root, ["run", "i", "j"]).tensorize(root, "mma")
    schedule = schedule.chain("matmul", root, "run").tensorize("matmul", "mma")
    for name in ("multiply", "max", "sum_running"):
        schedule = schedule.consume_at(name, "matmul", None)
    with pytest.raises(ScheduleError, match="ends before 'max' does"):
        lw.build(schedule)


def test_only_the_first_tile_of_columns_stores_a_reduction(machine):
    root = "matmul_2_running"
    schedule = in_tiles(rescaled(), root, columns=8).bind(root, "j", "block")
    schedule = fused(schedule, root, ["multiply", "max", "sum_running"])
    stores = [x for a in schedule.plan.launches[0].statements for x in a.targets if x.buffer.memory.is_global]
    assert [x.buffer.tensor for x in stores if "j * 8 < 1" in map(str, x.guards)] == ["max", "sum_running"]
    machine.check(schedule)


def test_only_wgmma_overlaps():
    root = "matmul_2_running"
    with pytest.raises(ScheduleError, match="must all use wgmma"):
        lw.build(fused(in_tiles(rescaled(), root), root, ["multiply", "max", "sum_running"]).overlap(root))


def test_only_a_stage_that_is_read_along_whole_axes_is_chained():
    pipeline = lw.trace(lambda x, up, down: (x @ up.T)[:, ::-1] @ down, *SHAPES)
    with pytest.raises(ScheduleError, match="along whole axes"):
        in_tiles(lw.Schedule(pipeline, "h100"), "matmul_2").chain("matmul", "matmul_2", "k")


def test_partition_needs_a_rescaled_sum():
    pipeline = lw.trace(small_mlp, SHAPES[0], SHAPES[1], lw.spec((16, 56), "bfloat16"))
    with pytest.raises(ScheduleError, match="rescale it first, or use rfactor"):
        lw.Schedule(pipeline).partition("matmul_2", 16)


def test_a_partitioned_softmax_is_right_with_no_other_step(machine):
    x, v = normal(3, 50) * 30, normal(50, 4, seed=1)
    x[0, :40], x[1] = -np.inf, -np.inf
    schedule = lw.Schedule(lw.trace(lambda x, v: softmax(x) @ v, x, v)).inline("exp").inline("divide")
    schedule = schedule.rescale("sum").rescale("matmul").partition("matmul_running", 16)
    assert schedule.stage("max_partial").shape == (4, 3)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(machine.run(lw.build(schedule), x, v), softmax(x.astype(float)) @ v, atol=1e-5)


def test_a_sum_that_is_merged_with_a_partitioned_maximum_stays_the_whole_rows(machine):
    def function(x, y):
        return (np.exp(x - x.max(1, keepdims=True)) * (x + y.sum(1, keepdims=True))).sum(1)

    x, y = normal(4, 32), normal(4, 32, seed=1)
    schedule = lw.Schedule(lw.trace(function, x, y)).rescale("sum_2").merge("sum", "max").partition("sum_2_running", 8)
    np.testing.assert_allclose(machine.run(lw.build(schedule), x, y), function(x, y), rtol=1e-4)


def test_a_parts_maximum_does_not_pass_for_the_rows(machine):
    pipeline = lw.trace(lambda x, v: softmax(x) @ v, lw.spec((3, 40)), lw.spec((40, 2)))
    schedule = with_scores_inlined(lw.Schedule(pipeline), 40).rescale("matmul").partition("matmul_running", 16)
    schedule = schedule.rescale("sum")
    assert schedule.nests["sum_running"].correction.extreme.tensor != "max_partial"
    machine.check(schedule)


def test_a_rows_maximum_is_stored_once_though_the_columns_are_reversed(machine):
    def with_maximum(q, k, v):
        return (scores := q @ k.mT) @ v, scores.max(-1)

    schedule = lw.Schedule(lw.trace(with_maximum, lw.spec((3, 5)), lw.spec((6, 5)), lw.spec((6, 20))))
    schedule = schedule.split("matmul_2", "j", 8).reorder("matmul_2", ["i", "j", "k", "j_inner"])
    schedule = schedule.reverse("matmul_2", "j_inner").chain("matmul", "matmul_2", "k")
    machine.check(schedule.consume_at("max", "matmul", None))


def test_a_maximum_starts_before_its_terms_in_a_part_of_one_tile(machine):
    def with_maximum(q, k, v):
        return (scores := q @ k.mT) @ v, scores.max(-1)

    schedule = lw.Schedule(lw.trace(with_maximum, lw.spec((3, 5)), lw.spec((8, 5)), lw.spec((8, 2))))
    schedule = schedule.split("matmul_2", "k", 4).split("matmul_2", "k", 1, inner="step")
    schedule = schedule.reorder("matmul_2", ["k", "i", "step", "j", "k_inner"]).rfactor("matmul_2", "k", "block")
    machine.check(schedule.chain("matmul", "matmul_2_partial", "step").consume_at("max", "matmul", None))


def test_a_copy_cannot_be_made_before_the_chained_values_that_it_copies():
    def two_products(q, k, v):
        weights = np.exp(q @ k.T)
        return weights @ v, weights

    schedule = lw.Schedule(lw.trace(two_products, *SHAPES), "h100").split("matmul_2", "k", 8, "t")
    schedule = schedule.chain("matmul", "matmul_2", "k").consume_at("exp", "matmul", None)
    assert schedule.cache("matmul_2", "exp", "k", "register").plan
    with pytest.raises(ScheduleError, match="before that is computed"):
        lw.build(schedule.cache("matmul_2", "exp", "j", "register"))


def test_a_stage_inside_an_outer_producer_cannot_read_a_chained_tile():
    def normalised(x):
        weights = np.exp(x)
        return weights / (weights.sum(-1, keepdims=True) + 1)

    schedule = lw.Schedule(lw.trace(normalised, lw.spec((2, 3, 8)))).compute_at("add", "divide", "i")
    with pytest.raises(ScheduleError, match="'sum' would read 'exp' before that is computed"):
        lw.build(schedule.compute_at("sum", "add", "j", memory="shared").chain("exp", "divide", "j"))

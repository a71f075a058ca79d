"""The steps compose: cache, prefetch, rfactor and consume_at, two at a time and all at once."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.plan.nodes import Ahead, Loop, Memory
from support.fused_cases import softmax

STEPS = ("cache", "prefetch", "rfactor", "consume_at")
PAIRS = [*itertools.combinations(STEPS, 2), STEPS]


def with_steps(schedule, stage, operand, block_loop, steps):
    """`stage` has a serial loop `k` around `k_inner`. A prefetch with no cache in shared memory uses registers."""
    if "rfactor" in steps:
        schedule = schedule.rfactor(stage, "k_inner", "warp")
    if "cache" in steps or "prefetch" in steps:
        schedule = schedule.cache(stage, operand, "k", "shared" if "cache" in steps else "register", name="tile")
    if "cache" in steps:
        schedule = schedule.split("tile", "k", 4).bind("tile", "k_inner", "lane")
    if "prefetch" in steps:
        schedule = schedule.prefetch("tile")
    return schedule.consume_at("result", stage, block_loop) if "consume_at" in steps else schedule


def row_sum(steps):
    def function(x):
        total = x.sum(axis=1)
        return lw.compute(total.shape, lambda i: total[i] * 2 + 1, name="result")

    schedule = lw.Schedule(lw.trace(function, lw.spec((21, 45)))).split("sum", "i", 8).split("sum", "k", 4)
    schedule = schedule.reorder("sum", ["k", "i_inner"]).bind("sum", "i", "block").bind("sum", "i_inner", "lane")
    return with_steps(schedule, "sum", "x", "i", steps)


def min_plus(steps):
    def function(a, b):
        shortest = (a[:, :, None] + b).min(axis=1)
        return lw.compute(shortest.shape, lambda i, j: np.minimum(shortest[i, j], 0), name="result")

    schedule = lw.Schedule(lw.trace(function, lw.spec((13, 27)), lw.spec((27, 19))))
    schedule = schedule.split("min", "i", 2).split("min", "j", 8).split("min", "k", 4)
    schedule = schedule.reorder("min", ["i", "j", "k", "k_inner", "j_inner", "i_inner"]).unroll("min", "i_inner")
    schedule = schedule.bind("min", "i", "block").bind("min", "j", "block").bind("min", "j_inner", "lane")
    return with_steps(schedule, "min", "a", "j", steps)


def runs_ahead(nodes):
    return any(isinstance(node, Ahead) or (isinstance(node, Loop) and runs_ahead(node.body)) for node in nodes)


@pytest.mark.parametrize("steps", PAIRS, ids="+".join)
@pytest.mark.parametrize("make", [row_sum, min_plus])
def test_combined_steps_each_take_effect_and_give_the_right_values(machine, make, steps):
    schedule = make(steps)
    first, *others = schedule.plan.launches
    assert (not others) == ("consume_at" in steps)
    assert runs_ahead(first.body) == ("prefetch" in steps)
    assert (first.warps > 1) == ("rfactor" in steps)
    assert any(b.tensor == "tile" and b.memory is Memory.SHARED for b in first.buffers) == ("cache" in steps)
    machine.check(schedule)


@pytest.mark.parametrize("across", ["register", "lane", "warp", "cluster", "block"])
def test_rfactor_gives_the_right_values_across_each_owner(machine, across):
    schedule = lw.Schedule(lw.trace(lambda x: x.argmax(axis=1), lw.spec((3, 45)))).split("argmax", "k", 8)
    machine.check(schedule.rfactor("argmax", "k_inner", across))


@pytest.mark.parametrize("memory", [None, "shared"])
def test_compute_at_makes_the_box_that_a_stencil_reads(machine, memory):
    def blur(x):
        across = lw.compute((20, 35), lambda i, j: x[i, j] + x[i, j + 1] + x[i, j + 2], name="across")
        return lw.compute((18, 35), lambda i, j: across[i, j] + across[i + 1, j] + across[i + 2, j], name="down")

    schedule = lw.Schedule(lw.trace(blur, lw.spec((20, 37)))).split("down", "i", 4).split("down", "j", 16)
    schedule = schedule.reorder("down", ["j", "i_inner"]).bind("down", "i", "block").bind("down", "j_inner", "lane")
    schedule = schedule.compute_at("across", "down", "j", memory).bind("across", "j", "lane")
    assert [loop.extent for loop in schedule.nests["across"].loops] == [6, 16]
    assert bool(schedule.plan.launches[0].shared_bytes) == (memory == "shared")
    machine.check(schedule)


def test_a_cache_can_be_padded_and_transposed(machine):
    schedule = lw.Schedule(lw.trace(lambda x: x.T + 1, lw.spec((8, 32)))).bind("add", "i", "lane")
    schedule = schedule.cache("add", "x", None, order=["i", "j"], pad=1).bind("x_shared", "i", "lane")
    assert schedule.plan.launches[0].shared_bytes == 32 * 9 * 4
    machine.check(schedule)


def dense_layer(a, b, bias):
    return np.maximum(a @ b + bias, 0)


@pytest.mark.parametrize(
    ("function", "full", "small"),
    [
        (softmax, [(8192, 8192)], [(301, 77)]),
        (dense_layer, [(4096, 4096), (4096, 4096), 4096], [(70, 37), (37, 45), 45]),
    ],
)
def test_fused_pipelines_are_one_kernel(machine, function, full, small):
    for shapes in (full, small):
        schedule = lw.Space(lw.trace(function, *map(lw.spec, shapes))).default.schedule
        assert lw.build(schedule).source.count("__global__") == 1
    machine.check(schedule)


def test_a_copy_of_a_narrow_stage_keeps_all_its_fields(machine):
    def function(x):
        return np.log(np.exp(x - x.max(axis=1, keepdims=True)).sum(axis=1))

    schedule = lw.Schedule(lw.trace(function, lw.spec((9, 7), "bfloat16"))).merge("sum", "max").cache_output("max")
    machine.check(schedule)
    machine.check(schedule.bind("max", "i", "block").consume_at("log", "max", "i"))


@pytest.mark.parametrize(
    "lengthen",
    [
        lambda s: s.peel("sum", "i", "sum", 4),
        lambda s: s.split("sum", "i", 32).bind("sum", "i_inner", "lane"),
    ],
)
def test_streaming_zeroes_nothing_in_the_tail_of_a_loop_that_had_one_iteration(machine, lengthen):
    schedule = lw.Schedule(lw.trace(lambda x: x - x.sum(axis=1, keepdims=True), lw.spec((8, 64))))
    schedule = schedule.split("subtract", "i", 4).split("subtract", "j", 32).bind("subtract", "j_inner", "lane")
    machine.check(lengthen(schedule.compute_at("sum", "subtract", "i_inner")).stream("sum", "x"))


def test_streaming_zeroes_nothing_in_such_a_tail_once_it_is_fused(machine):
    schedule = lw.Schedule(lw.trace(lambda x: x - x.sum(axis=1, keepdims=True), lw.spec((3, 4, 8))))
    schedule = schedule.fuse("subtract", ["j", "l"], "both").compute_at("sum", "subtract", "i").split("sum", "i", 4)
    machine.check(schedule.fuse("sum", ["i_inner", "j"], "both").stream("sum", "x"))


def test_a_peeled_loop_of_one_iteration_keeps_its_terms_together(machine):
    def function(x):
        doubled = x * 2
        return doubled, doubled.max()

    schedule = lw.Schedule(lw.trace(function, lw.spec((1, 5)))).peel("multiply", "i", "multiply", 8)
    machine.check(schedule.consume_at("max", "multiply", "i"))

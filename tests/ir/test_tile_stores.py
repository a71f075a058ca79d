"""Results leave through the TMA whoever holds them. Random steps alone hardly ever make the lanes fill a box."""

import pytest

import loopwright as lw
from support.random_steps import drawn_and_disturbed
from support.running import SEEDS, quietly_traced


def test_lanes_that_hold_the_same_results_gather_them_once(machine):
    schedule = lw.Schedule(lw.trace(lambda x: -x, lw.spec((8, 8))), "h100")
    machine.check(schedule.bind("negative", "i", "lane").vectorize("negative", "j").store_tiles("negative"))


def with_a_reader(x):
    doubled = x[..., 0] * 2
    return doubled, doubled.max(-1)


FUNCTIONS = [lambda x: x[..., 0] * 2, lambda x: x.sum(-1), lambda x: x.argmax(-1), with_a_reader]


def near_a_box(rng):
    """The last two axes of the first stage, spread over lanes, registers, warps and blocks."""
    shape = (*rng.choice([(), (3,)]), rng.choice([5, 16, 40]), rng.choice([16, 48, 80]), rng.choice([2, 7]))
    pipeline = quietly_traced(rng.choice(FUNCTIONS), lw.spec(shape, rng.choice(["float32", "bfloat16", "int32"])))
    schedule, stage = lw.Schedule(pipeline, "h100"), pipeline.stages[0]
    name, (*_, rows, columns) = stage.name, (axis.name for axis in stage.axes)
    for axis, inner, factors in [
        (columns, "vector", [1, 2, 4, 8]), (columns, "across", [1, 2, 4]), (columns, "run", [1, 2]),
        (rows, "down", [2, 4, 8]), (rows, "pile", [1, 2, 4]), (rows, "team", [1, 2]),
    ]:  # fmt: skip
        schedule = schedule.split(name, axis, rng.choice(factors), inner)
    outer = [*(axis.name for axis in stage.axes), "team", "down", "across"]
    terms = [axis.name for axis in stage.reduce_axes]
    schedule = schedule.reorder(name, [*outer, *terms, *rng.sample(["pile", "run"], 2), "vector"])
    schedule = schedule.bind(name, "down", "lane").bind(name, "across", "lane").vectorize(name, "vector")
    schedule = schedule.unroll(name, "pile").unroll(name, "run").bind(name, "team", rng.choice(["warp", "cluster"]))
    if terms and rng.random() < 0.7:
        owner = rng.choice(["lane", "warp", "cluster", "block"])
        schedule = schedule.split(name, terms[0], 2, "part").rfactor(name, "part", owner)
    return schedule.store_tiles(name)


@pytest.mark.parametrize("seed", range(SEEDS // 8))
def test_tile_stores_give_the_right_values_from_random_layouts(machine, seed):
    machine.check(drawn_and_disturbed(near_a_box, seed, [0, 20]))

"""Tensor cores under steps in any order. The space keeps to one order, and chance alone never reaches them."""

import numpy as np
import pytest

import loopwright as lw
from support.random_steps import drawn_and_disturbed
from support.running import SEEDS, quietly_traced


def linear(m, n, k, dtype="bfloat16"):
    return lw.Schedule(lw.trace(lambda a, b: a @ b.T, lw.spec((m, k), dtype), lw.spec((n, k), dtype)), "h100")


def in_tiles(schedule):
    return schedule.cache("matmul", "a", None, swizzle=32).cache("matmul", "b", None, swizzle=32)


def test_a_sum_of_one_instruction_is_started_and_stored(machine):
    machine.check(in_tiles(linear(16, 8, 16).tensorize("matmul", "mma")))


def test_a_tail_made_after_the_tiles_reads_nothing_that_their_swizzle_added(machine):
    machine.check(in_tiles(linear(2, 2, 2, "float32")).split("matmul", "k", 4))


def test_an_instruction_must_lie_wholly_within_its_tiles():
    schedule = in_tiles(linear(16, 8, 8)).split("matmul", "k", 16, "t").reorder("matmul", ["k", "i", "j", "t"])
    with pytest.raises(lw.Error, match="read beyond the tile 'a_shared'"):
        lw.build(schedule.tensorize("matmul", "mma"))


FUNCTIONS = [
    lambda a, b: a @ b.T,
    lambda a, b: np.maximum(a @ b.T, 0),
    lambda a, b: (a @ b.T).max(axis=1),
]


def around_an_instruction(rng):
    """Each axis is split only if it must be, or by chance, and the tiles are made at any point."""
    unit, dtype = rng.choice(["mma", "mma", "wgmma"]), rng.choice(["bfloat16", "bfloat16", "float32"])
    extents = {"i": 16 if unit == "mma" else 64, "j": rng.choice([8, 16]), "k": 8 if dtype == "float32" else 16}
    m, n, k = (extent * rng.choice([1, 2, 2, 2, 3, 4, 5]) // 2 for extent in extents.values())
    function, flips = rng.choice(FUNCTIONS), [dtype == "bfloat16" and rng.random() < 0.5 for _ in "ab"]
    specs = [lw.spec((k, size) if flip else (size, k), dtype) for size, flip in zip((m, n), flips, strict=True)]
    pipeline = quietly_traced(
        lambda a, b: function(a.T if flips[0] else a, b.T if flips[1] else b), *specs, allow=["tf32"]
    )
    cut = [axis for axis, size in zip(extents, (m, n, k), strict=True) if size != extents[axis] or rng.random() < 0.3]
    order = [*rng.sample(cut, len(cut)), *(f"{axis}_inner" if axis in cut else axis for axis in extents)]
    moves = [lambda s, axis=axis: s.split("matmul", axis, extents[axis]) for axis in cut]
    moves += [lambda s: s.reorder("matmul", order), lambda s: s.tensorize("matmul", unit)]
    for axis in (axis for axis in cut if axis != "k"):
        owner = rng.choice(["block", "warp", None])
        moves.append(lambda s, axis=axis, by=owner: s.bind("matmul", axis, by) if by else s.unroll("matmul", axis))
    for operand in "ab":

        def tile(s, operand=operand):
            s = s.cache("matmul", operand, rng.choice([None, *cut]), swizzle=rng.choice([32, 32, 64]))
            return s.prefetch(f"{operand}_shared", 2, "tma") if unit == "wgmma" or rng.random() < 0.2 else s

        moves.insert(rng.choice([len(moves), len(moves), rng.randrange(len(moves))]), tile)
    schedule = lw.Schedule(pipeline, "h100")
    for move in moves:
        schedule = move(schedule)
    return schedule


@pytest.mark.parametrize("seed", range(SEEDS // 8))
def test_random_steps_around_an_instruction_give_the_right_product(machine, seed):
    machine.check(drawn_and_disturbed(around_an_instruction, seed, [0, 20, 60]))

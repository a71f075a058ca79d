"""Stencils whose stages are all computed in shared memory, in one tile of the last."""

import loopwright as lw

TILE_ROWS, TILE_COLUMNS = 8, 32


def blurred(x, name):
    rows, columns = x.shape
    return lw.compute((rows - 1, columns - 1), lambda i, j: (x[i, j] + x[i + 1, j] - x[i, j + 1]) / 2, name=name)


def chain(length):
    def function(x):
        for n in range(length):
            x = blurred(x, f"s{n}")
        return x

    return function


def in_one_tile(function, *inputs, across="block", target="h100"):
    """Every stage in shared memory, in a tile of the last. The tiles of one row go to blocks, or are taken in turn."""
    schedule = lw.Schedule(lw.trace(function, *inputs), target)
    *producers, last = schedule.nests.by_name
    schedule = schedule.split(last, "i", TILE_ROWS).split(last, "j", TILE_COLUMNS).reorder(last, ["j", "i_inner"])
    schedule = schedule.bind(last, "i", "block").bind(last, "j_inner", "lane")
    schedule = schedule.split(last, "i_inner", 2, inner="warp").bind(last, "warp", "warp")
    if across == "block":
        schedule = schedule.bind(last, "j", "block")
    for name in reversed(producers):
        schedule = schedule.compute_at(name, last, "j", "shared")
    for name in producers:  # only now, or each tile would also cover the tails of its reader's loops
        schedule = schedule.split(name, "i", 2).split(name, "j", 32)
        schedule = schedule.bind(name, "i_inner", "warp").bind(name, "j_inner", "lane")
    return schedule


def tile_bytes(halo):
    return -(-(TILE_ROWS + halo) * (TILE_COLUMNS + halo) * 4 // 16) * 16


def two_branches(x):
    """`right` is written straight after the reads of `left`, and needs nothing that those made."""
    left = blurred(blurred(x, "left"), "left_done")
    right = blurred(blurred(x[::-1], "right"), "right_done")
    return lw.compute(left.shape, lambda i, j: left[i, j] * right[i, j], name="last")

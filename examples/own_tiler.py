"""A tiler: it shapes only the loops of a kernel's last stage. Loopwright fuses the producers and the epilogues.

loopwright tune harris --rules examples/own_tiler.py:strips
"""

import loopwright as lw


@lw.tiler
def strips(schedule, name, choose):
    """Give each block a tile 32 columns wide, and each thread a strip of one column."""
    stage = schedule.stage(name)
    if len(stage.axes) != 2 or stage.reducer:
        return None
    rows, columns = (axis.name for axis in stage.axes)
    warps, strip = choose("warps", [2, 4, 8], 4), choose("strip", [2, 4, 8], 8)
    return (
        schedule.split(name, columns, 32, "lane")
        .split(name, rows, strip, "strip")
        .split(name, rows, warps, "warp")
        .reorder(name, [rows, columns, "warp", "lane", "strip"])
        .bind(name, rows, "block")
        .bind(name, columns, "block")
        .bind(name, "warp", "warp")
        .bind(name, "lane", "lane")
        .unroll(name, "strip")
    )

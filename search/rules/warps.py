"""Products by `mma`: all warps copy the tiles, and each multiplies some of their rows by some of their columns."""

from __future__ import annotations

from typing import Final

from loopwright.ir.hardware.instructions import COLUMN_GROUP
from loopwright.ir.hardware.target import RESERVED_SHARED_BYTES, SM_REGISTERS, WARP_LANES
from loopwright.ir.loops.layout import SWIZZLE_BYTES
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.grid import Tiles, choose_grid, followed, named
from loopwright.search.rules.memory import asynchronous_width, copied_by_all, copy_width
from loopwright.search.rules.structure import powers
from loopwright.search.rules.tensor_tiles import MAX_SLOTS, TensorProduct, in_tile, scratch_bytes, tensorized
from loopwright.search.tree.decisions import Choose
from loopwright.support.integers import ceil_div

SPARE_REGISTERS: Final = 72
"""Fragments pass through registers too."""


def by_warps(schedule: Schedule, product: TensorProduct, choose: Choose) -> Schedule:
    stage, sides, target, unit = product.stage, product.sides, schedule.target, product.unit
    is_large, fields = stage.size >= target.sms * 64 * 128, len(stage.body) * (1 + product.promotes)
    finest = 2 * COLUMN_GROUP if product.is_transposed(sides.columns) else COLUMN_GROUP
    widths = [n for n in powers(max(finest, min(64, sides.columns.extent)), finest) if n * fields <= 128]
    warp_width = choose("WN", widths, 64 if is_large else 32)
    heights = powers(max(unit.rows, min(64, sides.rows.extent)), unit.rows)
    warp_height = choose("WM", [n for n in heights if n * warp_width * fields <= 4096], 64 if is_large else 32)
    column_warps = choose("column_warps", powers(min(4, ceil_div(sides.columns.extent, warp_width))), 2)
    row_warps = choose("row_warps", powers(min(8 // column_warps, 4, ceil_div(sides.rows.extent, warp_height))), 2)
    height, width, threads = row_warps * warp_height, column_warps * warp_width, row_warps * column_warps * WARP_LANES

    nests, spare = schedule.nests, RESERVED_SHARED_BYTES + 2 * threads * 64
    row_bytes = product.tile_bytes(height, width, 1) // product.element_bytes
    step = product.choose_step(
        [n for n in SWIZZLE_BYTES if n == 32 or spare + 2 * n * row_bytes <= target.sm_shared_bytes], 128, choose
    )
    tiles = Tiles(stage, sides.rows, sides.columns, sides.depth, height, width, step)
    grid = choose_grid(nests, tiles, target, max(1, 256 // threads), choose, fewest_parts=product.fewest_parts)
    columns = min(warp_width, unit.most_columns)
    row_parts = [("m_repeat", warp_height // unit.rows), ("m_group", row_warps)]
    column_parts = [("n_repeat", warp_width // columns), ("n_group", column_warps)]
    schedule, loops = tensorized(schedule, product, tiles, grid, row_parts, column_parts, columns)

    direct = {load: asynchronous_width(nests, stage, load, order[-1]) for load, order in product.orders.items()}
    engine = choose("engine", ["async"] * any(direct.values()) + ["registers"], "async")
    slot_bytes, spare = (
        product.tile_bytes(height, width, step),
        RESERVED_SHARED_BYTES + scratch_bytes(grid, threads // WARP_LANES),
    )
    most = min(MAX_SLOTS, (target.sm_shared_bytes - spare) // slot_bytes)
    slots = choose("slots", range(2, most + 1), 3) if engine == "async" else 2
    for load in product.orders:
        schedule, copy = in_tile(schedule, product, tiles, loops.stage, load, loops.step)
        if engine == "async" and direct[load]:
            schedule = copied_by_all(schedule, copy, direct[load], threads, exactly=True).prefetch(copy, slots, engine)
        else:
            schedule = copied_by_all(schedule, copy, copy_width(nests, stage, load), threads).prefetch(copy)
    schedule = followed(schedule, grid, loops)

    needed = warp_height * warp_width * fields // WARP_LANES + SPARE_REGISTERS
    fitting = max(1, min(4, target.resident_blocks(threads, spare + slots * slot_bytes, needed)))
    occupancy = choose("occupancy", range(1, fitting + 1), SM_REGISTERS // (threads * (needed + 32)))
    return named(schedule.occupy(loops.stage, occupancy), loops.stage, choose)

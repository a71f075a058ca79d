"""The rule for scans.

A block takes a tile of the scan axis at a time. Either it goes on to the next tile with a carry, or each tile has a
block of its own, which holds it on the chip while it looks back for the totals of the others.
"""

from __future__ import annotations

from typing import Final

from loopwright.ir.schedule import Schedule
from loopwright.ir.target import VECTOR_BYTES, WARP_LANES
from loopwright.measure.tolerance import LONGEST_CHAIN
from loopwright.search.decisions import Choose
from loopwright.search.rules.fusion import followers
from loopwright.search.rules.memory import (
    MAX_STAGED_LOADS,
    as_one_loop,
    cached,
    choose_peel,
    with_early_loads,
    with_occupancy,
    with_streaming,
)
from loopwright.search.rules.structure import (
    aligned_width,
    carve,
    ceil_div,
    fused,
    is_along_rows,
    is_gather,
    is_read_once,
    lead_load,
    ordered,
    powers,
    spread,
    state_bytes,
)
from loopwright.search.rules.tiling import MAX_ELEMENTS_IN_FLIGHT

MAX_TILE_WORDS: Final = 128
"""What one thread holds of a tile in registers."""
MAX_PARKED_BYTES: Final = 80 * 1024
MAX_STATES_SIDE_BY_SIDE_BYTES: Final = 64


def scan_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule | None:
    nests, target, stage = schedule.nests, schedule.target, schedule.nests[name].stage
    axis = stage.scan_axis
    if axis is None:
        return None
    row_axes, lead = [other for other in stage.axes if other != axis], lead_load(nests, stage)
    count, is_inner = stage.size // axis.extent, is_along_rows(nests, stage)
    peel = choose_peel(nests, lead if is_inner else None, [axis], choose, True)
    widest = VECTOR_BYTES // max(stage.dtypes[0].bytes, lead.dtype.bytes if lead else 1)
    aligned = aligned_width(nests, lead, [axis] if is_inner else row_axes) if lead and not peel else widest
    widest = widest if is_inner else min(widest, max(1, MAX_STATES_SIDE_BY_SIDE_BYTES // state_bytes(stage)))
    vector = choose(
        "vector", [v for v in powers(min(widest, axis.extent if is_inner else count)) if v <= widest], aligned
    )

    schedule = ordered(schedule, name, [other.name for other in (*row_axes, axis)])
    schedule, rows = fused(schedule, name, [other.name for other in row_axes], "rows")
    schedule, _ = as_one_loop(schedule, name, [axis.name], "", peel)
    length = schedule.nests[name].loop(axis.name).extent
    along, across = (length, count) if is_inner else (count, length)
    choices = powers(min(WARP_LANES, ceil_div(along, vector)), 1 if is_inner else 2)
    contiguous_lanes = choose("lanes", choices if across > 1 else choices[-1:], WARP_LANES)
    other_lanes = min(WARP_LANES // contiguous_lanes, powers(across)[-1])
    lanes, row_lanes = (contiguous_lanes, other_lanes) if is_inner else (other_lanes, contiguous_lanes)
    own_vector, row_vector = (vector, 1) if is_inner else (1, vector)

    row_tiles, steps = ceil_div(count, row_lanes * row_vector), ceil_div(length, lanes * own_vector)
    most = min(steps, 32, max(1, MAX_TILE_WORDS * 4 // (vector * max(state_bytes(stage), 4 * len(stage.loads)))))
    unroll = choose("unroll", powers(most), 4 if row_tiles >= 4 * target.sms else 16)
    warps = choose("scan_warps", powers(min(16, ceil_div(steps, unroll))), 16 if unroll <= 4 else 4)
    row_warps = choose("row_warps", powers(min(row_tiles, max(1, 8 // warps))), ceil_div(4, warps))
    tiles, row_blocks = ceil_div(steps, unroll * warps), ceil_div(row_tiles, row_warps)

    ways = ["loop"] * (tiles * unroll <= LONGEST_CHAIN) + ["blocks"] * (tiles > 1)
    by_blocks = choose("across", ways, "loop" if row_blocks >= 2 * target.sms else "blocks") == "blocks"
    held = [x for x in stage.loads if is_read_once(stage, x) and not is_gather(x)][:MAX_STAGED_LOADS]
    tile_bytes = warps * row_warps * WARP_LANES * unroll * vector * sum(load.dtype.held.bytes for load in held)
    rounds = [n for n in (2, 3, 4, 7, 9) if by_blocks and 0 < n * tile_bytes <= MAX_PARKED_BYTES and n < tiles]
    parked = choose("parked", [0, *rounds], 0)
    threads = warps * row_warps * WARP_LANES
    round_words = ceil_div(tile_bytes, 4 * threads)
    if parked:
        loads = choose("loads", ["direct", "staged"][: 1 + (parked * round_words <= MAX_ELEMENTS_IN_FLIGHT)], "direct")
    else:
        loads = choose("loads", ["staged", "prefetched"][: 1 + (tiles > 1 and not by_blocks)], "staged")
    following = followers(nests, stage, 1) if not parked else []
    if following and not choose("fuse", [True, False], True):
        following = []

    thread = [("unroll", unroll), ("step", parked)]
    parts = [("vector", vector), ("lane", lanes), *thread] if is_inner else [*thread, ("lane", lanes)]
    schedule = carve(schedule, name, axis.name, [*parts, ("warp", warps)])
    if rows:
        parts = [("row_vector", row_vector), ("row_lane", row_lanes), ("row_warp", row_warps)]
        schedule = carve(schedule, name, rows, parts)
    blocks = [rows, axis.name] if is_inner else [axis.name, rows]
    team = ["row_warp", "warp", *(["row_lane", "lane"] if is_inner else ["lane", "row_lane"])]
    outside = [*blocks, *team] if by_blocks else [rows, *team, axis.name]
    schedule = ordered(schedule, name, [*outside, "step", "unroll", "vector", "row_vector"])
    owners = [(rows, "block"), (axis.name if by_blocks else None, "block"), ("unroll", "unroll")]
    owners += [(loop, loop.removeprefix("row_")) for loop in (*team, "vector", "row_vector")]
    schedule = spread(schedule, name, owners)

    loops = [loop for loop in schedule.nests[name].loops if loop.name in outside]
    last = [loop.name for loop in loops if loop.extent > 1 or loop.owner.is_parallel][-1:] or [loops[-1].name]
    for follower in following:
        schedule = schedule.consume_at(follower.stage.name, name, last[0])
    for load in held if parked else ():
        schedule, copy = cached(schedule, name, load, last[0], "parked")
        schedule = schedule.unroll(copy, "step") if loads == "staged" else schedule
    schedule = schedule if parked else with_early_loads(schedule, name, loads)
    if by_blocks:  # while a block looks back, only the others on its SM keep memory busy
        posted = 2 * threads * row_vector * state_bytes(stage) // lanes
        schedule = with_occupancy(schedule, name, threads, parked * tile_bytes + posted, round_words, choose)
    return with_streaming(schedule, name, choose)

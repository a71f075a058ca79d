"""The rule for rows that are short and of odd width, too short to peel: a block takes many rows as one flat run.

The run goes to shared memory in aligned vectors, and there a thread or a few reduce each row. If a map then goes over
the rows again, the block writes it as a flat run too, and the reductions are computed at the top of its tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from loopwright.ir.expr import Load
from loopwright.ir.nests import Nests
from loopwright.ir.schedule import Schedule
from loopwright.ir.stage import Stage
from loopwright.ir.target import VECTOR_BYTES, WARP_LANES
from loopwright.search.decisions import Choose
from loopwright.search.rules.fusion import Follower, followers
from loopwright.search.rules.memory import cached, copied_by_all, with_streaming
from loopwright.search.rules.structure import (
    aligned_width,
    carve,
    contiguous_axes,
    keeps_order,
    lead_load,
    ordered,
    powers,
    spread,
)

LONGEST_ROW: Final = 160
FEWEST_ROWS: Final = 256
MAX_TILE_BYTES: Final = 96 * 1024
MAX_REDUCTIONS: Final = 3


def packed_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule | None:
    nests, stage = schedule.nests, schedule.nests[name].stage
    lead = lead_load(nests, stage)
    if lead is None or not _has_packed_rows(nests, stage) or lead.tensor not in schedule.pipeline.inputs:
        return None
    widest = VECTOR_BYTES // lead.dtype.bytes
    following = followers(nests, stage, stage.depth)
    sink = _sink(nests, stage, following)
    if aligned_width(nests, lead, stage.reduce_axes) == widest or (sink is None and any(f.own_axes for f in following)):
        return None
    members = [stage, *(f.stage for f in following if f is not sink)] if sink else [stage]
    row_bytes = sum(
        member.depth * load.dtype.held.bytes
        for member in members
        for load in member.loads
        if _is_run(nests, member, load)
    )
    if row_bytes * WARP_LANES > MAX_TILE_BYTES or not choose("packed", [True, False], True):
        return None
    may_share_rows = not any(map(keeps_order, members))
    lanes = choose("lanes", powers(min(8, stage.depth) if may_share_rows else 1), max(1, stage.depth // 16))
    rows_a_warp = WARP_LANES // lanes
    warps = choose("warps", [n for n in powers(16, 2) if n * rows_a_warp * row_bytes <= MAX_TILE_BYTES] or [1], 4)

    root = sink.stage if sink else stage
    *outer, rows = [axis.name for axis in (root.axes[:-1] if sink else root.axes) if axis.extent > 1]
    schedule = schedule.split(root.name, rows, warps * rows_a_warp, "tile_row")
    schedule = spread(schedule, root.name, [(loop, "block") for loop in (*outer, rows)])
    if sink:
        for member in reversed(members):
            schedule = schedule.compute_at(member.name, root.name, rows, "shared")
        for member in members:
            loop = next(axis.name for axis in reversed(member.axes) if axis.extent > 1)
            schedule = _by_rows(schedule, member, loop, None, lanes, warps)
        run, width = ["tile_row", root.axes[-1].name], VECTOR_BYTES // root.dtypes[0].bytes
        schedule = copied_by_all(schedule, root.name, width, warps * WARP_LANES, run)
    else:
        schedule = _by_rows(schedule, stage, "tile_row", rows, lanes, warps, following)
    return with_streaming(schedule, root.name, choose)


def _has_packed_rows(nests: Nests, stage: Stage) -> bool:
    lead, rows = lead_load(nests, stage), [axis for axis in stage.axes if axis.extent > 1][-1:]
    is_short = len(stage.reduce_axes) == 1 and 1 < stage.depth <= LONGEST_ROW
    return bool(is_short and lead and rows and rows[0].extent >= FEWEST_ROWS and _is_run(nests, stage, lead))


def _is_run(nests: Nests, stage: Stage, load: Load) -> bool:
    """Whether one row of `load` starts where the one before it ends."""
    axes = [axis for axis in stage.axes if axis.extent > 1][-1:] + list(stage.reduce_axes)
    return load.tensor in nests.pipeline.inputs and len(contiguous_axes(nests, load, axes)) == len(axes) == 2


def _sink(nests: Nests, stage: Stage, following: Sequence[Follower]) -> Follower | None:
    """The one map over whole rows, if it is all that reads the stage and the other followers."""
    maps = [follower for follower in following if follower.own_axes and not follower.stage.reducer]
    others = [stage, *(follower.stage for follower in following if follower not in maps)]
    names = {member.name for member in others} | {follower.stage.name for follower in maps}
    if len(maps) != 1 or len(others) > 2 * MAX_REDUCTIONS or sum(bool(m.reducer) for m in others) > MAX_REDUCTIONS:
        return None
    sink, rows = maps[0], [axis.name for axis in stage.axes if axis.extent > 1]
    lines_up = all(
        [frame[row] for row in rows] == [axis.name for axis in axes if axis.extent > 1]
        for frame, axes in ((f.frame, f.stage.axes[:-1] if f is sink else f.stage.axes) for f in following)
    )
    is_private = all(
        not nests.is_output(member.name) and {reader.name for reader in nests.readers(member.name)} <= names
        for member in others
    )
    is_plain = all(_has_packed_rows(nests, member) for member in others if member.reducer)
    is_last = len(sink.own_axes) == 1 and sink.stage.axes[-1] == sink.own_axes[0] and sink.stage.axes[-2].extent > 1
    return sink if lines_up and is_private and is_plain and is_last else None


def _by_rows(
    schedule: Schedule,
    stage: Stage,
    rows: str,
    tile: str | None,
    lanes: int,
    warps: int,
    epilogues: Sequence[Follower] = (),
) -> Schedule:
    """Give each row of the tile to `lanes` lanes, which read it from a flat copy in shared memory."""
    name, terms = stage.name, [axis.name for axis in stage.reduce_axes]
    schedule = carve(schedule, name, rows, [("row_lane", WARP_LANES // lanes)])
    schedule = carve(schedule, name, terms[0], [("lane", lanes)]) if terms else schedule
    schedule = ordered(schedule, name, [rows, "row_lane", "lane", *terms])
    owners = [(rows, "warp"), ("row_lane", "lane"), ("lane", "lane"), *((loop, "unroll") for loop in terms)]
    schedule = spread(schedule, name, owners)
    for follower in epilogues:
        schedule = schedule.consume_at(follower.stage.name, name, tile)
    for load in [load for load in stage.loads if _is_run(schedule.nests, stage, load)]:
        schedule, copy = cached(schedule, name, load, tile, "shared")
        schedule = copied_by_all(schedule, copy, VECTOR_BYTES // load.dtype.bytes, warps * WARP_LANES)
    return schedule

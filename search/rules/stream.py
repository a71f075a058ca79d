"""The rule for stages that read each element once: inner, outer, mixed and full reductions, and elementwise maps.

The output axes become one loop and the reduced axes another. Vectors and neighbouring lanes go along whichever of the
two is contiguous in memory. Consumers that span the reduced axis, such as softmax's later passes, get the same threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from loopwright.ir.index import Var
from loopwright.ir.nest import Nests
from loopwright.ir.schedule import Schedule
from loopwright.ir.stage import Stage
from loopwright.ir.steps.placement import axes_by_stride
from loopwright.ir.target import VECTOR_BYTES, WARP_LANES, Target
from loopwright.measure.tolerance import LONGEST_CHAIN
from loopwright.search.decisions import C, Choose, nearest
from loopwright.search.rules.fusion import Follower, followers
from loopwright.search.rules.structure import (
    aligned_width,
    carve,
    ceil_div,
    fused,
    lead_load,
    ordered,
    powers,
    read_number,
    spread,
    state_bytes,
)

MAX_SCRATCH_BYTES: Final = 32 * 1024
"""Shared memory in which one stage's warps combine."""
MAX_ELEMENTS_IN_FLIGHT: Final = 64
MAX_STAGED_LOADS: Final = 4


@dataclass(frozen=True)
class _Side:
    """How the threads of a block cover the output loop, or the reduced one."""

    vector: int = 1
    lanes: int = 1
    warps: int = 1
    unroll: int = 1

    @property
    def tile(self) -> int:
        return self.vector * self.lanes * self.warps * self.unroll


@dataclass(frozen=True)
class _Tiling:
    rows: _Side
    terms: _Side
    is_inner: bool
    """Whether the reduced loop is the contiguous one."""

    def scratch_bytes(self, stage: Stage) -> int:
        return self.rows.tile * self.terms.warps * state_bytes(stage) if self.terms.warps > 1 else 0


def stream_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    nests, target = schedule.nests, schedule.target
    stage = nests[name].stage
    row_axes, term_axes = _in_memory_order(nests, stage, stage.axes), _in_memory_order(nests, stage, stage.reduce_axes)
    traced = {*schedule.pipeline.arrays, *(other.name for other in schedule.pipeline.stages)}
    is_second_pass = not traced.issuperset(stage.sources)  # it combines the partial states of blocks
    tiling = _choose_threads(nests, stage, row_axes, term_axes, choose)

    steps, row_blocks = ceil_div(stage.depth, tiling.terms.tile), ceil_div(stage.size, tiling.rows.tile)
    split = 1 if is_second_pass else _choose_split(target, tiling, steps, row_blocks, choose)
    following = followers(nests, stage, 4 * stage.depth if stage.reducer else 1) if split == 1 else []
    while sum(tiling.scratch_bytes(s) for s in (stage, *(f.stage for f in following))) > target.block_shared_bytes:
        following.pop()
    is_narrow = not any(follower.own_axes for follower in following)
    if following and not choose("fuse", [True, False], is_narrow or row_blocks >= target.sms // 2):
        following = []
    unroll = _choose_unroll(stage, tiling, ceil_div(steps, split), _only_default if is_second_pass else choose)
    tiling = replace(tiling, terms=replace(tiling.terms, unroll=unroll))
    loads = "direct"
    if stage.reducer and not is_second_pass:
        is_long = steps > split * unroll
        loads = choose("loads", ["direct", "staged", "prefetched"][: 2 + is_long], "staged")

    schedule = ordered(schedule, name, [axis.name for axis in (*row_axes, *term_axes)])
    schedule, rows = fused(schedule, name, [axis.name for axis in row_axes], "rows")
    schedule, terms = fused(schedule, name, [axis.name for axis in term_axes], "terms")
    if rows:
        side = tiling.rows
        parts = [("row_vector", side.vector), ("row_lane", side.lanes), ("row_warp", side.warps), ("row", side.unroll)]
        schedule = carve(schedule, name, rows, parts)
    schedule, step = _lay_out(schedule, name, tiling, rows, terms, split)
    schedule = spread(schedule, name, [(rows, "block"), ("row_warp", "warp"), ("row_lane", "lane"), ("row", "unroll")])
    if split > 1 and terms:
        schedule = schedule.rfactor(name, terms, "block")
        name = schedule.nests[name].stage.sources[0]
    schedule = _with_loads(schedule, name, step, loads)

    host = schedule.nests[name]
    outside = [loop.name for loop in host.loops[: host.reduction_depth] if loop.owner.is_parallel]
    for follower in following:
        schedule = _follow(
            schedule.consume_at(follower.stage.name, name, outside[-1] if outside else None), follower, tiling
        )
    return schedule


def _only_default(name: str, choices: Iterable[C], default: C) -> C:
    found = nearest(list(choices), default)
    assert found is not None
    return found


def _in_memory_order(nests: Nests, stage: Stage, axes: Sequence[Var]) -> list[Var]:
    """A map follows its output, and a reducer that does not commute keeps the order of its terms."""
    lead = lead_load(nests, stage)
    if lead is None or stage.reducer is None or (not stage.reducer.commutative and set(axes) & set(stage.reduce_axes)):
        return list(axes)
    used = axes_by_stride(stage, lead, nests.shape(lead.tensor))
    return [axis for axis in axes if axis not in used] + [axis for axis in used if axis in axes]


def _choose_threads(
    nests: Nests, stage: Stage, row_axes: Sequence[Var], term_axes: Sequence[Var], choose: Choose
) -> _Tiling:
    lead = lead_load(nests, stage)
    fastest = axes_by_stride(stage, lead, nests.shape(lead.tensor))[-1:] if lead else ()
    is_inner = stage.depth > 1 and (stage.size == 1 or any(axis in term_axes for axis in fastest))
    along, across = (stage.depth, stage.size) if is_inner else (stage.size, stage.depth)

    widest = VECTOR_BYTES // (lead.dtype if lead else stage.dtypes[0]).bytes
    aligned = aligned_width(nests, lead, term_axes if is_inner else row_axes) if lead else widest
    vector = choose("vector", [v for v in powers(min(widest, along)) if v <= max(aligned, 4)], aligned)
    most = min(WARP_LANES, ceil_div(along, vector))
    lanes = choose("lanes", powers(most, 1 if is_inner else 4) if across > 1 else powers(most)[-1:], WARP_LANES)
    contiguous, other = _Side(vector, lanes), _Side(lanes=min(WARP_LANES // lanes, powers(across)[-1]))
    rows, terms = (other, contiguous) if is_inner else (contiguous, other)

    steps, row_tiles = ceil_div(stage.depth, terms.tile), ceil_div(stage.size, rows.tile)
    fits = [w for w in powers(min(32, steps)) if w == 1 or w * rows.tile * state_bytes(stage) <= MAX_SCRATCH_BYTES]
    is_crowded = row_tiles >= 128
    term_warps = choose("reduce_warps", fits, min(8, ceil_div(steps, 8)) if is_crowded else min(32, ceil_div(steps, 2)))
    terms = replace(terms, warps=term_warps)

    def fitting(limit: int) -> list[int]:
        tiling = _Tiling(rows, terms, is_inner)
        return [n for n in powers(limit) if n == 1 or n * tiling.scratch_bytes(stage) <= MAX_SCRATCH_BYTES]

    row_warps = choose(
        "row_warps", fitting(min(row_tiles, max(1, 16 // term_warps))), ceil_div(4, term_warps) if is_crowded else 1
    )
    rows = replace(rows, warps=row_warps)
    row_tiles = ceil_div(stage.size, rows.tile)
    most = min(8, row_tiles, max(1, MAX_ELEMENTS_IN_FLIGHT * 4 // state_bytes(stage) // vector))
    default = ceil_div(4, ceil_div(stage.depth, terms.tile)) if row_tiles >= 4096 else 1
    return _Tiling(replace(rows, unroll=choose("rows", fitting(most), default)), terms, is_inner)


def _choose_split(target: Target, tiling: _Tiling, steps: int, row_blocks: int, choose: Choose) -> int:
    """Over how many blocks one result's terms are spread."""
    fewest = powers(ceil_div(steps * tiling.terms.vector, LONGEST_CHAIN))[-1]
    useful = min(steps // 2, 128 * target.sms // row_blocks)
    filling = target.sms * target.sm_threads // (WARP_LANES * tiling.rows.warps * tiling.terms.warps * row_blocks)
    choices = [split for split in powers(max(useful, fewest), fewest) if split <= max(useful, fewest)]
    return choose("split", choices, min(2 * filling, steps // 8) if filling >= 4 else 1)


def _choose_unroll(stage: Stage, tiling: _Tiling, steps: int, choose: Choose) -> int:
    """How many steps along the reduction a thread takes at once."""
    elements = tiling.rows.vector * tiling.rows.unroll * tiling.terms.vector * max(1, min(len(stage.loads), 4))
    most = min(steps, 16, max(1, 2 * MAX_ELEMENTS_IN_FLIGHT // elements))
    choices = [n for n in range(1, most + 1) if n.bit_count() == 1 or steps % n == 0]
    return choose("unroll", choices, max(n for n in choices if n == 1 or (n <= 8 and n * elements <= 64)))


def _lay_out(
    schedule: Schedule, name: str, tiling: _Tiling, rows: str | None, terms: str | None, split: int
) -> tuple[Schedule, str | None]:
    """Cut up the loop `terms`, put all loops in order, and return the name of the serial one."""
    side, step = tiling.terms, terms
    if terms:
        nest = schedule.nests[name]
        threads = [("lane", side.lanes), ("warp", side.warps)]
        steps = ceil_div(nest.loop(terms).extent, side.tile * split)
        keeps_order = nest.stage.reducer is not None and not nest.stage.reducer.commutative
        schedule = carve(schedule, name, terms, [("vector", side.vector), *([] if keeps_order else threads)])
        schedule = carve(schedule, name, terms, [("unroll", side.unroll)])
        if split > 1 or keeps_order:
            schedule, step = schedule.split(name, terms, steps, "step"), "step"
        # Each thread of a reducer that does not commute takes one unbroken run.
        schedule = carve(schedule, name, terms, threads if keeps_order else [])
    blocks = terms if split > 1 else None
    rest = terms if step != terms and split == 1 else None  # its extent is 1
    if tiling.is_inner:
        order = [rows, blocks, "row_warp", "row_lane", "warp", "lane", rest, step, "row", "unroll", "vector"]
    else:
        order = [blocks, rows, "row_warp", "warp", "lane", "row_lane", rest, step, "unroll", "row", "row_vector"]
    owners = [("warp", "warp"), ("lane", "lane"), ("unroll", "unroll"), ("vector", "vector"), ("row_vector", "vector")]
    return spread(ordered(schedule, name, order), name, owners), step


def _with_loads(schedule: Schedule, name: str, step: str | None, loads: str) -> Schedule:
    """Issue all of a step's loads before its first use, or a whole step ahead."""
    if loads == "direct" or step is None:
        return schedule
    stage = schedule.nests[name].stage
    streamed = [load for load in reversed(stage.loads) if load.variables & set(stage.reduce_axes)]
    for load in streamed[:MAX_STAGED_LOADS]:
        stage = schedule.nests[name].stage
        if load in stage.loads:
            copy = schedule.nests.new_name(None, f"{load.tensor}_register")
            schedule = schedule.cache(name, load.tensor, step, "register", name=copy, read=read_number(stage, load))
            schedule = schedule.prefetch(copy) if loads == "prefetched" else schedule
    return schedule


def _follow(schedule: Schedule, follower: Follower, tiling: _Tiling) -> Schedule:
    """Give a consumer's own axes the threads that the host's reduction has."""
    if not follower.own_axes:
        return schedule
    stage = follower.stage
    loop_of = dict(zip(follower.own_axes, schedule.nests[stage.name].loops[-len(follower.own_axes) :], strict=True))
    own = [loop_of[axis].name for axis in _in_memory_order(schedule.nests, stage, follower.own_axes)]
    schedule, terms = fused(ordered(schedule, stage.name, own), stage.name, own, "span")
    steps = ceil_div(math.prod(axis.extent for axis in follower.own_axes), tiling.terms.tile // tiling.terms.unroll)
    tiling = replace(tiling, terms=replace(tiling.terms, unroll=min(tiling.terms.unroll, steps)))
    return _lay_out(schedule, stage.name, tiling, None, terms, 1)[0]

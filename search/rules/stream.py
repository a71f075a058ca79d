"""The rule for stages that read each element once: inner, outer, mixed and full reductions, and elementwise maps.

The output axes become one loop, the rows, and the reduced axes another, the terms. Vectors and neighbouring lanes go
along whichever of the two is contiguous in memory. Followers that go over the terms again, such as softmax's later
passes, get the same threads, which keep their part of the row in registers, park it in shared memory, or read it again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from loopwright.ir.expr import Load
from loopwright.ir.index import Var
from loopwright.ir.nests import Nests
from loopwright.ir.schedule import Schedule
from loopwright.ir.stage import Stage
from loopwright.ir.steps.placement import axes_by_stride
from loopwright.ir.target import VECTOR_BYTES
from loopwright.measure.tolerance import LONGEST_CHAIN
from loopwright.search.decisions import C, Choose, nearest
from loopwright.search.rules.fusion import Follower, followers
from loopwright.search.rules.memory import as_one_loop, cached, choose_peel, with_early_loads, with_streaming
from loopwright.search.rules.structure import (
    aligned_width,
    carve,
    ceil_div,
    contiguous_axes,
    fused,
    is_along_rows,
    is_read_once,
    lead_load,
    ordered,
    powers,
    read_number,
    spread,
    state_bytes,
)
from loopwright.search.rules.tiling import (
    MAX_ELEMENTS_IN_FLIGHT,
    SPARE_REGISTERS,
    Demand,
    Tiling,
    choose_tiling,
)

MAX_HELD_LOADS: Final = 4
_INNER_ORDER: Final = ("row_warp", "row_lane", "cluster", "warp", "lane", "rest", "step", "row", "unroll", "vector")
_OUTER_ORDER: Final = ("row_warp", "cluster", "warp", "lane", "row_lane", "rest", "step", "unroll", "row", "row_vector")


@dataclass(frozen=True)
class _Fusion:
    """The followers that share the kernel, and where the loads that they repeat are held."""

    demand: Demand
    following: Sequence[Follower] = ()
    held: Sequence[Load] = ()
    hold: str = "again"

    @property
    def crosses(self) -> bool:
        return any(follower.crosses for follower in self.following)


def stream_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    nests, stage = schedule.nests, schedule.nests[name].stage
    row_axes, term_axes = _in_memory_order(nests, stage, stage.axes), _in_memory_order(nests, stage, stage.reduce_axes)
    traced = {*schedule.pipeline.arrays, *(other.name for other in schedule.pipeline.stages)}
    is_second_pass = not traced.issuperset(stage.sources)  # it combines the partial states of blocks
    choose_detail = _only_default if is_second_pass else choose

    lead, is_inner = lead_load(nests, stage), is_along_rows(nests, stage)
    possible = followers(nests, stage, 4 * stage.depth if stage.reducer else 1, crossing=True)
    multiple = 0
    if is_inner and not is_second_pass:
        multiple = choose_peel(nests, lead, term_axes, choose, wanted=not any(f.crosses for f in possible))
    peel = (lead, len(contiguous_axes(nests, lead, term_axes)), multiple) if lead and multiple else None
    widest = VECTOR_BYTES // (lead.dtype if lead else stage.dtypes[0]).bytes
    aligned = aligned_width(nests, lead, term_axes if is_inner else row_axes) if lead and not peel else widest
    sizes = powers(min(widest, stage.depth if is_inner else stage.size), widest // 2 if peel else 1)
    vector = choose("vector", [size for size in sizes if size <= max(aligned, 4)], aligned)

    schedule = ordered(schedule, name, [axis.name for axis in (*row_axes, *term_axes)])
    schedule, rows = fused(schedule, name, [axis.name for axis in row_axes], "rows")
    schedule, terms = as_one_loop(schedule, name, [axis.name for axis in term_axes], "terms", peel)
    depth = schedule.nests[name].loop(terms).extent if terms else 1
    alone = Demand(
        schedule.target, stage.size, depth, vector, is_inner, state_bytes(stage), may_cluster=not is_second_pass
    )
    fusion = _choose_fusion(
        nests, stage, term_axes, alone, [f for f in possible if not (peel and f.crosses)], peel, choose
    )
    demand = fusion.demand
    tiling = choose_tiling(demand, choose)

    steps, row_blocks = demand.steps(tiling), ceil_div(stage.size, tiling.rows.tile)
    split = 1 if is_second_pass or demand.is_whole else _choose_split(demand, tiling, row_blocks, choose)
    steps = ceil_div(steps, split)
    unroll = steps if fusion.hold == "register" else _choose_unroll(stage, demand, tiling, steps, choose_detail)
    tiling = tiling.with_terms(unroll=unroll)
    passes = _choose_passes(demand, tiling, row_blocks, choose) if fusion.crosses else 1
    if fusion.hold == "register":
        loads = choose("loads", ["staged", "prefetched"][: 1 + (passes > 1)], "staged")
    else:
        may_prefetch = steps > unroll and fusion.hold == "again"
        loads = choose_detail("loads", ["direct", "staged", "prefetched"][: 2 + may_prefetch], "staged")

    if rows:
        side = tiling.rows
        parts = {"row_vector": side.vector, "row_lane": side.lanes, "row_warp": side.warps, "row": side.unroll}
        schedule = carve(schedule, name, rows, [*parts.items(), ("pass", passes)])
    schedule = _lay_out(schedule, name, tiling, rows, terms, split)
    schedule = spread(schedule, name, [(rows, "block"), ("row_warp", "warp"), ("row_lane", "lane"), ("row", "unroll")])
    if split > 1 and terms:
        schedule = schedule.rfactor(name, terms, "block")
        name, fusion = schedule.nests[name].stage.sources[0], _Fusion(demand)
    schedule = _with_followers(schedule, name, "pass" if passes > 1 else rows, fusion, tiling, term_axes, peel, loads)
    if fusion.hold != "again":
        schedule = _with_occupancy(schedule, name, demand, tiling, 2 if loads == "prefetched" else 1, choose)
    return with_streaming(schedule, name, choose)


def _only_default(name: str, choices: Iterable[C], default: C) -> C:
    found = nearest(list(choices), default)
    assert found is not None
    return found


def _keeps_order(stage: Stage) -> bool:
    return bool(stage.reduce_axes) and stage.reducer is not None and not stage.reducer.commutative


def _in_memory_order(nests: Nests, stage: Stage, axes: Sequence[Var]) -> list[Var]:
    """A map follows its output, and a reducer that does not commute keeps the order of its terms."""
    lead = lead_load(nests, stage)
    if lead is None or stage.reducer is None or (_keeps_order(stage) and set(axes) & set(stage.reduce_axes)):
        return list(axes)
    used = axes_by_stride(stage, lead, nests.shape(lead.tensor))
    return [axis for axis in axes if axis not in used] + [axis for axis in used if axis in axes]


def _choose_fusion(
    nests: Nests,
    stage: Stage,
    term_axes: Sequence[Var],
    alone: Demand,
    possible: Sequence[Follower],
    peel: tuple[Load, int, int] | None,
    choose: Choose,
) -> _Fusion:
    def ways(following: Sequence[Follower]) -> dict[str, _Fusion]:
        wide = [follower for follower in following if follower.own_axes]
        repeated = [load for load in stage.loads if any(_repeats(f, stage, term_axes, peel, load) for f in wide)]
        held = repeated[:MAX_HELD_LOADS]
        crossing = sum(state_bytes(follower.stage) // 4 for follower in wide if follower.crosses)
        whole = replace(
            alone,
            is_whole=True,
            state_bytes=alone.state_bytes
            + sum(state_bytes(f.stage) for f in wide if f.stage.reducer and not f.crosses),
            crossing_words=crossing,
            may_cluster=alone.may_cluster and not any(follower.stage.scan_axis for follower in wide),
        )
        demands = {
            "register": replace(whole, held_words=sum(max(1, load.dtype.bytes // 4) for load in held)),
            "parked": replace(whole, parked_bytes=sum(_held_bytes(nests, load) for load in held)),
            "again": whole,
        }
        names = ["register"] if crossing else list(demands) if held else ["again"]
        return {
            hold: _Fusion(demands[hold], following, held if hold != "again" else (), hold)
            for hold in names
            if wide and demands[hold].lane_choices()
        }

    options = ways(possible) or ways([follower for follower in possible if not follower.crosses])
    can_fill = stage.size * alone.target.cluster_blocks >= alone.target.sms * (1 if alone.is_inner else 16)
    if options and choose("fuse", [True, False], can_fill or stage.size * stage.depth < 1 << 20):
        return options[choose("hold", list(options), next(iter(options)))]
    epilogues = followers(nests, stage, 1)
    return _Fusion(alone, epilogues if options or not epilogues or choose("fuse", [True, False], True) else ())


def _held_bytes(nests: Nests, load: Load) -> int:
    return (load.dtype if load.tensor in nests.pipeline.arrays else load.dtype.held).bytes


def _matching_axes(
    follower: Follower, host: Stage, term_axes: Sequence[Var], peel: tuple[Load, int, int] | None
) -> tuple[Load, list[Var]] | None:
    """If a follower can take the host's very loops: its read of a row that the host reads, and its axes in that order."""
    if _keeps_order(host) or _keeps_order(follower.stage):
        return None
    for load in [peel[0]] if peel else host.loads:
        if is_read_once(host, load) and (found := follower.reading(load)):
            axes = [found[1][axis] for axis in term_axes if axis.extent > 1]
            if set(axes) == set(follower.own_axes):
                return found[0], axes
    return None


def _repeats(
    follower: Follower, host: Stage, term_axes: Sequence[Var], peel: tuple[Load, int, int] | None, load: Load
) -> Load | None:
    """The follower's read of what its thread has read before, at the host's `load`."""
    match, found = _matching_axes(follower, host, term_axes, peel), follower.reading(load)
    if not (match and found and is_read_once(host, load)) or any(index.lookups for index in load.at):
        return None
    return found[0] if [found[1][axis] for axis in term_axes if axis.extent > 1] == match[1] else None


def _choose_split(demand: Demand, tiling: Tiling, row_blocks: int, choose: Choose) -> int:
    """Over how many separate blocks, or clusters, one result's terms are spread."""
    target, steps, blocks = demand.target, demand.steps(tiling), row_blocks * tiling.terms.cluster
    fewest = powers(ceil_div(steps * tiling.terms.vector, LONGEST_CHAIN))[-1]
    useful = max(fewest, min(steps // 2, 128 * target.sms // blocks))
    filling = target.sms * target.sm_threads // (tiling.threads * blocks)
    choices = [split for split in powers(useful, fewest) if split <= useful]
    return choose("split", choices, min(2 * filling, steps // 8) if filling >= 4 else 1)


def _choose_unroll(stage: Stage, demand: Demand, tiling: Tiling, steps: int, choose: Choose) -> int:
    """How many steps along the reduction a thread takes at once."""
    elements = tiling.rows.vector * tiling.rows.unroll * tiling.terms.vector * max(1, min(len(stage.loads), 4))
    most = min(steps, 16, max(1, 2 * MAX_ELEMENTS_IN_FLIGHT // elements))
    # Others would leave much of the last round idle.
    choices = [n for n in range(1, most + 1) if n.bit_count() == 1 or (-steps % n * 16 <= steps and steps <= 64)]
    choices = [n for n in choices if n == 1 or not demand.parked_bytes or demand.fits(tiling.with_terms(unroll=n))]
    return choose("unroll", choices, max(n for n in choices if n == 1 or (n <= 8 and n * elements <= 32)))


def _choose_passes(demand: Demand, tiling: Tiling, row_blocks: int, choose: Choose) -> int:
    """How many tiles of rows a block takes in turn. The more, the fewer partial states the crossing reductions write."""
    clusters = demand.target.sms // tiling.terms.cluster
    fitting = demand.target.resident_blocks(tiling.threads, 0, demand.words(tiling) + SPARE_REGISTERS)
    waves = choose("blocks_per_sm", [n for n in (1, 2, 3, 4, 6, 8, 16) if n <= max(2, fitting)], fitting)
    return min(ceil_div(row_blocks, clusters * waves), LONGEST_CHAIN // (tiling.rows.unroll * tiling.rows.vector))


def _with_occupancy(
    schedule: Schedule, name: str, demand: Demand, tiling: Tiling, copies: int, choose: Choose
) -> Schedule:
    """Left alone, the compiler spends registers freely, and too few blocks run at once to keep memory busy."""
    shared = demand.shared_bytes(tiling) + 1024
    words = demand.words(tiling) * copies
    choices = {schedule.target.resident_blocks(tiling.threads, shared, words + spare) for spare in (16, 32)}
    blocks = choose("occupancy", sorted(choices | {0}), 0)
    return schedule.occupy(name, blocks) if blocks else schedule


def _lay_out(
    schedule: Schedule, name: str, tiling: Tiling, rows: str | None, terms: str | None, split: int
) -> Schedule:
    """Cut up the loop `terms`, and put all loops in order. What is left of `terms` counts the `split` blocks."""
    side, nest = tiling.terms, schedule.nests[name]
    if terms:
        threads = [("lane", side.lanes), ("warp", side.warps)]
        own = [("unroll", side.unroll), ("step", ceil_div(nest.loop(terms).extent, side.tile * split))]
        # Each thread of a reducer that does not commute takes one unbroken run.
        middle = own + threads if _keeps_order(nest.stage) else threads + own
        schedule = carve(schedule, name, terms, [("vector", side.vector), *middle, ("cluster", side.cluster)])
    blocks = [rows, terms if split > 1 else None]
    inner = [
        (terms if split == 1 else None) if loop == "rest" else loop
        for loop in (_INNER_ORDER if tiling.is_inner else _OUTER_ORDER)
    ]
    schedule = ordered(schedule, name, [*(blocks if tiling.is_inner else blocks[::-1]), "pass", *inner])
    parallel = [(owner, owner) for owner in ("cluster", "warp", "lane")]
    return spread(schedule, name, [*parallel, ("unroll", "unroll"), ("vector", "vector"), ("row_vector", "vector")])


def _with_followers(
    schedule: Schedule,
    name: str,
    loop: str | None,
    fusion: _Fusion,
    tiling: Tiling,
    term_axes: Sequence[Var],
    peel: tuple[Load, int, int] | None,
    loads: str,
) -> Schedule:
    host, placed = schedule.nests[name].stage, {}
    for follower in fusion.following:
        schedule = schedule.consume_at(follower.stage.name, name, loop)
        own = follower.stage.name
        own = own if schedule.nests[own].place else schedule.nests[own].stage.sources[0]  # its partial states
        if follower.own_axes:
            placed[own] = follower
            schedule = _follow(schedule, own, follower, _matching_axes(follower, host, term_axes, peel), tiling, peel)
    for load in fusion.held:
        schedule, copy = cached(schedule, name, load, loop, fusion.hold)
        schedule = schedule.prefetch(copy) if loads == "prefetched" else schedule
        for own, follower in placed.items():
            if repeated := _repeats(follower, host, term_axes, peel, load):
                schedule = schedule.reuse(own, copy, read=read_number(schedule.nests[own].stage, repeated))
    for stage in () if fusion.hold == "register" else (name, *placed):
        schedule = with_early_loads(schedule, stage, loads)
    return schedule


def _follow(
    schedule: Schedule,
    name: str,
    follower: Follower,
    match: tuple[Load, list[Var]] | None,
    tiling: Tiling,
    peel: tuple[Load, int, int] | None,
) -> Schedule:
    """Give a follower's own axes the threads that the host's terms have."""
    loop_of = dict(zip(follower.own_axes, schedule.nests[name].loops[-len(follower.own_axes) :], strict=True))
    axes = match[1] if match else _in_memory_order(schedule.nests, follower.stage, follower.own_axes)
    own = [loop_of[axis].name for axis in axes]
    own_peel = (match[0], *peel[1:]) if match and peel else None
    schedule, terms = as_one_loop(ordered(schedule, name, own), name, own, "span", own_peel)
    assert terms is not None
    steps = ceil_div(schedule.nests[name].loop(terms).extent, tiling.terms.tile // tiling.terms.unroll)
    return _lay_out(schedule, name, tiling.with_terms(unroll=min(tiling.terms.unroll, steps)), None, terms, 1)

"""The rule for reductions whose operands are reused: matrix products over any semiring, distances, convolutions.

A block computes a BM×BN tile and each of its threads TM×TN of that. The reduction runs outside the register tile, BK
at a time. Operands pass through shared memory, reduced axis outermost, and then through registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright.ir.expr import Load
from loopwright.ir.index import Var
from loopwright.ir.schedule import Schedule
from loopwright.ir.stage import Stage
from loopwright.ir.steps.placement import axes_by_stride
from loopwright.ir.target import MAX_THREAD_REGISTERS, SM_REGISTERS, VECTOR_BYTES, WARP_LANES, Target
from loopwright.search.decisions import Choose
from loopwright.search.rules.fusion import followers
from loopwright.search.rules.memory import cached, copied_by_all
from loopwright.search.rules.structure import (
    aligned_width,
    carve,
    ceil_div,
    fused,
    ordered,
    powers,
    product_axes,
    spread,
    state_bytes,
)

MAX_TILE: Final = 256
MAX_WARPS: Final = 16
MAX_ACCUMULATOR_BYTES: Final = 512
MAX_OPERANDS: Final = 4
"""Further operands are read from global memory."""
MAX_COPY_WORDS: Final = 64
"""What one thread holds of the next tiles."""
SPARE_REGISTERS: Final = 32


@dataclass(frozen=True)
class _Side:
    """The tiles along the rows, or along the columns."""

    axis: Var
    thread: int
    lanes: int
    block: int

    @property
    def warps(self) -> int:
        return self.block // (self.thread * self.lanes)


def product_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule | None:
    stage, target = schedule.nests[name].stage, schedule.target
    axes = product_axes(stage)
    if axes is None or stage.reducer is None:
        return None
    depth = max(stage.reduce_axes[::-1], key=lambda a: a.extent) if stage.reducer.commutative else stage.reduce_axes[-1]
    reused = [x for x in reversed(stage.loads) if depth in x.variables and len(x.variables.intersection(axes)) == 1]
    operands = reused[:MAX_OPERANDS]
    rows, columns = _choose_tiles(stage, axes, target, choose)
    threads = rows.warps * columns.warps * WARP_LANES
    slice_bytes = sum(_side_of(load, rows, columns).block * load.dtype.held.bytes for load in operands)

    most = min(target.block_shared_bytes // 3, MAX_COPY_WORDS * 4 * threads)
    bk = choose("BK", [k for k in powers(min(32, depth.extent), 4) if k * slice_bytes <= most] or [1], 16)
    steps = stage.depth // depth.extent * ceil_div(depth.extent, bk)
    blocks = stage.size // (rows.axis.extent * columns.axis.extent)
    blocks *= ceil_div(rows.axis.extent, rows.block) * ceil_div(columns.axis.extent, columns.block)
    splits = [n for n in powers(steps) if n == 1 or (n <= steps // 2 and n * blocks <= 8 * target.sms)]
    split = choose("split", splits, max(1, min(target.sms * 512 // (threads * blocks), steps // 8)))
    prefetch = choose("prefetch", ["none", "shared", "both"] if operands else ["none"], "both" if operands else "none")
    following = followers(schedule.nests, stage, 1) if split == 1 else []
    if following and not choose("fuse", [True, False], True):
        following = []

    schedule, last_block, step = _tile(schedule, stage, rows, columns, depth, bk, ceil_div(steps, split), split, choose)
    if split > 1:
        name = schedule.nests[name].stage.sources[0]
    for load in operands:
        if load in schedule.nests[name].stage.loads:
            schedule = _stage(schedule, name, load, _side_of(load, rows, columns), step, threads, prefetch)
    for follower in following:
        schedule = schedule.consume_at(follower.stage.name, name, last_block)

    needed = rows.thread * columns.thread * state_bytes(stage) // 4 + SPARE_REGISTERS
    fitting = target.resident_blocks(threads, 2 * (bk + 1) * (slice_bytes + 64), needed)
    comfortable = SM_REGISTERS // (threads * min(MAX_THREAD_REGISTERS, needed + SPARE_REGISTERS))
    return schedule.occupy(name, choose("occupancy", range(1, max(1, min(fitting, 8)) + 1), max(1, comfortable)))


def _side_of(load: Load, rows: _Side, columns: _Side) -> _Side:
    return rows if rows.axis in load.variables else columns


def _choose_tiles(stage: Stage, axes: Sequence[Var], target: Target, choose: Choose) -> tuple[_Side, _Side]:
    (m, n), most = axes, max(1, MAX_ACCUMULATOR_BYTES // state_bytes(stage))
    is_large = stage.size * ceil_div(stage.depth, 1024) >= target.sms * 64 * 128
    tn = choose("TN", [t for t in powers(min(16, ceil_div(n.extent, 2)), 4) if t <= most] or [1], 8 if is_large else 4)
    tm = choose(
        "TM", [t for t in powers(min(16, ceil_div(m.extent, 2)), 2) if t * tn <= most] or [1], 8 if is_large else 4
    )
    lanes = choose("lanes", [lanes for lanes in (2, 4, 8, 16) if lanes * tn <= MAX_TILE], 8)
    wm, wn = tm * WARP_LANES // lanes, tn * lanes
    warps = min(MAX_WARPS, SM_REGISTERS // WARP_LANES // (tm * tn * state_bytes(stage) // 4 + SPARE_REGISTERS))

    def sizes(axis: Var, warp_tile: int, most_warps: int) -> list[int]:
        choices = powers(max(warp_tile, min(MAX_TILE, axis.extent)), warp_tile)
        return [size for size in choices if size == warp_tile or size <= warp_tile * most_warps]

    bn = choose("BN", sizes(n, wn, warps), 128 if is_large else 64)
    bm = choose("BM", sizes(m, wm, warps // (bn // wn)), 128 if is_large else 64)
    return _Side(m, tm, WARP_LANES // lanes, bm), _Side(n, tn, lanes, bn)


def _tile(
    schedule: Schedule,
    stage: Stage,
    rows: _Side,
    columns: _Side,
    depth: Var,
    bk: int,
    steps: int,
    split: int,
    choose: Choose,
) -> tuple[Schedule, str, str]:
    """Shape the loops. Return the innermost block loop, and the loop that steps through the reduction."""
    name, run = stage.name, VECTOR_BYTES // max(4, stage.body[0].dtype.bytes)
    for side, prefix in ((rows, "m"), (columns, "n")):
        # A thread's elements come in runs of 16 bytes, so that neighbouring lanes read neighbouring vectors.
        vector = min(run, side.thread)
        parts = {"vector": vector, "lane": side.lanes, "run": side.thread // vector, "warp": side.warps}
        schedule = carve(schedule, name, side.axis.name, [(f"{prefix}_{part}", n) for part, n in parts.items()])
    schedule = schedule.split(name, depth.name, bk, "k_inner")
    batch = [axis.name for axis in stage.axes if axis not in (rows.axis, columns.axis)]
    outer = [*(axis.name for axis in stage.reduce_axes if axis != depth), depth.name]
    orders = {
        "rows": ["m_run", "m_vector", "n_run", "n_vector"],
        "columns": ["n_run", "m_run", "m_vector", "n_vector"],
    }
    tile = orders[choose("order", list(orders) if columns.thread > run and rows.thread > 1 else ["rows"], "rows")]
    blocks = [*batch, rows.axis.name, columns.axis.name]
    schedule = ordered(schedule, name, [*blocks, *outer, "m_warp", "n_warp", "m_lane", "n_lane", "k_inner", *tile])
    schedule, step = fused(schedule, name, outer, "k_outer")
    assert step is not None
    owners = [(loop, "block") for loop in blocks] + [
        (f"{x}_{owner}", owner) for owner in ("warp", "lane") for x in "mn"
    ]
    owners += [(loop, "unroll") for loop in ("k_inner", "m_run", "m_vector", "n_run")] + [("n_vector", "vector")]
    schedule = spread(schedule, name, owners)
    if split > 1:
        schedule = schedule.split(name, step, steps, "k_step").reorder(name, [step, *blocks])
        return schedule.rfactor(name, step, "block"), blocks[-1], "k_step"
    return schedule, blocks[-1], step


def _stage(schedule: Schedule, name: str, load: Load, side: _Side, step: str, threads: int, prefetch: str) -> Schedule:
    """Copy an operand's tile to shared memory with every thread, and each thread's part of a row on to registers."""
    nests, stage = schedule.nests, schedule.nests[name].stage
    axes = axes_by_stride(stage, load, nests.shape(load.tensor))
    order = [axis.name for axis in axes if axis != side.axis] + [side.axis.name]
    # Storing a tile transposed sends a warp's writes to few banks, unless rows are padded.
    pad = VECTOR_BYTES // max(4, load.dtype.bytes) if axes[-1] != side.axis else 0
    schedule, shared = cached(schedule, name, load, step, "shared", order=order, pad=pad)
    width = min(aligned_width(nests, load, axes[-1:]), schedule.nests[shared].loops[-1].extent)
    schedule = copied_by_all(schedule, shared, width, threads)

    fragment = schedule.nests.new_name(None, f"{load.tensor}_register")
    schedule = schedule.cache(name, shared, "k_inner", "register", name=fragment)
    last = schedule.nests[fragment].loops[-1:]
    if last and last[0].name == "m_vector":
        schedule = schedule.vectorize(fragment, "m_vector")
    schedule = schedule if prefetch == "none" else schedule.prefetch(shared)
    return schedule.prefetch(fragment) if prefetch == "both" else schedule

"""The rule for sums of products on the tensor cores.

With `wgmma`, a producer warp has the TMA fill a ring of tiles, and each warpgroup multiplies some rows of them. With
`mma`, all warps copy the tiles, and each multiplies a part of the rows by a part of the columns.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright.ir.expr import Load
from loopwright.ir.index import Var, flatten
from loopwright.ir.instructions import (
    COLUMN_GROUP,
    DEPTH_BYTES,
    MATRIX_UNITS,
    PROMOTED_TERMS,
    WARPGROUP_WARPS,
    MatrixUnit,
    needs_promotion,
)
from loopwright.ir.layout import SWIZZLE_BYTES, Owner
from loopwright.ir.planning.roles import register_shares
from loopwright.ir.planning.storage import GlobalBuffers
from loopwright.ir.planning.tensor_maps import obstacle
from loopwright.ir.planning.tile_stores import MAX_BOX_BYTES, STAGING_SLOTS
from loopwright.ir.products import operands
from loopwright.ir.schedule import Schedule
from loopwright.ir.stage import Stage
from loopwright.ir.target import RESERVED_SHARED_BYTES, SM_REGISTERS, WARP_LANES
from loopwright.search.decisions import Choose
from loopwright.search.rules.grid import (
    CLUSTER_BLOCKS,
    Grid,
    Loops,
    Tiles,
    choose_grid,
    deal,
    folded_axes,
    followed,
    named,
    possible_followers,
)
from loopwright.search.rules.memory import asynchronous_width, cached, copied_by_all, copy_width
from loopwright.search.rules.operands import Sides, is_stored_exactly, suits_tma, tensor_sides, tile_order
from loopwright.search.rules.structure import carve, ceil_div, powers, spread, state_bytes

SPARE_REGISTERS: Final = 30
SPARE_MMA_REGISTERS: Final = 72
"""Fragments pass through registers too."""
MAX_SLOTS: Final = 8
MAX_RESIDENT_BYTES: Final = 64 * 1024
EDGE_COST: Final = 24
"""Loading one more row of an operand takes about as long as multiplying this many results."""
LEAST_TERMS: Final = 1 << 18


@dataclass(frozen=True)
class _Product:
    stage: Stage
    sides: Sides
    unit: MatrixUnit
    orders: dict[Load, list[Var]]
    """Each operand, with its axes as they lie in its tile."""
    promotes: bool

    @property
    def element_bytes(self) -> int:
        return next(iter(self.orders)).dtype.bytes

    def is_transposed(self, side: Var) -> bool:
        return any(order[-1] == side for order in self.orders.values())

    def tile_bytes(self, height: int, width: int, step: int, only: Var | None = None) -> int:
        sizes = {self.sides.rows: height, self.sides.columns: width}
        sides = (side for side in map(self.sides.of, self.orders) if only in (None, side))
        return sum(sizes[side] for side in sides) * step * self.element_bytes

    def choose_step(self, widths: Sequence[int], default: int, choose: Choose) -> int:
        """Among these `widths` in bytes."""
        needed = self.sides.depth.extent * self.element_bytes
        fitting = [n for n in widths if n < 2 * needed and not (self.promotes and n > PROMOTED_TERMS)] or widths[:1]
        return choose("BK", [n // self.element_bytes for n in fitting], default // self.element_bytes)


def tensor_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule | None:
    nests, stage = schedule.nests, schedule.nests[name].stage
    sides = tensor_sides(schedule, stage)
    if sides is None or not all(is_stored_exactly(nests, operand) for operand in operands(stage)):
        return None
    orders = {x: tile_order(nests, stage, sides, x) for x in operands(stage) if isinstance(x, Load)}
    by_tma = all(suits_tma(nests, stage, sides, load) for load in orders)
    offered = [unit.primitive.value for unit in sides.units if by_tma or not unit.is_asynchronous]
    is_small = stage.size * stage.depth < LEAST_TERMS
    instruction = choose("instruction", [*offered, "none"], "none" if is_small or not offered else offered[0])
    if instruction == "none":
        return None
    unit, rows, columns = MATRIX_UNITS[instruction], sides.rows, sides.columns
    is_thin = rows.extent < min(unit.rows, columns.extent)
    if choose("swap", [False, True], is_thin or folded_axes(possible_followers(nests, stage)) == {rows.name}):
        sides = sides._replace(rows=columns, columns=rows)
    promotes = needs_promotion(next(iter(orders)).dtype, schedule.pipeline.allow)
    product = _Product(stage, sides, unit, orders, promotes)
    return (_by_warpgroups if unit.is_asynchronous else _by_warps)(schedule, product, choose)


def _by_warpgroups(schedule: Schedule, product: _Product, choose: Choose) -> Schedule:
    stage, sides, target = product.stage, product.sides, schedule.target
    groups, repeats, width = _choose_warpgroup_tile(schedule, product, choose)
    warps, height = groups * WARPGROUP_WARPS, groups * repeats * product.unit.rows
    fitting = [n for n in (64, 128, 256) if n == 64 or 3 * product.tile_bytes(height, width, n // product.element_bytes) <= target.block_shared_bytes]
    step = product.choose_step(fitting, 128, choose)
    tiles = Tiles(stage, sides.rows, sides.columns, sides.depth, height, width, step)
    grid = choose_grid(schedule.nests, tiles, target, 1, choose, may_cluster=True)
    row_parts = [("m_repeat", repeats), ("m_group", groups)]
    schedule, loops = _tensorized(schedule, product, tiles, grid, row_parts, [], width)

    whole_rows = product.tile_bytes(height, width, tiles.steps * step, sides.rows)
    may_stay = grid.sweeps and stage.depth == sides.depth.extent and whole_rows <= MAX_RESIDENT_BYTES
    stays = may_stay and choose("resident", [True, False], True)
    slot_bytes = product.tile_bytes(height, width, step, sides.columns if stays else None)
    stored = _storable_in_tiles(followed(schedule, grid, loops), loops.stage, tiles)
    staging = len(stored) * warps * STAGING_SLOTS * MAX_BOX_BYTES
    taken = RESERVED_SHARED_BYTES + _scratch_bytes(grid, warps) + 2 * whole_rows * stays
    fits = bool(stored) and taken + staging + 2 * slot_bytes <= target.sm_shared_bytes
    stored = stored if fits and choose("store", ["tiles", "direct"], "tiles") == "tiles" else []
    taken += staging * bool(stored)

    def most_slots(blocks: int) -> int:
        return min(MAX_SLOTS, (target.sm_shared_bytes // blocks - taken) // slot_bytes)

    crowds = [n for n in (2, 3) if most_slots(n) >= 2 and _has_registers(product, groups, repeats, width, n) and n * (warps + WARPGROUP_WARPS) * WARP_LANES <= target.sm_threads]
    occupancy = choose("occupancy", [1, *crowds], 1)
    slots = choose("slots", range(min(2, most_slots(occupancy)), most_slots(occupancy) + 1), MAX_SLOTS)
    nest, per_cluster = schedule.nests[loops.stage], 1 if grid.cluster == "none" else CLUSTER_BLOCKS
    workers = target.sms * occupancy // per_cluster
    may_persist = nest.layout.count(Owner.BLOCK) > workers and (grid.sweeps or not folded_axes(grid.following))
    if may_persist and choose("persist", [True, False], True):
        schedule = schedule.persist(loops.stage, workers)
        remaining = {loop.name for loop in schedule.nests[loops.stage].loops}
        loops = loops if loops.tile in remaining else loops._replace(tile=schedule.nests[loops.stage].persistent[1].name)

    nest = schedule.nests[loops.stage]
    for load in product.orders:
        is_resident = stays and sides.of(load) == sides.rows
        loop = nest.loops[nest.depth_inside(loops.tile) - 2].name if is_resident else loops.step
        schedule, copy = _in_tile(schedule, product, tiles, loops.stage, load, loop)
        schedule = schedule.prefetch(copy, 2 if is_resident else slots, "tma")
    schedule = followed(schedule, grid, loops)
    for name in stored:
        schedule = schedule.store_tiles(name)
    return named(schedule.occupy(loops.stage, occupancy), loops.stage, choose)


def _has_registers(product: _Product, groups: int, repeats: int, width: int, blocks: int) -> bool:
    """The assembler wants one instruction to fit even in what a thread starts with."""
    start, _, grown = register_shares(groups * WARPGROUP_WARPS, blocks)
    results = (repeats + product.promotes) * width // 2 * len(product.stage.body)
    return results + SPARE_REGISTERS <= grown and width // 2 + SPARE_REGISTERS <= start


def _choose_warpgroup_tile(schedule: Schedule, product: _Product, choose: Choose) -> tuple[int, int, int]:
    """How many warpgroups, how many instructions each has down the rows, and how many columns."""
    stage, (rows, columns, *_), unit = product.stage, product.sides, product.unit
    finest = 2 * COLUMN_GROUP if product.is_transposed(columns) else COLUMN_GROUP
    widths = [n for n in (finest, 16, 24, *range(32, unit.most_columns + 1, 16)) if n % finest == 0]
    widths = [n for n in dict.fromkeys(widths) if n <= next((w for w in widths if w >= columns.extent), n)]
    shapes = [
        (groups, repeats, width)
        for groups, repeats, width in itertools.product((1, 2, 3, 4), (1, 2), widths)
        if (groups * repeats - 1) * unit.rows < rows.extent
        if _has_registers(product, groups, repeats, width, 1)
    ]

    def cost(shape: tuple[int, int, int]) -> float:
        height, width = shape[0] * shape[1] * unit.rows, shape[2]
        count = Tiles(stage, rows, columns, product.sides.depth, height, width, 1).count
        # Neither one warpgroup nor narrow instructions keep the tensor cores busy, and narrow panels slow the TMA.
        work = height * max(width, (width + 128) / 2) * len(stage.body) * (1.2 if shape[0] == 1 else 1)
        work += EDGE_COST * product.tile_bytes(height, width, 1) / product.element_bytes
        return ceil_div(count, schedule.target.sms) * work * (1.1 if width % 64 else 1)

    for position, name in enumerate(("warpgroups", "repeats", "BN")):
        chosen = choose(name, sorted({shape[position] for shape in shapes}), min(shapes, key=cost)[position])
        shapes = [shape for shape in shapes if shape[position] == chosen]
    return shapes[0]


def _by_warps(schedule: Schedule, product: _Product, choose: Choose) -> Schedule:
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
    step = product.choose_step([n for n in SWIZZLE_BYTES if n == 32 or spare + 2 * n * row_bytes <= target.sm_shared_bytes], 128, choose)
    tiles = Tiles(stage, sides.rows, sides.columns, sides.depth, height, width, step)
    grid = choose_grid(nests, tiles, target, max(1, 256 // threads), choose)
    columns = min(warp_width, unit.most_columns)
    row_parts = [("m_repeat", warp_height // unit.rows), ("m_group", row_warps)]
    column_parts = [("n_repeat", warp_width // columns), ("n_group", column_warps)]
    schedule, loops = _tensorized(schedule, product, tiles, grid, row_parts, column_parts, columns)

    direct = {load: asynchronous_width(nests, stage, load, order[-1]) for load, order in product.orders.items()}
    engine = choose("engine", ["async"] * any(direct.values()) + ["registers"], "async")
    slot_bytes, spare = product.tile_bytes(height, width, step), RESERVED_SHARED_BYTES + _scratch_bytes(grid, threads // WARP_LANES)
    most = min(MAX_SLOTS, (target.sm_shared_bytes - spare) // slot_bytes)
    slots = choose("slots", range(2, most + 1), 3) if engine == "async" else 2
    for load in product.orders:
        schedule, copy = _in_tile(schedule, product, tiles, loops.stage, load, loops.step)
        if engine == "async" and direct[load]:
            schedule = copied_by_all(schedule, copy, direct[load], threads, exactly=True).prefetch(copy, slots, engine)
        else:
            schedule = copied_by_all(schedule, copy, copy_width(nests, stage, load), threads).prefetch(copy)
    schedule = followed(schedule, grid, loops)

    needed = warp_height * warp_width * fields // WARP_LANES + SPARE_MMA_REGISTERS
    fitting = max(1, min(4, target.resident_blocks(threads, spare + slots * slot_bytes, needed)))
    occupancy = choose("occupancy", range(1, fitting + 1), SM_REGISTERS // (threads * (needed + 32)))
    return named(schedule.occupy(loops.stage, occupancy), loops.stage, choose)


def _tensorized(
    schedule: Schedule,
    product: _Product,
    tiles: Tiles,
    grid: Grid,
    row_parts: Sequence[tuple[str, int]],
    column_parts: Sequence[tuple[str, int]],
    columns: int,
) -> tuple[Schedule, Loops]:
    """Shape the loops. The parts lie between a tile and an instruction of `columns`, innermost first."""
    name, terms = product.stage.name, DEPTH_BYTES // product.element_bytes
    schedule = carve(schedule, name, tiles.rows.name, [("m_tile", product.unit.rows), *row_parts])
    schedule = carve(schedule, name, tiles.columns.name, [("n_tile", columns), *column_parts])
    schedule = carve(schedule, name, tiles.depth.name, [("k_tile", terms), ("k_inner", tiles.step // terms)])
    # Promoting one instruction's results at a time takes fewer registers.
    by_rows = product.promotes and product.unit.is_asynchronous
    unrolled = ["m_repeat", "k_inner"] if by_rows else ["k_inner", "m_repeat", "n_repeat"]
    schedule, loops = deal(schedule, tiles, grid, ["m_group", "n_group", *unrolled, "m_tile", "n_tile", "k_tile"])
    owners = [("m_group", "warp"), ("n_group", "warp"), *((loop, "unroll") for loop in unrolled)]
    return spread(schedule, loops.stage, owners).tensorize(loops.stage, product.unit.primitive.value), loops


def _in_tile(
    schedule: Schedule, product: _Product, tiles: Tiles, stage: str, load: Load, loop: str
) -> tuple[Schedule, str]:
    order, sizes = product.orders[load], {tiles.rows: tiles.height, tiles.columns: tiles.width, tiles.depth: tiles.step}
    swizzle = math.gcd(sizes[order[-1]] * product.element_bytes, SWIZZLE_BYTES[-1])
    return cached(schedule, stage, load, loop, "shared", order=[axis.name for axis in order], swizzle=swizzle)


def _scratch_bytes(grid: Grid, warps: int) -> int:
    """Signals, and the states that followers post for other warps."""
    return 512 + sum(warps * 256 * state_bytes(f.stage) for f in grid.following if f.crosses and not grid.sweeps)


def _storable_in_tiles(schedule: Schedule, root: str, tiles: Tiles) -> list[str]:
    """The stages of the kernel that write one array, along whose rows the columns run."""
    nests, found = schedule.nests, []
    buffers = GlobalBuffers(nests)
    for stage, frame in nests.frames(nests[root]):
        axes, written = [axis for axis in stage.axes if axis.extent > 1], buffers.written(nests[stage.name])
        is_whole = stage.name == root or not stage.reducer
        if is_whole and len(written) == 1 and axes[-1].name == frame[tiles.columns.name]:
            size, address = written[0].dtype.bytes, flatten([axis.index for axis in stage.axes], stage.shape)
            found += [stage.name] * (tiles.width * size % SWIZZLE_BYTES[0] == 0 and not obstacle(address, axes, size))
    return found

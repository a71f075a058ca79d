"""Products by `wgmma`: a producer warp has the TMA fill a ring of tiles, and each warpgroup multiplies some rows."""

from __future__ import annotations

import itertools
from typing import Final

from loopwright.ir.algebra.index import flatten
from loopwright.ir.hardware.instructions import COLUMN_GROUP, WARPGROUP_WARPS
from loopwright.ir.hardware.target import RESERVED_SHARED_BYTES, WARP_LANES
from loopwright.ir.loops.layout import SWIZZLE_BYTES, Owner
from loopwright.ir.plan.storage import GlobalBuffers
from loopwright.ir.plan.tensor_maps import obstacle
from loopwright.ir.plan.tile_stores import MAX_BOX_BYTES, STAGING_SLOTS
from loopwright.ir.plan.warp_roles import register_shares
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.grid import (
    CLUSTER_BLOCKS,
    FEWEST_STEPS_A_PART,
    Tiles,
    choose_grid,
    folded_axes,
    followed,
    named,
    possible_consumers,
)
from loopwright.search.rules.tensor_tiles import MAX_SLOTS, TensorProduct, in_tile, scratch_bytes, tensorized
from loopwright.search.tree.decisions import Choose
from loopwright.support.integers import ceil_div

SPARE_REGISTERS: Final = 30
WIDTH_STEP: Final = 16
"""Tile widths are offered in steps of this many columns, and more finely below 32."""
MAX_RING_BYTES: Final = 192 * 1024
"""The rest of shared memory stages the results."""
MAX_RESIDENT_BYTES: Final = 64 * 1024
SPLIT_CYCLES: Final = 4000
PARTIAL_SUMS_A_CYCLE: Final = 300
EDGE_COST: Final = 24
"""Loading one more row of an operand takes about as long as multiplying this many results."""


def by_warpgroups(schedule: Schedule, product: TensorProduct, choose: Choose) -> Schedule:
    stage, sides, target = product.stage, product.sides, schedule.target
    groups, repeats, width = _choose_warpgroup_tile(schedule, product, choose)
    warps, height = groups * WARPGROUP_WARPS, groups * repeats * product.unit.rows
    fitting = [
        n
        for n in (64, 128, 256)
        if n == 64 or 3 * product.tile_bytes(height, width, n // product.element_bytes) <= target.block_shared_bytes
    ]
    step = product.choose_step(fitting, 128, choose)
    tiles = Tiles(stage, sides.rows, sides.columns, sides.depth, height, width, step)
    grid = choose_grid(
        schedule.nests,
        tiles,
        target,
        1,
        choose,
        may_cluster=True,
        fewest_parts=product.fewest_parts,
        whole=product.whole,
    )
    row_parts = [("m_repeat", repeats), ("m_group", groups)]
    schedule, loops = tensorized(schedule, product, tiles, grid, row_parts, [], width)

    whole_rows = product.tile_bytes(height, width, tiles.steps * step, sides.rows)
    may_stay = grid.sweeps and stage.depth == sides.depth.extent and whole_rows <= MAX_RESIDENT_BYTES
    stays = may_stay and choose("resident", [True, False], True)
    slot_bytes = product.tile_bytes(height, width, step, sides.columns if stays else None)
    stored = _storable_in_tiles(followed(schedule, grid, loops), loops.stage, tiles)
    staging = len(stored) * warps * STAGING_SLOTS * MAX_BOX_BYTES
    taken = RESERVED_SHARED_BYTES + scratch_bytes(grid, warps) + 2 * whole_rows * stays
    fits = bool(stored) and taken + staging + 2 * slot_bytes <= target.sm_shared_bytes
    stored = stored if fits and choose("store", ["tiles", "direct"], "tiles") == "tiles" else []
    taken += staging * bool(stored)

    def most_slots(blocks: int) -> int:
        return min(MAX_SLOTS, (target.sm_shared_bytes // blocks - taken) // slot_bytes)

    crowds = [
        n
        for n in (2, 3)
        if most_slots(n) >= 2
        and _has_registers(product, groups, repeats, width, n)
        and n * (warps + WARPGROUP_WARPS) * WARP_LANES <= target.sm_threads
    ]
    occupancy = choose("occupancy", [1, *crowds], min(3, ceil_div(tiles.count, target.sms)) if groups == 1 else 1)
    slots = choose("slots", range(min(2, most_slots(occupancy)), most_slots(occupancy) + 1), MAX_SLOTS)
    nest, per_cluster = schedule.nests[loops.stage], 1 if grid.cluster == "none" else CLUSTER_BLOCKS
    workers = target.sms * occupancy // per_cluster
    reduces_across_blocks = bool(folded_axes(grid.following)) and not (grid.sweeps or grid.has_whole_rows)
    may_persist = nest.layout.count(Owner.BLOCK) > workers and not reduces_across_blocks
    if may_persist and choose("persist", [True, False], True):
        schedule = schedule.persist(loops.stage, workers)
        remaining = {loop.name for loop in schedule.nests[loops.stage].loops}
        loops = (
            loops if loops.tile in remaining else loops._replace(tile=schedule.nests[loops.stage].persistent[1].name)
        )

    nest = schedule.nests[loops.stage]
    for load in product.orders:
        is_resident = stays and sides.of(load) == sides.rows
        loop = nest.loops[nest.depth_inside(loops.tile) - 2].name if is_resident else loops.step
        schedule, copy = in_tile(schedule, product, tiles, loops.stage, load, loop)
        schedule = schedule.prefetch(copy, 2 if is_resident else slots, "tma")
    schedule = followed(schedule, grid, loops)
    for name in stored:
        schedule = schedule.store_tiles(name)
    return named(schedule.occupy(loops.stage, occupancy), loops.stage, choose)


def widest_warpgroup_tile(product: TensorProduct) -> int:
    """Return the most columns whose results one warpgroup can hold."""
    widths = range(WIDTH_STEP, product.unit.most_columns + 1, WIDTH_STEP)
    return max(width for width in widths if _has_registers(product, 1, 1, width, 1))


def _has_registers(product: TensorProduct, groups: int, repeats: int, width: int, blocks: int) -> bool:
    """The assembler wants one instruction to fit even in what a thread starts with."""
    start, _, grown = register_shares(groups * WARPGROUP_WARPS, blocks)
    results = (repeats + product.promotes) * width // 2 * len(product.stage.body)
    return results + SPARE_REGISTERS <= grown and width // 2 + SPARE_REGISTERS <= start


def _choose_warpgroup_tile(schedule: Schedule, product: TensorProduct, choose: Choose) -> tuple[int, int, int]:
    """How many warpgroups, how many instructions each has down the rows, and how many columns."""
    stage, (rows, columns, *_), unit, target = product.stage, product.sides, product.unit, schedule.target
    finest = 2 * COLUMN_GROUP if product.is_transposed(columns) else COLUMN_GROUP
    widths = [n for n in (finest, 16, 24, *range(32, unit.most_columns + 1, WIDTH_STEP)) if n % finest == 0]
    widths = [n for n in dict.fromkeys(widths) if n <= next((w for w in widths if w >= columns.extent), n)]
    if product.whole:
        widths = widths[-1:]
    shapes = [
        (groups, repeats, width)
        for groups, repeats, width in itertools.product((1, 2, 3, 4), (1, 2), widths)
        if (groups * repeats - 1) * unit.rows < rows.extent
        if _has_registers(product, groups, repeats, width, 1)
    ]

    # While some warpgroups reduce their results, others can multiply.
    best_groups = 4 if product.whole or folded_axes(possible_consumers(schedule.nests, stage)) else 2

    def cost(shape: tuple[int, int, int]) -> float:
        height, width = shape[0] * shape[1] * unit.rows, shape[2]
        count = Tiles(stage, rows, columns, product.sides.depth, height, width, 1).count
        # Narrow instructions leave the tensor cores idle, narrow panels slow the TMA, and few slots starve both.
        work = height * max(width, (width + 128) / 2) * len(stage.body) * (1 + 0.1 * abs(shape[0] - best_groups))
        work += EDGE_COST * product.tile_bytes(height, width, 1) / product.element_bytes
        is_shallow = 4 * product.tile_bytes(height, width, SWIZZLE_BYTES[-1] // product.element_bytes) > MAX_RING_BYTES
        split = max(1, min(target.sms // count, stage.depth // (FEWEST_STEPS_A_PART * 64)))
        cycles = ceil_div(count * split, target.sms) * work * stage.depth / split / target.tensor_lanes
        combining = (SPLIT_CYCLES + split * stage.size / PARTIAL_SUMS_A_CYCLE) * (split > 1)
        return cycles * 1.1 ** (bool(width % 64) + is_shallow) + combining

    shapes.sort(key=cost)
    for position, name in enumerate(("warpgroups", "repeats", "BN")):
        chosen = choose(name, sorted({shape[position] for shape in shapes}), shapes[0][position])
        shapes = [shape for shape in shapes if shape[position] == chosen]
    return shapes[0]


def _storable_in_tiles(schedule: Schedule, root: str, tiles: Tiles) -> list[str]:
    """The stages of the kernel that write one array, along whose rows the columns run."""
    nests, found = schedule.nests, []
    buffers = GlobalBuffers(nests)
    for stage, frame in nests.frames(nests[root]):
        axes, written = [axis for axis in stage.axes if axis.extent > 1], buffers.written(nests[stage.name])
        is_whole = stage.name == root or not stage.reducer
        if is_whole and len(written) == 1 and axes and axes[-1].name == frame.get(tiles.columns.name):
            size, address = written[0].dtype.bytes, flatten([axis.index for axis in stage.axes], stage.shape)
            found += [stage.name] * (tiles.width * size % SWIZZLE_BYTES[0] == 0 and not obstacle(address, axes, size))
    return found

"""What the paths for `mma` and `wgmma` share: the loops of a tile, and its operands in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright.ir.algebra.expr import Load
from loopwright.ir.algebra.index import Var
from loopwright.ir.hardware.instructions import DEPTH_BYTES, PROMOTED_TERMS, MatrixUnit
from loopwright.ir.loops.layout import SWIZZLE_BYTES
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.grid import Grid, Loops, Tiles, deal
from loopwright.search.rules.memory import cached
from loopwright.search.rules.operands import Sides
from loopwright.search.rules.structure import carve, spread, state_bytes
from loopwright.search.rules.whole_rows import WholeRows
from loopwright.search.tree.decisions import Choose
from loopwright.support.integers import ceil_div
from loopwright.support.limits import LONGEST_CHAIN

MAX_SLOTS: Final = 8
"""The most steps that a software pipeline holds at once."""
MOST_CHAINED_INSTRUCTIONS: Final = LONGEST_CHAIN // 4
"""The tensor cores truncate each running sum, so their errors all lean one way and grow faster than rounding errors."""
MBARRIER_BYTES: Final = 512
"""Room for the mbarriers of every software pipeline in a kernel."""
MOST_POSTED_STATES: Final = 256
"""A warp posts at most one state for each column of the widest instruction."""


@dataclass(frozen=True)
class TensorProduct:
    """A sum of products, with the matrix instruction that was chosen for it."""

    stage: Stage
    sides: Sides
    unit: MatrixUnit
    orders: dict[Load, list[Var]]
    """Each operand, with its axes as they lie in its tile."""
    promotes: bool
    """Whether short sums are added to float32 totals outside the tensor cores, as FP8 needs."""
    whole: WholeRows | None = None
    """The consumers that need each tile to span all the columns, if the search chose to fuse them."""

    @property
    def accumulators(self) -> int:
        """How many float32 registers `mma` needs for each result: one for each field, or two if sums are promoted."""
        return len(self.stage.body) * (2 if self.promotes else 1)

    @property
    def element_bytes(self) -> int:
        return next(iter(self.orders)).dtype.bytes

    @property
    def fewest_parts(self) -> int:
        """The fewest parts into which the sum must be split to stay accurate."""
        instructions = self.stage.depth * self.element_bytes // DEPTH_BYTES
        return 1 if self.promotes else max(1, ceil_div(instructions, MOST_CHAINED_INSTRUCTIONS))

    def is_transposed(self, side: Var) -> bool:
        """Whether some operand's tile is contiguous along `side`, and not along the depth."""
        return any(order[-1] == side for order in self.orders.values())

    def tile_bytes(self, height: int, width: int, step: int, only: Var | None = None) -> int:
        """Return the bytes of one step's tiles: of all operands, or of those that move with the axis `only`."""
        sizes = {self.sides.rows: height, self.sides.columns: width}
        sides = (side for side in map(self.sides.of, self.orders) if only in (None, side))
        return sum(sizes[side] for side in sides) * step * self.element_bytes

    def choose_step(self, widths: Sequence[int], default: int, choose: Choose) -> int:
        """Pose `BK`, the terms of one step. `widths` and `default` are in bytes, and the result is in terms."""
        needed = self.sides.depth.extent * self.element_bytes
        fitting = [n for n in widths if n < 2 * needed and not (self.promotes and n > PROMOTED_TERMS)] or widths[:1]
        return choose("BK", [n // self.element_bytes for n in fitting], default // self.element_bytes)


def tensorized(
    schedule: Schedule,
    product: TensorProduct,
    tiles: Tiles,
    grid: Grid,
    row_parts: Sequence[tuple[str, int]],
    column_parts: Sequence[tuple[str, int]],
    columns: int,
) -> tuple[Schedule, Loops]:
    """Split the product's loops into tiles, warps and matrix instructions of `columns` columns.

    `row_parts` and `column_parts` name the loops between one instruction and the block's tile, innermost first.
    """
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


def in_tile(
    schedule: Schedule, product: TensorProduct, tiles: Tiles, stage: str, load: Load, loop: str
) -> tuple[Schedule, str]:
    """Cache an operand in a swizzled tile of shared memory inside `loop`, and return the name of the copy."""
    order, sizes = product.orders[load], {tiles.rows: tiles.height, tiles.columns: tiles.width, tiles.depth: tiles.step}
    swizzle = math.gcd(sizes[order[-1]] * product.element_bytes, SWIZZLE_BYTES[-1])
    return cached(schedule, stage, load, loop, "shared", order=[axis.name for axis in order], swizzle=swizzle)


def scratch_bytes(grid: Grid, warps: int, shared_rows: int = 0) -> int:
    """Return the shared memory for mbarriers, and for the states that reducing consumers post for other warps.

    If tiles span whole rows, a warp posts one state for each of the `shared_rows` that it shares with another warp.
    """
    states = shared_rows if grid.has_whole_rows else 0 if grid.sweeps else MOST_POSTED_STATES
    return MBARRIER_BYTES + warps * states * sum(state_bytes(f.stage) for f in grid.following if f.reduces_across)

"""Choosing the tiles of a product that runs without tensor cores: a thread's results, a warp's, and a block's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright.ir.algebra.index import Var
from loopwright.ir.hardware.target import WARP_LANES, WORD_BYTES, Target
from loopwright.ir.pipeline.products import products
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.plan.footprint import Budget
from loopwright.search.rules.structure import powers, state_bytes
from loopwright.search.rules.whole_rows import WholeRows
from loopwright.search.tree.decisions import Choose
from loopwright.support.integers import ceil_div

MAX_TILE: Final = 256
"""The most rows, or columns, of a block's tile."""
LARGE_TILE: Final = 128
"""The default side of a block's tile where the product fills the card. Smaller products get half of it."""
MAX_THREAD_TILE: Final = 16
"""The most rows, or columns, of a thread's tile."""
FEWEST_THREAD_COLUMNS: Final = 4
"""One 16-byte vector of float32 results."""
MAX_WARPS: Final = 16
MAX_ACCUMULATOR_BYTES: Final = 512
"""A thread's results may take 128 of its 255 registers."""
OPERAND_WORDS: Final = 8
"""The least that a thread holds of its operands beside its results: one vector of each."""
FEWEST_TERMS_A_PART: Final = 256
"""In judging whether a product fills the card, a deep sum counts as split into parts of this many terms."""
SQUARE_TILE_BYTES: Final = 2 * 8 * (132 + 128) * 4
"""Two steps of 8 float32 terms for a 128 × 128 tile, with one operand padded. A smaller limit gets smaller defaults."""
EXCHANGE_SHARE: Final = 8
"""Warps that share whole rows may use one part in this many of shared memory. The operands need the rest."""


@dataclass(frozen=True)
class AxisTiles:
    """How one axis of a product, its rows or its columns, is tiled."""

    axis: Var
    thread: int
    """The elements of one thread."""
    lanes: int
    """The lanes of a warp that lie along this axis."""
    block: int
    """The elements of one block."""

    @property
    def warps(self) -> int:
        return self.block // (self.thread * self.lanes)


def widest_thread_tile(stage: Stage, target: Target) -> int:
    """Return the most columns that one block can span, with room left for reductions along its rows."""
    has_registers = FEWEST_THREAD_COLUMNS * state_bytes(stage) <= MAX_ACCUMULATOR_BYTES
    return MAX_TILE if has_registers and not target.product_traits.is_short_of_shared_memory else 0


def choose_thread_tiles(
    stage: Stage, axes: Sequence[Var], target: Target, whole: WholeRows | None, choose: Choose
) -> tuple[AxisTiles, AxisTiles]:
    """Pose `TN`, `TM`, `lanes`, `BN` and `BM`, and return the tiles along the rows and along the columns."""
    (m, n), most = axes, max(1, MAX_ACCUMULATOR_BYTES // state_bytes(stage))
    waves = stage.size * ceil_div(stage.depth, FEWEST_TERMS_A_PART) // (target.sms * LARGE_TILE**2)
    is_large, is_cramped = waves >= 1, target.block_shared_bytes < SQUARE_TILE_BYTES
    side = 8 if is_large else 4
    is_wide = waves >= 4 and bool(products(stage)) and most >= side * MAX_THREAD_TILE and not is_cramped
    widths = powers(min(MAX_THREAD_TILE, ceil_div(n.extent, 2)), FEWEST_THREAD_COLUMNS)
    tn = choose("TN", [t for t in widths if t <= most] or [1], MAX_THREAD_TILE if is_wide else side)
    heights = powers(min(MAX_THREAD_TILE, ceil_div(m.extent, 2)), 2)
    tm = choose("TM", [t for t in heights if t * tn <= most] or [1], side)

    words = tm * tn * state_bytes(stage) // WORD_BYTES + OPERAND_WORDS
    counts = range(1, min(MAX_WARPS, target.block_threads // WARP_LANES) + 1)
    warps = max((n for n in counts if words <= Budget.of(target, n).registers), default=1)
    most_warps, wanted_lanes = {lanes: warps for lanes in (2, 4, 8, 16) if lanes * tn <= MAX_TILE}, 8
    if whole:
        # One warp spans the row if it can. Warps that share rows each post a state for every row in shared memory.
        spanning = powers(ceil_div(n.extent, tn))[-1]
        states = target.block_shared_bytes // EXCHANGE_SHARE // whole.state_bytes
        most_warps |= {x: min(warps, states // (tm * WARP_LANES // x)) for x in most_warps if x < spanning}
        most_warps = {lanes: count for lanes, count in most_warps.items() if lanes * count >= spanning}
        wanted_lanes = max(wanted_lanes, spanning)
    lanes = choose("lanes", list(most_warps), wanted_lanes)

    warp_height, warp_width, warps = tm * WARP_LANES // lanes, tn * lanes, most_warps[lanes]
    widths = _block_sizes(n, warp_width, warps)
    bn = choose("BN", widths[-1:] if whole else widths, LARGE_TILE if is_large else LARGE_TILE // 2)
    heights = _block_sizes(m, warp_height, warps // (bn // warp_width))
    bm = choose("BM", heights, LARGE_TILE if is_large and not is_cramped else LARGE_TILE // 2)
    return AxisTiles(m, tm, WARP_LANES // lanes, bm), AxisTiles(n, tn, lanes, bn)


def _block_sizes(axis: Var, warp_tile: int, most_warps: int) -> list[int]:
    """Return the sizes that a block's tile can have along `axis`, each a power of two of warps."""
    sizes = powers(max(warp_tile, min(MAX_TILE, axis.extent)), warp_tile)
    return [size for size in sizes if size == warp_tile or size <= warp_tile * most_warps]

"""Preparing a product's operands for the tensor cores, before any kernel is decided.

unscale:  out[i, j] = sum(a[i, k] * s[i] * b[k, j])   becomes   out[i, j] = sum(a[i, k] * b[k, j]) * s[i]
pack:     out[i, j] = sum(f(a[i, k]) * b[k, j])       becomes   p[i, k] = f(a[i, k]), then sum(p[i, k] * b[k, j])
"""

from __future__ import annotations

import math
from typing import Final

from loopwright.ir.algebra.dtypes import BFLOAT16, FLOAT32
from loopwright.ir.algebra.expr import Load
from loopwright.ir.algebra.index import Var
from loopwright.ir.hardware.instructions import types_fit
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.mask_conditions import is_map
from loopwright.ir.pipeline.padded_loads import overlapping_axes
from loopwright.ir.pipeline.products import (
    byte_factors,
    is_matrix_product,
    operands,
    product_axes,
    products,
    without_scales,
)
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.plan.tensor_maps import FAST_PITCH_BYTES
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.memory import LINE_VECTORS, asynchronous_width, is_stored_exactly
from loopwright.search.rules.tiled_operands import (
    Sides,
    Tile,
    operand_tile,
    source_tiles,
    suits_tma,
    tensor_sides,
    tile_order,
)
from loopwright.search.tree.decisions import Choose

LEAST_TERMS_TO_PACK: Final = 1 << 26
"""A smaller product takes less time than one more launch."""
LEAST_REUSE_TO_PACK: Final = 64
"""How often each element must be used to repay a copy that lets the TMA fetch it."""
LEAST_REUSE_TO_ALIGN: Final = 6000
"""The same for a copy that only aligns the rows, which gains far less."""
SHORTEST_PITCH_TO_ALIGN: Final = 8 * FAST_PITCH_BYTES
"""Rows of up to this many bytes are not copied just to align them."""
FEWEST_LINES_TO_PAD: Final = 4
"""A packed row of at least this many cache lines is padded to whole lines, and a shorter one to whole vectors."""


def unscaling_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    """Offer to apply scales after the sum, where that leaves factors that the tensor cores take as they are.

    Two factors that were 8-bit integers are summed as such. Nothing is offered for other bfloat16 or float32 factors,
    whose unscaled products could leave float32's range.
    """
    stage = schedule.nests[name].stage
    if not schedule.target.is_cuda:
        return schedule
    if not (stage.size and product_axes(stage) and [*map(is_matrix_product, products(stage))] == [True]):
        return schedule
    if byte_factors(stage) and choose("sum_integers", [True, False], True):
        return schedule.sum_integers(name)
    moving, scales = without_scales(stage.body[0], frozenset(stage.reduce_axes))
    if not (scales and len(moving) == 2 and types_fit([x.dtype for x in moving], schedule.pipeline.allow)):
        return schedule
    if any(factor.dtype in (BFLOAT16, FLOAT32) or not is_stored_exactly(schedule.nests, factor) for factor in moving):
        return schedule
    return schedule.unscale(name) if choose("unscale", [True, False], True) else schedule


def packing_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    """Offer a launch of its own for each operand that is computed, or that lies where the TMA cannot fetch it.

    Quantised weights stay as they are by default. Overlapping windows are never copied one by one.
    """
    stage = schedule.nests[name].stage
    sides = tensor_sides(schedule, stage)
    if sides is None:
        return schedule
    kept = _largest_quantised(schedule.nests, stage, sides)
    for number in range(len(operands(stage))):
        nests, stage = schedule.nests, schedule.nests[name].stage
        operand, terms = operands(stage)[number], stage.points
        order, tile = tile_order(nests, stage, sides, operand), operand_tile(nests, stage, sides, operand)
        least_reuse = _least_reuse_to_pack(nests, stage, sides, tile) if tile else 1
        if least_reuse is None or overlapping_axes(operand):
            continue
        is_beside_windows = tile is None and _has_windows(stage)
        least_terms = 0 if is_beside_windows or (kept and tile is None) else LEAST_TERMS_TO_PACK
        pays = terms >= max(least_terms, least_reuse * math.prod(axis.extent for axis in order))
        pays = pays and (
            _is_faster_packed(nests, stage, sides, tile) if tile else kept is None or kept != sides.of(operand)
        )
        if choose(f"pack{number}", [True, False], pays):
            schedule = packed(schedule, name, number, sides)
    return schedule


def _largest_quantised(nests: LoopForest, stage: Stage, sides: Sides) -> Var | None:
    """Return the longer side, of those whose operands threads can all compute from quantised arrays."""

    def is_quantised(side: Var) -> bool:
        return all(source_tiles(nests, stage, sides, x) for x in operands(stage) if sides.of(x) == side)

    return max(filter(is_quantised, (sides.rows, sides.columns)), key=lambda side: side.extent, default=None)


def packed(schedule: Schedule, name: str, number: int, sides: Sides) -> Schedule:
    """Give an operand a launch that stores it in its own type, with rows that suit the TMA."""
    nests, stage = schedule.nests, schedule.stage(name)
    operand = operands(stage)[number]
    order, vector = tile_order(nests, stage, sides, operand), VECTOR_BYTES // operand.dtype.bytes
    multiple = vector * (LINE_VECTORS if order[-1].extent >= FEWEST_LINES_TO_PAD * LINE_VECTORS * vector else 1)
    names, is_exact = [axis.name for axis in order], is_stored_exactly(nests, operand)
    schedule = schedule.pack(name, number, order=names, multiple=multiple, rounded=not is_exact)
    copy = operands(schedule.stage(name))[number]
    assert isinstance(copy, Load)
    return with_sources_inlined(schedule, copy.tensor)


def _least_reuse_to_pack(nests: LoopForest, stage: Stage, sides: Sides, tile: Tile) -> int | None:
    """Return how often each element of a stored operand must be used to repay packing, or None if it lies well."""
    if not sides.units[0].is_asynchronous:
        return None if asynchronous_width(nests, stage, tile.load, tile.order[-1]) or not _has_windows(stage) else 1
    found = tile.by_tma(nests)
    if found is None or not suits_tma(nests, stage, sides, tile.value):
        return LEAST_REUSE_TO_PACK
    pitch = found.dimensions[found.rows].stride * tile.value.dtype.bytes
    return LEAST_REUSE_TO_ALIGN if pitch % FAST_PITCH_BYTES and pitch > SHORTEST_PITCH_TO_ALIGN else None


def _has_windows(stage: Stage) -> bool:
    return any(map(overlapping_axes, operands(stage)))


def _is_faster_packed(nests: LoopForest, stage: Stage, sides: Sides, tile: Tile) -> bool:
    """Whether a packed copy of a stored operand would reach shared memory in a better way than the operand does.

    If the TMA cannot fetch some other operand's windows, the product is left to `mma`, which gains only if it could not
    already copy whole vectors.
    """
    windowed = (operand for operand in operands(stage) if overlapping_axes(operand))
    if all(suits_tma(nests, stage, sides, operand) for operand in windowed):
        return True
    return asynchronous_width(nests, stage, tile.load, tile.order[-1]) * tile.value.dtype.bytes < VECTOR_BYTES


def with_sources_inlined(schedule: Schedule, copy: str) -> Schedule:
    """Inline the elementwise stages that only a copy reads, so that they are not stored first."""
    for source in schedule.nests[copy].stage.sources:
        nests, made = schedule.nests, schedule.nests.by_name.get(source)
        if made and is_map(made.stage) and not nests.is_output(source) and len(nests.readers(source)) == 1:
            schedule = schedule.inline(source)
    return schedule

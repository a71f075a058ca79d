"""The rule for sums of products on the tensor cores.

It chooses the instruction, and which of the product's axes are the instruction's rows. `warps` then makes the loops for
`mma`, and `warpgroups` those for `wgmma`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from loopwright.ir.algebra.expr import Load
from loopwright.ir.hardware.instructions import MATRIX_UNITS, needs_promotion
from loopwright.ir.pipeline.products import operands
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.grid import folded_axes, possible_consumers
from loopwright.search.rules.memory import is_stored_exactly
from loopwright.search.rules.operands import suits_tma, tensor_sides, tile_order
from loopwright.search.rules.tensor_tiles import TensorProduct
from loopwright.search.rules.warpgroup_tiles import widest_warpgroup_tile
from loopwright.search.rules.warpgroups import by_warpgroups
from loopwright.search.rules.warps import by_warps, widest_warp_tile
from loopwright.search.rules.whole_rows import choose_whole_rows
from loopwright.search.tree.decisions import Choose

LEAST_TERMS: Final = 1 << 18
"""By default, a product with fewer terms in all does not use the tensor cores."""


def tensor_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule | None:
    nests, stage = schedule.nests, schedule.nests[name].stage
    sides = tensor_sides(schedule, stage)
    if sides is None or not all(is_stored_exactly(nests, operand) for operand in operands(stage)):
        return None
    orders = {x: tile_order(nests, stage, sides, x) for x in operands(stage) if isinstance(x, Load)}
    by_tma = all(suits_tma(nests, stage, sides, load) for load in orders)
    offered = [unit.primitive.value for unit in sides.units if by_tma or not unit.is_asynchronous]
    is_small = stage.points < LEAST_TERMS
    instruction = choose("instruction", [*offered, "none"], "none" if is_small or not offered else offered[0])
    if instruction == "none":
        return None
    unit, rows, columns = MATRIX_UNITS[instruction], sides.rows, sides.columns
    promotes = needs_promotion(next(iter(orders)).dtype, schedule.pipeline.allow)
    product, consumers = TensorProduct(stage, sides, unit, orders, promotes), possible_consumers(nests, stage)
    widest = widest_warpgroup_tile(product) if unit.is_asynchronous else widest_warp_tile(product)
    spannable = [axis for axis in (columns, rows) if axis.extent <= widest and product.fewest_parts == 1]
    whole = choose_whole_rows(schedule, stage, spannable, consumers, choose)
    is_thin = rows.extent < min(unit.rows, columns.extent)
    swaps = [whole.axis == rows] if whole else [False, True]
    if choose("swap", swaps, is_thin or folded_axes(consumers) == {rows.name}):
        sides = sides._replace(rows=columns, columns=rows)
    product = replace(product, sides=sides, whole=whole)
    return (by_warpgroups if unit.is_asynchronous else by_warps)(schedule, product, choose)

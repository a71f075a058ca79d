"""Where zeros in the operands' tiles can stand for the mask on a sum's tail."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.ir.algebra.expr import Expr, Load
from loopwright.ir.algebra.index import Guard, Var, within
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.products import factors


def bounds(nest: Nest, axes: Sequence[Var]) -> tuple[Guard, ...]:
    """Return the conditions that the current iteration lies within these axes of the stage."""
    return tuple(guard for axis in axes for guard in within(nest.point[axis], axis.extent))


def tiles_to_zero(nests: LoopForest, nest: Nest) -> list[Nest]:
    """Return a copy of each factor of a sum of products, whose zeros can stand for the mask on the sum's tail.

    The list is empty unless each factor has such a copy, and the tail is just what lies beyond the summed axes. Both
    factors must be zero there, because 0 times whatever else is in memory may be NaN.
    """
    stage, tail = nest.stage, nest.guards(reduces=True)
    if not tail or not set(tail) <= set(bounds(nest, stage.reduce_axes)):
        return []
    tiles = [_first_copy(nests, nest, factor) for factor in factors(stage)]
    return [tile for tile in tiles if tile] if all(tiles) else []


def _first_copy(nests: LoopForest, reader: Nest, value: Expr) -> Nest | None:
    """Return the placed copy, nearest to global memory, from which `value` comes unchanged over the reader's axes."""
    found = None
    while isinstance(value, Load) and (copy := nests.by_name.get(value.tensor)):
        place, stage = copy.place, copy.stage
        if not place or place.frame is not None or stage.reducer or value.at != tuple(a.index for a in stage.axes):
            break
        if any(axis.extent > 1 and axis not in stage.axes for axis in reader.stage.reduce_axes):
            break
        found, value = copy, stage.body[value.field]
        if place.region:
            break
    return found

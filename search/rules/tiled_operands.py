"""How a product's operands reach the tensor cores: the axes of their tiles, and whether the TMA can fetch them."""

from __future__ import annotations

import math
from typing import Final, NamedTuple

from loopwright.ir.algebra.dtypes import BFLOAT16, FLOAT16, FLOAT32
from loopwright.ir.algebra.expr import Expr, Load, loads, walk
from loopwright.ir.algebra.index import Mod, Var, flatten
from loopwright.ir.hardware.instructions import MATRIX_UNITS, MatrixUnit
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import SWIZZLE_BYTES, SWIZZLE_ROWS
from loopwright.ir.pipeline.compaction import Compacted, coarsened
from loopwright.ir.pipeline.padded_loads import as_padded_load
from loopwright.ir.pipeline.products import as_contraction, tensor_factors
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.plan.map_dimensions import Addressing, Obstacle
from loopwright.ir.plan.tensor_maps import addressing
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.memory import is_stored_exactly
from loopwright.search.rules.structure import axes_as_read

MOST_PACKED: Final = 8
"""The most weights in one element of memory. An array with still fewer elements holds scales, and gets no tile."""
MOST_CONVERSION_NODES: Final = 40
CONVERTED_TYPES: Final = (FLOAT16, BFLOAT16, FLOAT32)
"""The types of factor that threads can compute in their registers."""
UNQUANTISED_BYTES: Final = 2
"""Weights count as quantised if they take fewer bytes each than this."""


class Sides(NamedTuple):
    """The three axes of a matrix instruction, and the instructions that the target has for the product's types."""

    rows: Var
    columns: Var
    depth: Var
    units: list[MatrixUnit]

    def of(self, operand: Expr) -> Var:
        """Return the axis, the rows or the columns, that `operand` moves with."""
        return self.rows if self.rows in operand.variables else self.columns


def tensor_sides(schedule: Schedule, stage: Stage) -> Sides | None:
    """Return the axes of a sum of products, if the target's tensor cores can take it once its operands are ready."""
    contraction = as_contraction(stage) if stage.size else None
    if not (contraction and contraction.factors) or stage.depth <= 1:
        return None
    dtypes = [factor.dtype for factor in tensor_factors(stage, schedule.pipeline.allow)]
    forms = ((unit, unit.form(dtypes)) for unit in MATRIX_UNITS.values() if dtypes)
    units = [
        u for u, form in forms if form and form.runs_on(schedule.target) and form.accumulator is stage.body[0].dtype
    ]
    return Sides(contraction.row_axis, contraction.column_axis, contraction.depth_axis, units) if units else None


def tile_order(nests: LoopForest, stage: Stage, sides: Sides, operand: Expr) -> list[Var]:
    """Return the operand's axes in the order of its tile in shared memory, which has the last two.

    The depth comes last, unless the operand has 16 bits and lies the other way. The hardware transposes only those.
    """
    lying, own = axes_as_read(nests, stage, operand), [sides.of(operand), sides.depth]
    own = own[::-1] if lying[-1] == own[0] and operand.dtype.bytes == 2 else own
    return [axis for axis in lying if axis not in own] + own


class Tile(NamedTuple):
    """What a block copies to shared memory in each step: an operand, or the packed weights that it is computed from."""

    value: Expr
    """A load, perhaps with zeros around it."""
    order: tuple[Var, ...]
    """The product's axes as they lie in the tile."""
    is_packed: bool = False
    has_wide_panels: bool = False
    """Whether it is fetched in the widest panels, even if the last of them reaches past the tile."""

    @property
    def load(self) -> Load:
        read = as_padded_load(self.value)
        assert read is not None
        return read.load

    @property
    def copy(self) -> Compacted:
        """The value over the tile's own axes, which are shorter where an element packs several weights."""
        return (coarsened if self.is_packed else Compacted.whole)(self.value, self.order)

    def length(self, position: int, terms: int) -> int:
        """Return how many elements along one of its axes hold this many of the product's.

        Where the axis repeats, as in `w[k % half]`, a tile shrinks only once it spans a period. One that may straddle
        two periods holds the whole axis.
        """
        copy = self.copy
        axis, own, at = self.order[position], copy.axes[position], copy.at[position]
        periods = [atom.divisor for atom in at.terms if isinstance(atom, Mod)]
        if not periods:
            return max(1, terms * own.extent // axis.extent)
        if any(period % terms and terms % period for period in periods):
            return own.extent
        return at.substitute({axis: axis._replace(extent=terms).index}).high + 1

    def by_tma(self, nests: LoopForest) -> Addressing | None:
        """Return how the TMA can fetch it from where it lies, if it can."""
        axes, value, _ = self.copy
        read = as_padded_load(value)
        if read is None or read.load.tensor in nests.pipeline.tables:
            return None
        shape = nests.shape(read.load.tensor)
        try:
            found = addressing(flatten(read.load.at, shape), axes, value.dtype.bytes, read.guards)
        except Obstacle:
            return None
        return found if found.run % SWIZZLE_ROWS == 0 and found.reach <= math.prod(shape) else None


def operand_tile(nests: LoopForest, stage: Stage, sides: Sides, operand: Expr) -> Tile | None:
    """Return the tile of an operand that lies in memory in its own type, with any border outside the tile's rows."""
    read, order = as_padded_load(operand), tile_order(nests, stage, sides, operand)
    if read is None or not is_stored_exactly(nests, read.load) or operand.variables != read.load.variables:
        return None
    return None if order[-1] in read.guarded_axes else Tile(operand, tuple(order))


def packed_sources(nests: LoopForest, value: Expr) -> list[Load]:
    """If a float is made cheaply of quantised arrays, return its loads of those."""
    if value.dtype not in CONVERTED_TYPES or len(walk([value])) > MOST_CONVERSION_NODES:
        return []
    points = math.prod(var.extent for var in value.variables)
    sizes = {x: math.prod(axis.extent for axis in coarsened(x, sorted(x.variables)).axes) for x in loads([value])}
    large = [load for load, size in sizes.items() if size * MOST_PACKED >= points and load.variables == value.variables]
    are_exact = all(is_stored_exactly(nests, load) for load in large)
    return large if are_exact and sum(sizes[x] * x.dtype.bytes for x in large) < points * UNQUANTISED_BYTES else []


def source_tiles(nests: LoopForest, stage: Stage, sides: Sides, operand: Expr) -> list[Tile]:
    """Return the tiles from which threads can compute a quantised operand, or none if it is not one."""
    tiles, own = [], [sides.of(operand), sides.depth]
    for load in packed_sources(nests, operand):
        axes, value, _ = coarsened(load, [axis for axis in stage.axes + stage.reduce_axes if axis in load.variables])
        by_name = {axis.name: axis for axis in load.variables}
        lying = [by_name[axis.name] for axis in axes_as_read(nests, Stage("", axes, (value,)), value)]
        order = *(axis for axis in lying if axis not in own), *(own[::-1] if lying[-1] == own[0] else own)
        tiles.append(Tile(load, order, is_packed=True))
    return tiles


def suits_tma(nests: LoopForest, stage: Stage, sides: Sides, operand: Expr) -> bool:
    """Whether the TMA can fetch tiles of `operand` from where it lies, with steps that leave it no tail to fill."""
    found = Tile(operand, tuple(tile_order(nests, stage, sides, operand))).by_tma(nests)
    return found is not None and not (needs_even_steps(found, sides) and not has_even_steps(sides, operand))


def needs_even_steps(found: Addressing, sides: Sides) -> bool:
    """Whether the TMA would read other elements, and not zeros, in a step that passes the end of the depth."""
    return sides.depth.name in {axis.name for axis in found.open_axes}


def has_even_steps(sides: Sides, operand: Expr) -> bool:
    return sides.depth.extent * operand.dtype.bytes % SWIZZLE_BYTES[1] == 0

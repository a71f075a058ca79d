"""Making a product's operands fit for the tensor cores, before any kernel is decided."""

from __future__ import annotations

import math
from typing import Final, NamedTuple

from loopwright.ir.dtypes import FLOAT32
from loopwright.ir.expr import Expr, Load, loads
from loopwright.ir.index import Var, flatten
from loopwright.ir.instructions import MATRIX_UNITS, MatrixUnit, types_fit
from loopwright.ir.nests import Nests
from loopwright.ir.planning.storage import exact_types
from loopwright.ir.planning.tensor_maps import obstacle
from loopwright.ir.products import is_matrix_product, operands, products, without_scales
from loopwright.ir.schedule import Schedule
from loopwright.ir.stage import Stage
from loopwright.ir.steps.placement import axes_by_stride
from loopwright.ir.target import VECTOR_BYTES
from loopwright.search.decisions import Choose
from loopwright.search.rules.grid import depth_axis
from loopwright.search.rules.memory import LINE_VECTORS
from loopwright.search.rules.structure import bytes_read, product_axes

LEAST_TERMS_TO_PACK: Final = 1 << 26
"""A smaller product takes less time than one more launch."""
LEAST_REUSE_TO_PACK: Final = 64


class Sides(NamedTuple):
    rows: Var
    columns: Var
    depth: Var
    units: list[MatrixUnit]

    def of(self, operand: Expr) -> Var:
        return self.rows if self.rows in operand.variables else self.columns


def tensor_sides(schedule: Schedule, stage: Stage) -> Sides | None:
    """The axes of a sum of products that some tensor core of the target can take, once its operands are ready."""
    axes, pairs = product_axes(stage), products(stage)
    dtypes = [factor.dtype for pair in pairs for factor in pair]
    if not (axes and pairs and types_fit(dtypes, schedule.pipeline.allow)) or stage.body[0].dtype is not FLOAT32:
        return None
    apart = {frozenset([axis]) for axis in axes}
    units = [unit for unit in MATRIX_UNITS.values() if unit.runs_on(schedule.target, dtypes)]
    if not units or any({factor.variables.intersection(axes) for factor in pair} != apart for pair in pairs):
        return None
    return Sides(*axes, depth_axis(stage), units) if stage.depth > 1 else None


def is_stored_exactly(nests: Nests, operand: Expr) -> bool:
    """Whether it lies in memory in its own type."""
    made = nests.by_name.get(operand.tensor) if isinstance(operand, Load) else None
    return isinstance(operand, Load) and (made is None or exact_types(nests, made)[operand.field] is operand.dtype)


def tile_order(nests: Nests, stage: Stage, sides: Sides, operand: Expr) -> list[Var]:
    """Its axes, ending with the two of a tile. Only 16-bit operands may have their terms apart in memory."""
    lead = max(loads([operand]), key=lambda load: bytes_read(nests, load), default=None)
    lying = axes_by_stride(stage, lead, nests.shape(lead.tensor)) if lead else ()
    own = [sides.of(operand), sides.depth]
    own = own[::-1] if lying[-1:] == (own[0],) and operand.dtype.bytes == 2 else own
    return [axis for axis in stage.axes + stage.reduce_axes if axis in operand.variables and axis not in own] + own


def suits_tma(nests: Nests, stage: Stage, sides: Sides, operand: Expr) -> bool:
    if not isinstance(operand, Load) or operand.tensor in nests.pipeline.tables:
        return False
    address = flatten(operand.at, nests.shape(operand.tensor))
    return obstacle(address, tile_order(nests, stage, sides, operand), operand.dtype.bytes) is None


def unscaling_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    """Offer to apply scales after the sum, where that leaves factors that the tensor cores take."""
    stage = schedule.nests[name].stage
    if not (stage.size and product_axes(stage) and [*map(is_matrix_product, products(stage))] == [True]):
        return schedule
    moving, scales = without_scales(stage.body[0], frozenset(stage.reduce_axes))
    if not (scales and len(moving) == 2 and types_fit([x.dtype for x in moving], schedule.pipeline.allow)):
        return schedule
    return schedule.unscale(name) if choose("unscale", [True, False], True) else schedule


def packing_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    """Offer a launch of its own for each operand that is computed, or that lies where the TMA cannot fetch it."""
    original = schedule.nests[name].stage
    sides = tensor_sides(schedule, original) if original.size else None
    for number, operand in enumerate(operands(original)) if sides else ():
        assert sides is not None
        nests, stage = schedule.nests, schedule.nests[name].stage
        is_exact, needs_tma = is_stored_exactly(nests, operand), sides.units[0].is_asynchronous
        if operands(stage)[number] is not operand or (is_exact and (not needs_tma or suits_tma(nests, stage, sides, operand))):
            continue
        order = tile_order(nests, stage, sides, operand)
        terms = stage.size * stage.depth
        reuse = terms // math.prod(axis.extent for axis in order)
        pays = terms >= LEAST_TERMS_TO_PACK and (reuse >= LEAST_REUSE_TO_PACK or not is_exact)
        if choose(f"pack{number}", [True, False], pays):
            vector = VECTOR_BYTES // operand.dtype.bytes
            multiple = vector * (LINE_VECTORS if order[-1].extent >= 4 * LINE_VECTORS * vector else 1)
            names = [axis.name for axis in order]
            schedule = schedule.pack(name, number, order=names, multiple=multiple, rounded=not is_exact)
            schedule = _with_sources_inlined(schedule, operands(schedule.nests[name].stage)[number])
    return schedule


def _with_sources_inlined(schedule: Schedule, packed: Expr) -> Schedule:
    """A map that only the packing reads need not be stored first."""
    assert isinstance(packed, Load)
    for source in schedule.nests[packed.tensor].stage.sources:
        nests, made = schedule.nests, schedule.nests.by_name.get(source)
        if made and not made.stage.reducer and not nests.is_output(source) and len(nests.readers(source)) == 1:
            schedule = schedule.inline(source)
    return schedule

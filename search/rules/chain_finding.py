"""Finding the products whose left factor comes from other products, element by element.

In `f(x @ w) @ v`, a tile of the last product's terms needs only a tile of `x @ w`. So the two can share a kernel, and
the array between them need never exist. `f` may also read reductions of whole rows, as a softmax does.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.expr import Expr, loads
from loopwright.ir.algebra.index import Div, Var
from loopwright.ir.hardware.instructions import MATRIX_UNITS
from loopwright.ir.hardware.target import Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.steps.chaining import chained_read
from loopwright.ir.loops.steps.reshaping import Unflatten
from loopwright.ir.pipeline.compared_products import compared_products
from loopwright.ir.pipeline.mask_conditions import is_map
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.products import as_contraction, factors, has_a_factor_for_each, product_axes, products
from loopwright.ir.pipeline.stage import Stage
from loopwright.search.rules.tiled_operands import Sides
from loopwright.support.errors import ScheduleError

FACTOR_BYTES: Final = 2
"""Only with 16-bit factors is one instruction's result laid out as the next one's left factor must be."""
LONGEST_FIRST_SUM: Final = 576
"""The most terms of a first product. The rows' operand stays whole in shared memory, beside two tiles of the other."""
MOST_COLUMNS: Final = 1024
"""The most columns of a last product. Each tile of them computes the first products again."""
MOST_FIRST_PRODUCTS: Final = 3


class Link(NamedTuple):
    """A last product, and the first products that its left factor is made from."""

    root: str
    sides: Sides
    firsts: tuple[str, ...]
    regrouping: tuple[Unflatten, ...] = ()
    """The steps that must come first, to give the products an axis of rows."""


@functools.lru_cache(maxsize=64)
def links_of(pipeline: Pipeline, target: Target) -> tuple[Link, ...]:
    """Return the pipeline's links. Two may want the same product, so those that save the most memory come first."""
    nests = LoopForest.of(pipeline)
    found = [_link(nests, nest.name, target) for nest in nests if _multiplies_pairs(nest.stage)]
    compared = compared_products(pipeline.stages) if any(found) else {}
    links = (link for link in found if link and compared.keys().isdisjoint(link.firsts))
    return tuple(sorted(links, key=lambda link: -max(nests[name].stage.size for name in link.firsts)))


def still_holds(nests: LoopForest, link: Link) -> bool:
    """Whether a link's stages are still such products, after other chains have been rewritten."""
    if not all(x in nests.by_name and _multiplies_pairs(nests[x].stage) for x in (link.root, *link.firsts)):
        return False
    return all(first_sides(nests, nests[name].stage, nests[link.root].stage, link.sides) for name in link.firsts)


def _multiplies_pairs(stage: Stage) -> bool:
    """Whether a stage is one sum of products, of two factors that have the same 16-bit type."""
    dtypes = {factor.dtype for factor in factors(stage)}
    return bool(stage.size) and len(products(stage)) == len(dtypes) == 1 and dtypes.pop().bytes == FACTOR_BYTES


def _link(nests: LoopForest, root: str, target: Target) -> Link | None:
    steps = () if as_contraction(nests[root].stage) else _regrouping(nests, nests[root].stage)
    try:
        for step in steps:
            nests = step.apply(nests)
    except ScheduleError:
        return None
    return next((link._replace(regrouping=steps) for link in _links(nests, nests[root].stage, target)), None)


def _regrouping(nests: LoopForest, root: Stage) -> tuple[Unflatten, ...]:
    """Return the steps that give the heads which share an operand, as after `np.repeat`, an axis of their own.

    With one query for each head, only that axis makes the two sums matrix products. It is cut out of every stage from
    the root back to the first products.
    """
    atoms = (atom for load in root.loads for index in load.at for atom in index.terms)
    shared = next((x for x in atoms if isinstance(x, Div) and x.operand.as_var in root.axes), None)
    if shared is None or (heads := shared.operand.as_var) is None:
        return ()
    found = {root.name: heads}
    for stage in (nest.stage for nest in reversed(list(nests))):
        if stage.name in found and (stage is root or not _multiplies_pairs(stage)):
            for load in (x for x in stage.loads if x.tensor in nests.by_name and found[stage.name].index in x.at):
                found[load.tensor] = nests[load.tensor].stage.axes[load.at.index(found[stage.name].index)]
    return tuple(Unflatten(name, axis.name, shared.divisor) for name, axis in found.items())


def _links(nests: LoopForest, root: Stage, target: Target) -> Iterator[Link]:
    """Yield a link for each side of `root` whose factor comes from products."""
    contraction, dtypes = as_contraction(root), [factor.dtype for factor in factors(root)]
    units = [unit for unit in MATRIX_UNITS.values() if target.is_cuda and unit.runs_on(target, dtypes)]
    if not (contraction and contraction.factors and units and root.depth > 1):
        return
    axes = contraction.row_axis, contraction.column_axis
    for factor, (rows, columns) in zip(contraction.factors[0], (axes, axes[::-1]), strict=True):
        sides = Sides(rows, columns, contraction.depth_axis, units)
        near = _products_behind(nests, factor)
        firsts = tuple(x.name for x in nests if x.name in near and first_sides(nests, x.stage, root, sides))
        if 0 < len(firsts) <= MOST_FIRST_PRODUCTS and columns.extent <= MOST_COLUMNS:
            yield Link(root.name, sides, firsts)


def _products_behind(nests: LoopForest, value: Expr) -> set[str]:
    """Return the products that `value` reads, directly or through maps."""
    seen, pending = set[str](), [load.tensor for load in loads([value])]
    while pending:
        if (name := pending.pop()) in nests.by_name and name not in seen:
            seen.add(name)
            pending += nests[name].stage.sources if is_map(nests[name].stage) else ()
    return {name for name in seen if _multiplies_pairs(nests[name].stage)}


def first_sides(nests: LoopForest, first: Stage, root: Stage, sides: Sides) -> Sides | None:
    """Return the axes of `first` as a product whose rows are the root's rows, and whose columns are its terms.

    The rows' operand is loaded once for a tile, so it must not change along the root's sum.
    """
    at = chained_read(nests, first, root)
    own = {index.as_var: axis for index, axis in zip(at, first.axes, strict=True)} if at else {}
    if not {sides.rows, sides.depth} <= own.keys() or sides.columns in own:
        return None
    rows, columns, depth = own[sides.rows], own[sides.depth], first.summed_axis
    is_short = 1 < depth.extent == first.depth <= LONGEST_FIRST_SUM
    is_product = is_short and has_a_factor_for_each(first, rows, columns)
    summed = {own[axis] for axis in root.reduce_axes if axis in own}
    stays = all(summed.isdisjoint(factor.variables) for factor in factors(first) if rows in factor.variables)
    return Sides(rows, columns, depth, sides.units) if is_product and stays else None


def maps_between(nests: LoopForest, firsts: Collection[str]) -> list[str]:
    """Return the maps that are made from the first products and are no smaller, each after those that it reads."""
    size, found = min(nests[name].stage.size for name in firsts), set(firsts)
    for nest in nests:
        if is_map(nest.stage) and nest.stage.size >= size and not found.isdisjoint(nest.stage.sources):
            found.add(nest.name)
    return [name for name in nests.by_name if name in found and name not in firsts]


def row_statistics(nests: LoopForest, root: Stage, sides: Sides, firsts: Sequence[str]) -> list[str]:
    """Return the reductions that fold the first products along the root's terms, and so can run in its loop."""
    if root.depth != sides.depth.extent:
        return []
    readers = {reader.name for first in firsts for reader in nests.readers(first)}
    near = (nest.stage for nest in nests if nest.name in readers and not nest.is_shaped and not nest.place)
    return [
        stage.name
        for stage in near
        if stage.reduce_axes and stage.reducer and stage.reducer.commutative and not product_axes(stage)
        if all(_folds_as(nests, stage, nests[x].stage, root, sides.depth) for x in firsts if x in stage.sources)
        if not nests.reads_from(stage.name, root.name)
    ]


def _folds_as(nests: LoopForest, stage: Stage, first: Stage, root: Stage, depth: Var) -> bool:
    """Whether `stage` takes each element of `first` once, and folds just the axis that the root sums over."""
    ours, theirs = chained_read(nests, first, stage), chained_read(nests, first, root)
    if ours is None or theirs is None or stage.points != first.size or stage.depth != depth.extent:
        return False
    return ours[theirs.index(depth.index)] == stage.summed_axis.index

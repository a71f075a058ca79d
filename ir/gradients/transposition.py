"""From the adjoint of a load at each point of a loop nest to the adjoint of the array that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from loopwright.ir.algebra.dtypes import DType
from loopwright.ir.algebra.expr import Load, convert
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.sizes import typical
from loopwright.ir.algebra.unknowns import largest
from loopwright.ir.gradients.builder import Builder
from loopwright.ir.gradients.conditions import are_equal, as_number, narrowed_ranges
from loopwright.ir.gradients.inversion import Inverse, inverted
from loopwright.ir.gradients.pieces import pieces_of
from loopwright.ir.gradients.sums import summed
from loopwright.ir.gradients.terms import Term, points
from loopwright.ir.pipeline.scatters import scatter_stage

MOST_COMPARED_TERMS: Final = 8
"""With no more terms than this for each row, each element compares its position with theirs, with no scatter."""


def transposed(builder: Builder, load: Load, term: Term, domain: Sequence[Var], label: str) -> list[Term]:
    """Return terms over the array's axes that add up, for each element, `term` at the points where `load` reads it."""
    if _is_shared_by_batches(builder, load, term):
        kept = [var for var in domain if var in load.variables]
        term = summed(builder, term, kept, [var for var in domain if var not in kept], f"{label}_each", load.dtype)
        domain = kept
    results = []
    for condition, at in pieces_of(builder.with_formulas(load)):
        piece = term.masked(condition)
        ranges = narrowed_ranges([mask.test for mask in piece.masks])
        if piece.is_zero or not all(length for _, length in ranges.values()):
            continue
        smaller = {var: Var(var.name, length, var.scope) for var, (_, length) in ranges.items()}
        places = {var: smaller[var].index + start for var, (start, _) in ranges.items()}
        at = tuple(index.substitute(places) for index in at)
        inverse = inverted(at, [smaller.get(var, var) for var in domain], builder.axes(load.tensor))
        piece = piece.at(places).at(inverse.solution).masked(inverse.is_valid)
        results.append(_folded(builder, piece, inverse, label, load.dtype).at(inverse.view).masked(inverse.is_read))
    return [result for result in results if not result.is_zero]


def _is_shared_by_batches(builder: Builder, load: Load, term: Term) -> bool:
    """Whether a load multiplies a transient value and repeats its elements, as keys do after `np.repeat` of the heads.

    Each repeat then gets a product of its own, which reads that value along whole axes and so need not store it.
    """
    repeats = any(index.operations and not index.lookups for index in load.at)
    repeats = repeats and typical(points(load.variables)) > typical(points(builder.axes(load.tensor)))
    return repeats and any(points(x.variables) in builder.transient_sizes for x in term.factors)


def _folded(builder: Builder, term: Term, inverse: Inverse, label: str, dtype: DType) -> Term:
    if inverse.scattered is None:
        return summed(builder, term, inverse.axes, inverse.free, label, dtype)
    axis, destination = inverse.scattered
    sources = [var for var in inverse.free if var in destination.variables]
    term = summed(builder, term, [*sources, *inverse.axes], [x for x in inverse.free if x not in sources], label, dtype)
    if largest(points(sources)) <= MOST_COMPARED_TERMS or axis.extent == 1:
        return summed(builder, term.masked(are_equal(axis.index, destination)), inverse.axes, sources, label, dtype)
    return term if term.is_zero else _scattered(builder, term, inverse, sources, label, dtype)


def _scattered(builder: Builder, term: Term, inverse: Inverse, over: Sequence[Var], label: str, dtype: DType) -> Term:
    assert inverse.scattered is not None
    axis, destination = inverse.scattered
    value = convert(term.value(), dtype)
    return Term.of(builder.add(scatter_stage(label, "sum", inverse.axes, axis, over, as_number(destination), value))[0])

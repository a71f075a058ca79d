"""Slices that start where the data says, but have a constant length, such as `cache[position : position + 4]`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra.expr import Const, Expr, Load, Op
from loopwright.ir.algebra.index import ZERO, Index, Lookup
from loopwright.ir.algebra.sizes import as_whole
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.recording import current
from loopwright.ir.tracing.views import alias
from loopwright.support.errors import TraceError

_DEEPEST: Final = 16
"""How many operations back the ends of a slice are compared. They differ by a few additions, if by a constant."""


def is_moving(part: Any) -> bool:
    return isinstance(part, slice) and any(isinstance(end, Traced) for end in (part.start, part.stop))


def moved(a: Traced, axis: int, part: slice) -> Traced:
    """Return the view of a slice along one axis, less its step.

    NumPy would cut short a slice that leaves the array. No shape can depend on the data, so here that is a bad index.
    """
    start, stop, extent = part.start, part.stop, a.shape[axis]
    length = _length(start, stop) if part.step is None or part.step > 0 else None
    if length is None:
        raise TraceError(
            "the length of this slice depends on the data. x[at : at + 4] can be traced, forwards; "
            "for x[:n], keep the whole array and choose with np.where(np.arange(len(x)) < n, ...)"
        )
    if length > extent:
        raise IndexError(f"a slice of length {length} does not fit into axis {axis} with size {extent}")
    first, choices = np.where(stop < 0, start.astype(np.int64) + extent, start.astype(np.int64)), extent - length + 1
    index = as_traced(np.where(first < 0, choices, first)).element
    offset = Index({Lookup(index, choices): 1}) if choices > 1 else ZERO

    def source(at: list[Index]) -> Sequence[Index]:
        return [*at[:axis], at[axis] + offset, *at[axis + 1 :]]

    view = alias(a, (*a.shape[:axis], max(length, 0), *a.shape[axis + 1 :]), source)
    return view.viewed(checks=(*a.checks, (index, choices))) if view.size else view


def _length(start: Any, stop: Any) -> int | None:
    if not all(isinstance(end, Traced) and not end.shape and end.element_type.kind == "int" for end in (start, stop)):
        return None
    difference = _terms(stop.element, 0)
    difference.subtract(_terms(start.element, 0))
    return None if any(factor for term, factor in difference.items() if term is not None) else difference[None]


def _terms(value: Expr, depth: int) -> Counter[Expr | None]:
    """Return an integer as a sum of multiples of other values. The key None stands for 1."""
    stage = current().stages.get(value.tensor) if isinstance(value, Load) else None
    if isinstance(value, Const):
        return Counter({None: as_whole(value.value)})
    if stage and not stage.axes and not stage.reducer and depth < _DEEPEST:
        return _terms(stage.body[0], depth + 1)
    if not isinstance(value, Op) or value.name not in ("add", "subtract", "multiply", "convert"):
        return Counter({value: 1})
    first, *others = (_terms(operand, depth) for operand in value.operands)
    if value.name == "multiply":
        factor, terms = sorted([first, *others], key=lambda each: set(each) != {None})
        return Counter({term: factor[None] * n for term, n in terms.items()} if set(factor) == {None} else {value: 1})
    for other in others:
        (first.update if value.name == "add" else first.subtract)(other)
    return first

"""Bad indices in a gather: those that are known while tracing are refused, and the kernel checks the others."""

from __future__ import annotations

import math
from typing import Final

import numpy as np

from loopwright.ir.algebra.dtypes import BOOL, INT64, extremes
from loopwright.ir.algebra.expr import Expr, Op, constant, convert
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.ops import IN_BOUNDS
from loopwright.ir.pipeline.reference import Evaluator
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.tracing.array import Traced
from loopwright.ir.tracing.elementwise import as_index
from loopwright.ir.tracing.recording import axes_of, current
from loopwright.ir.tracing.rounding import with_numpys_rounding

MOST_POINTS_EVALUATED: Final = 1 << 22
"""Indices that take more work than this to find are checked by the kernel, even if no input decides them."""


def needs_checking(indices: Traced, axis: int, extent: int) -> bool:
    """Whether only the kernel can tell that all `indices` lie in an axis. A bad one that is known now is an error."""
    span = _known_span(indices, extent)
    for index in span or ():
        if not -extent <= index < extent:
            raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
    return span is None


def checked(element: Expr, index: Expr, extent: int) -> Expr:
    """`element`, or where `index` is out of bounds a value that cannot pass for data: NaN, or the lowest integer."""
    index = convert(index, INT64) if extent > extremes(index.dtype)[1] else index
    stand_in = constant(math.nan if element.dtype.is_float else extremes(element.dtype)[0], element.dtype)
    return Op(element.dtype, "where", (Op(BOOL, IN_BOUNDS, (index, constant(extent, index.dtype))), element, stand_in))


def _known_span(indices: Traced, extent: int) -> tuple[int, int] | None:
    """Bounds on the indices, if no input decides them. They are tight if they lie outside the axis."""
    if (index := as_index(indices.element)) is not None:
        is_tight = all(isinstance(atom, Var) for atom in index.terms)
        if is_tight or (-extent <= index.low and index.high < extent):
            return index.span
    recording, own = current(), Stage("", axes_of(indices.shape), (indices.element,))
    stages, pending = [own], set(own.sources)
    for stage in reversed(recording.stages.values()):
        if not pending.isdisjoint(recording.inputs):
            return None
        if stage.name in pending:
            stages.append(stage)
            pending.update(stage.sources)
    if not pending.isdisjoint(recording.inputs) or sum(stage.points for stage in stages) > MOST_POINTS_EVALUATED:
        return None
    rounded = with_numpys_rounding(stages[::-1], (), ())
    values = Evaluator(np).last_stage(rounded, {name: recording.tables[name] for name in pending & {*recording.tables}})
    return int(values.min()), int(values.max())

"""The expressions by which a kernel checks an index that comes from data."""

from __future__ import annotations

import math

from loopwright.ir.algebra.dtypes import BOOL, INT64, extremes
from loopwright.ir.algebra.expr import Expr, Op, constant, convert
from loopwright.ir.algebra.ops import IN_BOUNDS
from loopwright.ir.algebra.unknowns import largest


def in_bounds(index: Expr, extent: int) -> Expr:
    """Return the test that `index` can index an axis. A kernel reports it if that fails."""
    index = convert(index, INT64) if largest(extent) > extremes(index.dtype)[1] else index
    return Op(BOOL, IN_BOUNDS, (index, constant(extent, index.dtype)))


def checked(element: Expr, index: Expr, extent: int) -> Expr:
    """`element`, or where `index` is out of bounds a value that cannot pass for data: NaN, or the lowest integer."""
    stand_in = constant(math.nan if element.dtype.is_float else extremes(element.dtype)[0], element.dtype)
    return Op(element.dtype, "where", (in_bounds(index, extent), element, stand_in))

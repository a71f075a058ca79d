"""Tracing `searchsorted` and its kin. A binary search of a known length unrolls into a chain of gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.ir.algebra.dtypes import FLOAT64, INT64
from loopwright.ir.algebra.requirements import Requirement
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.elementwise import astype, common_type, full_like, promoted, where
from loopwright.ir.tracing.gathers import position_type
from loopwright.ir.tracing.handlers import handles
from loopwright.ir.tracing.joins import concatenate
from loopwright.ir.tracing.requirements import is_input_read_forwards, required
from loopwright.ir.tracing.subscripts import getitem
from loopwright.ir.tracing.views import reshape
from loopwright.support.errors import TraceError


def entry(table: Traced, positions: Any) -> Any:
    """Return the elements at `positions`, which are known to exist."""
    return getitem(table, positions, are_in_bounds=True)


def sorts_before(a: Any, b: Any) -> Any:
    """Return `a < b` in the order of `np.sort`, where NaN comes last."""
    return ~((a >= b) | np.isnan(a)) if common_type([a, b]).is_float else a < b


def leading_count(table: Traced, holds: Callable[[Any], Any]) -> Any:
    """Return for how many entries of a table a test `holds`, given that those come first. The table is not empty."""
    (length,) = table.shape
    dtype = position_type(length)
    count: Any = dtype.numpy.type(0)
    while length > 1:
        half = length // 2
        count = where(holds(entry(table, count + (half - 1))), count + half, count)
        length -= half
    return count + astype(holds(entry(table, count)), dtype)


def _vector(value: Any, what: str) -> Traced:
    array = as_traced(value)
    if array.ndim != 1:
        raise ValueError(f"{what} must have one dimension, not the shape {array.shape}")
    return array


@handles(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Traced:
    table, values = _vector(a, "the sorted array"), as_traced(v)
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if not table.size:
        return full_like(values, 0, INT64)
    dtype = common_type([table, values])
    table, values = table if sorter is None else table[sorter], promoted(values, dtype)
    if side == "left":
        return astype(leading_count(table, lambda x: sorts_before(promoted(x, dtype), values)), INT64)
    return astype(leading_count(table, lambda x: ~sorts_before(values, promoted(x, dtype))), INT64)


@handles(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = _vector(bins, "bins"), "left" if right else "right"
    if not isinstance(bins, Traced):
        np.digitize(0, bins)  # NumPy checks that they are in order
    if edges.size < 2:
        return searchsorted(edges, x, side)
    if not isinstance(bins, Traced) and bins[0] <= bins[-1]:
        return searchsorted(edges, x, side)
    is_falling = edges[0] > edges[-1]
    place: Any = searchsorted(where(is_falling, edges[::-1], edges), x, side)
    bin_of_each = where(is_falling, edges.size - place, place)
    if not is_input_read_forwards(edges):
        return bin_of_each
    goes_both_ways = np.any(edges[:-1] < edges[1:]) & np.any(edges[:-1] > edges[1:])
    return required(bin_of_each, ~goes_both_ways, Requirement.ORDERED_EDGES)


@handles(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    at: Any = astype(x, FLOAT64)
    if period is not None:
        at, (xp, fp), left, right = at % abs(period), _one_period(xp, fp, period), None, None
    knots, values = astype(_vector(xp, "xp"), FLOAT64), astype(_vector(fp, "fp"), FLOAT64)
    if knots.size != values.size or not knots.size:
        raise ValueError(f"xp and fp must have one length, above 0, not {knots.size} and {values.size}")
    result = values[-1]
    if knots.size > 1:
        segment = np.maximum(leading_count(knots[:-1], lambda knot: knot <= at) - 1, 0)
        x0, x1, y0, y1 = (entry(table, segment + step) for table in (knots, values) for step in (0, 1))
        between = where((at == x0) | ((y0 == y1) & ~np.isnan(at)), y0, (y1 - y0) / (x1 - x0) * (at - x0) + y0)
        result = where(at == knots[-1], values[-1], between)
    result = where(at > knots[-1], values[-1] if right is None else right, result)
    return where(at < knots[0], values[0] if left is None else left, result)


def _one_period(xp: Any, fp: Any, period: float) -> tuple[Any, Any]:
    """Return the knots in order within one period, with one more on each side, and their values."""
    if not period:
        raise ValueError("the period cannot be zero")
    if isinstance(xp, Traced):
        raise TraceError("np.interp with a period needs constant knots; wrap x with %, and sort the knots beforehand")
    knots = np.asarray(xp, np.float64) % abs(period)
    order = np.argsort(knots)
    knots, values = knots[order], as_traced(fp)[order]
    around = np.concatenate([knots[-1:] - abs(period), knots, knots[:1] + abs(period)])
    return around, concatenate([values[-1:], values, values[:1]])


@handles(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> Any:
    x: Any = as_traced(element)
    if isinstance(test_elements, Traced) or not np.size(test_elements):
        found = np.any(x[..., None] == reshape(test_elements, -1), -1)
    else:
        table = as_traced(np.unique(test_elements))
        found = entry(table, np.minimum(leading_count(table, lambda member: member < x), table.size - 1)) == x
    return ~found if invert else found

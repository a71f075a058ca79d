"""Tracing `bincount` and the histograms. Each finds the bin of every value, and is then one scatter."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from loopwright.ir.algebra.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8, UINT64, DType, as_dtype, extremes
from loopwright.ir.algebra.requirements import Requirement
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.bounds_checks import checked
from loopwright.ir.tracing.elementwise import astype, common_type, full_like, mapped, promoted, where
from loopwright.ir.tracing.gathers import needs_checking
from loopwright.ir.tracing.handlers import handles
from loopwright.ir.tracing.ranges import linspace
from loopwright.ir.tracing.requirements import is_input_read_forwards, required
from loopwright.ir.tracing.scatters import scattered
from loopwright.ir.tracing.searching import entry, leading_count
from loopwright.ir.tracing.views import reshape
from loopwright.support import limits
from loopwright.support.errors import TraceError

_NO_BIN: Final = -1
"""A scatter drops the terms with this destination."""
_MOST_BINS: Final = 1 << 30
"""A bin's number is an int32, with room to step past the last."""


@handles(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Traced:
    values, length = as_traced(x), operator.index(minlength)
    if values.ndim != 1 or values.element.dtype.is_float:
        raise ValueError(f"it counts a vector of integers, not {values.element.dtype}{list(values.shape)}")
    if length <= 0:
        raise TraceError(
            "the length of np.bincount depends on the data; give minlength=, one more than the largest possible value"
        )
    weights = weights if values.size else None  # NumPy's empty sums are integers, whatever the weights
    bins = _checked_bins(astype(values, UINT8) if values.element.dtype is BOOL else values, length)
    return _totals("bincount", bins, None if weights is None else astype(weights, FLOAT64), length)


def _checked_bins(values: Any, length: int) -> Traced:
    """Return the values, with a check that each is a bin, unless its type cannot hold any other."""
    dtype = values.element.dtype
    lowest, highest = extremes(dtype)
    if (lowest == 0 and highest < length) or not values.size:
        return as_traced(values)
    index_type = INT32 if highest <= extremes(INT32)[1] and length < _MOST_BINS else INT64
    bins = tested = astype(values, index_type)
    if lowest < 0 or dtype is UINT64:  # a negative index would wrap, so it is moved to where none can
        tested = where(bins < 0, np.minimum(bins, -length - 1), bins)
    if not needs_checking(tested, 0, length):
        return bins
    return mapped("bincount", [bins, tested], [index_type] * 2, lambda b, t: checked(b, t, length))


def _totals(label: str, bins: Traced, weights: Traced | None, count: int) -> Traced:
    """Return the number of values in each of `count` bins, or the sum of their weights."""
    if weights is not None and weights.shape != bins.shape:
        raise ValueError(f"the weights have the shape {weights.shape}, and the values {bins.shape}")
    return scattered(label, "sum", bins, full_like(bins, 1, INT64) if weights is None else weights, count)


class _Bins(NamedTuple):
    """The bins along one axis. Each holds its lower edge, and the last its upper edge too."""

    edges: Traced
    known_edges: np.ndarray[Any, Any] | None
    """The edges, if no input decides them."""
    is_even: bool
    tests: tuple[tuple[Any, Requirement], ...] = ()
    """What NumPy requires of edges that an input decides."""

    def checked(self, result: Traced) -> Traced:
        for holds, requirement in self.tests:
            result = required(result, holds, requirement)
        return result

    @property
    def returned_edges(self) -> Traced:
        """Edges that were given come back as the same array."""
        return self.checked(self.edges) if self.is_even else self.edges

    @property
    def size(self) -> int:
        return self.edges.size - 1

    def holding(self, values: Any) -> Any:
        """Return the bin of each value, or `_NO_BIN`."""
        dtype, known = values.element.dtype, self.known_edges
        if known is not None and dtype.kind == "int":
            if (by_division := _divided_evenly(values, known)) is not None:
                return by_division
            if dtype.bytes == 1:
                return _looked_up(values, known)
        x, edges = promoted(values, common_type([values, self.edges])), self.edges
        bins = self._near_a_guess(x) if self.is_even else leading_count(edges[:-1], lambda edge: edge <= x) - 1
        return where(x <= edges[-1], bins, _NO_BIN)

    def _near_a_guess(self, x: Any) -> Any:
        """Divide by the bins' width. Rounding can make that miss by one, which the edges put right, as in NumPy."""
        held, last = x.element.dtype.held, self.size - 1
        ends: Any = self.edges if self.known_edges is None else self.known_edges
        low, high = (promoted(end, held) if isinstance(end, Traced) else float(end) for end in (ends[0], ends[-1]))
        place = (promoted(x, held) - low) * (self.size / (high - low))
        guess: Any = np.minimum(astype(np.fmin(np.fmax(place, 0), last), INT32), last)
        is_above = (x >= entry(self.edges, guess + 1)) & (guess < last)
        return guess - astype(x < entry(self.edges, guess), INT32) + astype(is_above, INT32)


def _divided_evenly(values: Any, edges: np.ndarray[Any, Any]) -> Any:
    """Return the bins of integers by integer arithmetic, or None unless all have one whole width."""
    widths = np.unique(np.diff(edges.astype(np.float64)))
    if len(widths) > 1 or not widths[0] or widths[0] % 1 or not np.abs(edges[[0, -1]]).max() < _MOST_BINS:
        return None
    (lowest, highest), count = extremes(values.element.dtype), len(edges) - 1
    first, last = math.ceil(edges[0]), math.floor(edges[-1])
    bins: Any = astype(values, INT32)
    bins = bins - first if first else bins
    bins = bins // int(widths[0]) if widths[0] > 1 else bins
    if edges[-1] <= highest:
        bins = where(values <= last, np.minimum(bins, count - 1), _NO_BIN)
    return where(values >= first, bins, _NO_BIN) if first > lowest else bins


def _looked_up(values: Traced, edges: np.ndarray[Any, Any]) -> Any:
    """Return the bins of bytes from a table of all their values."""
    every = np.arange(256, dtype=np.uint8).view(values.dtype)
    bins = np.where(every <= edges[-1], np.searchsorted(edges[:-1], every, "right") - 1, _NO_BIN)
    return entry(as_traced(bins.astype(np.int32)), astype(astype(values, UINT8), INT32))


def _bins(values: Any, bins: Any, limits_given: Any, dtype: DType | None) -> _Bins:
    """Read the `bins` and the `range` of one axis. Even edges have `dtype`, or else that of `np.linspace`."""
    if isinstance(bins, str):
        raise TraceError(f"with bins={bins!r} the number of bins depends on the data; give a number")
    if np.ndim(bins):
        known = None if isinstance(bins, Traced) else np.histogram_bin_edges([], bins)
        if np.ndim(bins) > 1 or np.size(bins) < 2:
            raise ValueError("the edges of the bins must be a vector of two or more")
        edges: Any = as_traced(bins)
        if not is_input_read_forwards(edges):
            return _Bins(edges, known, is_even=False)
        return _Bins(edges, known, is_even=False, tests=((~np.any(edges[:-1] > edges[1:]), Requirement.ORDERED_EDGES),))
    count = operator.index(bins)
    if not 0 < count < _MOST_BINS:
        raise ValueError(f"the number of bins must be from 1 to {_MOST_BINS - 1:,}, not {count}")
    first, last = _range(values) if limits_given is None else limits_given
    if isinstance(first, Traced) or isinstance(last, Traced):
        margin = np.equal(first, last)
        edges = linspace(where(margin, first - 0.5, first), where(margin, last + 0.5, last), count + 1, dtype=dtype)
        is_finite = np.isfinite(first) & np.isfinite(last) & np.less_equal(first, last)
        return _Bins(edges, None, is_even=True, tests=((is_finite, Requirement.FINITE_RANGE),))
    known = np.histogram_bin_edges(np.empty(0, (dtype or FLOAT64).numpy), count, (first, last))
    if known.nbytes <= limits.TABLE_BYTES.most:
        return _Bins(as_traced(known), known, is_even=True)
    first, last = (first - 0.5, last + 0.5) if first == last else (first, last)
    return _Bins(linspace(first, last, count + 1, dtype=as_dtype(known.dtype)), known, is_even=True)


def _range(values: Traced) -> tuple[Any, Any]:
    return (values.min(), values.max()) if values.size else (0, 1)


def _flat_with_bins(a: Any, bins: Any, limits_given: Any) -> tuple[Traced, _Bins]:
    values = reshape(a, -1)
    values = astype(values, UINT8) if values.element.dtype is BOOL else values
    dtype = common_type([values, *(() if limits_given is None else limits_given)])
    axis = _bins(values, bins, limits_given, dtype if dtype.is_float else FLOAT64)
    if axis.is_even and axis.known_edges is None:  # `np.histogramdd` does not ask for this
        ((has_a_range, _),) = axis.tests
        have_widths = ~has_a_range | np.all(axis.edges[:-1] < axis.edges[1:])  # a fault is reported under one cause
        axis = axis._replace(tests=(*axis.tests, (have_widths, Requirement.DISTINCT_EDGES)))
    return values, axis


@handles(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Traced:
    return _flat_with_bins(a, bins, range)[1].returned_edges


@handles(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Any, Traced]:
    if weights is not None and np.shape(weights) != np.shape(a):
        raise ValueError(f"the weights have the shape {np.shape(weights)}, and the values {np.shape(a)}")
    values, axis = _flat_with_bins(a, bins, range)
    totals: Any = _totals(
        "histogram", axis.holding(values), None if weights is None else reshape(weights, -1), axis.size
    )
    result = totals / astype(np.diff(axis.edges), FLOAT64) / totals.sum() if density else totals
    return axis.checked(result), axis.returned_edges


@handles(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Any, list[Traced]]:
    columns = _columns(sample)
    each_bins = bins if isinstance(bins, Sequence) or np.ndim(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    if not len(columns) == len(each_bins) == len(ranges):
        raise ValueError(f"bins and range must have an entry for each of the {len(columns)} coordinates")
    axes = [_bins(*parts, None) for parts in zip(columns, each_bins, ranges, strict=True)]
    shape = [axis.size for axis in axes]
    cells = axes[0].holding(columns[0])
    cells = cells if math.prod(shape) < _MOST_BINS else astype(cells, INT64)
    for axis, column in zip(axes[1:], columns[1:], strict=True):
        own = axis.holding(column)
        cells = where((cells < 0) | (own < 0), _NO_BIN, cells * axis.size + own)
    totals = _totals("histogram", cells, None if weights is None else astype(weights, FLOAT64), math.prod(shape))
    result: Any = reshape(astype(totals, FLOAT64), shape)
    if density:
        result = result / totals.sum()
        for number, axis in enumerate(axes):
            result = result / reshape(np.diff(axis.edges), [-1] + [1] * (len(axes) - 1 - number))
    for axis in axes:
        result = axis.checked(result)
    return result, [axis.returned_edges for axis in axes]


def _columns(sample: Any) -> list[Traced]:
    """Return each coordinate of all the points, in one type."""
    if not isinstance(sample, Sequence):
        points = as_traced(sample)
        sample = [points] if points.ndim == 1 else points.T
    columns = [as_traced(column) for column in sample]
    if len({column.shape for column in columns}) != 1 or columns[0].ndim != 1:
        raise ValueError(f"the coordinates must be vectors of one length, not {[column.shape for column in columns]}")
    dtype = common_type([np.uint8(0), *columns] if common_type(columns) is BOOL else columns)
    return [promoted(column, dtype) for column in columns]


@handles(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Any, ...]:
    is_shared = (isinstance(bins, Sequence) or np.ndim(bins)) and len(bins) > 2
    totals, edges = histogramdd([x, y], [bins, bins] if is_shared else bins, range, density, weights)
    return totals, *edges

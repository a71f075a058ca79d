"""What an output is held to: a range for each element, and where those are too wide, a bound in norm."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

import numpy as np

from loopwright.ir.algebra.dtypes import DType, round_to
from loopwright.ir.pipeline.reference import Value

_NAN_FORBIDDEN, _NAN_REQUIRED, _NAN_ALLOWED = 1, 0, 2
"""Each is the value of `isnan` that would be wrong."""
_UNBOUNDED_INTEGER: Final = 2**40
"""An integer with a radius this large may be anything."""
LARGEST_RATIO: Final = 2.0
"""In the norm, an element counts as at most so many times its tolerance. A rare comparison that goes the other way
then cannot fail a right kernel, while a quarter of the elements being far off fails any."""


class Bounds(NamedTuple):
    """The range of each element of a flat output."""

    low: Any
    high: Any
    nan: Any

    @staticmethod
    def around(xp: Any, value: Value, dtype: DType) -> Bounds:
        """The values of type `dtype` that lie within the radius, or that something within it rounds to."""
        data, radius = value
        radius = xp.zeros(()) if radius is None else radius
        if not dtype.is_float:
            exact, slack = data.astype(np.int64), xp.minimum(radius, float(_UNBOUNDED_INTEGER)).astype(np.int64)
            low = xp.where(slack < _UNBOUNDED_INTEGER, exact - slack, -(2**63))
            return Bounds(low, xp.where(slack < _UNBOUNDED_INTEGER, exact + slack, 2**63 - 1), _NAN_ALLOWED)
        free = ~(radius < np.inf)
        low, high = (round_to(xp, data + side, dtype) for side in (-radius, radius))
        nan = xp.where(low != low, xp.where(high != high, _NAN_REQUIRED, _NAN_ALLOWED), _NAN_FORBIDDEN)
        nan = xp.where(free | (low == low) & (high != high), _NAN_ALLOWED, nan).astype(np.int8)
        return Bounds(xp.where(free, -np.inf, low), xp.where(free, np.inf, high), nan)

    def within(self, xp: Any, other: Bounds) -> Bounds:
        """The ranges that satisfy both."""
        nan = xp.where(other.nan == _NAN_ALLOWED, self.nan, other.nan)
        return Bounds(xp.fmax(self.low, other.low), xp.fmin(self.high, other.high), nan)

    def exclude(self, values: Any) -> Any:
        """Which of the values lie outside their ranges."""
        return (values < self.low) | (values > self.high) | ((values != values) == self.nan)


class NormBound(NamedTuple):
    """A bound on the root mean square of an output's errors, each divided by its own element's tolerance."""

    reference: Any
    tolerance: Any
    """Infinite where an element is left out."""

    @staticmethod
    def around(xp: Any, value: Value, dtype: DType) -> NormBound:
        """The tolerance is the radius, and the rounding to `dtype`."""
        reference = value.data.astype(np.float64)
        if not dtype.is_float:
            return NormBound(reference, value.radius + 0.5)
        info = dtype.limits
        rounding = xp.maximum(xp.abs(reference) * 2.0 ** -(info.nmant + 1), float(info.smallest_subnormal))
        fits = xp.abs(reference) + value.radius < float(info.max)
        return NormBound(xp.where(fits, reference, 0), xp.where(fits, value.radius + rounding, np.inf))

    def error(self, xp: Any, values: Any) -> float:
        """The norm, which is under 1 for a right kernel. Zeros that are right do not dilute it."""
        is_held = self.tolerance < np.inf
        ratios = xp.where(is_held, xp.fmin(xp.abs(values - self.reference) / self.tolerance, LARGEST_RATIO), 0)
        count = total((is_held & ((self.reference != 0) | (values != 0))).astype(np.float64))
        return float(np.sqrt(total(ratios * ratios) / max(count, 1)))


_ROW: Final = 4096


def _in_rows(array: Any) -> tuple[Any, Any]:
    """Whole rows and the rest. CuPy gives a reduction to one value a single block, so rows are reduced first."""
    whole = array.size // _ROW * _ROW
    return array[:whole].reshape(-1, _ROW), array[whole:]


def any_of(mask: Any) -> bool:
    rows, rest = _in_rows(mask)
    return bool(rows.any(axis=1).any() or rest.any())


def total(array: Any) -> float:
    rows, rest = _in_rows(array)
    return float(rows.sum(axis=1).sum() + rest.sum())


def largest(array: Any) -> float:
    """The maximum of an array with no negative element, or 0 if it is empty."""
    return max((float(part.max(axis=-1).max()) for part in _in_rows(array) if part.size), default=0.0)

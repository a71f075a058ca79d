"""Tracing scans: `cumsum`, `cumprod` and `ufunc.accumulate`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from loopwright.ir.algebra import reducers
from loopwright.ir.algebra.dtypes import BOOL, FLOAT16, FLOAT64, INT64
from loopwright.ir.algebra.expr import apply, convert
from loopwright.ir.algebra.reducers import Monoid
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.tracing.array import Traced, as_traced, handles
from loopwright.ir.tracing.elementwise import astype
from loopwright.ir.tracing.recording import axes_of, current
from loopwright.ir.tracing.reductions import (
    KIND_OF_UFUNC,
    LOGICAL_KINDS,
    accumulating,
    lifted,
    require_bool_result,
    ufunc_reducer,
)
from loopwright.ir.tracing.views import reshape
from loopwright.support.errors import TraceError


def scan(label: str, reducer: Monoid, terms: Sequence[Traced], axis: int) -> list[Traced]:
    """Record the running fold of `terms`, one array for each field of the state."""
    if current().scalar_mode:
        raise TraceError("a reducer's functions work on scalars, and cannot scan")
    shape = np.broadcast_shapes(*(term.shape for term in terms))
    axes = axes_of(shape)
    along, at = axes[normalize_axis_index(axis, len(shape))], [each.index for each in axes]
    body = tuple(convert(t.broadcast_at(at), field.dtype) for t, field in zip(terms, reducer.identity, strict=True))
    stage = Stage(label, axes, body, (), reducer, along)
    if along.extent == 1 or not math.prod(shape):
        stage = Stage(label, axes, apply(reducer.finish, body))
    return [Traced(shape, load) for load in current().add(stage)]


@handles("accumulate")
def accumulate(ufunc: np.ufunc, a: Any, axis: int = 0, dtype: Any = None) -> Traced:
    name, a = ufunc.__name__, as_traced(a)
    kind = LOGICAL_KINDS.get(name) or KIND_OF_UFUNC.get(name)
    if kind is None:
        a, result = accumulating(a, dtype, FLOAT16 if a.element.dtype is BOOL else FLOAT64)
        return scan(f"cum{name}", ufunc_reducer(ufunc, result), [a], axis)[0]
    if name in LOGICAL_KINDS:
        require_bool_result(name, dtype)
        a = astype(a, BOOL)
    a, result = accumulating(a, dtype, INT64 if kind in ("sum", "prod") else a.element.dtype)
    if result.is_float and kind in ("and", "or", "xor"):
        raise TraceError(f"a bitwise scan is not defined for {result}")
    reducer = reducers.simple(kind, result)
    return scan(f"cum{kind}", reducer, lifted(reducer, a), axis)[0]


def _cumulative(ufunc: np.ufunc, *, flattens: bool) -> Any:
    def handler(a: Any, axis: int | None = None, dtype: Any = None) -> Traced:
        if axis is None and np.ndim(a) > 1 and not flattens:
            raise ValueError("an array of more than one dimension needs an axis")
        return accumulate(ufunc, reshape(a, -1) if axis is None or not np.ndim(a) else a, axis or 0, dtype)

    return handler


handles(np.cumsum)(_cumulative(np.add, flattens=True))
handles(np.cumprod)(_cumulative(np.multiply, flattens=True))
handles(np.cumulative_sum)(_cumulative(np.add, flattens=False))
handles(np.cumulative_prod)(_cumulative(np.multiply, flattens=False))

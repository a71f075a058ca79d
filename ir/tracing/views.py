"""Tracing transposes, reshapes, slices and gathers. They become index arithmetic, not copies."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from loopwright.ir.algebra.dtypes import BOOL, FLOAT64, INT64, as_dtype
from loopwright.ir.algebra.expr import Expr, index_operations, index_value
from loopwright.ir.algebra.index import ZERO, Index, Lookup, flatten, unflatten
from loopwright.ir.pipeline.stage import MOST_FOLDED_OPERATIONS, Stage
from loopwright.ir.tracing.array import Traced, as_traced, handles
from loopwright.ir.tracing.elementwise import as_index, astype, clip, where
from loopwright.ir.tracing.gathers import checked, needs_checking
from loopwright.ir.tracing.recording import axes_of, current
from loopwright.support import limits
from loopwright.support.errors import TraceError


def view(shape: Sequence[int], element: Callable[[list[Index]], Expr]) -> Traced:
    """An array that is index arithmetic on others. It needs no stage, until that arithmetic grows long."""
    limits.RANK.check("the array", len(shape))
    array = Traced(shape, element([axis.index for axis in axes_of(shape)]))
    if index_operations([array.element]) <= MOST_FOLDED_OPERATIONS:
        return array
    return Traced(shape, current().add(Stage("view", axes_of(shape), (array.element,)))[0])


def _hollow(a: Traced) -> np.ndarray[Any, Any]:
    """An array of the same shape that takes no memory, on which NumPy works out shapes and checks arguments."""
    return np.broadcast_to(np.False_, a.shape)


def grid(shape: Sequence[int], dimension: int) -> Traced:
    """The positions along one dimension, with length 1 in the others."""
    own = [extent if d == dimension else 1 for d, extent in enumerate(shape)]
    return view(own, lambda at: index_value(at[dimension]))


@handles(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if not step:
        raise TraceError("arange: the step cannot be zero")
    positions = grid([max(0, math.ceil((stop - start) / step))], 0)
    if all(isinstance(number, int | np.integer) for number in (start, stop, step)):
        values = positions * step + start
        return values if dtype is None else astype(values, dtype)
    # NumPy finds the first two values in the result's type, and goes on by their difference.
    first, second = np.array([start, start + step], as_dtype(dtype or FLOAT64).numpy)
    return astype(positions, first.dtype) * (second - first) + first


@handles(np.transpose)
def transpose(a: Any, axes: Sequence[int] | None = None) -> Traced:
    a = as_traced(a)
    shape = _hollow(a).transpose(axes).shape
    order = normalize_axis_tuple(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    return view(shape, lambda at: a.at([at[order.index(d)] for d in range(a.ndim)]))


@handles(np.swapaxes)
def swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    return transpose(a, [{first: second, second: first}.get(d, d) for d in range(a.ndim)])


@handles(np.moveaxis)
def moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    numbered = np.broadcast_to(np.False_, range(a.ndim))
    return transpose(a, np.moveaxis(numbered, source, destination).shape)


@handles(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Traced:
    a = as_traced(a)
    if order != "C":
        raise TraceError(f"reshape with order={order!r} cannot be traced; transpose instead")
    new = _hollow(a).reshape(shape).shape
    if not a.size:
        return Traced(new, a.element)
    return view(new, lambda at: a.at(unflatten(flatten(at, new), a.shape)))


@handles(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Traced:
    array = as_traced(array)
    return view(np.broadcast_to(_hollow(array), shape).shape, array.broadcast_at)


@handles(np.flip)
def flip(m: Traced, axis: Any = None) -> Any:
    flipped = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if d in flipped else 1) for d in range(m.ndim))]


@handles(np.diagonal)
def diagonal(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    shape = _hollow(a).diagonal(offset, axis1, axis2).shape
    last = moveaxis(a, (axis1, axis2), (-2, -1))
    return view(shape, lambda at: last.at([*at[:-1], at[-1] + max(-offset, 0), at[-1] + max(offset, 0)]))


@handles(sliding_window_view)
def sliding_windows(x: Traced, window_shape: Any, axis: Any = None) -> Traced:
    shape = sliding_window_view(_hollow(x), window_shape, axis).shape
    slid = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)

    def element(at: list[Index]) -> Expr:
        source = at[: x.ndim]
        for dimension, offset in zip(slid, at[x.ndim :], strict=True):
            source[dimension] += offset
        return x.at(source)

    return view(shape, element)


def _triangle(m: Any, k: int, keep: Any) -> Traced:
    m = as_traced(m)
    shape = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return where(keep(grid(shape, 1) - grid(shape, 0), operator.index(k)), m, False)


@handles("__getitem__")
def getitem(a: Traced, key: Any, *, are_in_bounds: bool = False) -> Traced:
    parts = [_key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    given = sum(part is not None and part is not Ellipsis for part in parts)
    if given > a.ndim or sum(part is Ellipsis for part in parts) > 1:
        raise IndexError(f"too many indices for an array of shape {a.shape}")
    parts += [] if any(part is Ellipsis for part in parts) else [Ellipsis]
    arrays = [part for part in parts if isinstance(part, Traced)]
    gathered = np.broadcast_shapes(*(array.shape for array in arrays))
    # As in NumPy: the gathered dimensions stand where the arrays did if those are adjacent, and else first.
    fancy = [n for n, part in enumerate(parts) if arrays and isinstance(part, Traced | int)]
    gather_part = fancy[0] if fancy and fancy[-1] - fancy[0] == len(fancy) - 1 else 0

    shape: list[int] = []
    sources: list[tuple[int, range] | Traced | int] = []
    gather_at = 0
    for number, part in enumerate(parts):
        if number == gather_part:
            gather_at, shape = len(shape), [*shape, *gathered]
        for piece in [slice(None)] * (a.ndim - given) if part is Ellipsis else [part]:
            if piece is None:
                shape.append(1)
                continue
            extent = a.shape[len(sources)]
            if isinstance(piece, slice):
                sources.append((len(shape), range(extent)[piece]))
                shape.append(len(range(extent)[piece]))
            elif isinstance(piece, int) and not -extent <= piece < extent:
                raise IndexError(f"index {piece} is out of bounds for axis {len(sources)} with size {extent}")
            else:
                sources.append(piece % extent if isinstance(piece, int) else piece)
    if not math.prod(shape):
        return Traced(shape, a.element)
    if not a.size:
        raise IndexError("cannot gather from an axis of length 0")

    unknown = [
        (source, extent)
        for axis, (source, extent) in enumerate(zip(sources, a.shape, strict=True))
        if isinstance(source, Traced) and not are_in_bounds and needs_checking(source, axis, extent)
    ]

    def index_at(source: Traced, at: list[Index]) -> Expr:
        return source.broadcast_at(at[gather_at : gather_at + len(gathered)])

    def position(source: tuple[int, range] | Traced | int, extent: int, at: list[Index]) -> Index:
        if isinstance(source, int):
            return ZERO + source
        if isinstance(source, tuple):
            return at[source[0]] * source[1].step + source[1].start
        value = index_at(source, at)
        index = as_index(value)
        if index is not None and index.low >= 0 and index.high < extent:
            return index
        return Index({Lookup(value, extent): 1}) if extent > 1 else ZERO

    def element(at: list[Index]) -> Expr:
        value = a.at([position(source, extent, at) for source, extent in zip(sources, a.shape, strict=True)])
        for source, extent in unknown:
            value = checked(value, index_at(source, at), extent)
        return value

    return view(shape, element)


def _key_part(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return operator.index(part)
    array = as_traced(part)
    if array.element.dtype.kind == "bool":
        raise TraceError("indexing by a mask gives a shape that depends on the data; use np.where")
    if array.element.dtype.is_float:
        raise IndexError("arrays used as indices must be of an integer type")
    return array


@handles(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Traced:
    arr, indices = reshape(arr, -1) if axis is None else as_traced(arr), as_traced(indices)
    if arr.ndim != indices.ndim:
        raise ValueError(f"the array has shape {arr.shape} and the indices {indices.shape}: the ranks must agree")
    along = normalize_axis_index(axis or 0, arr.ndim)
    return getitem(arr, tuple(indices if d == along else grid(arr.shape, d) for d in range(arr.ndim)))


@handles(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Traced:
    a = reshape(a, -1) if axis is None else as_traced(a)
    along = normalize_axis_index(axis or 0, a.ndim)
    if mode not in ("raise", "clip", "wrap"):
        raise ValueError(f"mode must be 'raise', 'clip' or 'wrap', not {mode!r}")
    if not isinstance(indices, Traced) and not np.size(indices):
        indices = np.asarray(indices, np.int64)
    if as_traced(indices).element.dtype is BOOL:  # here they count as 0 and 1, not as a mask
        indices = astype(indices, INT64)
    if mode != "raise" and (extent := a.shape[along]):
        indices = astype(_key_part(as_traced(indices)), INT64)
        indices = clip(indices, 0, extent - 1) if mode == "clip" else indices % extent
    return getitem(a, (slice(None),) * along + (indices,), are_in_bounds=mode != "raise")


handles(np.tril)(lambda m, k=0: _triangle(m, k, operator.le))
handles(np.triu)(lambda m, k=0: _triangle(m, k, operator.ge))
handles(np.matrix_transpose)(lambda x: swapaxes(x, -1, -2))
handles(np.ravel)(lambda a: reshape(a, -1))
handles(np.expand_dims)(lambda a, axis: reshape(a, np.expand_dims(_hollow(a), axis).shape))
handles(np.squeeze)(lambda a, axis=None: reshape(a, _hollow(a).squeeze(axis).shape))
handles(np.copy)(lambda a: a)
handles(np.shape)(lambda a: a.shape)
handles(np.ndim)(lambda a: a.ndim)
handles(np.size)(lambda a, axis=None: np.size(_hollow(a), axis))

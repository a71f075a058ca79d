"""Views, joins and pads, and the operators that replace a view's elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loopwright.aten.operators.table import as_type, filled, lowers
from loopwright.ir.algebra.dtypes import INT64
from loopwright.ir.algebra.sizes import greater, lesser
from loopwright.ir.pipeline.stage import Spec
from loopwright.ir.tracing import views
from loopwright.ir.tracing.layouts import is_dense, order_of
from loopwright.support.errors import TraceError


@lowers("view reshape _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach clone lift_fresh_copy")
def _reshaped(out: Spec, x: Any, *_: Any, **__: Any) -> Any:
    return x.reshape(out.shape)


lowers("permute")(lambda out, x, dims: x.transpose(dims))
lowers("t")(lambda out, x: x.T)
lowers("transpose.int")(lambda out, x, first, second: x.swapaxes(first, second) if x.ndim else x)
lowers("expand")(lambda out, x, size, **_: np.broadcast_to(x, out.shape))
lowers("flip prims.rev")(lambda out, x, dims: np.flip(x, tuple(dims)) if x.ndim else x)
lowers("diagonal")(lambda out, x, offset, first, second: np.diagonal(x, offset, first, second))
lowers("repeat")(lambda out, x, repeats: np.tile(x, tuple(repeats)))
lowers("view.dtype")(lambda out, x, dtype: x.view(out.dtype.numpy))


@lowers("as_strided")
def _as_strided(out: Spec, x: Any, shape: Any, strides: Any, offset: Any, *, layout: tuple[Any, Any]) -> Any:
    """`layout` has the strides and the offset that the operand has in PyTorch, on which the result depends."""
    own, start = layout
    if not is_dense(x.shape, own, 1):
        raise TraceError("its operand has gaps, whose elements it could read")
    steps = (views.grid(out.shape, d) * stride for d, stride in enumerate(strides))
    places = sum(steps, filled(out.shape, 0 if offset is None else offset - start, INT64))
    if offset is not None and offset < start:
        raise TraceError("it reads memory before its operand")
    return x.transpose(order_of(own)).reshape(-1)[places]


def along(x: Any, dim: int, key: Any) -> tuple[Any, ...]:
    """Return the index that applies `key` to one dimension."""
    return *[slice(None)] * (dim % x.ndim), key, ...


def _slice_of(x: Any, dim: int, start: Any, count: Any, step: int) -> tuple[Any, ...]:
    """Return the index of `count` elements. PyTorch has already worked that out from the end, and guarded on it."""
    start = 0 if start is None else greater(start + x.shape[dim], 0) if start < 0 else lesser(start, x.shape[dim])
    return along(x, dim, slice(start, start + (count - 1) * step + 1 if count else start, step))


@lowers("slice.Tensor")
def _slice(out: Spec, x: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    return x[_slice_of(x, dim, start, out.shape[dim], step)]


@lowers("select.int")
def _select(out: Spec, x: Any, dim: int, index: Any) -> Any:
    return x[along(x, dim, index)]


@lowers("unbind.int")
def _unbind(outs: Any, x: Any, dim: int) -> Any:
    return [x[along(x, dim, index)] for index in range(len(outs))]


@lowers("split_with_sizes")
def _split_with_sizes(outs: Any, x: Any, lengths: Sequence[int], dim: int) -> Any:
    return [x[along(x, dim, slice(*ends))] for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


@lowers("split.Tensor")
def _split(outs: Any, x: Any, length: int, dim: int) -> Any:
    return _split_with_sizes(outs, x, [length] * len(outs), dim)


@lowers("unfold")
def _unfold(out: Spec, x: Any, dim: int, length: int, step: int) -> Any:
    if not x.ndim:
        return x.reshape(1)[:length]
    return sliding_window_view(x, length, axis=dim)[along(x, dim, slice(None, None, step))]


@lowers("cat")
def _cat(out: Spec, arrays: Sequence[Any], dim: int) -> Any:
    pieces = [as_type(x, out.dtype) for x in arrays if x.ndim == len(out.shape)]  # shape (0,) goes with any rank
    return np.concatenate(pieces, dim)


def replaced(x: Any, key: Any, values: Any) -> Any:
    result = x.copy()
    result[key] = as_type(values, x.element_type)
    return result


@lowers("slice_scatter")
def _slice_scatter(out: Spec, x: Any, source: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    return replaced(x, _slice_of(x, dim, start, source.shape[dim], step), source)


@lowers("select_scatter")
def _select_scatter(out: Spec, x: Any, source: Any, dim: int, index: Any) -> Any:
    return replaced(x, along(x, dim, index), source)


@lowers("diagonal_scatter")
def _diagonal_scatter(out: Spec, x: Any, source: Any, offset: int, first: int, second: int) -> Any:
    steps, moved = views.grid(source.shape[-1:], 0), np.moveaxis(x, (first, second), (-2, -1))
    written = replaced(moved, (..., steps + max(-offset, 0), steps + max(offset, 0)), source) if source.size else moved
    return np.moveaxis(written, (-2, -1), (first, second))


def _padded(x: Any, widths: Sequence[int], **options: Any) -> Any:
    """Pad by pairs of widths, from the last axis backwards. A negative width crops."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [*zip(widths[::2], widths[1::2], strict=True)][::-1]
    if not any(widths):
        return x
    grown = np.pad(x, [(greater(before, 0), greater(after, 0)) for before, after in pairs], **options)
    ends = zip(pairs, grown.shape, strict=True)
    return grown[tuple(slice(greater(-before, 0), extent - greater(-after, 0)) for (before, after), extent in ends)]


@lowers("constant_pad_nd")
def _constant_pad(out: Spec, x: Any, widths: Sequence[int], value: Any) -> Any:
    return _padded(x, widths, constant_values=as_type(value, out.dtype))


for _kind, _mode in (("reflection", "reflect"), ("replication", "edge")):
    lowers(" ".join(f"{_kind}_pad{rank}d" for rank in (1, 2, 3)))(
        functools.partial(lambda mode, out, x, widths: _padded(x, widths, mode=mode), _mode)
    )

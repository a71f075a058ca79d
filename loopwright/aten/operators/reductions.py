"""Reductions, scans and selections. PyTorch decomposes its norms, softmaxes and losses into these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.aten.operators.table import as_type, lowers, wide
from loopwright.aten.operators.views import along
from loopwright.ir.pipeline.stage import Spec
from loopwright.ir.tracing import views
from loopwright.ir.tracing.array import as_traced


def _axes(x: Any, dims: Any) -> tuple[int, ...]:
    """No dimensions mean all, and a tensor that has none can still be reduced over dimension 0."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(listed if listed and x.ndim else range(x.ndim))


def _accumulating(function: Callable[..., Any], out: Spec, x: Any, dims: Any = None, *_: Any, **__: Any) -> Any:
    return function(as_type(x, out.dtype), _axes(x, dims), out.dtype.numpy).reshape(out.shape)


def _picking(function: Callable[..., Any], out: Spec, x: Any, dims: Any = None, keepdim: bool = False) -> Any:
    return function(x, _axes(x, dims)).reshape(out.shape)


lowers("sum sum.dim_IntList")(functools.partial(_accumulating, np.sum))
lowers("prod prod.dim_int")(functools.partial(_accumulating, np.prod))
lowers("mean mean.dim")(functools.partial(_accumulating, np.mean))
lowers("amax max")(functools.partial(_picking, np.max))
lowers("amin min")(functools.partial(_picking, np.min))


def _truth(function: Callable[..., Any], out: Spec, x: Any, dims: Any = None, keepdim: bool = False) -> Any:
    """Here an empty list of dimensions means none."""
    return function(x, () if dims == [] else _axes(x, dims)).reshape(out.shape)


lowers("any any.dim any.dims")(functools.partial(_truth, np.any))
lowers("all all.dim all.dims")(functools.partial(_truth, np.all))


def _position(function: Callable[..., Any], out: Spec, x: Any, dim: int | None, keepdim: bool) -> Any:
    return function(x, dim if x.ndim else None).reshape(out.shape)


def _with_position(kind: str, outs: Sequence[Spec | None], x: Any, dim: int, keepdim: bool) -> Any:
    value, position = outs
    return (
        value and _picking(getattr(np, kind), value, x, dim),
        position and _position(getattr(np, f"arg{kind}"), position, x, dim, keepdim),
    )


for _kind in ("max", "min"):
    lowers(f"arg{_kind}")(functools.partial(_position, getattr(np, f"arg{_kind}")))
    lowers(f"{_kind}.dim")(functools.partial(_with_position, _kind))


@lowers("var.correction")
def _variance(out: Spec, x: Any, dims: Any, *, correction: float | None, keepdim: bool) -> Any:
    axes, correction = _axes(x, dims), 1 if correction is None else correction
    count, biased = math.prod(x.shape[axis] for axis in axes), np.var(wide(x), axes).reshape(out.shape)
    if not correction:
        return biased
    return biased * (count / (count - correction) if count > correction else math.inf)


@lowers("var_mean.correction")
def _variance_and_mean(outs: Sequence[Spec | None], x: Any, dims: Any, **options: Any) -> Any:
    variance, mean = outs
    return (
        variance and _variance(variance, x, dims, **options),
        mean and np.mean(wide(x), _axes(x, dims)).reshape(mean.shape),
    )


def _scan(ufunc: np.ufunc, out: Spec, x: Any, dim: int, **_: Any) -> Any:
    terms = np.atleast_1d(as_type(x, out.dtype))
    return ufunc.accumulate(terms, dim, out.dtype.numpy).reshape(out.shape)


lowers("cumsum")(functools.partial(_scan, np.add))
lowers("cumprod")(functools.partial(_scan, np.multiply))
lowers("logcumsumexp")(functools.partial(_scan, np.logaddexp))


def _running_extreme(ufunc: np.ufunc, outs: Sequence[Spec | None], x: Any, dim: int) -> Any:
    """The position is that of the last term that was the extreme, or a NaN."""
    terms = np.atleast_1d(x)
    running = ufunc.accumulate(terms, dim)
    positions = np.where((terms == running) | (terms != terms), views.grid(terms.shape, dim % terms.ndim), 0)
    return running.reshape(x.shape), outs[1] and np.maximum.accumulate(positions, dim).reshape(x.shape)


lowers("cummax")(functools.partial(_running_extreme, np.maximum))
lowers("cummin")(functools.partial(_running_extreme, np.minimum))


def _first_in_order(x: Any, dim: int, count: int | None, *, descending: bool) -> tuple[Any, Any]:
    """Return the first `count` values of a stable sort, in which a NaN is the largest, and their positions."""
    terms = np.atleast_1d(x)
    first = along(terms, dim, slice(count))
    if descending:
        flipped = np.flip(terms, dim)
        values, positions = np.flip(np.sort(flipped, dim), dim), np.flip(np.argsort(flipped, dim), dim)
        found = values[first], terms.shape[dim] - 1 - positions[first]
    else:
        found = np.sort(terms, dim)[first], np.argsort(terms, dim)[first]
    return found if x.ndim else (found[0].reshape(()), found[1].reshape(()))


@lowers("topk")
def _top(outs: Any, x: Any, count: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    return _first_in_order(x, dim, count, descending=largest)


@lowers("sort sort.stable")
def _sort(outs: Any, x: Any, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return _first_in_order(x, dim, None, descending=descending)


@lowers("kthvalue")
def _kth(outs: Sequence[Spec | None], x: Any, count: int, dim: int, keepdim: bool) -> Any:
    found = map(np.atleast_1d, _first_in_order(x, dim, count, descending=False))
    return [out and each[along(each, dim, -1)].reshape(out.shape) for out, each in zip(outs, found, strict=True)]


@lowers("searchsorted.Tensor")
def _search(out: Spec, edges: Any, x: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Any) -> Any:
    """Count the edges before each value. Each row of values may have edges of its own."""
    edges = edges if sorter is None else np.take_along_axis(edges, sorter, -1)
    edges = edges if edges.ndim == 1 else edges[..., None, :]
    return (~(edges > x[..., None] if right or side == "right" else edges >= x[..., None])).sum(-1)


lowers("searchsorted.Scalar")(lambda out, edges, x, **options: _search(out, edges, as_traced(x), **options))
lowers("bucketize.Tensor")(lambda out, x, edges, **options: _search(out, edges, x, side=None, sorter=None, **options))

"""Turning a generated NumPy function into the PyTorch operations that a user would write for it."""

from __future__ import annotations

import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch.fx.experimental.proxy_tensor import make_fx


def _reduction(function, **fixed):
    def reduce(x, axis=None, keepdims=False):
        dims = tuple(range(x.ndim)) if axis is None else axis
        return function(x, dim=dims, keepdim=keepdims, **fixed) if x.ndim else function(x[None], dim=0, **fixed)

    return reduce


def _take(x, indices, axis):
    return torch.cat([x.narrow(axis, int(index) % x.shape[axis], 1) for index in indices], axis)


_FUNCTIONS = {
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "mean": _reduction(torch.mean),
    "var": _reduction(torch.var, correction=0),
    "maximum": lambda a, b: torch.maximum(a, b) if torch.is_tensor(b) else a.clamp(min=b),
    "absolute": torch.abs,
    "transpose": torch.permute,
    "reshape": lambda x, *shape: x.reshape(*shape),
    "flip": lambda x, axis: x.flip(axis),
    "take": _take,
    "sliding_window_view": lambda x, window, axis: x.unfold(axis, window, 1),
    "cumsum": lambda x, axis=None: x.flatten().cumsum(0) if axis is None else x.cumsum(axis),
    "maximum.accumulate": lambda x, axis: x.cummax(axis).values,
    "minimum.accumulate": lambda x, axis: x.cummin(axis).values,
    "divide": lambda a, b: a / b,
}


class _Array(NDArrayOperatorsMixin):
    def __init__(self, tensor):
        self.tensor, self.shape, self.ndim = tensor, tuple(tensor.shape), tensor.ndim

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _call(ufunc.__name__ + ("" if method == "__call__" else f".{method}"), inputs, options)

    def __array_function__(self, function, types, arguments, options):
        return _call(function.__name__, arguments, options)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **options: _call(name, (self, *arguments), options)

    def __getitem__(self, key):
        return _Array(self.tensor[key])


def _call(name, arguments, options):
    plain = [value.tensor if isinstance(value, _Array) else value for value in arguments]
    return _Array((_FUNCTIONS.get(name) or getattr(torch, name))(*plain, **options))


def as_torch(function, inputs):
    """A graph of PyTorch's own operations, which runs eagerly and which `torch.compile` takes."""

    def wrapped(*tensors):
        return tuple(result.tensor for result in function(*map(_Array, tensors)))

    return make_fx(wrapped, tracing_mode="fake")(*inputs)

"""Turning a NumPy function into the PyTorch operations that a user would write for it."""

from __future__ import annotations

import operator
from unittest import mock

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves


def _reduction(function, **fixed):
    def reduce(x, axis=None, keepdims=False, dtype=None):
        dims, options = tuple(range(x.ndim)) if axis is None else axis, fixed | _typed(dtype)
        return function(x, dim=dims, keepdim=keepdims, **options) if x.ndim else function(x[None], dim=0, **options)

    return reduce


def _typed(dtype):
    return (
        {} if dtype is None else {"dtype": dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype.__name__)}
    )


def _astype(x, dtype):
    """PyTorch has no arithmetic on uint16, so int16 holds its bits."""
    return x.int().short() if dtype is np.uint16 else x.to(**_typed(dtype))


def _take(x, indices, axis=None, mode="raise"):
    if mode == "clip":
        return x[indices.clamp(0, len(x) - 1).int()]
    return torch.cat([x.narrow(axis, int(index) % x.shape[axis], 1) for index in indices], axis)


def _pad(x, widths, mode="constant"):
    if mode == "constant":
        return torch.nn.functional.pad(x, [width for pair in widths[::-1] for width in pair])
    planes = x.reshape(-1, *x.shape[-2:])
    padded = torch.nn.functional.pad(planes, [*widths[-1], *widths[-2]], "replicate")
    return padded.reshape(*x.shape[:-2], *padded.shape[-2:])


def _windows(x, window, axis):
    for length, along in zip(np.atleast_1d(window), np.atleast_1d(axis), strict=True):
        x = x.unfold(int(along), int(length), 1)
    return x


_FUNCTIONS = {
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "mean": _reduction(torch.mean),
    "var": _reduction(torch.var, correction=0),
    "maximum": lambda a, b: torch.maximum(a, b) if torch.is_tensor(b) else a.clamp(min=b),
    "absolute": torch.abs,
    "transpose": lambda x, *axes: x.permute(*axes),
    "reshape": lambda x, *shape: x.reshape(*shape),
    "flip": lambda x, axis: x.flip(axis),
    "take": _take,
    "sliding_window_view": _windows,
    "cumsum": lambda x, axis=None, dtype=None: (x.flatten() if axis is None else x).cumsum(axis or 0, **_typed(dtype)),
    "maximum.accumulate": lambda x, axis: x.cummax(axis).values,
    "minimum.accumulate": lambda x, axis: x.cummin(axis).values,
    **{name: getattr(operator, name[:3]) for name in ("add", "subtract", "multiply")},
    "divide": operator.truediv,
    "equal": operator.eq,
    "power": operator.pow,
    "right_shift": operator.rshift,
    "astype": _astype,
    "pad": _pad,
    "repeat": torch.repeat_interleave,
    "take_along_axis": lambda x, indices, axis: x.gather(axis, indices.long()),
}


class _Array(NDArrayOperatorsMixin):
    def __init__(self, tensor):
        self.tensor, self.shape, self.ndim = tensor, tuple(tensor.shape), tensor.ndim
        self.dtype, self.size = tensor.dtype, tensor.numel()

    def __len__(self):
        return self.shape[0]

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _call(ufunc.__name__ + ("" if method == "__call__" else f".{method}"), inputs, options)

    def __array_function__(self, function, types, arguments, options):
        return _call(function.__name__, arguments, options)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **options: _call(name, (self, *arguments), options)

    def __getitem__(self, key):
        return _Array(self.tensor[_plain(key, self.tensor.device)])


def _plain(value, device):
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, device) for item in value)
    if isinstance(value, np.ndarray):
        return torch.tensor(value, device=device)
    return value.tensor if isinstance(value, _Array) else value


def _call(name, arguments, options):
    device = next(x.tensor.device for x in tree_leaves(arguments) if isinstance(x, _Array))
    has_known_indices = name == "take" and "mode" not in options
    plain = [arguments[0].tensor, *arguments[1:]] if has_known_indices else _plain(arguments, device)
    return _Array((_FUNCTIONS.get(name) or getattr(torch, name))(*plain, **options))


def on_tensors(function):
    """Return a NumPy function as one from tensors to a tuple of tensors."""

    def wrapped(*tensors):
        # NumPy does not ask the indices of `take` who should handle it.
        with mock.patch("numpy.take", lambda *arguments, **options: _call("take", arguments, options)):
            results = function(*map(_Array, tensors))
        return tuple(result.tensor for result in ([results] if isinstance(results, _Array) else results))

    return wrapped


def as_torch(function, inputs):
    """A graph of PyTorch's own operations, which runs eagerly and which `torch.compile` takes."""
    return make_fx(on_tensors(function), tracing_mode="fake")(*inputs)

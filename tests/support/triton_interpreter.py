"""Triton's interpreter, mended and watched. Import this only under TRITON_INTERPRET=1.

As it comes, it truncates to bfloat16, misconverts FP8 and multiplies bfloat16 as integers. It also calls a combining
function once for each element, which takes minutes, and does not notice an access outside a tensor.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_FLOATS = {
    "bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2,
    "fp16": np.float16, "fp32": np.float32, "fp64": np.float64,
}  # fmt: skip


def _convert_float(data, source, wanted, rounding):
    values, dtype = data.view(_FLOATS[source.name]), _FLOATS[wanted.name]
    if wanted.is_fp8():  # as the hardware does
        values = np.clip(values, -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max))
    return values.astype(dtype)


def _dot(builder, a, b, total, *precision):
    left, right = (x.data.view(_FLOATS[x.dtype.scalar.name]).astype(np.float32) for x in (a, b))
    return interpreter.TensorHandle(left @ right + total.data, total.dtype.scalar)


def _combined(operation, tiles, earlier, later):
    def wrapped(states):
        return [operation.to_tensor(state, tile.dtype) for state, tile in zip(states, tiles, strict=True)]

    results = operation.combine_fn.fn(*wrapped(earlier), *wrapped(later))
    results = results if isinstance(results, tuple) else (results,)
    return [np.broadcast_to(result.handle.data, earlier[0].shape) for result in results]


def _reduce(operation, tiles):
    """Halves against each other, which mixes up the order as a GPU does."""
    states = [tile.handle.data for tile in tiles]
    while states[0].shape[operation.axis] > 1:
        later, earlier = zip(*(np.split(state, 2, operation.axis) for state in states), strict=True)
        states = _combined(operation, tiles, earlier, later)
    return [operation.to_tensor(x.squeeze(operation.axis), tile.dtype) for x, tile in zip(states, tiles, strict=True)]


def _scan(operation, tiles):
    states, gap = [np.moveaxis(tile.handle.data, operation.axis, 0).copy() for tile in tiles], 1
    while gap < len(states[0]):
        new = _combined(operation, tiles, [np.roll(state, gap, 0) for state in states], states)
        states, gap = [np.concatenate([x[:gap], y[gap:]]) for x, y in zip(states, new, strict=True)], 2 * gap
    return [operation.to_tensor(np.moveaxis(x, 0, operation.axis), t.dtype) for x, t in zip(states, tiles, strict=True)]


@contextlib.contextmanager
def mended():
    """Gives the hook through which each kernel must announce its arguments."""
    builder, spans = interpreter.InterpreterBuilder, []

    def watch(*arguments):
        tensors = [getattr(argument, "base", argument) for argument in arguments]
        spans[:] = [
            (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors if hasattr(tensor, "nbytes")
        ]

    def guarded(access, mask_position):
        def checked(self, pointers, *others, **options):
            touched = pointers.data[np.broadcast_to(others[mask_position].data, pointers.data.shape).astype(bool)]
            assert not touched.size or any(low <= touched.min() <= touched.max() < high for low, high in spans), (
                "an access outside the tensors"
            )
            return access(self, pointers, *others, **options)

        return checked

    def call_directly(function, *arguments, **options):
        return function.rewrite()(*arguments, **options)

    def patch_every_module(function, patch=interpreter._patch_lang):
        return patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))

    with (
        # Otherwise each call of one function from another patches all of `tl` anew, which takes milliseconds.
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_directly),
        mock.patch.object(interpreter, "_patch_lang", patch_every_module),
        mock.patch.object(
            interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
        ),
        mock.patch.object(interpreter, "_convert_float", _convert_float),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce),
        mock.patch.object(interpreter.ScanOps, "generic_scan", _scan),
        mock.patch.multiple(
            builder,
            create_dot=_dot,
            create_masked_load=guarded(builder.create_masked_load, 0),
            create_masked_store=guarded(builder.create_masked_store, 1),
        ),
    ):
        yield watch

"""Checking the arrays that a user passes to a kernel."""

from __future__ import annotations

import importlib
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra.dtypes import as_dtype
from loopwright.ir.pipeline.pipeline import check_unmasked
from loopwright.ir.pipeline.stage import Spec
from loopwright.support.errors import ArgumentError

_IS_GPU: Final = {1: False, 2: True, 3: False, 11: False, 13: True}
"""Whether memory is on the GPU, by DLPack device type: kDLCPU, kDLCUDA, kDLCUDAHost, kDLROCMHost, kDLCUDAManaged."""


def check_argument(name: str, spec: Spec, array: Any, *, on_gpu: bool) -> None:
    """Check the shape, type and device of an array.

    An object that offers only DLPack or the CUDA array interface may have no shape or type yet, so its caller checks it
    again after importing it.
    """
    kind = f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}".removeprefix("builtins.")
    has_dlpack = hasattr(array, "__dlpack_device__") and not isinstance(array, np.generic)
    if not (has_dlpack or isinstance(array, np.generic) or hasattr(array, "__cuda_array_interface__")):
        raise ArgumentError(f"argument {name!r} must be an array, {spec}, but is a {kind}")
    check_unmasked(f"argument {name!r}", type(array))
    if hasattr(array, "shape") and hasattr(array, "dtype"):
        if tuple(array.shape) != spec.shape:
            raise ArgumentError(f"argument {name!r} must have shape {spec.shape}, but has {tuple(array.shape)}")
        if _type_name(array.dtype) != spec.dtype.name:
            raise ArgumentError(f"argument {name!r} must be {spec.dtype}, but is {_type_name(array.dtype)}")
    try:
        is_on_gpu = _IS_GPU[array.__dlpack_device__()[0]] if has_dlpack else not isinstance(array, np.generic)
    except (BufferError, KeyError, ValueError):
        device = getattr(array, "device", "another kind of device")
        raise ArgumentError(f"argument {name!r} is a {kind} on {device}, not on an NVIDIA GPU or the CPU") from None
    if on_gpu and not is_on_gpu:
        raise ArgumentError(
            f"argument {name!r} must be on the GPU, but is a {kind} on the CPU; "
            "move it there with cupy.asarray or .cuda(), or use kernel.emulate"
        )
    if is_on_gpu and not on_gpu:
        raise ArgumentError(f"argument {name!r} must be on the CPU to be emulated, but is a {kind} on the GPU")


def shape_of(name: str, spec: Spec, array: Any) -> tuple[int, ...]:
    """Return the shape of an array of any library, even one that tells it only through DLPack."""
    if hasattr(array, "shape"):
        return tuple(array.shape)
    if hasattr(array, "__cuda_array_interface__"):
        return tuple(array.__cuda_array_interface__["shape"])
    if not hasattr(array, "__dlpack_device__"):
        raise ArgumentError(f"argument {name!r} must be an array, {spec}, but is a {type(array).__name__}")
    library = importlib.import_module("cupy") if _IS_GPU.get(array.__dlpack_device__()[0]) else np
    return tuple(library.from_dlpack(array).shape)


def host_array(name: str, spec: Spec, array: Any, *, is_written: bool = False) -> np.ndarray[Any, Any]:
    """Check a CPU array of any library, and return it as a NumPy array. One that `is_written` is never a copy."""
    check_argument(name, spec, array, on_gpu=False)
    try:
        if is_written and not isinstance(array, np.ndarray):
            converted = np.from_dlpack(array.detach() if hasattr(array, "detach") else array)
        else:
            converted = np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"argument {name!r} cannot be read as a NumPy array: {error}") from None
    check_argument(name, spec, converted, on_gpu=False)
    return converted


def _type_name(dtype: Any) -> str:
    try:
        return as_dtype(dtype).name
    except ArgumentError:
        return str(dtype)

"""Launching a kernel on a user's arrays: with no copy, on their device and their stream."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy

from loopwright.ir.errors import ArgumentError
from loopwright.ir.pipeline import Pipeline
from loopwright.ir.stage import Spec
from loopwright.measure.arguments import check_argument
from loopwright.measure.binary import Binary
from loopwright.measure.launch import Launcher


class _Borrowed(NamedTuple):
    array: Any
    """Keeps the memory alive."""
    address: int
    device: int
    is_contiguous: bool
    strides: tuple[int, ...]


class _Stream(NamedTuple):
    """Another library's stream, in the protocol that CuPy accepts."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Caller:
    def __init__(self, pipeline: Pipeline, binary: Binary) -> None:
        self._pipeline, self._binary = pipeline, binary
        self._launchers: dict[int, Launcher] = {}

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        torch = sys.modules.get("torch")
        tensor = next((array for array in arrays if torch and isinstance(array, torch.Tensor)), None)
        device = arrays[0].__dlpack_device__()[1] if arrays else cupy.cuda.runtime.getDevice()
        with cupy.cuda.Device(device):
            if torch is None or tensor is None:
                return self._launch(arrays, device, _empty)
            with cupy.cuda.Stream.from_external(_Stream(torch.cuda.current_stream(device).cuda_stream)):
                return self._launch(
                    arrays, device, lambda s: tensor.new_empty(s.shape, dtype=getattr(torch, s.dtype.name))
                )

    def _launch(self, arrays: Sequence[Any], device: int, allocate: Any) -> list[Any]:
        pipeline, interface = self._pipeline, self._binary.interface
        inputs = [
            _borrow(name, spec, array) for (name, spec), array in zip(pipeline.inputs.items(), arrays, strict=True)
        ]
        for name, given, alignment in zip(pipeline.inputs, inputs, interface.alignments, strict=False):
            if given.device != device:
                raise ArgumentError(f"argument {name!r} is on GPU {given.device}, but the first is on GPU {device}")
            if not given.is_contiguous:
                raise ArgumentError(
                    f"argument {name!r} must be contiguous and row-major, but is a view with strides {given.strides}; "
                    "copy it, or do the transpose, slice or broadcast inside the traced function"
                )
            if given.address % alignment:
                raise ArgumentError(
                    f"argument {name!r} must be aligned to {alignment} bytes, but is a view that starts "
                    f"{given.address % alignment} bytes past that; copy it"
                )
        outputs = [allocate(spec) for spec in pipeline.output_specs]
        # Each call has its own workspace. Both libraries' allocators reuse it only later on the same stream.
        workspace = [allocate(Spec((buffer.size,), buffer.dtype)) for buffer in interface.workspace]
        if device not in self._launchers:
            self._launchers[device] = Launcher(self._binary)
        self._launchers[device]([given.address for given in inputs] + [_address(a) for a in outputs + workspace])
        return outputs


def _empty(spec: Spec) -> Any:
    """CuPy allocates no FP8 array itself, but takes one on memory that it is given."""
    return cupy.ndarray(spec.shape, spec.dtype.numpy, cupy.cuda.alloc(spec.bytes))


def _address(array: Any) -> int:
    return int(array.data.ptr if isinstance(array, cupy.ndarray) else array.data_ptr())


def _borrow(name: str, spec: Spec, array: Any) -> _Borrowed:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _Borrowed(array, _address(array), array.device.index, array.is_contiguous(), array.stride())
    if not isinstance(array, cupy.ndarray):
        try:
            array = cupy.from_dlpack(array)  # which orders its producer's stream before the current one
        except (BufferError, TypeError, ValueError) as error:
            raise ArgumentError(f"argument {name!r} cannot be shared through DLPack: {error}") from None
        check_argument(name, spec, array, on_gpu=True)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return _Borrowed(array, _address(array), array.device.id, array.flags.c_contiguous, strides)

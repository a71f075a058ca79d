"""Launching a kernel on a user's arrays: with no copy, on their device and their stream."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy

from loopwright.ir.algebra.dtypes import BOOL
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec
from loopwright.measure.binaries.binary import Binary
from loopwright.measure.runtime.arguments import check_argument
from loopwright.measure.runtime.context import Context
from loopwright.measure.runtime.device import require_card
from loopwright.measure.runtime.graphs import keep_if_captured
from loopwright.measure.runtime.launch import Launcher
from loopwright.support.errors import ArgumentError


class _Borrowed(NamedTuple):
    """An argument whose memory the kernel reads in place."""

    array: Any
    """The array itself. This reference keeps its memory alive."""
    library: str
    """Whose allocator the memory came from: "torch", "cupy" or "other"."""
    device: int
    is_contiguous: bool
    strides: tuple[int, ...]


class Caller:
    """Calls a kernel on a user's arrays.

    It uses PyTorch's stream and returns tensors if any argument is a tensor, and otherwise uses CuPy.
    """

    def __init__(self, pipeline: Pipeline, binary: Binary) -> None:
        self._pipeline, self._binary = pipeline, binary
        self._launchers: dict[int, Launcher] = {}

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        inputs = [_borrow(*named, array) for named, array in zip(self._pipeline.inputs.items(), arrays, strict=True)]
        device = inputs[0].device if inputs else cupy.cuda.runtime.getDevice()
        for name, given, alignment in zip(
            self._pipeline.inputs, inputs, self._binary.interface.alignments, strict=False
        ):
            _check_layout(name, given, alignment, device)
        if device not in self._launchers:
            require_card(device)
            self._launchers.setdefault(device, Launcher(self._binary, Context(device), self._pipeline.name))
        if tensor := next((given for given in inputs if given.library == "torch"), None):
            stream = sys.modules["torch"].cuda.current_stream(device).cuda_stream
            return self._launch(inputs, "torch", device, stream, functools.partial(_empty_tensor, tensor.array))
        with cupy.cuda.Device(device):
            return self._launch(inputs, "cupy", device, cupy.cuda.get_current_stream(device).ptr, _empty_array)

    def _launch(
        self, inputs: Sequence[_Borrowed], library: str, device: int, stream: int, allocate: Callable[[Spec], Any]
    ) -> list[Any]:
        launcher, workspace = self._launchers[device], self._binary.interface.joined_workspace
        is_captured = launcher.context.is_capturing(stream)
        lent = [] if is_captured else [given.array for given in inputs if given.library != library]
        if lent and library != "cupy":  # they are ready on CuPy's stream
            launcher.context.order(cupy.cuda.get_current_stream(device).ptr, stream)
        outputs = [allocate(spec) for spec in self._pipeline.output_specs]
        addresses = [*(_address(given.array) for given in inputs), *map(_address, outputs)]
        # Each call has its own workspace. Both libraries' allocators reuse it only later on the same stream.
        room = allocate(Spec((workspace.bytes,), BOOL)) if workspace.offsets else None
        addresses += [_address(room) + offset for offset in workspace.offsets]
        launcher.launch(addresses, stream)
        if lent:  # their own allocators do not know that this stream uses them
            launcher.context.keep_alive(lent, stream)
        if is_captured:
            launcher.stay_loaded()
            if library == "cupy":
                keep_if_captured(launcher.context, stream, (*inputs, *outputs, room))
        return outputs


def _empty_tensor(like: Any, spec: Spec) -> Any:
    return like.new_empty(spec.shape, dtype=getattr(sys.modules["torch"], spec.dtype.name))


def _empty_array(spec: Spec) -> Any:
    """Allocate a CuPy array. CuPy cannot allocate FP8 arrays, but accepts them on memory that it is given."""
    return cupy.ndarray(spec.shape, spec.dtype.numpy, cupy.cuda.alloc(spec.bytes))


def _address(array: Any) -> int:
    return int(array.data.ptr if isinstance(array, cupy.ndarray) else array.data_ptr())


def _borrow(name: str, spec: Spec, array: Any) -> _Borrowed:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_neg() or (spec.bytes and not array.data_ptr()):
            raise ArgumentError(
                f"argument {name!r} is a sparse or lazy tensor, whose memory does not hold its values; "
                "pass its .to_dense().clone()"
            )
        return _Borrowed(array, "torch", array.device.index, array.is_contiguous(), array.stride())
    library = "cupy" if isinstance(array, cupy.ndarray) else "other"
    if library == "other":
        try:
            array = cupy.from_dlpack(array)  # which orders its producer's stream before CuPy's current one
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(f"argument {name!r} cannot be shared through DLPack: {error}") from None
        check_argument(name, spec, array, on_gpu=True)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return _Borrowed(array, library, array.device.id, array.flags.c_contiguous, strides)


def _check_layout(name: str, given: _Borrowed, alignment: int, device: int) -> None:
    if given.device != device:
        raise ArgumentError(f"argument {name!r} is on GPU {given.device}, but the first is on GPU {device}")
    if not given.is_contiguous:
        raise ArgumentError(
            f"argument {name!r} must be contiguous and row-major, but is a view with strides {given.strides}; "
            "copy it, or do the transpose, slice or broadcast inside the traced function"
        )
    if excess := _address(given.array) % alignment:
        raise ArgumentError(
            f"argument {name!r} must be aligned to {alignment} bytes, but is a view that starts "
            f"{excess} bytes past that; copy it"
        )

"""A built schedule, which can be called on GPU arrays or emulated on the CPU."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.codegen.nvrtc import compile_cuda
from loopwright.ir.errors import ArgumentError
from loopwright.ir.schedule import Schedule
from loopwright.measure.arguments import check_argument
from loopwright.measure.binary import Binary, emit
from loopwright.measure.device import require_card
from loopwright.measure.emulator import Emulator

if TYPE_CHECKING:
    from loopwright.measure.caller import Caller


class Kernel:
    """Made by `build`. `source` is self-contained CUDA, with one function for each launch."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.source, self._interface = emit(schedule)

    @cached_property
    def _binary(self) -> Binary:
        return Binary(compile_cuda(self.source, self.schedule.target.architecture), self._interface)

    @property
    def cubin(self) -> bytes:
        """The machine code, compiled on first use. It needs no GPU."""
        return self._binary.compiled.cubin

    @property
    def registers(self) -> int:
        """The most registers that a thread uses, in any launch."""
        return self._binary.compiled.registers

    @cached_property
    def _caller(self) -> Caller:
        require_card()
        from loopwright.measure.caller import Caller

        return Caller(self.schedule.pipeline, self._binary)

    def __call__(self, *arrays: Any) -> Any:
        """Run on CuPy, PyTorch or other DLPack arrays, with no copy, on the caller's current stream.

        Results are PyTorch tensors if an argument is one, and otherwise CuPy arrays.
        """
        pipeline = self.schedule.pipeline
        pipeline.check_count(arrays)
        for (name, spec), array in zip(pipeline.inputs.items(), arrays, strict=True):
            check_argument(name, spec, array, on_gpu=True)
        return pipeline.pack(self._caller(arrays))

    @cached_property
    def _emulator(self) -> Emulator:
        return Emulator(self.source, self._interface)

    def emulate(self, *arrays: Any, reverse: bool = False) -> Any:
        """Run the CUDA text on the CPU: NumPy in, NumPy out. `reverse` takes blocks and threads last to first."""
        pipeline = self.schedule.pipeline
        pipeline.check_count(arrays)
        for (name, spec), array in zip(pipeline.inputs.items(), arrays, strict=True):
            check_argument(name, spec, array, on_gpu=False)
        native = [
            np.asarray(array, spec.dtype.numpy) for array, spec in zip(arrays, pipeline.inputs.values(), strict=True)
        ]
        results = self._emulator.run(native, reverse=reverse)
        return pipeline.pack(
            [flat.reshape(spec.shape) for flat, spec in zip(results, pipeline.output_specs, strict=True)]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return build, (self.schedule,)

    def __repr__(self) -> str:
        schedule = self.schedule
        return (
            f"<kernel of {schedule.pipeline.name} for {schedule.target.name}: {len(self._interface.calls)} launch(es)>"
        )


def build(schedule: Schedule) -> Kernel:
    """Check a schedule as a whole, and emit its CUDA."""
    if not isinstance(schedule, Schedule):
        raise ArgumentError(f"build takes a schedule, not {type(schedule).__name__}; get one from lw.tune or lw.Space")
    return Kernel(schedule)

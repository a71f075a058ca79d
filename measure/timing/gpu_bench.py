"""Checking and timing candidates on the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import cupy

# CuPy would import this amid the first reference. Optuna then keeps a traceback, and with it those frames' arrays.
import cupyx.optimizing  # noqa: F401

from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.measure.binaries.binary import Binary
from loopwright.measure.check.arrays import raw_type
from loopwright.measure.check.expectation import Expectation, expectations
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.runtime.context import Context
from loopwright.measure.runtime.device import require_card
from loopwright.measure.runtime.launch import Launcher
from loopwright.measure.timing.bench import MARGIN_BYTES, STRAY_WRITE, CheckingBench
from loopwright.measure.timing.helper_kernels import fill_on_device
from loopwright.measure.timing.timer import Stopwatch, nvtx_range, time_in_turns
from loopwright.measure.timing.turns import rotations
from loopwright.support.errors import DeviceError

PROFILED_RANGE: Final = "loopwright"


class GpuBench(CheckingBench[Binary, "_LoadedKernel"]):
    def __init__(self, pipeline: Pipeline, seed: int = 0) -> None:
        card = require_card()
        self._context = Context(cupy.cuda.runtime.getDevice())
        uncached_bytes = sum(spec.bytes for name, spec in pipeline.inputs.items() if name not in pipeline.cached)
        try:
            with nvtx_range("reference"):
                super().__init__(expectations(pipeline, cupy, fill_on_device, seed))
            dense = self._expectations[0].inputs
            named = list(zip(pipeline.inputs, dense, strict=True))
            self._timed_inputs = [dense] + [
                [array if name in pipeline.cached else array.copy() for name, array in named]
                for _ in range(rotations(uncached_bytes, card.target.l2_bytes) - 1)
            ]
            self._padded = [cupy.empty(spec.bytes + 2 * MARGIN_BYTES, "uint8") for spec in pipeline.output_specs]
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError(
                f"{pipeline.name} does not fit in the {card.memory_bytes >> 30} GiB of {card.name}, together with "
                f"the float64 reference that checks it: {error}"
            ) from None
        cupy.get_default_memory_pool().free_all_blocks()
        self._outputs = [
            padded[MARGIN_BYTES : padded.size - MARGIN_BYTES].view(raw_type(spec.dtype))
            for padded, spec in zip(self._padded, pipeline.output_specs, strict=True)
        ]

    def _load(self, binary: Binary) -> _LoadedKernel:
        return _LoadedKernel(binary, self._context, self._outputs)

    def _time(self, trials: Sequence[_LoadedKernel], rounds: int, batch_us: float) -> list[list[float]]:
        return time_in_turns([trial.rotating(self._timed_inputs) for trial in trials], rounds, batch_us)

    def _written(self, trial: _LoadedKernel) -> Sequence[Any]:
        return [*self._outputs, *trial.workspace]

    def launch_for_profiler(self, binary: Binary) -> None:
        trial = self._load(binary)
        with nvtx_range(PROFILED_RANGE):
            trial.rotating(self._timed_inputs)()
            cupy.cuda.get_current_stream().synchronize()

    def close(self) -> None:
        del self._expectations, self._timed_inputs, self._padded, self._outputs
        cupy.get_default_memory_pool().free_all_blocks()

    def _check(self, trial: _LoadedKernel, expectation: Expectation, poison: int, slow_us: float) -> Outcome:
        for array in (*self._padded, *trial.workspace):
            array.data.memset_async(poison, array.nbytes)
        watch = Stopwatch(trial.rotating([expectation.inputs]))
        with nvtx_range("check"):
            microseconds, had_gaps = watch.once()
            fault = expectation.fault(self._outputs)
        margins = (side for padded in self._padded for side in (padded[:MARGIN_BYTES], padded[-MARGIN_BYTES:]))
        if fault is None and any((side.get() != poison).any() for side in margins):
            fault = STRAY_WRITE
        if fault:
            return Outcome(Status.WRONG, message=fault)
        # A first launch often keeps the device waiting, which must not pass for a slow kernel's time.
        return Outcome(Status.OK, (watch.sample(1) if had_gaps and microseconds > slow_us else microseconds,))


class _LoadedKernel:
    """A loaded kernel with its buffers."""

    def __init__(self, binary: Binary, context: Context, outputs: Sequence[Any]) -> None:
        self._launcher = Launcher(binary, context)
        self.workspace = [cupy.empty(buffer.bytes, "uint8") for buffer in binary.interface.workspace]
        self._written = [array.data.ptr for array in (*outputs, *self.workspace)]

    def rotating(self, input_sets: Sequence[Sequence[Any]]) -> Callable[[], None]:
        """Return a function that launches the kernel, on the next of the sets of inputs each time."""
        addresses = itertools.cycle([[array.data.ptr for array in inputs] + self._written for inputs in input_sets])
        return lambda: self._launcher.launch(next(addresses), cupy.cuda.get_current_stream().ptr)

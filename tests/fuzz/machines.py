"""Running a schedule on raw inputs, so that a stray access, a missing write or a race shows."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.measure.binaries.binary import Binary
from loopwright.measure.check.arrays import POISONS, raw_type
from loopwright.measure.emulator import Emulator
from loopwright.measure.runtime.bad_indices import REPORTS
from loopwright.measure.runtime.context import Context
from loopwright.measure.runtime.launch import Launcher
from loopwright.measure.runtime.writes import written_inputs
from loopwright.measure.timing.bench import MARGIN_BYTES

EMULATOR_SECONDS = 120


class Misbehaved(Exception):
    """The kernel did something that no kernel may, whatever its values."""


class SlowToCompile(Exception):
    """NVRTC is still at work, so the process should be ended."""


class Emulated:
    """The second run of each input takes the threads in the other order."""

    def __init__(self, pipeline, source, interface):
        self._emulator, self._specs = Emulator(source, interface, written_inputs(pipeline)), pipeline.output_specs

    def run_each(self, runs, sizes):
        return [self._run(inputs, second, sizes) for inputs, second in runs]

    def _run(self, inputs, second, sizes):
        outputs = self._emulator.run(inputs, reverse=second, seconds=EMULATOR_SECONDS, values=sizes)
        return [flat.view(raw_type(spec.dtype)) for flat, spec in zip(outputs, self._specs, strict=True)]


def compiled_in_time(source, architecture, seconds):
    compiling = ThreadPoolExecutor(1).submit(compile_cuda, source, architecture, reuse=False)
    try:
        return compiling.result(seconds)
    except TimeoutError:
        raise SlowToCompile from None


@functools.cache
def _stream(number):
    """Work on such a stream waits for the default stream's, and the other way round."""
    import cupy

    return cupy.cuda.Stream(non_blocking=False)


class OnGpu:
    """All buffers lie in one poisoned block, with margins between them. The second run has another poison."""

    def __init__(self, pipeline, compiled, interface):
        self._launcher = Launcher(Binary(compiled, interface), Context(0), pipeline.name, pipeline.run_time_names)
        self._pipeline, self._specs, self._interface = pipeline, pipeline.output_specs, interface

    def _lay_out(self, sizes):
        pipeline, interface = self._pipeline, self._interface.at(sizes)
        self._places, self._bytes = [], MARGIN_BYTES
        for buffer, alignment in zip(interface.buffers, interface.alignments, strict=True):
            start = self._bytes + (alignment if len(self._places) < len(pipeline.inputs) else 0)  # no more than asked
            self._places.append(slice(start, start + buffer.bytes))
            self._bytes = (start + buffer.bytes) // MARGIN_BYTES * MARGIN_BYTES + 2 * MARGIN_BYTES
        returned = self._places[len(pipeline.inputs) :][: len(pipeline.returned_specs)]
        self._outputs = [*returned, *(self._places[position] for position in written_inputs(pipeline))]

    def run_each(self, runs, sizes):
        """The runs share one wait for the card, which many processes take turns at, and each has its own stream."""
        import cupy

        self._lay_out(sizes or {})
        values = tuple(sizes[name] for name in self._pipeline.run_time_names)
        before = np.empty((len(runs), self._bytes), np.uint8)
        for block, (inputs, second) in zip(before, runs, strict=True):
            block[:] = POISONS[second]
            for place, array in zip(self._places, inputs, strict=False):
                block[place] = array.view(np.uint8)
        blocks = cupy.asarray(before)
        for number, start in enumerate(range(blocks.data.ptr, blocks.data.ptr + before.size, self._bytes)):
            self._launcher.launch([start + place.start for place in self._places], _stream(number).ptr, values)
        cupy.cuda.Device().synchronize()
        if REPORTS.word.value:
            raise Misbehaved(str(REPORTS.error()))
        after = blocks.get()
        for place in (*self._places[len(self._pipeline.inputs) :], *self._outputs):
            before[:, place] = after[:, place]
        if not np.array_equal(before, after):
            raise Misbehaved("it wrote outside its outputs and workspace")
        pairs = list(zip(self._outputs, self._specs, strict=True))
        return [[block[place].view(raw_type(spec.dtype)) for place, spec in pairs] for block in after]

"""Running schedules on the emulator or the GPU, and holding them to the reference."""

import functools
import os
import warnings

import numpy as np

import loopwright as lw
from loopwright.ir.plan.nodes import Memory
from loopwright.measure.check.arrays import raw_type
from loopwright.measure.check.input_sets import expectations
from loopwright.measure.runtime.arguments import host_array
from loopwright.measure.runtime.layouts import elements_in, host_storage
from loopwright.measure.runtime.writes import written_inputs

MARGIN = 4096
"""The bytes on each side of an input on the GPU."""
SEEDS = int(os.environ.get("LOOPWRIGHT_TEST_SEEDS", 50))
"""Tests of random cases each try a share of so many."""


def check_with(run, schedule, known=None):
    """Hold `run`, a function like `Machine.run`, to the tuner's own check of a schedule, on dense and sparse inputs."""
    pipeline = schedule.pipeline
    specs, count = [*pipeline.inputs.values()], len(pipeline.returned_specs)
    for expectation in known or expectations(pipeline.as_stored):
        results = as_tuple(run(*map(elements_in, expectation.inputs, specs)))
        flat = [result.reshape(-1) for result in results[:count]]
        for n, values in zip(written_inputs(pipeline), results[count:], strict=True):
            flat.append(expectation.inputs[n].copy())
            elements_in(flat[-1], specs[n])[...] = values
        outputs = zip(flat, pipeline.output_specs, strict=True)
        fault = expectation.fault([out.view(raw_type(spec.dtype)) for out, spec in outputs])
        assert fault is None, "\n".join([fault, str(pipeline), *map(str, schedule.steps)])


def workspace_bytes(schedule):
    buffers = {buffer for launch in schedule.plan.launches for buffer in launch.buffers}
    return sum(buffer.bytes for buffer in buffers if buffer.memory is Memory.WORKSPACE)


class Machine:
    samples = 3
    """How many random schedules a test should try."""

    def run(self, kernel, *arrays):
        """Run a kernel twice, on copies of `arrays` that lie as its inputs' specs say, and require the same bits.

        Like `pipeline.reference`, it changes no array: the new values of written inputs follow the results.
        """
        pipeline = kernel.schedule.pipeline
        pipeline.check_count(arrays)
        specs, runs = [*pipeline.inputs.values()], []
        given = [host_array(*named, array) for named, array in zip(pipeline.inputs.items(), arrays, strict=True)]
        for second in (False, True):
            results, storages = self._once(kernel, [*map(host_storage, given, specs)], second)
            runs.append([*results, *(elements_in(storages[n], specs[n]) for n in written_inputs(pipeline))])
        if "atomics" not in pipeline.allow:
            bits = [[out.tobytes() for out in run] for run in runs]
            assert bits[0] == bits[1], "the result depends on the order of the threads"
        return tuple(runs[0]) if pipeline.updates else pipeline.pack(runs[0])

    def check(self, schedule, known=None):
        check_with(functools.partial(self.run, lw.build(schedule)), schedule, known)

    def results(self, function, *arrays, pin=None, samples=None):
        """What the default schedule and a few random ones make of `arrays`."""
        space = lw.Space(quietly_traced(function, *arrays), pin=pin)
        schedules = [space.default.schedule, *map(space.sample, range(self.samples if samples is None else samples))]
        return [self.run(lw.build(schedule), *arrays) for schedule in dict.fromkeys(schedules)]


class Emulated(Machine):
    samples = 2

    def _once(self, kernel, storages, second):
        specs = kernel.schedule.pipeline.inputs.values()
        return as_tuple(kernel.emulate(*map(elements_in, storages, specs), reverse=second)), storages


class OnGpu(Machine):
    samples = 4

    def _once(self, kernel, storages, second):
        specs = [*kernel.schedule.pipeline.inputs.values()]
        padded = [_amid_nans(storage) for storage in storages]
        results = [_on_host(out) for out in as_tuple(kernel(*map(_view_on_gpu, padded, specs)))]
        after = [each.get() for each in padded]
        assert all((each[:MARGIN] == 255).all() and (each[-MARGIN:] == 255).all() for each in after), "a stray write"
        return results, [each[MARGIN:-MARGIN] for each in after]


def _amid_nans(array):
    """The bytes of an array on the GPU, with bytes around them that are a NaN in every float type."""
    import cupy

    return cupy.asarray(np.frombuffer(b"\xff" * MARGIN + array.tobytes() + b"\xff" * MARGIN, np.uint8))


def _view_on_gpu(padded, spec):
    import cupy

    if spec.strides is None:
        return cupy.ndarray(spec.shape, spec.dtype.numpy, padded.data + MARGIN)
    strides = tuple(abs(stride) * spec.dtype.bytes for stride in spec.strides)
    forwards = cupy.ndarray(spec.shape, spec.dtype.numpy, padded.data + MARGIN, strides)
    return forwards[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in spec.strides)]


def _on_host(array):
    import cupy

    return cupy.ndarray(array.shape, f"u{array.itemsize}", array.data).get().view(array.dtype)


def as_tuple(value):
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def quietly_traced(function, *inputs, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*computes in float64")
        return lw.trace(function, *inputs, **options)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)

"""Running schedules on the emulator or the GPU, and holding them to the reference."""

import functools
import os
import warnings

import numpy as np

import loopwright as lw
from loopwright.measure.check.arrays import raw_type
from loopwright.measure.check.expectation import expectations

SEEDS = int(os.environ.get("LOOPWRIGHT_TEST_SEEDS", 50))
"""Tests of random cases each try a share of so many."""


def check_with(run, schedule, known=None):
    """Hold `run`, a function of arrays, to the tuner's own check of a schedule, on dense and on sparse inputs."""
    pipeline = schedule.pipeline
    for expectation in known or expectations(pipeline):
        inputs = zip(expectation.inputs, pipeline.inputs.values(), strict=True)
        results = run(*(raw.view(spec.dtype.numpy).reshape(spec.shape) for raw, spec in inputs))
        outputs = zip(as_tuple(results), pipeline.output_specs, strict=True)
        fault = expectation.fault([out.reshape(-1).view(raw_type(spec.dtype)) for out, spec in outputs])
        assert fault is None, "\n".join([fault, str(pipeline), *map(str, schedule.steps)])


class Machine:
    samples = 3
    """How many random schedules a test should try."""

    def check(self, schedule, known=None):
        check_with(functools.partial(self.run, lw.build(schedule)), schedule, known)

    def results(self, function, *arrays, pin=None, samples=None):
        """What the default schedule and a few random ones make of `arrays`."""
        space = lw.Space(quietly_traced(function, *arrays), pin=pin)
        schedules = [space.default.schedule, *map(space.sample, range(self.samples if samples is None else samples))]
        return [self.run(lw.build(schedule), *arrays) for schedule in dict.fromkeys(schedules)]


class Emulated(Machine):
    samples = 2

    def run(self, kernel, *arrays):
        forward, backward = kernel.emulate(*arrays), kernel.emulate(*arrays, reverse=True)
        for first, second in zip(as_tuple(forward), as_tuple(backward), strict=True):
            assert first.tobytes() == second.tobytes(), "the result depends on the order of the threads"
        return forward


class OnGpu(Machine):
    samples = 4

    def run(self, kernel, *arrays):

        inputs = [_amid_nans(array) for array in arrays]
        first, second = ([_on_host(out) for out in as_tuple(kernel(*inputs))] for _ in range(2))
        assert [out.tobytes() for out in first] == [out.tobytes() for out in second], "two runs gave different bits"
        return kernel.schedule.pipeline.pack(first)


def _amid_nans(array, margin=4096):
    """A copy on the GPU, with bytes around it that are a NaN in every float type."""
    import cupy

    padded = cupy.asarray(np.frombuffer(b"\xff" * margin + array.tobytes() + b"\xff" * margin, np.uint8))
    return cupy.ndarray(array.shape, array.dtype, padded.data + margin)


def _on_host(array):
    import cupy

    return cupy.ndarray(array.shape, f"u{array.itemsize}", array.data).get().view(array.dtype)


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def quietly_traced(function, *inputs, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*computes in float64")
        return lw.trace(function, *inputs, **options)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)

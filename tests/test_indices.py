"""A bad index never gives a plausible number, and a right one never raises."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright.ir.pipeline.index_checks import index_checks
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.measure.binaries.binary import emit
from loopwright.measure.emulator import Emulator
from support.running import Emulated, normal

TABLE = np.rint(10 * normal(9, 40))
GATHERS = {
    "rows": lambda x, at: x[at],
    "columns": lambda x, at: np.take(x.T, at, axis=1),
    "along an axis": lambda x, at: np.take_along_axis(x[:, :5], at[None, :5], 0),
    "summed": lambda x, at: x[at].sum(0),
    "compared": lambda x, at: (x[at] > 0).any(),
    "of a mask": lambda x, at: (x > 0)[at],
    "under a false mask": lambda x, at: np.where(at[:, None] < 0, x[at], 0),
    "of a broadcast": lambda x, at: np.broadcast_to(x[0], x.shape)[at],
    "a factor": lambda x, at: x.astype(np.float16)[at] @ x.astype(np.float16).T,
}


def default_kernel(function, *arrays):
    return lw.build(lw.Space(lw.trace(function, *arrays)).default.schedule)


def indices(bad=None, dtype=np.int64):
    at = (np.arange(37) * 5 % 18 - 9).astype(dtype)
    at[3] = at[3] if bad is None else bad
    return at


@pytest.mark.parametrize("function", GATHERS.values(), ids=GATHERS)
def test_the_reference_and_the_emulator_raise_at_a_bad_index(function):
    kernel = default_kernel(function, TABLE, indices())
    assert_array_equal(kernel.emulate(TABLE, indices()), function(TABLE, indices()))
    pipeline = kernel.schedule.pipeline
    for bad in (9, -10, 2**40, -(2**63)):
        for run in (pipeline.reference, index_checks(pipeline).reference, kernel.emulate):
            with pytest.raises(lw.Error, match="out of bounds for an axis of size 9"):
                run(TABLE, indices(bad))


def test_labels_that_start_at_one_are_an_error():
    p, labels = normal(3, 3), np.array([1, 2, 3])
    kernel = default_kernel(lambda p, y: np.take_along_axis(p, y[:, None], 1), p, labels)
    with pytest.raises(IndexError, match="index 3 is out of bounds for an axis of size 3"):
        kernel.schedule.pipeline.reference(p, labels)
    with pytest.raises(IndexError, match="size 3"):
        kernel.emulate(p, labels)


def test_an_axis_of_one_element_is_checked_too():
    kernel = default_kernel(lambda x, at: x[at], TABLE[:1], np.array([0, -1]))
    with pytest.raises(lw.Error, match="size 1"):
        kernel.emulate(TABLE[:1], np.array([0, 1]))


@pytest.mark.parametrize(("dtype", "stand_in"), [(np.float32, np.nan), (np.float16, np.nan), (np.int32, -(2**31))])
def test_a_bad_index_reads_a_nan_or_the_lowest_integer(dtype, stand_in):
    x, at = TABLE.astype(dtype), indices(9, np.int32)
    emulator = Emulator(*emit(default_kernel(GATHERS["rows"], x, at).schedule))
    expected = x[at % 9]
    expected[3] = stand_in
    assert_array_equal(emulator.run([x, at], allows_bad_indices=True)[0].reshape(37, 40), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[at + 9].sum(0),
        lambda x, at: x[at[:, None] + 9, at[:21] - 31].max(1),
        lambda x, at: x[at + 9].cumsum(0),
        lambda x, at: x[(at + 9)[1:] + (at + 9)[:-1] * 0].T,
        lambda x, at: x.astype(np.float16)[at + 9].T @ x.astype(np.float16)[at + 9],
        lambda x, at: x[(at + 9)[at + 40]],
    ],
)
def test_the_padding_in_a_loops_tail_is_not_taken_for_a_bad_index(machine, function):
    at = -9 + np.arange(37) % 6  # each is right once it is offset, but a 0 would not be
    for result in machine.results(function, TABLE, at, samples=4):
        assert_array_equal(result, function(TABLE, at))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[np.arange(4) + 1],
        lambda x: x[lw.arange(4) + 1],
        lambda x: x[[0, -5]],
        lambda x: x[lw.arange(4) ** 2],
        lambda x: x[lw.arange(9) // 2],
        lambda x: x[np.cumsum(lw.arange(4))],
        lambda x: np.take(x, [4]),
        lambda x: lw.compute(4, lambda i: x[i + 1]),
    ],
)
def test_a_bad_index_that_is_known_while_tracing_is_an_error_then(function):
    with pytest.raises(lw.Error, match=r"index -?\d is out of bounds for axis 0 with size 4\n  at .*test_indices"):
        lw.trace(function, lw.spec(4))


def test_indices_that_are_known_to_be_right_cost_no_check():
    def function(x):
        return x[[3, -4, 0]] + x[np.minimum(lw.arange(3) * 3, 3)] + x[lw.arange(3) - 1]

    x = normal(4)
    kernel = default_kernel(function, x)
    assert index_checks(kernel.schedule.pipeline) is None
    assert_array_equal(kernel.emulate(x), function(x))


@pytest.mark.parametrize("mode", ["clip", "wrap"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_clipping_and_wrapping_can_be_asked_for(machine, mode, dtype):
    at, function = np.array([-100, -10, -1, 0, 8, 9, 1000], dtype), functools.partial(np.take, axis=0, mode=mode)
    (result,) = machine.results(lambda x, at: function(x, at), TABLE, at, samples=0)
    assert_array_equal(result, function(TABLE, at))


def test_a_stored_pipelines_gather_still_clips():
    schedule = lw.Schedule.from_json((Path(__file__).with_name("frozen") / "schedule/1/gather.json").read_text())
    assert fingerprint(schedule.pipeline) == "fa27e2157625ce062393f5e904a0a356"
    at, expected = np.array([-1, 9, -10, 2**40, 3]), TABLE[[8, 8, 0, 8, 3]]
    assert_array_equal(schedule.pipeline.reference(TABLE, at), expected)
    assert_array_equal(Emulated().run(lw.build(schedule), TABLE, at), expected)


def test_a_jitted_call_on_the_emulator_raises_at_once():
    rows = lw.jit(GATHERS["rows"], emulate=True)
    with pytest.raises(lw.Error, match="size 9"):
        rows(TABLE, indices(9))
    assert_array_equal(rows(TABLE, indices()), TABLE[indices()])


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["kernel", "jit"])
def test_on_a_gpu_the_result_is_nan_and_the_next_call_raises(way):
    import cupy

    def rows(x, at):
        return x[at]

    call = default_kernel(rows, TABLE, indices()) if way == "kernel" else lw.jit(rows, budget=0)
    x, right, bad = map(cupy.asarray, (TABLE, indices(), indices(2**40)))
    call(x, right)
    result = call(x, bad).get()
    assert np.isnan(result[3]).all() and not np.isnan(np.delete(result, 3, axis=0)).any()
    with pytest.raises(lw.Error, match="an earlier call of rows, an index was out of bounds for an axis of size 9"):
        call(x, right)
    assert_array_equal(call(x, right).get(), TABLE[indices()])


@pytest.mark.gpu
def test_a_kernel_that_is_loaded_during_a_capture_reports_from_the_graph():
    import cupy

    kernel, stream = default_kernel(GATHERS["rows"], TABLE, indices()), cupy.cuda.Stream()
    x, at = cupy.asarray(TABLE), cupy.asarray(indices(9))
    with stream:
        cupy.empty((37, 40), "float32")  # the pool must not ask the driver for memory during the capture
        stream.begin_capture()
        result = kernel(x, at)
        stream.end_capture().launch()
        assert np.isnan(result.get()[3]).all()
    with pytest.raises(lw.Error, match="size 9"):
        kernel(x, at)

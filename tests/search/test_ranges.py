"""Tuning a range of sizes."""

import itertools
import logging
import signal
import threading
import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.api import tuning
from loopwright.cost_model.models.named import as_model
from loopwright.ir.algebra.reals import ARGUMENT, Real
from loopwright.ir.hardware.target import TARGETS
from loopwright.measure.binaries.binary import emit
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.resources import Resources
from loopwright.search.ranges.cells import Cell, cells_of, vector_multiples
from loopwright.search.ranges.choices import RangedKernel
from loopwright.search.ranges.covering import Covering
from loopwright.search.ranges.proposals import with_descent
from loopwright.search.ranges.range_search import Effort
from loopwright.search.ranges.telling_points import telling_points
from loopwright.search.ranges.widening import widened
from loopwright.search.scoring import Scorer
from support.benches import InProcess, ToyGpu
from support.ranged_programs import rms_norm, softmax

ROWS, COLUMNS = lw.Size("rows", 1, 300), lw.Size("columns", 5, 70)
SOFTMAX = lw.trace(softmax, lw.spec((ROWS, COLUMNS)))
NORM = lw.trace(rms_norm, lw.spec((lw.Size("rows", 1, 5000), 256)), lw.spec(256))


@pytest.mark.parametrize("most", [2, 10, 200])
@pytest.mark.parametrize("multiple", [1, 2, 4])
def test_every_size_is_in_a_cell_and_each_cell_is_timed_within_it(most, multiple):
    pipeline = lw.trace(softmax, lw.spec((ROWS, columns := lw.Size("columns", 5, 70, multiple=multiple))))
    cells = cells_of(pipeline, ["columns"], most)
    assert len(cells) <= most
    for point in itertools.product(range(1, 301), filter(columns.has, range(71))):
        assert any(all(map(lw.Size.has, cell.ranges, point)) for cell in cells)
    assert all(all(map(lw.Size.has, cell.ranges, cell.point)) for cell in cells)


def test_only_a_size_that_moves_the_starts_of_rows_has_two_kinds_of_cell():
    assert (vector_multiples(SOFTMAX), vector_multiples(NORM)) == ({"columns": 4}, {})
    assert {cell.point[1] % 4 == 0 for cell in cells_of(SOFTMAX, [], 40) if not cell.is_aligned} == {False}


def test_a_kernel_widens_along_its_rows_but_not_past_the_row_that_it_holds():
    pipeline = lw.trace(softmax, lw.spec((lw.Size("rows", 1, 9000), lw.Size("columns", 4, 9000, multiple=4))))
    schedule = lw.Space(pipeline.at(rows=2000, columns=1024), "h100").default.schedule
    cell = [size.between(900, top) for size, top in zip(pipeline.sizes.values(), (2000, 1024), strict=True)]
    assert [(size.least, size.most) for size in widened(schedule, pipeline, cell).ranges] == [(1, 9000), (4, 1024)]


class SizedBench:
    """Small arrays are fastest with few threads, and large ones with many. `fault` says where a kernel is wrong."""

    fault = staticmethod(lambda rows, threads: False)
    seen = None

    def __init__(self, pipeline):
        self.rows = next(iter(pipeline.inputs.values())).shape[0]

    def measure(self, binary, slow_us):
        (call, *_), is_ranged = binary.interface.calls, bool(binary.interface.scalars)
        if is_ranged:
            assert [scalar.value for scalar in binary.interface.scalars] == [self.rows]
            self.seen.add((binary.compiled.cubin, self.rows))
            if self.fault(self.rows, call.threads):
                return Outcome(Status.WRONG, message="1 of 8 elements is wrong")
        return Outcome(Status.OK, (10 + abs(np.log2(call.threads / (32 if self.rows < 100 else 256))),) * 3)

    def race(self, binaries):
        return [self.measure(binary, 0) for binary in binaries]


@pytest.fixture
def bench(monkeypatch):
    own = type("Bench", (SizedBench,), {"seen": set()})
    monkeypatch.setattr(tuning, "open_resources", lambda *_: Resources(InProcess(), [ToyGpu(own)]))
    monkeypatch.setattr("loopwright.search.ranges.range_search.MEASURED", Effort(14, 2, 1))
    return own


def threads_at(result, rows):
    return result.schedule.at(rows=rows).plan.launches[0].threads


def test_a_range_is_split_where_the_best_kernel_changes_and_each_part_is_checked_at_its_ends(bench, tmp_path):
    result = lw.tune(NORM, budget=16, store=tmp_path / "records")
    assert result.measured
    assert threads_at(result, 33) < threads_at(result, 3001)
    assert len(result.schedule.kernels) <= 3
    assert result.time_us == result.by_size[-1].time_us
    assert [each.sizes["rows"] for each in result.by_size] == sorted(each.sizes["rows"] for each in result.by_size)
    for kernel in result.schedule.kernels:
        served = [case.sizes[0] for case in result.schedule.cases if case.schedule == kernel]
        cubin = lw.build(kernel).cubin
        assert {(cubin, served[0].least), (cubin, served[-1].most)} <= bench.seen


def test_a_kernel_that_is_wrong_at_the_end_of_its_range_is_dropped(bench, tmp_path, caplog):
    right = lw.tune(NORM, budget=16, store=tmp_path / "records")
    (last,) = right.schedule.cases[-1].sizes
    assert last.least not in [each.sizes["rows"] for each in right.by_size]
    bench.fault = staticmethod(lambda rows, threads: (rows, threads) == (last.least, threads_at(right, 5000)))
    with caplog.at_level(logging.ERROR):
        result = lw.tune(NORM, budget=16, store=tmp_path / "records")
    assert "WRONG RESULT" in caplog.text
    assert right.schedule.cases[-1].schedule not in result.schedule.kernels


def test_the_error_names_the_size_at_which_the_last_kernel_was_wrong(bench, tmp_path):
    bench.fault = staticmethod(lambda rows, threads: rows == 1)
    with pytest.raises(lw.Error, match=r"no kernel works at \{'rows': 1\}.*1 of 8 elements is wrong"):
        lw.tune(NORM, seconds=1e-3, store=tmp_path / "records")


def test_no_cell_is_timed_at_a_row_of_one_element_if_it_has_a_longer():
    pipeline = lw.trace(softmax, lw.spec((64, lw.Size("n", 1, 2)), "float64"))
    assert {cell.point for cell in cells_of(pipeline, ["n"], 20)} == {(2,)}


def test_a_range_with_no_right_kernel_is_an_error(bench, tmp_path):
    bench.fault = staticmethod(lambda rows, threads: True)
    with pytest.raises(lw.Error, match=r"no kernel works at .*rows.*wrong"):
        lw.tune(NORM, budget=2, store=tmp_path / "records")


@pytest.fixture(scope="module")
def predicted():
    return lw.tune(SOFTMAX, budget=0, target="h100")


def test_with_no_gpu_a_range_gets_kernels_from_predictions(predicted):
    assert predicted.label == "predicted"
    for shape in (1, 5), (300, 70), (7, 32), (7, 33):
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(predicted.kernel.emulate(x), softmax(x), rtol=1e-5)


@pytest.mark.parametrize("budget", [0, 8])
def test_a_pipeline_in_which_only_a_float_varies_is_tuned(monkeypatch, tmp_path, budget):
    monkeypatch.setattr(tuning, "open_resources", lambda *_: Resources(InProcess(), [ToyGpu()]))
    pipeline = lw.trace(lambda x: x * Real(ARGUMENT, "factor", -10.0, 10.0), lw.spec(600))
    result = lw.tune(pipeline, budget=budget, store=tmp_path / "records")
    assert (result.measured, result.schedule.choices) == (budget > 0, ["always: choice 1"])


def test_a_range_is_saved_and_read_back(predicted):
    again = lw.Schedule.from_json(predicted.schedule.to_json())
    assert again == predicted.schedule
    assert lw.build(again).source == predicted.kernel.source


@pytest.mark.parametrize("expected", [nullcontext(), pytest.raises(lw.Error, match="cannot pin")])
def test_pins_hold_in_every_kernel_of_a_range(expected):
    name = "mean.vector" if isinstance(expected, nullcontext) else "mean.vectors"
    with expected:
        result = lw.tune(NORM, budget=0, target="h100", pin={name: 2})
        assert all("loads of 2" in str(kernel) for kernel in result.schedule.kernels)


@pytest.mark.gpu
def test_a_tuned_range_is_right_on_a_gpu(tmp_path):
    import cupy

    kernel = lw.tune(SOFTMAX, budget=4, store=tmp_path / "records").kernel
    for shape in itertools.product((1, 2, 33, 300), range(5, 71)):
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(kernel(cupy.asarray(x)).get(), softmax(x), rtol=1e-5)


def test_the_model_mends_decisions_that_were_borrowed_from_another_size():
    pipeline = lw.trace(lambda x: x / x.sum(axis=1, keepdims=True), lw.spec((4096, 256)))
    scorer = Scorer(lw.Space(pipeline, "h200"), as_model("learned"))
    starts = [{"sum.lanes": 32, "sum.reduce_warps": 2, "sum.row_warps": 1, "sum.vector": 1}]
    before, *after = scorer.predict(scorer.complete(with_descent(scorer, starts, 2)))
    assert after and max(after) < 0.98 * before


@pytest.mark.parametrize("planned", [[], [(9, 1027), (33, 1281), (199, 1279), (7, 1500)]])
def test_a_kernel_is_checked_at_its_ends_and_on_both_sides_of_its_shortest_and_longest_tiles(planned):
    pipeline = lw.trace(softmax, lw.spec((ROWS, columns := lw.Size("columns", 5, 4000))))
    ranges = ROWS, columns.between(1022, 1533)
    kernel = RangedKernel(ranges, "", {}, "", [[8], [4, 256, 2048]])
    points = telling_points(pipeline, kernel, [ranges], [], planned, 1e9)
    assert {(1, 1022), (300, 1533)} <= set(points)
    assert all(all(map(lw.Size.has, ranges, point)) for point in points)
    for tile in 4, 256:
        assert {(7, tile - 1), (1, 1)} <= {(rows % 8, length % tile) for rows, length in points}
    assert set(planned[1:3]) <= set(points)


def test_when_time_runs_out_the_other_cells_take_their_neighbours_kernels(bench, tmp_path):
    result = lw.tune(NORM, seconds=1e-3, store=tmp_path / "records")
    assert len(result.by_size) <= 4
    assert all(result.schedule.at(rows=rows).plan for rows in (1, 2, 50, 700, 5000))


def test_a_row_that_is_held_keeps_its_cells_range_and_tests_no_guard_twice():
    pipeline = lw.trace(softmax, lw.spec((ROWS, columns := lw.Size("columns", 4, 9000))))
    schedule = lw.Space(pipeline.at(rows=300, columns=4093), "h100", pin={"max.peel": 32}).default.schedule
    ranges, held = widened(schedule, pipeline, [ROWS, columns.between(3070, 4093)], ["columns"])
    assert (ranges[1].least, ranges[1].most) == (3070, 4093)
    kernel = lw.build(held)
    assert "+ 30) / 32" not in kernel.source
    for length in 3070, 3071, 3585, 4093:
        x = np.random.default_rng(0).normal(size=(5, length)).astype(np.float32)
        np.testing.assert_allclose(kernel.emulate(x), softmax(x), rtol=1e-5)


def test_a_small_budget_searches_at_fewer_sizes():
    efforts = [Effort(104, 8, 2).within(budget) for budget in (1, 8, 16, 1000)]
    assert efforts == [(26, 2, 2), (52, 4, 2), (104, 8, 2), (104, 8, 2)]


def test_ctrl_c_covers_the_range_with_checked_kernels_from_the_trials_so_far(bench, tmp_path, caplog):
    calls = itertools.count()

    def press_ctrl_c(trial):
        if next(calls) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            limit = time.monotonic() + 30
            while "Ctrl-C again" not in caplog.text and time.monotonic() < limit:
                time.sleep(0.01)

    result = lw.tune(NORM, budget=16, store=tmp_path / "records", progress=press_ctrl_c)
    assert (result.interrupted, result.measured, len(result.trials)) == (True, True, 2)
    for rows in 1, 5000:
        (case,) = (case for case in result.schedule.cases if case.sizes[0].has(rows))
        assert (lw.build(case.schedule).cubin, rows) in bench.seen


def test_a_cell_that_was_not_timed_keeps_a_neighbours_winner_that_a_narrower_kernel_has_since_beaten():
    low, high = (Cell((ROWS.between(*ends),), (ends[1],), True) for ends in ((1, 100), (101, 300)))
    wide, narrow = (RangedKernel(ranges, "", {}, "", [[]]) for ranges in ((ROWS,), low.ranges))
    covering = Covering(None, None, [low, high])
    covering.add(low, {wide: Outcome(Status.OK, (10.0,))})
    covering._note(low.point, {narrow: Outcome(Status.OK, (5.0,))})
    assert [part.kernel for part in covering.choose()] == [narrow, wide]


def test_a_malformed_like_is_refused_for_a_range():
    with pytest.raises(lw.Error, match="like must map"):
        lw.tune(NORM, budget=0, target="h100", like=[4])


def test_a_strided_convolution_over_a_range_of_widths_has_no_tensor_map_whose_corners_vary():
    def convolved(x, filters):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        return np.einsum("nhwcrs,krsc->nhwk", windows[:, ::2, ::3], filters)

    pipeline = lw.trace(convolved, lw.spec((3, 14, lw.Size("n", 3, 7), 64), "f16"), lw.spec((64, 3, 3, 64), "f16"))
    target = replace(TARGETS["h100"], sms=4)
    with pytest.raises(lw.Error, match="distance from the image's edge depends on a size"):
        emit(lw.Space(pipeline.at(n=7), target).default.schedule.on(pipeline))
    assert lw.tune(pipeline, budget=0, target=target).kernel.source

"""The measuring loop on a real card."""

import time
from contextlib import closing

import pytest

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.measure.binaries.binary import Binary
from loopwright.measure.outcome import Status
from loopwright.measure.runtime.device import require_card
from loopwright.measure.workers.bench_worker import BenchWorker
from support.sabotage import PIPELINE, sabotaged

pytestmark = pytest.mark.gpu


def binary_with(fault):
    target = require_card().target
    source, interface = sabotaged(fault, target)
    return Binary(compile_cuda(source, target.architecture), interface)


def test_faulty_kernels_get_no_time_and_the_bench_goes_on():
    expected = {
        **dict.fromkeys(["dropped tail", "unmasked tail", "missing write", "stray write"], Status.WRONG),
        "wild write": Status.LAUNCH_ERROR,
        "none": Status.OK,
    }
    with closing(BenchWorker(require_card())) as bench:
        for fault, status in expected.items():
            outcome = bench.measure(PIPELINE, binary_with(fault), 1e9)
            assert (outcome.status, outcome.time_us is None) == (status, fault != "none"), fault


def test_the_timer_leaves_out_the_hosts_time():
    from loopwright.measure.timing.helper_kernels import spin
    from loopwright.measure.timing.timer import time_in_turns

    def slow_host():
        time.sleep(0.005)
        spin(200)

    (samples,) = time_in_turns([slow_host], rounds=3, batch_us=1000)
    assert 150 < min(samples) < 4000


def test_a_very_long_call_is_timed_once():
    from loopwright.measure.timing.helper_kernels import spin
    from loopwright.measure.timing.timer import time_in_turns

    long, short = time_in_turns([lambda: spin(2e5), lambda: spin(200)], rounds=3, batch_us=1000)
    assert (len(long), len(short)) == (1, 3)


def test_tuning_again_reuses_the_stored_measurements(tmp_path):
    pipeline = lw.trace(lambda x: (x * x).sum(axis=0), lw.spec((3001, 517), "bf16"))
    first, second = (lw.tune(pipeline, budget=20, store=tmp_path / "records.sqlite") for _ in range(2))
    assert (first.measured, first.card) == (True, require_card().name)
    assert {trial.status for trial in first.trials} == {Status.OK}
    assert all(trial.reused for trial in second.trials)
    assert (second.schedule, second.time_us) == (first.schedule, first.time_us)


def test_a_workload_too_large_for_the_card_is_refused_at_once():
    with pytest.raises(lw.Error, match="take 256 GiB"):
        lw.tune(lw.trace(lambda x: x.sum(), lw.spec((1 << 20, 1 << 15), "f64")))


def test_a_slow_host_does_not_make_a_kernel_look_slow(monkeypatch):
    from loopwright.measure.runtime.launch import Launcher
    from loopwright.measure.timing.gpu_bench import GpuBench

    launch, delays = Launcher.launch, iter([0.2])
    monkeypatch.setattr(Launcher, "launch", lambda *arguments: time.sleep(next(delays, 0)) or launch(*arguments))
    outcome = GpuBench(PIPELINE).measure(binary_with("none"), slow_us=100_000)
    assert len(outcome.samples_us) > 1
    assert outcome.time_us < 100_000


def test_collecting_on_the_local_cards_resumes(tmp_path):
    pipeline, store = lw.trace(lambda x: x.max(axis=1), lw.spec((3001, 517))), tmp_path / "records.sqlite"
    first, second = (lw.collect(pipeline, records=records, store=store, devices=[0]) for records in (10, 24))
    assert (first.statuses, second.statuses, second.resumed) == ({"ok": 10}, {"ok": 14}, 10)
    assert set(lw.dataset.load(store).card) == {require_card().name}


def test_a_closed_bench_holds_none_of_the_cards_memory():
    import cupy

    from loopwright.measure.timing.gpu_bench import GpuBench

    pool, pipeline = cupy.get_default_memory_pool(), lw.trace(lambda x: x.sum(axis=1), lw.spec((8192, 4096)))
    pool.free_all_blocks()
    before, bench = pool.total_bytes(), GpuBench(pipeline)
    assert pool.total_bytes() >= before + (128 << 20)
    bench.close()
    assert pool.total_bytes() < before + (16 << 20)

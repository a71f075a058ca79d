"""Worker processes survive crashes and hangs, blame the right task, and end with their parent."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.outcome import Status
from loopwright.measure.workers.bench_worker import OPEN_BENCHES, BenchWorker
from loopwright.measure.workers.compilers import CompilerPool
from loopwright.measure.workers.processes import keeping_workers
from loopwright.measure.workers.resources import local_resources
from support.benches import FragileBench, toy_card

PIPELINE = lw.trace(lambda x: x + 1, lw.spec(64))


def with_warps(warps, target="h100"):
    return lw.Schedule(PIPELINE, target).split("add", "i", warps).bind("add", "i_inner", "warp")


def test_the_worker_comes_back_after_a_crash_a_hang_and_a_fault():
    binaries = [compile_schedule(with_warps(warps)).binary for warps in (1, 2, 3, 4)]
    with closing(BenchWorker(toy_card(), FragileBench, seconds=2)) as bench:
        crash, hang, fault, good = (bench.measure(PIPELINE, binary, 1e9) for binary in binaries)
        race = bench.race(PIPELINE, binaries[2:])
    assert (crash.status, crash.time_us) == (Status.LAUNCH_ERROR, None)
    assert hang.status is Status.TIMEOUT
    assert (fault.status, "illegal memory access" in fault.message) == (Status.LAUNCH_ERROR, True)
    assert good.status is Status.OK
    assert [outcome.status for outcome in race] == [Status.LAUNCH_ERROR, Status.OK]


def test_the_pool_keeps_order_and_reports_what_does_not_compile():
    from dataclasses import replace

    unknown_card = replace(with_warps(1).target, capability=7)
    with closing(CompilerPool(2)) as pool:
        first, failed, last = pool.map(compile_schedule, [with_warps(2), with_warps(1, unknown_card), with_warps(4)], 0)
    assert [built.binary.interface.calls[0].threads for built in (first, last)] == [64, 128]
    assert (failed.binary, "NVRTC refused" in failed.error) == (None, True)


def test_a_task_that_kills_its_process_costs_no_other_task_in_any_thread():
    def work(first):
        return list(
            pool.map(lambda n: os.abort() if n == 3 else time.sleep(0.02) or n, range(first, first + 6), "lost")
        )

    with closing(CompilerPool(2)) as pool, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, (0, 10))) == [[0, 1, 2, "lost", 4, 5], [*range(10, 16)]]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_pool_closes_quietly_on_tasks_that_were_given_up():
    with closing(CompilerPool(1)) as pool, closing(pool.map(time.sleep, [0] + [60] * 20, "lost")) as results:
        assert next(results) is None


def test_stop_waiting_frees_the_threads_that_wait_for_compilers(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    with keeping_workers():
        with local_resources([]) as resources, ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(list, resources.cores.map(time.sleep, [60], "lost"))
            resources.stop_waiting()
            assert waiting.exception(timeout=30)
        with local_resources([]) as resources:
            assert list(resources.cores.map(abs, [-1], "lost")) == [1]


def test_one_worker_serves_more_pipelines_than_it_keeps_open_and_outlives_one_that_cannot_open():
    def bench_of(pipeline):
        if pipeline.inputs["x"].size == 7:
            raise MemoryError("no room")
        return SimpleNamespace(measure=lambda *_: pipeline.inputs["x"].size, close=lambda: None)

    sizes = [*range(8, 10 + OPEN_BENCHES), 8]
    with closing(BenchWorker(toy_card(), bench_of)) as bench:
        with pytest.raises(lw.Error, match="MemoryError: no room"):
            bench.measure(lw.trace(lambda x: x + 1, lw.spec(7)), None, 0)
        assert [bench.measure(lw.trace(lambda x: x + 1, lw.spec(size)), None, 0) for size in sizes] == sizes


def test_no_kernel_is_blamed_for_a_worker_that_died_while_idle():
    with closing(BenchWorker(toy_card(), lambda _: SimpleNamespace(measure=lambda *_: os.getpid()))) as bench:
        os.kill(first := bench.measure(PIPELINE, None, 0), signal.SIGKILL)
        time.sleep(1)
        second = bench.measure(PIPELINE, None, 0)
    assert isinstance(second, int)
    assert second != first


def test_a_worker_that_grows_is_not_replaced():
    def bench_of(pipeline):
        ballast = bytearray(b"x") * (400 << 20)
        return SimpleNamespace(ballast=ballast, measure=lambda *_: time.sleep(0.6) or os.getpid())

    with closing(BenchWorker(toy_card(), bench_of)) as bench:
        pipelines = [PIPELINE, *[lw.trace(lambda x: x + 2, lw.spec(64))] * 3]
        assert len({bench.measure(pipeline, None, 0) for pipeline in pipelines}) == 1


def test_no_worker_outlives_a_killed_script_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time\n"
        "from loopwright.measure.workers.compilers import CompilerPool\n"
        "pool = CompilerPool(1)\n"
        "print(*pool.map(lambda _: os.getpid(), [0], None), flush=True)\n"
        "time.sleep(60)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/stat")
        assert status.exists()
        os.kill(parent.pid, signal.SIGKILL)

    def is_running():
        try:
            return status.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 20
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running()


def test_kept_workers_serve_the_next_search_and_then_end():
    def worker():
        with closing(CompilerPool(1)) as pool:
            return next(pool.map(lambda _: os.getpid(), [0], None))

    with keeping_workers():
        first, second = worker(), worker()
    assert first == second != worker()
    assert not Path(f"/proc/{first}").exists()

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import loopwright as lw
from loopwright.measure.binary import compile_schedule
from loopwright.measure.outcome import Status
from loopwright.measure.workers import BenchWorker, CompilerPool, keeping_workers
from support.benches import FragileBench

PIPELINE = lw.trace(lambda x: x + 1, lw.spec(64))


def with_warps(warps, target="h100"):
    return lw.Schedule(PIPELINE, target).split("add", "i", warps).bind("add", "i_inner", "warp")


def test_the_worker_comes_back_after_a_crash_a_hang_and_a_fault():
    binaries = [compile_schedule(with_warps(warps)) for warps in (1, 2, 3, 4)]
    with closing(BenchWorker(PIPELINE, FragileBench, seconds=2)) as bench:
        crash, hang, fault, good = (bench.measure(binary, 1e9) for binary in binaries)
        race = bench.race(binaries[2:])
    assert (crash.status, crash.time_us) == (Status.LAUNCH_ERROR, None)
    assert hang.status is Status.TIMEOUT
    assert (fault.status, "illegal memory access" in fault.message) == (Status.LAUNCH_ERROR, True)
    assert good.status is Status.OK
    assert [outcome.status for outcome in race] == [Status.LAUNCH_ERROR, Status.OK]


def test_the_pool_keeps_order_and_reports_what_does_not_compile():
    from dataclasses import replace

    unknown_card = replace(with_warps(1).target, capability=7)
    with closing(CompilerPool(2)) as pool:
        first, failed, last = pool.compile([with_warps(2), with_warps(1, unknown_card), with_warps(4)])
    assert [binary.interface.calls[0].threads for binary in (first, last)] == [64, 128]
    assert (failed.status, "NVRTC refused" in failed.message) == (Status.COMPILE_ERROR, True)


def test_no_worker_outlives_a_killed_script_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time\n"
        "from loopwright.measure.workers import CompilerPool\n"
        "pool = CompilerPool(1)\n"
        "print(pool.submit(os.getpid).result(), flush=True)\n"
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
            return pool.submit(os.getpid).result()

    with keeping_workers():
        first, second = worker(), worker()
    assert first == second != worker()
    assert not Path(f"/proc/{first}").exists()

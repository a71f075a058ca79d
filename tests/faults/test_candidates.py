"""Candidates that fail, and failures that are the machine's."""

import json
import os
import signal
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.measure.binaries import binary
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.bench_worker import BenchWorker
from loopwright.search.replay.runs import Run
from support.benches import ToyBench, WrongBench, toy_card

PIPELINE = lw.trace(lambda x: x * 2, lw.spec(65536))
QUICKLY = ["--strategy", "random", "--model", "analytic", "--no-early-stop", "--store", "records.sqlite", "--json"]


def failing(*statuses):
    """Return a class of bench whose first kernels fail in the given ways."""
    left = list(statuses)

    class FailingBench(ToyBench):
        def measure(self, binary, slow_us):
            return Outcome(left.pop(0), message="the cause") if left else super().measure(binary, slow_us)

    return FailingBench


def test_each_failure_is_recorded_as_such_and_the_search_goes_on(run, small, card, stored, monkeypatch):
    emit, spoilt = binary.emit, iter(["#error spoilt\n"])
    monkeypatch.setattr(binary, "emit", lambda schedule: (next(spoilt, "") + emit(schedule)[0], emit(schedule)[1]))
    card.bench = failing(Status.LAUNCH_ERROR, Status.TIMEOUT)
    code, out, _ = run("tune", *small, *QUICKLY, "--budget", "8")
    assert (code, {*json.loads(out)["failures"]}) == (0, {"compile error", "launch error", "timeout"})
    assert [record.status for record in stored()[:4]] == ["compile error", "launch error", "timeout", "ok"]
    assert "spoilt" in stored()[0].message


def test_if_every_candidate_fails_there_is_no_best(run, small, card):
    card.bench = failing(Status.TIMEOUT, Status.LAUNCH_ERROR)
    code, out, err = run("tune", *small, *QUICKLY, "--budget", "2", "--out", "out")
    assert (code, out, os.listdir("out")) == (2, "", [])
    assert "the first failure was: timeout: the cause" in err


def test_a_kernel_that_was_wrong_only_when_timed_again_is_never_taken_later(card):
    options = {"strategy": "random", "model": "analytic", "budget": 1, "store": "records.sqlite"}
    card.race = lambda pipeline, binaries: WrongBench(pipeline).race(binaries)
    with pytest.raises(lw.Error, match="wrong"):
        lw.tune(PIPELINE, **options)
    del card.race
    assert lw.tune(PIPELINE, **options | {"budget": 3}).trials[0].status is Status.WRONG


def test_a_lack_of_memory_is_told_from_a_kernels_fault():
    def measure(fault, slow_us):
        if fault is None:
            os.kill(os.getpid(), signal.SIGKILL)
        raise fault

    faults = [RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), None]
    with closing(BenchWorker(toy_card(), lambda _: SimpleNamespace(measure=measure))) as bench:
        assert [bench.measure(PIPELINE, fault, 0).status for fault in faults] == [Status.NOT_RUN] * 2


def test_a_kernel_that_found_no_memory_is_not_stored_and_is_tried_again(run, small, card, stored, caplog):
    card.bench = failing(Status.NOT_RUN)
    first, second = (json.loads(run("tune", *small, *QUICKLY, "--budget", "3")[1]) for _ in range(2))
    assert (first["failures"], second["failures"], second["reused"]) == ({"not run": 1}, {}, 2)
    assert [record.status for record in stored()] == ["ok"] * 3
    assert caplog.text.count("was not run") == 1


def test_a_collection_counts_only_what_it_stored(card, stored):
    card.bench = failing(Status.NOT_RUN)
    report = lw.collect(PIPELINE, each=3, model="analytic", store="records.sqlite")
    assert (report.measured, report.statuses, len(stored())) == (3, {"not run": 1, "ok": 3}, 3)


def test_a_comparison_does_not_resume_from_a_run_that_lacked_memory(tmp_path):
    for status in (Status.NOT_RUN, Status.TIMEOUT):
        Run(statuses=[status.value]).save(tmp_path / "run.json")
        assert (Run.load(tmp_path / "run.json") is None) == (status is Status.NOT_RUN)


def test_a_workload_too_large_for_the_card_is_refused_before_the_search(run, card):
    Path("large.py").write_text("total = lambda x: x.sum()")
    code, _, err = run("tune", "large.py:total", "--input", "1048576x32768", *QUICKLY)
    assert (code, "take 128 GiB, and toy h100 has 64 GiB" in err, card.measured) == (2, True, {})


def test_a_job_that_was_suspended_blames_no_kernel(start):
    script = start(
        "-c",
        "import time, types\n"
        "import loopwright as lw\n"
        "from loopwright.measure.workers.bench_worker import BenchWorker\n"
        "from support.benches import toy_card\n"
        "def measure(*_):\n"
        "    print('begun', flush=True)\n"
        "    return [time.sleep(0.05) for _ in range(8)] and 'ended'\n"
        "bench = BenchWorker(toy_card(), lambda _: types.SimpleNamespace(measure=measure), seconds=2)\n"
        "print(bench.measure(lw.trace(abs, lw.spec(8)), None, 0))\n"
        "bench.close()\n",
    )
    assert script.stderr.readline() == "begun\n"
    os.killpg(script.pid, signal.SIGSTOP)
    time.sleep(2.2)
    os.killpg(script.pid, signal.SIGCONT)
    assert script.communicate(timeout=60)[0] == "ended\n"


def test_an_empty_race_leaves_the_same_worker_in_place():
    def bench_of(pipeline):
        return SimpleNamespace(race=lambda _: time.sleep(0.1) or [os.getpid()], measure=lambda *_: os.getpid())

    with closing(BenchWorker(toy_card(), bench_of)) as bench:
        assert bench.race(PIPELINE, []) == [bench.measure(PIPELINE, None, 0)]

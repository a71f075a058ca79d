"""Collecting, with the real compiler and store, and stand-ins for the cards."""

import itertools
import json
import math
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

import loopwright as lw
from loopwright.cost_model.models.named import as_model
from loopwright.datasets.records.store import Store
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.resources import Resources, of_one_model
from loopwright.search.collection.collector import Collector, Job
from loopwright.search.collection.tally import Tally
from loopwright.support.errors import DeviceError
from support.benches import InProcess, ToyBench, ToyGpu, toy_card

FIRST, SECOND = (replace(lw.trace(lambda x: x.sum(axis=1), lw.spec((n, 2048))), name=f"sum{n}") for n in (256, 512))
SMALL = {f"sum.{name}": 1 for name in ("split", "cluster", "rows", "row_warps", "unroll")}
SMALL |= {"sum.lanes": 32, "sum.vector": 4, "sum.streaming": "none", "sum.loads": "direct"}


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "records.sqlite")) as store:
        yield store


def collect(store, *jobs, gpus=None, **limits):
    resources = Resources(InProcess(), gpus or [ToyGpu()])
    return Collector(resources, store, as_model("learned"), Tally("toy", **limits)).run(jobs)


def first_timings(store):
    return [record for record in store.records() if not record.repeat]


@pytest.mark.slow
def test_guided_rounds_make_the_fast_end_dense(store):
    report = collect(store, Job(FIRST, 80))
    records = first_timings(store)
    assert report.measured == len({record.code_hash for record in records}) == 80
    guided, drawn = ([r.time_us for r in records[48:] if r.origin == origin] for origin in ("guided", "random"))
    assert sum(guided) / len(guided) < 0.7 * sum(drawn) / len(drawn)
    assert Counter(record.origin for record in store.records())["repeat"] == 2


def test_a_run_that_was_cut_short_resumes_to_the_same_limit(store):
    def fail_at_seven(report):
        if report.measured == 7:
            raise OSError("the power is cut")

    with pytest.raises(OSError, match="power"):
        collect(store, Job(FIRST, 10), Job(SECOND, 10), records=16, progress=fail_at_seven)
    kept = first_timings(store)
    report = collect(store, Job(FIRST, 10), Job(SECOND, 10), records=16)
    assert (report.resumed, report.measured) == (len(kept), 16 - len(kept))
    assert 7 <= len(kept) < 16
    assert sorted(Counter(record.digest for record in first_timings(store)).values()) == [6, 10]
    assert collect(store, Job(FIRST, 10), Job(SECOND, 10), records=16).measured == 0


def test_a_deadline_ends_an_endless_run(store):
    resources, tally = Resources(InProcess(), [ToyGpu()]), Tally("toy", deadline=time.monotonic() + 0.2)
    assert Collector(resources, store, as_model("analytic"), tally).run(itertools.repeat(Job(FIRST, 80))).workloads == 0


def test_an_exhaustive_run_gives_every_path_a_record_and_resumes(store):
    paths = [candidate.answers for candidate in lw.Space(FIRST, "h100", pin=SMALL).candidates()]
    assert collect(store, Job(FIRST, None, SMALL), records=2).measured == 2
    assert collect(store, Job(FIRST, None, SMALL)).measured == len(paths) - 2 > 0
    assert sorted(map(str, paths)) == sorted(str(json.loads(record.decisions)) for record in first_timings(store))


def test_a_space_smaller_than_the_request_ends(store):
    assert collect(store, Job(FIRST, 1000, SMALL)).measured == len([*lw.Space(FIRST, "h100", pin=SMALL).candidates()])


def test_failures_are_records_and_a_workload_that_cannot_be_measured_is_skipped(store):
    class Picky(ToyBench):
        def measure(self, binary, slow_us):
            if self.pipeline == SECOND:
                raise DeviceError("no room for its reference")
            return Outcome(Status.TIMEOUT, message="it hung")

    report = collect(store, Job(SECOND, 3), Job(FIRST, 3), gpus=[ToyGpu(Picky)])
    assert [(r.status, r.time_us, r.message) for r in first_timings(store)] == [("timeout", None, "it hung")] * 3
    assert (len(report.skipped), "no room" in report.skipped[0]) == (1, True)


def test_it_is_an_error_if_no_workload_can_be_measured(store):
    with pytest.raises(lw.Error, match=r"no workload could be measured.*take 256 GiB"):
        collect(store, Job(lw.trace(lambda x: x.sum(), lw.spec((1 << 20, 1 << 15), "f64")), 3))


def test_stale_records_do_not_count_as_done(store, tmp_path):
    collect(store, Job(FIRST, 3))
    with closing(Store(tmp_path / "old.sqlite")) as old:
        old.add(r._replace(source_hash="old", code_hash=f"old {r.code_hash}") for r in first_timings(store))
        report = collect(old, Job(FIRST, 3))
    assert (report.resumed, report.measured) == (0, 3)


def test_a_card_that_joins_is_used(store, monkeypatch):
    monkeypatch.setattr("loopwright.search.collection.collector.PIPELINES_A_GPU", 1)
    monkeypatch.setattr("loopwright.search.collection.collector.LOOK_SECONDS", 0.01)
    gpus, late = [ToyGpu()], [ToyGpu(card=toy_card(1))]
    resources = Resources(InProcess(), gpus, lambda: gpus.extend([late.pop()] if late else []))
    Collector(resources, store, as_model("analytic"), Tally("toy")).run([Job(FIRST, 8), Job(SECOND, 2)])
    assert (gpus[0].measured[SECOND.name], gpus[1].measured[SECOND.name] > 0) == (0, True)


def test_every_card_is_used_and_its_drift_is_seen(store):
    class Tiring(ToyBench):
        def measure(self, binary, slow_us):
            return Outcome(Status.OK, (12.0 if gpus[1].measured[self.pipeline.name] > 1 else 10.0,))

    gpus = [ToyGpu(card=toy_card(0)), ToyGpu(Tiring, toy_card(1))]
    report = collect(store, Job(FIRST, 3), Job(SECOND, 3), gpus=gpus)
    assert len({record.device for record in first_timings(store)}) == 2
    assert math.isclose(report.drift, 0.2)


def test_cards_of_different_models_are_never_used_together(caplog):
    cards = [toy_card(0), toy_card(1, "a100"), toy_card(2)]
    assert (of_one_model(cards, None), of_one_model(cards, "A100")) == (cards[::2], [cards[1]])
    assert "toy a100" in caplog.text
    with pytest.raises(lw.Error, match=r"no GPU is the target 'h200'; there is only h100 .*, a100"):
        of_one_model(cards, "h200")

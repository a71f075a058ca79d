"""Composed spaces: planned by the real rules, measured on a stand-in for the card, and replayed."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.models.named import as_model
from loopwright.datasets.records import compositions, splits
from loopwright.datasets.records.record import Origin
from loopwright.datasets.records.store import Store
from loopwright.datasets.workloads.composed_spaces import GROUPED_STAGES
from loopwright.datasets.workloads.stencils import blur_once
from loopwright.ir.hardware.target import as_target
from loopwright.ir.schedule.parts import cut
from loopwright.measure.binaries.binary import source_of
from loopwright.measure.workers.resources import Resources
from loopwright.search.collection.collector import Collector, Job
from loopwright.search.collection.composing import composed, jobs_of
from loopwright.search.collection.tally import Tally
from loopwright.search.replay import sources
from support.benches import InProcess, ToyGpu

PIPELINE = replace(lw.trace(lambda x: np.exp(blur_once(x * x)).cumsum(axis=1), lw.spec((256, 512))), name="program")
FREE = {
    "default": ({"*.inline": (True, False), "*.in_reader": (True, False)}, {"*.warps": (2,), "*.row_warps": (2,)}),
    "anderson2021": ({"*.place": ("root", "block")}, {"*.threads_j": (64,)}),
    "li2018": ({}, {}),
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    known = [composed(PIPELINE, as_target("h100"), *FREE[rules], InProcess(), rules) for rules in FREE]
    with closing(Store(tmp_path_factory.mktemp("composed") / "records.sqlite")) as store:
        collector = Collector(Resources(InProcess(), [ToyGpu()]), store, as_model("analytic"), Tally("toy"))
        collector.run(job for each in known for job in jobs_of(each))
        return [record for record in store.records() if not record.repeat], known


@pytest.fixture
def replay(measured):
    (found,) = sources.of_records(*measured)
    return found


def test_each_kernel_is_measured_once_and_the_optimum_is_exact(measured, replay):
    candidates = list(replay.table("default").candidates())
    trials = list(replay.runner("default").run(candidates, [1.0] * len(candidates)))
    assert len(replay.rows["default"]) < len(candidates) == replay.size("default")
    assert min(trial.time_us for trial in trials) == pytest.approx(replay.optimum_of("default"))
    assert {trial.label for trial in trials if len(trial.kernels) > 1} == {"composed"}
    assert splits.split(measured[0], "workloads")[0] == []


@pytest.mark.parametrize("rules", FREE)
def test_a_path_is_the_whole_schedule_of_the_kernels_that_were_measured(replay, rules):
    table, generator = replay.table(rules), random.Random(0)
    for candidate in [table.default, *(table.draw(generator) for _ in range(6))]:
        ours = [source_of(kernel.schedule) for _, kernel in candidate.source.kernels]
        assert [source_of(part.schedule) for part in cut(candidate.schedule)] == ours


def test_a_grouping_with_an_unmeasured_kernel_is_left_out(measured, replay):
    records, (composition, *_) = measured
    missing = composition.places[-1].digest
    (smaller,) = sources.of_records([record for record in records if record.digest != missing], [composition])
    assert 0 < len([*smaller.table("default").candidates()]) == smaller.size("default") < replay.size("default")


def test_compare_labels_composed_times_and_gives_each_method_its_own_share(replay, monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "shipped", lambda: {"program": replay})
    found = lw.compare("program", strategies=["beam", "li2018"], budget=20, seeds=2, out=tmp_path)
    beam, li2018 = found["results"]
    assert (found["spaces"][0]["times"], beam["share"]["mean"], li2018["own_share"]["mean"]) == ("composed", 1, 1)
    assert li2018["share"]["mean"] == pytest.approx(replay.optimum_us / replay.optimum_of("li2018"))
    assert "composed of kernels" in lw.report(tmp_path)
    assert (tmp_path / "results.csv").read_text().splitlines()[1].endswith(",composed")


def test_compositions_are_stored_whole(measured, tmp_path):
    compositions.write(measured[1], path := tmp_path / "compositions.json.gz")
    assert compositions.read(path) == measured[1]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(lw.Error, match="cannot read"):
        compositions.read(path)


@pytest.mark.parametrize("name", GROUPED_STAGES)
def test_the_free_stages_are_those_of_the_application(name):
    assert set(GROUPED_STAGES[name]) <= {stage.name for stage in lw.workloads.get(name).stages}


def test_a_kernel_that_two_jobs_share_is_in_the_tables_of_both(tmp_path):
    kernel = lw.trace(lambda x: x * 2, lw.spec((256, 512)))
    jobs = [Job(kernel, None, pin, free={"*.row_warps": (1, 2)}) for pin in ({}, {"multiply.streaming": "none"})]
    with closing(Store(tmp_path / "records.sqlite")) as store:
        for job in jobs:
            Collector(Resources(InProcess(), [ToyGpu()]), store, as_model("analytic"), Tally("toy")).run([job])
        counts = Counter(record.pins for record in store.records(Origin.COMPOSED))
    assert list(counts.values()) == [len([*jobs[0].space("h100").candidates()])] * 2

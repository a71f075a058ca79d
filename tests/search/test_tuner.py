"""The tuning loop with the real compiler, model and store, and a stand-in for the card."""

import itertools
import random
import time
from contextlib import closing
from operator import attrgetter

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.models.analytic import AnalyticModel
from loopwright.cost_model.models.named import as_model
from loopwright.cost_model.roofline.bounds import roofline_us
from loopwright.datasets.records.store import Store
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.compilers import CompilerPool
from loopwright.search.scoring import Scorer
from loopwright.search.strategies import STRATEGIES
from loopwright.search.tuning.recording import Recorder
from loopwright.search.tuning.runners import DeviceRunner
from loopwright.search.tuning.tuner import search
from support.benches import InProcess, ToyBench, ToyGpu, WrongBench

PIPELINE = lw.trace(lambda x: x.sum(axis=1), lw.spec((256, 2048)))
PINS = {"sum.split": 1, "sum.cluster": 1, "sum.streaming": "none", "sum.rows": 1}
"""These leave hundreds of schedules, which are quick to describe and compile."""


@pytest.fixture
def tune(tmp_path):
    def tune(strategy="random", *, seed=0, budget=20, bench=ToyBench, store="records", model="learned", **options):
        scorer = Scorer(lw.Space(PIPELINE, "h100", pin=PINS), as_model(model))
        with closing(Store(tmp_path / store)) as records:
            runner = DeviceRunner(Recorder(PIPELINE, ToyGpu(bench), records), InProcess())
            return search(scorer, STRATEGIES[strategy].strategy(scorer, seed), runner, budget, **options)

    return tune


def keys(found):
    return [trial.key for trial in found.trials]


@pytest.mark.parametrize("strategy", ["beam", "optuna", "random"])
@pytest.mark.slow
def test_a_seed_fixes_a_search(tune, strategy):
    first, again, other = tune(strategy), tune(strategy, store="again"), tune(strategy, seed=1)
    assert len(set(keys(first))) == 20
    assert keys(first) == keys(again) != keys(other)
    assert first.best.time_us == min(trial.time_us for trial in first.trials)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["beam", "optuna"])
def test_a_guided_search_learns_from_its_times(tune, strategy):
    times = [trial.time_us for trial in tune(strategy, budget=48).trials]
    assert sum(times[32:]) < sum(times[:16])


def test_an_interrupted_run_loses_nothing_and_resumes(tune, tmp_path):
    counter = itertools.count(1)

    def press_ctrl_c(trial):
        if next(counter) == 7:
            raise KeyboardInterrupt

    cut = tune(progress=press_ctrl_c)
    assert (cut.interrupted, cut.best.time_us) == (True, min(trial.time_us for trial in cut.trials))
    with closing(Store(tmp_path / "records")) as store:
        assert [record.schedule for record in store.records()] == [t.schedule for t in cut.trials if not t.reused]
    resumed = tune()
    assert all(trial.reused for trial in resumed.trials[:7])
    assert not all(trial.reused for trial in resumed.trials[7:])
    assert tune(bench=WrongBench).best.key == resumed.best.key  # this bench would fail whatever it was asked


def test_a_deadline_ends_the_search_once_there_is_a_time(tune):
    assert len(tune(deadline=0).trials) == 1


def test_wrong_results_are_recorded_shown_and_never_returned(tune, tmp_path, caplog):
    with pytest.raises(lw.Error, match=r"none of 3 candidates works.*wrong: 1 of 8 elements"):
        tune(bench=WrongBench, budget=3)
    assert "WRONG RESULT" in caplog.text
    with closing(Store(tmp_path / "records")) as store:
        assert [record.outcome.status for record in store.records()] == [Status.WRONG] * 3


def test_workers_load_what_they_need_before_they_are_asked(tmp_path):
    class Describe:
        def __reduce__(self):
            return lambda: (tmp_path / "loaded").touch() or attrgetter("key"), ()

    with closing(CompilerPool(2)) as cores:
        scorer = Scorer(lw.Space(PIPELINE, "h100", pin=PINS), AnalyticModel(), cores, describe=Describe())
        with scorer.warming_up():
            patience = time.monotonic() + 60
            while not (tmp_path / "loaded").exists():
                assert time.monotonic() < patience
                time.sleep(0.02)
            assert [point.description == point.key for point in scorer.draw(random.Random(0), 3)] == [True] * 3


def steady(time_us):
    class SteadyBench(ToyBench):
        def measure(self, binary, slow_us):
            return Outcome(Status.OK, (time_us,))

    return SteadyBench


def test_a_search_stops_at_the_floor_unless_told_not_to(tune):
    at_the_floor = steady(1.07 * roofline_us(PIPELINE, lw.Space(PIPELINE, "h100").target))
    found = tune(bench=at_the_floor, early_stop=True)
    assert (len(found.trials), found.stopped_early) == (16, "the floor is reached")
    assert len(tune(bench=at_the_floor).trials) == 20


def test_a_floor_that_a_measurement_has_beaten_stops_nothing(tune):
    found = tune(bench=steady(0.9 * roofline_us(PIPELINE, lw.Space(PIPELINE, "h100").target)), early_stop=True)
    assert (len(found.trials), found.stopped_early) == (20, None)


def test_only_a_strategy_that_has_looked_around_may_find_no_gain_likely(tune):
    class Sure(AnalyticModel):
        def predict(self, descriptions):
            return np.full(len(descriptions), 50.0)

        def uncertainty(self, descriptions):
            return np.full(len(descriptions), doubt)

    for strategy, doubt in [("beam", 0.1), ("random", 0.001)]:  # noqa: B007
        found = tune(strategy, bench=steady(50.0), budget=33, early_stop=True, model=Sure())
        assert (len(found.trials), found.stopped_early) == (33, None)

    doubt = 0.001
    found = tune("beam", bench=steady(50.0), budget=64, early_stop=True, model=Sure())
    assert found.stopped_early == "no gain is likely"
    assert 32 < len(found.trials) <= 48
    space = lw.Space(PIPELINE, "h100", pin=PINS)
    leader = space.at(found.trials[0].key)
    neighbours = [space.complete({**leader.answers, d.name: c}) for d in leader.decisions for c in d.neighbours]
    assert {trial.key for trial in found.trials[32:]} <= {each.key for each in neighbours if each}


def test_with_nothing_measured_a_doubtful_favourite_loses_to_a_sure_runner_up():
    class Doubtful(AnalyticModel):
        def describe(self, schedule):
            return schedule.plan.launches[0].threads >= 512

        def predict(self, descriptions):
            return np.where(descriptions, 9.0, 10.0)

        def uncertainty(self, descriptions):
            return np.where(descriptions, 0.5, 0.01)

    result = lw.tune(PIPELINE, strategy="random", budget=0, model=Doubtful())
    assert (result.measured, result.time_us, min(trial.time_us for trial in result.trials)) == (False, 10, 9)

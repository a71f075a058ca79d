"""Tuning a pipeline kernel by kernel, with the real compiler, model and store, and a stand-in for the card."""

import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.records.store import Store
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.ir.schedule.kernels import Members
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.resources import Resources
from loopwright.search.recombination import Timed, recombined
from loopwright.search.tree.trial import KernelTime
from support.benches import InProcess, ToyGpu


class AddingBench:
    """Each launch takes a made-up time, which grows with its bytes and is least with 128 threads."""

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def measure(self, binary, slow_us):
        buffers, calls = binary.interface.buffers, binary.interface.calls
        sizes = [max(buffers[number].bytes for number in call.arguments) for call in calls]
        times = (
            5 + size / 1e4 * (1 + abs(np.log2(call.threads / 128))) for size, call in zip(sizes, calls, strict=True)
        )
        return Outcome(Status.OK, (float(sum(times)),))

    def race(self, binaries):
        return [self.measure(binary, 0) for binary in binaries]


class CountingGpu(ToyGpu):
    def __init__(self):
        super().__init__(AddingBench)
        self.by_pipeline = Counter()

    def measure(self, pipeline, binary, slow_us):
        self.by_pipeline[pipeline] += 1
        return super().measure(pipeline, binary, slow_us)


@pytest.fixture
def gpu(monkeypatch):
    gpu = CountingGpu()
    monkeypatch.setattr("loopwright.api.tuning.open_resources", lambda *_: Resources(InProcess(), [gpu]))
    return gpu


@pytest.fixture
def tune(gpu, tmp_path):
    def tune(pipeline, **options):
        defaults = {"store": tmp_path / "store", "model": "analytic", "budget": 8, "early_stop": False}
        return lw.tune(pipeline, **defaults | options)

    return tune


def maps(*sizes):
    """Independent kernels that are quick to compile."""
    return lw.trace(lambda *arrays: tuple(x * 2 for x in arrays), *map(lw.spec, sizes))


def records(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        return store.records()


def test_trials_are_composed_and_the_result_is_measured_whole(tune, tmp_path):
    pipeline = maps(1 << 16, 1 << 17)
    result = tune(pipeline)
    assert {(trial.measured, trial.composed) for trial in result.trials} == {(False, True)}
    assert (result.measured, result.composed) == (True, False)
    assert result.time_us <= min(trial.time_us for trial in result.trials) + 0.01
    origins = {(record.digest == fingerprint(pipeline), record.origin) for record in records(tmp_path)}
    assert origins == {(True, "finalist"), (False, "tuning")}
    assert all(record.replayed() for record in records(tmp_path))


def test_a_kernel_is_timed_once_however_often_it_recurs(tune, gpu):
    result = tune(maps(*[1 << 16] * 5))
    assert len(gpu.by_pipeline) == 1
    assert 1 < gpu.by_pipeline.total() <= len(result.trials)
    assert len({launch.threads for launch in result.schedule.plan.launches}) == 1


def test_another_pipeline_reuses_a_kernel_from_the_store(tune, gpu):
    tune(maps(1 << 16, 1 << 16), strategy="random")
    (kernel, before), = gpu.by_pipeline.items()  # fmt: skip
    other = lw.trace(lambda first, second: (first * 2, second * 2), lw.spec(1 << 16), lw.spec(1 << 16))
    assert all(trial.reused for trial in tune(other, strategy="random").trials)
    assert gpu.by_pipeline == {kernel: before}


def test_a_pipeline_of_one_kernel_reuses_what_was_timed_under_other_names(tune, gpu):
    first = tune(lw.trace(lambda x: x * 2, lw.spec(1 << 16)))
    before = gpu.by_pipeline.total()
    again = tune(lw.trace(lambda image: image * 2, lw.spec(1 << 16)))
    assert (gpu.by_pipeline.total(), again.measured, again.time_us) == (before, True, first.time_us)
    assert not tune(lw.trace(lambda image: image * 3, lw.spec(1 << 16))).trials[0].reused


def test_the_slow_kernel_gets_most_of_the_measurements(tune, gpu):
    tune(maps(1 << 22, 1 << 14), budget=14)
    counts = {pipeline.outputs[0].shape[0]: count for pipeline, count in gpu.by_pipeline.items()}
    assert counts[1 << 22] >= 2 * counts[1 << 14]


def test_the_winner_has_the_best_kernels_of_all_trials(tune):
    result = tune(maps(1 << 16, 1 << 17, 1 << 18), strategy="random", seed=1)
    by_stage = [{min(k.members.own, key=len): k.time_us for k in trial.kernels} for trial in result.trials]
    best_us = sum(min(times[stage] for times in by_stage) for stage in by_stage[0])
    assert result.time_us == pytest.approx(best_us, abs=0.01)
    assert best_us < min(trial.time_us for trial in result.trials) - 1


@pytest.mark.parametrize("strategy", ["optuna", "descent", "exhaustive"])
def test_other_strategies_get_composed_times_too(tune, strategy):
    result = tune(maps(1 << 16, 1 << 17), strategy=strategy)
    assert ([trial.composed for trial in result.trials], result.measured) == ([True] * 8, True)


def test_pins_hold_in_every_trial(tune):
    result = tune(maps(1 << 16, 1 << 16), pin={"multiply_2.vector": 1})
    assert {trial.decisions["multiply_2.vector"] for trial in result.trials} == {1}
    assert len(result.trials) > 2


def test_a_kernel_that_cannot_be_checked_alone_has_its_pipeline_timed_whole(tune, gpu):
    class WholeOnly(AddingBench):
        def measure(self, binary, slow_us):
            return super().measure(binary, slow_us) if len(self.pipeline.outputs) > 1 else Outcome(Status.UNCHECKED)

    gpu.bench = WholeOnly
    result = tune(maps(1 << 16, 1 << 17))
    assert {(trial.measured, trial.composed, trial.status) for trial in result.trials} == {(True, False, Status.OK)}


def test_a_failed_kernel_fails_its_trial_and_is_never_in_the_winner(tune, gpu):
    class Fussy(AddingBench):
        def measure(self, binary, slow_us):
            is_refused = any(call.threads == 128 for call in binary.interface.calls)
            return Outcome(Status.LAUNCH_ERROR, message="no") if is_refused else super().measure(binary, slow_us)

    gpu.bench = Fussy
    result = tune(maps(1 << 16, 1 << 17), strategy="random")
    assert (Status.LAUNCH_ERROR, None, "no") in {(t.status, t.time_us, t.message) for t in result.trials}
    assert 128 not in {launch.threads for launch in result.schedule.plan.launches}


def test_your_own_strategy_gets_whole_times_unless_you_ask(tune):
    class Default:
        def __init__(self, scorer, seed):
            self.left = [scorer.space.default]

        def ask(self, count):
            return [self.left.pop()] if self.left else []

        def tell(self, trials):
            pass

    pipeline = maps(1 << 16, 1 << 17)
    assert tune(pipeline, strategy=Default).trials[0].measured
    assert tune(pipeline, strategy=Default, by_kernel=True).trials[0].composed
    assert all(trial.measured for trial in tune(pipeline, by_kernel=False, strategy="random").trials)


def test_composed_times_are_labelled_wherever_they_are_shown(gpu, run):
    Path("two.py").write_text("both = lambda x, y: (x * 2, y * 2)")
    inputs = ["--input", "65536", "--input", "131072", "--model", "analytic"]
    _, out, err = run("tune", "two.py:both", *inputs, "--budget", "7", "--store", "store", "--out", "out")
    assert ("µs composed" in err, "µs measured" in err, "µs measured" in out) == (True, False, True)
    assert all(trial["composed"] for trial in json.loads(Path("out/run.json").read_text())["trials"])
    run("report", "out", "--out", "page.html")
    assert ("composed µs" in (page := Path("page.html").read_text()), "measured µs" in page) == (True, False)


def test_an_interrupted_search_does_not_call_its_time_measured(tune):
    def interrupt(trial):
        raise KeyboardInterrupt

    result = tune(maps(1 << 16, 1 << 17), progress=interrupt)
    assert (result.interrupted, result.measured, result.composed) == (True, False, True)


def test_a_search_that_starts_from_another_size_goes_on(tune):
    assert len(tune(maps(1 << 16, 1 << 17), like={"multiply.vector": 2}, early_stop=True).trials) == 8


class WrongInTheFirstRace(AddingBench):
    races = 0

    def race(self, binaries):
        type(self).races += 1
        if type(self).races == 1:
            return [Outcome(Status.WRONG, message="a race")] * len(binaries)
        return self.later_race(binaries)

    later_race = AddingBench.race


def wrong_hashes(tmp_path):
    return {record.code_hash for record in records(tmp_path) if record.status == Status.WRONG}


def test_a_whole_schedule_that_was_ever_wrong_never_wins(tune, gpu, tmp_path):
    gpu.bench = type("Bench", (WrongInTheFirstRace,), {})
    for budget in (12, 13):
        result = tune(maps(1 << 16, 1 << 17), strategy="random", budget=budget)
        assert compile_schedule(result.schedule).binary.code_hash not in wrong_hashes(tmp_path)
    assert len(wrong_hashes(tmp_path)) == 6


def test_ctrl_c_does_not_return_a_finalist_that_has_failed(tune, gpu, tmp_path):
    def interrupt(self, binaries):
        raise KeyboardInterrupt

    gpu.bench = type("Bench", (WrongInTheFirstRace,), {"later_race": interrupt})
    result = tune(maps(1 << 16, 1 << 17), strategy="random", budget=12)
    assert result.interrupted
    assert compile_schedule(result.schedule).binary.code_hash not in wrong_hashes(tmp_path)


def test_past_its_time_a_search_goes_on_until_a_candidate_works(tune, gpu):
    pipeline = maps(1 << 16, 1 << 17)
    usual = {launch.threads for launch in lw.Space(pipeline, "h100").default.schedule.plan.launches}

    class Fussy(AddingBench):
        def measure(self, binary, slow_us):
            is_refused = any(call.threads in usual for call in binary.interface.calls)
            return Outcome(Status.LAUNCH_ERROR) if is_refused else super().measure(binary, slow_us)

    gpu.bench = Fussy
    assert tune(pipeline, seconds=1e-3, budget=None).measured


def test_with_nothing_measured_repeated_kernels_cost_no_more_to_search(monkeypatch):
    walked, walk = Counter(), lw.Space.walk

    def counting(space, answer):
        walked[count] += len(space.pipeline.stages)
        return walk(space, answer)

    monkeypatch.setattr(lw.Space, "walk", counting)
    monkeypatch.setattr("loopwright.api.tuning.CompilerPool", lambda _: InProcess())
    for count in (2, 20):
        sums = lw.trace(lambda *arrays: tuple(x.sum(axis=1) for x in arrays), *[lw.spec((4096, 3000))] * count)
        lw.tune(sums, budget=0, model="analytic")
    assert walked[20] < 1.5 * walked[2]


def timed(answers, *kernels):
    return Timed(answers, [KernelTime(Members(frozenset(own), frozenset(more), ()), us) for own, more, us in kernels])


def test_regions_are_compared_whole_where_two_schedules_group_them_differently():
    fused = timed({"a.inline": True, "b.tile": 1, "c.tile": 1}, ("b", "a", 5.0), ("c", "", 9.0))
    apart = timed(
        {"a.inline": False, "a.tile": 2, "b.tile": 2, "c.tile": 2}, ("a", "", 4.0), ("b", "", 4.0), ("c", "", 1.0)
    )
    assert recombined([fused, apart]).answers == {"a.inline": True, "b.tile": 1, "c.tile": 2}

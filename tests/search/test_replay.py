"""Every strategy in a measured table, and the statistics of their runs."""

import pickle
import struct
from collections import Counter
from types import SimpleNamespace

import numpy as np
import optuna
import pytest

import loopwright as lw
from loopwright.cost_model.models.decisions import DecisionModel
from loopwright.datasets.records.other_tuners import Row
from loopwright.measure.outcome import Status
from loopwright.search.replay import sources as replay
from loopwright.search.replay import statistics
from loopwright.search.replay.runs import Run, run_once
from loopwright.search.replay.spaces import ComposedReplay, Replay
from loopwright.search.replay.table import ReplayRunner
from loopwright.search.scoring import Scorer
from loopwright.search.strategies import STRATEGIES
from loopwright.search.tree.decision_tree import Candidate
from loopwright.search.tree.decisions import Decision
from support.tables import CONFIGURATIONS, OPTIMUM_US, ROW_SUM, cache_text, milliseconds

SEARCHES = ["beam", "optuna", "evolution", "bayes", "descent", "random", "exhaustive", "anderson2021"]


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tables") / "toy.json").write_text(cache_text())
    (space,) = replay.from_file(path)
    table, runner = space.table("default"), ReplayRunner(space.by_key("default"))

    def search(strategy, budget, seed=0):
        strategy = STRATEGIES[strategy].strategy if isinstance(strategy, str) else strategy
        return run_once(Scorer(table, DecisionModel()), strategy, runner, budget, seed)

    return search


@pytest.mark.parametrize("strategy", SEARCHES)
def test_a_long_search_takes_each_configuration_once_failures_too(search, strategy):
    run = search(strategy, 1000)
    assert sorted(map(str, run.decisions)) == sorted(map(str, CONFIGURATIONS))
    assert run.times_us == [milliseconds(**each) and 1e3 * milliseconds(**each) for each in run.decisions]
    assert run.best_us == OPTIMUM_US


@pytest.mark.parametrize("strategy", [name for name in SEARCHES if name != "exhaustive"])
def test_a_seed_fixes_a_run(search, strategy):
    first, again, other = (search(strategy, 40, seed).decisions for seed in (0, 0, 1))
    assert len(first) == 40
    assert first == again != other


@pytest.mark.parametrize("strategy", ["beam", "optuna", "evolution", "bayes", "descent"])
def test_what_learns_finds_the_optimum_in_a_third_of_the_space(search, strategy):
    assert [search(strategy, 46, seed).best_us for seed in range(4)] == [OPTIMUM_US] * 4


@pytest.mark.parametrize(("strategy", "count"), [("li2018", 1), ("anderson2021-one-shot", 1), ("anderson2021-top5", 5)])
def test_the_published_modes_measure_no_more_than_they_say(search, strategy, count):
    assert len(search(strategy, 50).times_us) == count


def test_what_was_never_measured_gets_no_time(search):
    class Inventive:
        def __init__(self, scorer, seed):
            self.ask = lambda count: [Candidate((Decision("block", (512,), 512),), None)]
            self.tell = print

    with pytest.raises(lw.Error, match="never measured"):
        search(Inventive, 5)


@pytest.mark.parametrize("sampler", ["nsga2", lambda seed: optuna.samplers.RandomSampler(seed)], ids=["named", "made"])
def test_optunas_own_tools_open_the_study(search, sampler, tmp_path):
    run = search(lw.optuna_search(sampler, study=tmp_path / "a study.db"), 8)
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/a study.db")
    assert study.best_trial.user_attrs == {"decisions": run.best, "time_us": run.best_us, "measured": True}


@pytest.mark.filterwarnings("error")
def test_cmaes_takes_words_too_without_a_warning_for_each(caplog, monkeypatch):
    pytest.importorskip("cmaes")
    monkeypatch.setattr(optuna.logging.get_logger("optuna"), "propagate", True)
    pipeline = lw.trace(lambda x: x.sum(axis=0), lw.spec((512, 512)))
    result = lw.tune(pipeline, strategy="optuna-cmaes", budget=20, target="a100", early_stop=False)
    assert len(result.trials) == 20
    assert "sampled independently" not in caplog.text


def test_a_strategy_is_shown_no_times():
    space = replay.shipped()[ROW_SUM]
    assert struct.pack(">d", space.optimum_us) in pickle.dumps(space.by_key("default"))
    assert struct.pack(">d", space.optimum_us) not in pickle.dumps(space.table("default"))


def test_a_strategy_that_repeats_itself_is_told_so(search):
    def stuck(scorer, seed):
        return SimpleNamespace(ask=lambda count: [scorer.space.default], tell=len)

    with pytest.warns(UserWarning, match="repeats candidates"):
        assert len(search(stuck, 5).times_us) == 5
    with pytest.raises(lw.Error, match="has no `tell`"):
        search(lambda scorer, seed: SimpleNamespace(ask=list), 5)


def test_the_small_float32_spaces_come_with_the_baselines_own():
    listed = {name: space for name, space in replay.shipped().items() if not isinstance(space, ComposedReplay)}
    for name, space in listed.items():
        has_baselines = "_float32_" in name and space.size("default") <= 2000
        assert set(space.rows) == ({"default", "li2018", "anderson2021"} if has_baselines else {"default"})
        for rules in space.rows.keys() - {"default"}:
            schedule = space.records[0].schedule
            today = lw.Space(schedule.pipeline, schedule.target, rules=rules).default
            assert space.table(rules).default.schedule == today.schedule


@pytest.mark.slow
def test_a_composed_schedule_has_the_launches_that_were_measured():
    """The known exceptions are the narrowest levels of pyramids under Anderson2021's rules; see docs/dataset.md."""

    def launches(schedule):
        return Counter((x.blocks, x.threads, x.shared_bytes) for x in schedule.plan.launches)

    differing = {}
    for name, space in replay.shipped().items():
        for rules in space.compositions if isinstance(space, ComposedReplay) else ():
            whole = space.table(rules).default.source
            alone = sum((launches(kernel.source.schedule) for _, kernel in whole.kernels), Counter())
            if others := launches(whole.schedule) - alone:
                differing[name.split("_")[0], rules] = others.total()
    assert differing == {(name, "anderson2021"): n for name, n in (("lens", 5), ("interpolate", 2), ("local", 1))}


def runs(*times):
    return [
        Run(
            [{"time": time} for time in each],
            times_us=each,
            seconds=[*range(1, len(each) + 1)],
            best_us=min(filter(None, each)),
        )
        for each in times
    ]


def test_a_summary_counts_failures_and_runs_that_never_arrive():
    summary = statistics.summarise(runs([None, 20, 10, 40], [40, 20], [10]), best_us=10, budget=4, wanted_share=0.98)
    assert (summary["measurements_to_share"], summary["median_measurements_to_share"]) == ([3, None, 1], 3)
    assert summary["by_measurements"]["mean"] == pytest.approx([1.25 / 3, 2 / 3, 2.5 / 3, 2.5 / 3])
    assert summary["share"] == pytest.approx({"mean": 2.5 / 3, "low": 0.5, "high": 1})
    assert (summary["failures"], summary["by_seconds"]["mean"][-1]) == ([1, 0, 0], pytest.approx(2.5 / 3))


def test_a_paired_test_sees_a_small_steady_lead_and_not_noise():
    base = np.linspace(10, 30, 12)
    methods = {"a": base, "slower": base * 1.01, "noisy": base + np.resize([0.1, -0.1], 12)}
    tests = statistics.paired_tests({name: runs(*([t] for t in times)) for name, times in methods.items()}, 10, 1, 0)
    found = {test["second"]: test for test in tests if test["first"] == "a" and test["measure"] == "final"}
    assert found["slower"]["p"] == 2 / 2**12
    assert found["slower"]["p"] < found["slower"]["adjusted_p"] < 0.01 < 0.5 < found["noisy"]["p"]


def final_test(first, second, noise):
    return statistics.paired_tests({"a": runs(*([t] for t in first)), "b": runs(*([t] for t in second))}, 10, 1, noise)[
        0
    ]


def test_identical_runs_count_once():
    test = final_test([10] * 20, [12] * 20, 0)
    assert (test["pairs"], test["p"], test["lead"]) == (1, 1, pytest.approx(1 / 6))
    assert statistics.summarise(runs(*[[12]] * 20), 10, 1, 0.98)["distinct_runs"] == 1


def test_a_difference_within_the_noise_is_a_tie():
    base = np.linspace(10, 30, 12)
    tied, apart = (final_test(base, base * 1.005, noise) for noise in (0.008, 0.002))
    assert (tied["ties"], tied["p"], apart["ties"], apart["p"]) == (12, 1, 0, 2 / 2**12)
    shares = np.array([[1, 0.999, 0.5], [0.5, 1, 0.9]])
    assert statistics.ranks(shares, np.array([0.01, 0.01])).tolist() == [[1.5, 1.5, 3], [3, 1, 2]]


def test_importance_names_the_decision_that_sets_the_time():
    shares = statistics.importance(CONFIGURATIONS, [1 + each["tile"] for each in CONFIGURATIONS])
    assert next(iter(shares.items())) == ("tile", pytest.approx(1))


def test_the_optimum_of_a_table_with_repeated_answers_can_be_reached():
    rows = [Row({"a": a}, Status.OK, us) for a, us in ((1, 10.0), (2, 12.0), (1, 8.0))]
    assert Replay("table", None, {"default": rows}).optimum_us == 10

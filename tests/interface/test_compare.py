"""`compare`, replayed and live, and the plug-ins that it takes."""

import json
from pathlib import Path

import pandas as pd
import pytest

import loopwright as lw
from loopwright import plugins
from loopwright.cost_model.models.analytic import AnalyticModel
from loopwright.measure.workers.processes import keeping_workers
from loopwright.measure.workers.resources import Resources
from support.benches import InProcess, ToyGpu
from support.tables import OPTIMUM_US, ROW_SUM, cache_text, some_row_sums

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = lw.trace(lambda x: x.sum(axis=1), lw.spec((256, 2048)))


@pytest.fixture(autouse=True)
def files(run):
    Path("toy.json").write_text(cache_text())
    some_row_sums().to_parquet("rows.parquet")


@pytest.fixture
def compare(run):
    def compare(*arguments):
        code, out, err = run("compare", *arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return compare


def bests(comparison):
    return {result["method"]: result["best_us"] for result in comparison["results"]}


@pytest.mark.slow
def test_a_comparison_leaves_its_files_resumes_and_repeats(run, compare):
    command = ["toy.json", "--strategies", "descent,random", "--budget", "30", "--out", "out"]
    first = compare(*command, "--seeds", "2")
    assert [(r["space"], r["strategy"], r["optimum_us"], len(r["best_us"])) for r in first["results"]] == [
        ("toy", strategy, OPTIMUM_US, 2) for strategy in ("descent", "random")
    ]
    trials = pd.read_csv("out/trials.csv")
    assert trials.groupby(["method", "seed"]).time_us.min().tolist() == [t for ts in bests(first).values() for t in ts]
    assert trials.seconds.max() > 30 * 0.25  # the costs that the file records
    assert b"descent" in Path("out/seconds.svg").read_bytes()
    assert Path("out/measurements.pdf").read_bytes().startswith(b"%PDF")

    damaged, *kept = Path("out/runs").iterdir()
    damaged.write_text("{")
    stamps = [path.stat().st_mtime_ns for path in kept]
    longer = compare(*command, "--seeds", "3")
    assert {method: times[:2] for method, times in bests(longer).items()} == bests(first)
    assert [path.stat().st_mtime_ns for path in kept] == stamps
    code, out, _ = run("compare", "out/repeat.toml", "--jobs", "1", "--out", "again")
    assert (code, "paired tests" in out) == (0, True)
    assert bests(json.loads(Path("again/comparison.json").read_text())) == bests(longer)


def test_an_edited_plug_in_is_run_again(compare):
    found = []
    for block in (16, 64):
        Path("mine.py").write_text(
            "class Mine:\n"
            "    def __init__(self, scorer, seed): self.space = scorer.space\n"
            f"    def ask(self, n): return [self.space.complete(dict(block={block}, tile=8, unroll=1, cache='no'))]\n"
            "    def tell(self, trials): pass\n"
        )
        found += bests(compare("toy.json", "--strategies=mine.py:Mine", "--budget=1", "--seeds=1", "--out=o")).values()
    assert found == [[500], [700]]


def test_an_edit_to_a_module_that_a_plug_in_imports_is_run_again(compare):
    Path("mine.py").write_text(
        "from my_settings import answers\n"
        "class Mine:\n"
        "    def __init__(self, scorer, seed): self.space = scorer.space\n"
        "    def ask(self, n): return [self.space.complete(answers())]\n"
        "    def tell(self, trials): pass\n"
    )
    Path("my_settings.py").write_text(
        "import my_block\ndef answers(): return dict(block=my_block.SIZE, tile=8, unroll=1, cache='no')"
    )
    found = []
    with keeping_workers():
        for block in (16, 64, 64):
            Path("my_block.py").write_text(f"SIZE = {block}")
            options = "--strategies=mine.py:Mine", "--budget=1", "--seeds=1", "--out=o"
            found += bests(compare("toy.json", *options)).values()
    assert found == [[500], [700], [700]]
    assert len(list(Path("o/runs").glob("*.json"))) == 2


CARELESS = """
import random
import numpy as np

class Careless:
    asked = []
    def __init__(self, scorer, seed): self.space = scorer.space
    def ask(self, count):
        print("asking")
        answers = self.space.default.answers
        answers["block"], answers["unroll"] = random.choice([8, 16, 32]), int(np.random.choice([1, 2, 4]))
        self.asked.append(count)
        return [self.space.complete(answers)] if len(self.asked) == 1 else []
    def tell(self, trials): pass

class Broken(Careless):
    def ask(self, count): return 3
"""


def test_a_careless_plug_in_changes_no_other_run(run, compare):
    Path("mine.py").write_text(CARELESS)
    options = ["toy.json", "--budget=3", "--seeds=4", "--jobs=1"]
    first = bests(compare(*options, "--strategies=mine.py:Careless,descent"))
    assert all(first["mine.py:Careless"])
    assert bests(compare(*options, "--strategies=descent,mine.py:Careless")) == first
    assert bests(compare(*options, "--strategies=descent")) == {"descent": first["descent"]}
    assert "in mine.py:Broken, seed 0, on toy" in run("compare", *options, "--strategies=mine.py:Broken")[2]
    assert json.loads(run("tune", "row_sum", "--budget=0", "--strategy=mine.py:Careless", "--json")[1])["trials"] == 1


@pytest.mark.slow
def test_a_model_is_trained_only_if_it_is_new_and_a_run_needs_it(compare, monkeypatch):
    Path("mine.py").write_text(
        "import loopwright as lw\n"
        "class Flat(lw.CostModel):\n"
        "    describe = fit = staticmethod(lambda _: 0)\n"
        "    def predict(self, descriptions): return [1.0] * len(descriptions)\n"
        "    load = classmethod(lambda cls, path: cls())\n"
    )
    trained = []
    monkeypatch.setattr("loopwright.api.training.train", lambda *data, model: trained.append(model) or model)
    for model in ("mine.py:Flat", "mine.py:Flat", "mine.py:Flat=toy.json"):
        found = compare("rows.parquet", "--strategies=beam", f"--models={model}", "--seeds=1", "--budget=2", "--out=o")
        assert len(trained) == 1
    assert found["results"][0]["pinned"] == json.loads(some_row_sums().pins.iloc[0]) != {}


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda schedule, stage, choose: "tile", "must return a schedule or None, not str"),
        (lambda schedule, stage, choose: choose("vector", [1, 2], 1) and None, "'sum.vector' twice"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rule, cause):
    with pytest.raises(lw.Error, match=cause):
        lw.Space(SMALL, rules=[rule])


@pytest.mark.slow
def test_the_examples_plug_in_with_no_edit_to_the_package(compare):
    table = lw.dataset.load()
    table[table.kind == "running_max"].groupby("workload").head(8).to_parquet("train.parquet")
    models = [f"{EXAMPLES}/own_model.py:GraphForest", f"{EXAMPLES}/own_features.py:launch_shape", "learned"]
    options = [f"--strategies={EXAMPLES}/own_strategy.py:HillClimb", f"--models={','.join(models)}"]
    with keeping_workers():
        found = compare("rows.parquet", *options, "--train=train.parquet", "--budget=100", "--seeds=1")
    assert [result["model"] for result in found["results"]] == models
    assert list(bests(found).values()) == [[some_row_sums().time_us.min()]] * 3
    assert len({str(result["predictions"]) for result in found["results"]}) == 3
    for part in ("strategy", "model", "features", "rule"):
        assert len((EXAMPLES / f"own_{part}.py").read_text().splitlines()) < 40


def test_the_example_rule_poses_its_decisions_and_gives_a_right_kernel(machine):
    pipeline = lw.trace(lambda x: x.max(axis=1), lw.spec((37, 301)))
    result = lw.tune(pipeline, rules=f"{EXAMPLES}/own_rule.py:warp_a_row", budget=0)
    assert set(result.decisions) == {"max.warps", "max.unroll"}
    machine.check(result.schedule)


def test_a_feature_set_is_saved_and_loaded(run):
    name = f"{EXAMPLES}/own_features.py:launch_shape"
    assert run("train", "rows.parquet", "--model", name, "--split", "none", "--out", "m.npz")[0] == 0
    assert lw.tune(SMALL, model=f"{name}=m.npz", strategy="random", budget=0).time_us > 0
    assert "was trained on" in run("compare", "rows.parquet", "--models", f"{name}=m.npz")[2]


def test_an_installed_package_adds_a_strategy(run, compare, monkeypatch):
    Path("idea-1.dist-info").mkdir()
    Path("idea-1.dist-info/METADATA").write_text("Name: idea\nVersion: 1\n")
    Path("idea-1.dist-info/entry_points.txt").write_text("[loopwright.strategies]\nclimb = own_strategy:HillClimb\n")
    for folder in (Path.cwd(), EXAMPLES):
        monkeypatch.syspath_prepend(folder)
    assert "own_strategy:HillClimb" in run("list", "strategies", "--json")[1]
    assert bests(compare("toy.json", "--strategies=climb", "--seeds=1")) == {"climb": [OPTIMUM_US]}
    assert plugins.files_of("climb") == [EXAMPLES / "own_strategy.py"]  # so an edit there is run again


def test_the_baselines_are_replayed_in_their_own_spaces():
    strategies = ["li2018", "anderson2021-top5"]
    li, anderson = lw.compare(ROW_SUM, strategies=strategies, seeds=1)["results"]
    assert (li["rules"], li["measurements"], anderson["model"], anderson["measurements"]) == (
        "li2018",
        [1],
        "anderson2021",
        [5],
    )
    assert min(li["best_us"] + anderson["best_us"]) > 4 * li["optimum_us"]


def test_a_baseline_stays_out_of_the_spaces_that_lack_its_rules(caplog):
    found = lw.compare("toy.json", ROW_SUM, strategies=["random", "li2018"], budget=2, seeds=1)
    ran = [(result["space"], result["method"]) for result in found["results"]]
    assert ran == [("toy", "random"), (ROW_SUM, "random"), (ROW_SUM, "li2018")]
    assert "li2018 is left out where its rules were not measured: toy" in caplog.text
    alone = lw.compare("toy.json", ROW_SUM, strategies=["li2018"], seeds=1)
    assert [space["space"] for space in alone["spaces"]] == [ROW_SUM]


def test_live_space_strategy_and_model_vary_independently(monkeypatch):
    gpu = ToyGpu()
    monkeypatch.setattr("loopwright.comparing.spaces.open_resources", lambda *_: Resources(InProcess(), [gpu]))
    options = {"models": {"plain": AnalyticModel(), "trained": "network"}, "rules": ["li2018", "anderson2021"]}
    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((16384, 64)))
    found = lw.compare(pipeline, strategies=["optuna", "random"], budget=2, seeds=1, **options)
    labels = ["optuna + plain", "optuna + trained", "random"]
    assert list(bests(found)) == [f"{label} + {rules}" for label in labels for rules in options["rules"]]
    assert (found["spaces"][0]["optimum_us"], found["spaces"][0]["card"]) == (None, "toy h100")
    assert gpu.measured.total() == 3 * (1 + 2)  # no run reuses another's


@pytest.mark.gpu
def test_a_live_comparison_finds_a_schedule_that_profile_accepts(run):
    found = lw.compare(SMALL, strategies=["random", "li2018"], budget=3, seeds=1)
    assert [result["failures"] for result in found["results"]] == [[0], [0]]
    Path("schedule.json").write_text(json.dumps(found["spaces"][0]["best_schedule"]))
    code, out, _ = run("profile", ".", "--json")
    assert (code, json.loads(out)["status"]) == (0, "ok")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rowsum"], "did you mean 'row_sum'"),
        (["missing.json"], "cannot read missing.json"),
        (["toy.json", "--strategies", "bean"], "did you mean 'beam'"),
        (["toy.json", "--strategies", "beam,beam"], "given twice"),
        (["toy.json", "--strategies", "li2018"], "not measured under the rules 'li2018'"),
        (["toy.json", "--strategies", "größe 1.py"], "name a class or function"),
        (["toy.json", "--models", "learned"], "has no schedules"),
        (["toy.json", "--train", "nope.parquet"], "cannot train on nope.parquet"),
        (["toy.json", "--seeds", "0"], "seeds must be"),
        (["toy.json", "--share", "98"], "share must be"),
        (["toy.json", "--pin", "tile=2"], "are for live spaces"),
        (["toy.json", "--out", "toy.json"], "cannot write"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(run, arguments, cause):
    code, out, err = run("compare", *arguments)
    assert (code, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("spaces = [", "not TOML"),
        pytest.param("spaces = " + "[" * 5000, "not TOML", id="nested deeply"),
        pytest.param("#" * 2**20, "over the limit of 1,048,576", id="too long"),
        ("budget = 3", "names no spaces"),
        ('spaces = "toy.json"\nbudgt = 3', "did you mean 'budget'"),
        ('spaces = "toy.json"\nbudget = "3"', "budget must be a whole number"),
    ],
)
def test_a_mistake_in_an_experiment_exits_2_with_its_cause(run, text, cause):
    Path("e.toml").write_text(text, "utf-8-sig")
    code, _, err = run("compare", "e.toml")
    assert (code, cause in err) == (2, True)


def test_several_spaces_open_with_one_result(run):
    Path("other.json").write_text(cache_text())
    code, out, _ = run("compare", "toy.json", "other.json", "--strategies=random,descent", "--budget=20", "--out=o")
    found = json.loads(Path("o/comparison.json").read_text())
    assert (code, out.split()[:3]) == (0, ["over", "2", "spaces"])
    for overall, result in zip(found["overall"]["methods"], found["results"], strict=False):
        assert overall["share"]["mean"] == pytest.approx(result["share"]["mean"])
    assert pd.read_csv("o/overall.csv").rank_mean.sum() == 3
    assert 'width="237.6pt"' in Path("o/measurements.svg").read_text()
    assert "Over all spaces" in lw.report("o")


def test_with_no_gpu_a_pipeline_is_compared_on_predicted_times(monkeypatch, caplog):
    monkeypatch.setattr("loopwright.comparing.spaces.open_resources", lambda *arguments: None)
    found = lw.compare(SMALL, strategies=["beam", "random"], budget=8, seeds=1, target="a100")
    (space,), best = found["spaces"], lw.Schedule.from_json(json.dumps(found["spaces"][0]["best_schedule"]))
    assert (space["times"], space["card"], found["results"][0]["model"]) == ("predicted", "a100", "analytic")
    model = plugins.model("learned")
    assert space["best_us"] == pytest.approx(model.predict([model.describe(best)])[0])
    assert "none measured" in lw.report(found)
    assert "predicts" in caplog.text


def test_stale_records_are_replayed_with_a_note_and_trials_are_charged_for(run, caplog):
    table = some_row_sums()
    refused = table.steps.str.replace('"sum"', '"gone"')
    table.assign(steps=refused, source_hash="old").to_parquet("old.parquet")
    code, out, _ = run("compare", "old.parquet", "--strategies=beam", "--budget=10", "--seeds=1")
    assert (code, "stale" in out, "compiler has changed" in caplog.text) == (0, True, True)
    found = lw.compare("rows.parquet", strategies=["random"], budget=10, seeds=1)
    assert (found["spaces"][0]["stale"], found["results"][0]["seconds"][0] > 10 * 0.02) == (False, True)

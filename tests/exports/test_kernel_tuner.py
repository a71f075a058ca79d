"""Kernel Tuner itself reads the exported files, and its strategies drive the exported script."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest

import loopwright as lw
from loopwright.datasets.records import files
from loopwright.datasets.records.other_tuners import read_other_tuners
from loopwright.measure.workers.resources import Resources
from support.benches import InProcess, ToyGpu
from support.consumers import AWKWARD_NAMES, need_module
from support.records import drawn, record_of, row_sums

need_module("kernel_tuner")

SPACE = row_sums(64)
SMALL = lw.trace(lambda x: x.sum(axis=1), lw.spec((4, 6)))


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    monkeypatch.setattr("loopwright.exports.kernel_tuner.files.CompilerPool", InProcess)


@pytest.fixture(scope="module")
def records():
    timed = [record_of(candidate, 5.0 + number * 7 % 23) for number, candidate in enumerate(drawn(SPACE, 24))]
    failures = zip(timed, ("compile error", "wrong", "timeout"), strict=False)
    return [r._replace(status=status, time_us=None, samples_us=()) for r, status in failures] + timed[3:]


def exported(folder, records, schedule=SPACE.default.schedule, **options):
    files.write(records, folder / "store.sqlite")
    paths = lw.export(schedule, "kernel-tuner", folder, store=folder / "store.sqlite", **options)
    return dict(zip(("script", "schedule", "cache", "t4"), paths, strict=False))


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")
        return json.loads(capsys.readouterr().out)

    return run


def fastest(records):
    return min((record for record in records if record.time_us), key=lambda record: record.time_us)


def test_simulation_mode_finds_the_fastest_record_with_no_loopwright(tmp_path, records):
    path = exported(tmp_path, records)["script"]
    start = "import runpy, sys; sys.modules['loopwright'] = None; runpy.run_path(sys.argv.pop(1), {}, '__main__')"
    command = [sys.executable, "-c", start, path, "--replay", "--strategy", "brute_force"]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    best = fastest(records)
    assert (found["time_us"], found["trials"], found["card"]) == (pytest.approx(best.time_us), len(records), best.card)
    assert json.loads(best.decisions).items() <= found["decisions"].items()


@pytest.mark.parametrize("strategy", ["genetic_algorithm", "random_sample", "simulated_annealing", "greedy_ils"])
def test_a_replay_keeps_to_its_budget_and_to_recorded_times(tmp_path, records, script, strategy):
    found = script(exported(tmp_path, records)["script"], "--replay", "--strategy", strategy, "--budget", 10)
    assert 1 <= found["trials"] <= 10
    assert round(found["time_us"], 6) in [record.time_us for record in records]


def test_a_local_search_goes_on_where_there_is_no_neighbour(tmp_path, records, script):
    apart = [record._replace(decisions=json.dumps({"a": n, "b": n})) for n, record in enumerate(records[3:9])]
    assert script(exported(tmp_path, apart)["script"], "--replay", "--strategy", "greedy_ils")["trials"] == len(apart)


def test_kernel_tuners_own_one_line_replay_reads_the_cache(tmp_path):
    import kernel_tuner

    timed = [record_of(each, 3.0 + number) for number, each in enumerate(drawn(lw.Space(SMALL, "h100"), 6))]
    cache = exported(tmp_path, timed, timed[0].schedule)["cache"]
    results, environment = kernel_tuner.tune_cache(str(cache), lang="CUDA", quiet=True)
    assert (len(results), environment["best_config"]["time"]) == (len(timed), 0.003)


def test_both_files_hold_every_outcome_and_t4_meets_its_schema(tmp_path, records):
    import jsonschema
    from kernel_tuner.file_utils import output_file_schema

    paths = exported(tmp_path, records)
    jsonschema.validate(json.loads(paths["t4"].read_text()), output_file_schema("results")[1])
    cache, t4 = (read_other_tuners(paths[kind])[0] for kind in ("cache", "t4"))
    assert [row.time_us for row in cache] == [row.time_us for row in t4] == pytest.approx([r.time_us for r in records])
    assert [row.status for row in t4] == [record.status for record in records]


def test_other_cards_other_pipelines_repeats_and_stale_records_are_left_out(tmp_path, records):
    kept, other_card = records[3:6], records[6]._replace(card="another")
    stale = records[7]._replace(source_hash="old", code_hash="old")
    repeat = records[3]._replace(repeat="again", time_us=1.0)
    outdated = kept[0]._replace(source_hash="older", code_hash="older", time_us=2.0, date="2001-01-01T00:00:00")
    paths = exported(tmp_path, [repeat, outdated, *kept, other_card, stale, record_of(row_sums(32).default)])
    assert [row.time_us for row in read_other_tuners(paths["cache"])[0]] == pytest.approx([r.time_us for r in kept])


def test_the_shipped_measurements_are_exported_by_default(tmp_path):
    shipped = [record for record in files.read() if record.origin == "exhaustive"]
    cache = lw.export(shipped[0].schedule, "kernel-tuner", tmp_path)[2]
    rows, card = read_other_tuners(cache)
    assert card == shipped[0].card
    assert len(rows) >= sum(record.digest == shipped[0].digest for record in shipped) >= 500


def test_with_no_records_there_is_no_cache_and_a_replay_says_so(tmp_path, script, capsys):
    paths = exported(tmp_path, [])
    assert list(paths) == ["script", "schedule"]
    with pytest.raises(SystemExit, match="2"):
        script(paths["script"], "--replay")
    assert "found no measurements" in capsys.readouterr().err


def test_a_reformatted_cache_replays_and_a_damaged_or_foreign_one_is_refused(tmp_path, records, script, capsys):
    paths = exported(tmp_path, records, name="mine")
    text, replay = paths["cache"].read_text(), (paths["script"], "--replay", "--strategy", "brute_force")
    paths["cache"].write_text(json.dumps(json.loads(text), indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert script(*replay)["time_us"] == pytest.approx(fastest(records).time_us)
    lw.export(
        row_sums(32).default.schedule, "kernel-tuner", tmp_path / "other", name="mine", store=tmp_path / "store.sqlite"
    )
    for path, content, cause in (
        (paths["schedule"], (tmp_path / "other" / paths["schedule"].name).read_text(), "another pipeline's export"),
        (paths["cache"], text[:99], "is damaged"),
        (paths["cache"], text.replace('"time": ', '"time": -', 1), "wrong parameter or time"),
    ):
        before = path.read_bytes()
        path.write_text(content)
        with pytest.raises(SystemExit, match="2"):
            script(*replay)
        assert cause in capsys.readouterr().err
        path.write_bytes(before)


@pytest.mark.parametrize(("strategy", "most"), [("genetic_algorithm", 300), ("brute_force", 40), ("mls", 20_000)])
def test_kernel_tuner_searches_our_space(tmp_path, script, monkeypatch, strategy, most):
    gpu = ToyGpu()
    monkeypatch.setattr("loopwright.api.tuning.open_resources", lambda *_: Resources(InProcess(), [gpu]))
    path = exported(tmp_path, [], lw.Space(SMALL, "h100").default.schedule)["script"]
    found = script(path, "--strategy", strategy, "--budget", 6, "--most", most, "--store", "live.sqlite")
    measured = files.read(["live.sqlite"])
    assert (found["trials"], found["card"], found["time_us"]) == (6, gpu.card.name, fastest(measured).time_us)
    winner = lw.Schedule.from_json((tmp_path / "best.schedule.json").read_text())
    assert winner == lw.Space(SMALL, "h100").complete(found["decisions"]).schedule


def test_predicted_times_are_never_given_to_kernel_tuner(tmp_path, script, monkeypatch, capsys):
    monkeypatch.setattr("loopwright.api.tuning.open_resources", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        script(exported(tmp_path, [], lw.Space(SMALL, "h100").default.schedule)["script"], "--most", 20)
    assert "no GPU here is the target h100" in capsys.readouterr().err


@pytest.mark.gpu
def test_kernel_tuner_searches_on_the_gpu(tmp_path, script):
    path = exported(tmp_path, [], lw.Space(SMALL).default.schedule)["script"]
    found = script(path, "--budget", 8, "--most", 200, "--store", "live.sqlite")
    assert found["trials"] == 8
    assert found["time_us"] in [record.time_us for record in files.read(["live.sqlite"])]


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_awkward_names_are_harmless(tmp_path, records, script, name):
    renamed = [r._replace(card=name, decisions=json.dumps({f"{name}.x": n})) for n, r in enumerate(records[3:6])]
    schedule = lw.Schedule(replace(SPACE.pipeline, name=name))
    paths = exported(tmp_path, renamed, schedule, name=name)
    assert all(path.parent == tmp_path for path in paths.values())
    found = script(paths["script"], "--replay", "--strategy", "brute_force")
    assert (found["card"], found["time_us"]) == (name, pytest.approx(fastest(renamed).time_us))

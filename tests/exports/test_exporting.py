"""What all formats share: the command, the provenance, `--for`, and starting from another size."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.exports.common.text import comment
from loopwright.exports.formats import FORMATS
from loopwright.measure.workers.resources import Resources
from loopwright.support.errors import ArgumentError, ExportError
from support.benches import InProcess, ToyGpu
from support.consumers import AWKWARD_NAMES, need_module


def row_sum(rows, columns):
    return lw.trace(lambda x: x.sum(axis=1), lw.spec((rows, columns)))


@pytest.fixture
def toy_gpu(monkeypatch):
    monkeypatch.setattr("loopwright.api.tuning.open_resources", lambda *_: Resources(InProcess(), [ToyGpu()]))


@pytest.fixture
def tuned(run, toy_gpu):
    command = "tune", "größe 1.py:squares", "--input", "40x50", "--budget", "2", "--strategy", "random"
    assert run(*command, "--store", "records", "--out", "tuned")[0] == 0
    return Path("tuned")


@pytest.mark.slow
@pytest.mark.parametrize("to", FORMATS)
def test_a_search_for_a_format_exports_with_its_needs_and_its_card(to, tmp_path):
    result = lw.tune(row_sum(37, 53), for_format=to, budget=0, strategy="li2018" if to == "cuda" else "exhaustive")
    measured = replace(result, measured=True, card="Some Card 9", time_us=12.5)
    for given, said in ((result, "No measurement"), (measured, "12.5 us on Some Card 9")):
        text = "".join(path.read_text() for path in lw.export(given, to, tmp_path))
        assert said in text
        assert "shape (37, 53), strides (53, 1)" in text


def test_exported_python_passes_a_users_linter(tmp_path):
    need_module("ruff")
    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((37, 53), "bfloat16"))
    for to in ("torch", "halide", "triton"):
        lw.export(lw.Space(pipeline, rules=FORMATS[to].rules or "default").default.schedule, to, tmp_path, name="add")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=B,C4,F,I,PIE,RUF,UP"]
    result = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_command_takes_the_card_from_the_run_beside_the_schedule(run, tuned):
    status, out, _ = run("export", "tuned/schedule.json", "--to", "torch", "--out", "a b", "--name", "mine", "--json")
    report = json.loads(out)
    assert (status, report["card"], report["files"]) == (0, "toy h100", ["a b/mine.py"])
    assert "toy h100" in Path("a b/mine.py").read_text()


def test_an_edited_schedule_has_not_been_measured(run, tuned):
    schedule = lw.Schedule.from_json((tuned / "schedule.json").read_text())
    (tuned / "schedule.json").write_text(lw.Schedule(schedule.pipeline).to_json())
    assert json.loads(run("export", "tuned", "--to", "torch", "--out", "out", "--json")[1])["card"] is None


@pytest.mark.parametrize("damage", ["", "[]", '{"format": "loopwright.run", "version": 2}'])
def test_a_damaged_run_is_named(run, tuned, damage):
    (tuned / "run.json").write_text(damage)
    for command in (("export", "tuned", "--to", "cuda", "--out", "out"), ("tune", "row_sum", "--like", "tuned")):
        status, _, errors = run(*command)
        assert status == 2
        assert "run.json" in errors


@pytest.mark.parametrize(
    ("change", "status"),
    [({"time_us": 84}, 0), ({"time_us": float("nan")}, 2), ({"card": None}, 2), ({"schedule": 1}, 2)],
)
def test_a_saved_measurement_is_exported_unless_it_is_damaged(run, tuned, change, status):
    (tuned / "run.json").write_text(json.dumps(json.loads((tuned / "run.json").read_text()) | change))
    code, out, errors = run("export", "tuned", "--to", "torch", "--out", "out", "--json")
    assert code == status
    assert "run.json" in errors if status else json.loads(out)["time_us"] == 84


@pytest.mark.parametrize(
    ("to", "own"), [("torch", "mine.py"), ("triton", "mine_triton.py"), ("cuda", "CMakeLists.txt")]
)
def test_only_an_earlier_export_is_replaced(to, own, tmp_path):
    schedule = lw.tune(row_sum(4, 64), for_format=to, budget=0, like={"sum.vector": 1}).schedule
    (tmp_path / own).write_text("# my work")
    with pytest.raises(ArgumentError, match=f"{own} exists and is not known to be from an earlier export"):
        lw.export(schedule, to, tmp_path, name="mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# my work"]
    (tmp_path / own).unlink()
    assert lw.export(schedule, to, tmp_path, name="mine") == lw.export(schedule, to, tmp_path, name="mine")


def test_mistakes_are_named(tmp_path):
    schedule = lw.Schedule(row_sum(4, 4))
    (tmp_path / "file").touch()
    for mistake, cause in (
        (lambda: lw.export(schedule, "trition", tmp_path), "did you mean 'triton'"),
        (lambda: lw.export(schedule.pipeline, "cuda", tmp_path), "not Pipeline"),
        (lambda: lw.export(schedule, "cuda", tmp_path, name=""), "name must be"),
        (lambda: lw.export(schedule, "cuda", tmp_path / "file"), "cannot write to the folder"),
        (lambda: lw.tune(schedule.pipeline, for_format="metal"), "unknown format"),
        (lambda: lw.tune(schedule.pipeline, for_format="triton", rules="li2018"), "rules of its own"),
        (lambda: lw.tune(schedule.pipeline, for_format="wgsl", target="h100"), "target"),
        (lambda: lw.tune(schedule.pipeline, for_format="cuda", target="webgpu"), "target"),
        (lambda: lw.tune(schedule.pipeline, like=schedule), "like must map"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            mistake()


@pytest.mark.parametrize("to", ["halide", "triton", "wgsl", "hlsl"])
def test_a_refusal_names_the_step_and_writes_nothing(to, tmp_path):
    schedule = lw.Schedule(row_sum(8, 64))
    loop = schedule.pipeline.stages[0].reduce_axes[0].name
    schedule = schedule.split("sum", loop, 32, "rest").rfactor("sum", loop, "cluster")
    with pytest.raises(ExportError, match="rfactor"):
        lw.export(schedule, to, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", [*AWKWARD_NAMES, "/*/", "??/", "]]", "coding: rot13", "\u2028", "\0"])
def test_a_users_text_cannot_end_the_comment_that_holds_it(text):
    line = comment(text)
    assert line.isascii()
    assert line.isprintable()
    assert not any(bad in line for bad in ("*/", "/*", "\\", '"', "'", "`", "$", "<", "??", "]]", "coding:"))


UNUSUAL = {"sum.vector": 2, "sum.lanes": 8, "sum.streaming": "none", "gone.decision": 3}


def test_decisions_from_another_size_can_replace_a_search():
    result = lw.tune(row_sum(300, 1024), like=UNUSUAL, budget=0)
    assert len(result.trials) == 1
    assert UNUSUAL.items() - result.decisions.items() == {("gone.decision", 3)}
    assert lw.tune(row_sum(500, 2048), like=result, budget=0).decisions["sum.lanes"] == 8


def test_decisions_of_another_pipeline_are_ignored_with_a_warning(caplog):
    for like, is_said in ((UNUSUAL, False), ({"matmul.stages": 3}, True)):
        lw.tune(row_sum(300, 1024), like=like, budget=0)
        assert ("none of the decisions" in caplog.text) == is_said


@pytest.mark.parametrize("strategy", ["beam", "random", "descent", "optuna"])
def test_a_schedule_seeds_any_strategy_and_is_tried_once(strategy, toy_gpu, tmp_path):
    result = lw.tune(row_sum(30, 64), like=UNUSUAL, budget=4, strategy=strategy, early_stop=False, store=tmp_path / "s")
    assert (result.trials[0].decisions["sum.vector"], result.trials[0].decisions["sum.lanes"]) == (2, 8)
    assert len({trial.key for trial in result.trials}) == 4

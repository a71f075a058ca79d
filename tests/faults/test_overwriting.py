"""Only an unchanged result is replaced, by every command and function that writes where the user says."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.cost_model.models.named import as_model
from loopwright.support.user_files import MANIFEST, Destination, write_file
from support.records import SCHEDULE
from support.tables import cache_text

RUN = str(Path(__file__).parents[1] / "frozen/document/1/run.json")
TUNE = ["tune", "small.py:double", "--input=4096", "--budget=0", "--model=analytic", "--strategy=random", "--out=out"]
COMPARE = ["compare", "toy.json", "--strategies=random", "--seeds=1", "--budget=2", "--jobs=1", "--out=out"]
COMMANDS = {
    "tune": (TUNE, "kernel.cu"),
    "tune for a shader": ([*TUNE, "--for=hlsl"], "kernel.hlsl"),
    "report": (["report", RUN, "--out=out/model.py"], "model.py"),
    "compare": (COMPARE, "results.csv"),
    "export": (["export", "schedule.json", "--to=torch", "--out=out"], "row_sum.py"),
    "train": (["train", "--out=out/model.npz"], "model.npz"),
}
MINE = b"my own work"


class InThread(ThreadPoolExecutor):
    kill = ThreadPoolExecutor.shutdown


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.fixture
def inputs(run, small, monkeypatch):
    """Make the files that the commands read, and stub out what is slow: training, drawing and starting workers."""
    Path("toy.json").write_text(cache_text())
    Path("schedule.json").write_text(SCHEDULE.to_json())
    Path("out").mkdir()
    monkeypatch.setattr("loopwright.api.training.train", lambda *_, **__: as_model("network"))
    monkeypatch.setattr("loopwright.search.replay.workers.Processes", lambda role: InThread(1))
    monkeypatch.setattr("loopwright.reports.page._page", lambda _: os.urandom(8).hex())
    monkeypatch.setattr("loopwright.reports.curves._figure", lambda *_: None)
    monkeypatch.setattr("loopwright.reports.figures.as_file", lambda *_: b"a figure")


@pytest.mark.parametrize(("command", "name"), COMMANDS.values(), ids=COMMANDS)
def test_a_users_file_is_refused_before_the_long_work(run, inputs, monkeypatch, command, name):
    for slow in ("api.tuning.tune", "api.training.train", "comparing._run_all"):
        monkeypatch.setattr(f"loopwright.{slow}", lambda *_, **__: pytest.fail("the work was started"))
    Path("out", name).write_bytes(MINE)
    status, _, errors = run(*command)
    assert (status, f"out/{name} exists" in errors, "--overwrite" in errors) == (2, True, True)
    assert contents() == {name: MINE}


@pytest.mark.parametrize(("command", "name"), COMMANDS.values(), ids=COMMANDS)
def test_a_result_is_replaced_until_it_is_edited(run, inputs, command, name):
    Path("out", name).write_bytes(MINE)
    assert run(*command, "--overwrite")[0] == 0
    assert contents()[name] != MINE
    assert run(*command)[0] == 0
    Path("out", name).write_bytes(contents()[name] + MINE)
    before = contents()
    status, _, errors = run(*command)
    assert (status, f"out/{name} has been changed" in errors, contents()) == (2, True, before)


def test_the_python_forms_refuse_too(run, inputs):
    writers = {
        "row_sum.py": lambda **more: lw.export(SCHEDULE, "torch", "out", **more),
        "own.txt": lambda **more: lw.export(SCHEDULE, lambda request: {"own.txt": "text"}, "out", **more),
        "page.html": lambda **more: lw.report(RUN, "out/page.html", **more),
        "model.npz": lambda **more: as_model("network").save("out/model.npz", **more),
    }
    for name, write in writers.items():
        Path("out", name).write_bytes(MINE)
        with pytest.raises(lw.Error, match=f"{name} exists.*overwrite=True"):
            write()
        assert contents()[name] == MINE
        write(overwrite=True)
        assert contents()[name] != MINE


def test_a_plug_in_models_other_files_are_spared_too(run, inputs, monkeypatch):
    class Model:
        seen = ()

        def save(self, path):
            Path(f"{path}.npz").write_bytes(b"weights")

    monkeypatch.setattr("loopwright.api.training.train", lambda *_, **__: Model())
    Path("out/mine.npz").write_bytes(MINE)
    assert (run("train", "--out=out/mine")[0], contents()) == (2, {"mine.npz": MINE})
    assert (run("train", "--out=out/mine", "--overwrite")[0], contents()["mine.npz"]) == (0, b"weights")


def test_an_edited_experiment_runs_in_its_own_folder(run, inputs):
    run(*COMPARE)
    edited = Path("out/repeat.toml").read_text().replace("seeds = 1", "seeds = 2  # one was too few")
    Path("out/repeat.toml").write_text(edited)
    assert "repeat.toml has been changed" in run(*COMPARE)[2]
    output = run("compare", "out/repeat.toml", "--out=out", "--jobs=1", "--json")[1]
    assert len(json.loads(output)["results"][0]["best_us"]) == 2
    assert Path("out/repeat.toml").read_text() == edited


def test_a_result_is_known_after_a_copy_and_with_no_cache(tmp_path, monkeypatch):
    write_file(tmp_path / "a/page", b"first", "report", overwrite=False)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "empty"))
    write_file(tmp_path / "b/page", b"second", "report", overwrite=False)
    assert (tmp_path / "b/page").read_bytes() == b"second"


@pytest.mark.parametrize("manifest", [None, "", "[]", '{"page": 1}'])
def test_a_result_of_another_kind_or_with_a_damaged_manifest_is_kept(tmp_path, manifest):
    write_file(tmp_path / "page", b"first", "search" if manifest is None else "report", overwrite=False)
    if manifest is not None:
        (tmp_path / MANIFEST).write_text(manifest)
    with pytest.raises(lw.Error, match="not known to be from an earlier report"):
        write_file(tmp_path / "page", b"second", "report", overwrite=False)


def test_an_empty_or_identical_file_is_taken_over_and_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("file")
    for before in (b"", b"new"):
        (tmp_path / MANIFEST).unlink(missing_ok=True)
        (tmp_path / "file").write_bytes(before)
        write_file(tmp_path / "link", b"new", "report", overwrite=False)
        write_file(tmp_path / "file", b"newer", "report", overwrite=False)
        assert (tmp_path / "link").read_bytes() == b"newer"
    (tmp_path / "file").write_bytes(MINE)
    with pytest.raises(lw.Error, match="file has been changed"):
        write_file(tmp_path / "link", b"new", "report", overwrite=False)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    destination = Destination(tmp_path, "search")
    destination.check(["a", "b"])
    (tmp_path / "b").write_bytes(MINE)
    with pytest.raises(lw.Error, match="b exists"):
        destination.write({"a": b"1", "b": b"2"})
    assert contents(tmp_path) == {"b": MINE}


def test_a_write_that_is_cut_off_can_be_repeated(tmp_path, monkeypatch):
    def replace(draft, path):
        if path.name == "a":
            raise KeyboardInterrupt
        os.replace(draft, path)

    destination = Destination(tmp_path, "search")
    destination.write({"a": b"1", "b": b"1"})
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Path, "replace", replace)
        destination.write({"a": b"2", "b": b"2"})
    assert [contents(tmp_path)[name] for name in "ab"] == [b"1", b"2"]
    destination.write({"a": b"3", "b": b"3"})
    assert [contents(tmp_path)[name] for name in "ab"] == [b"3", b"3"]


def test_writers_of_one_folder_keep_each_others_entries(tmp_path):
    for content in (b"first", b"second"):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(Destination(tmp_path, "export").write, [{name: content} for name in "abcdefgh"]))
    assert {contents(tmp_path)[name] for name in "abcdefgh"} == {b"second"}


def test_an_experiment_names_its_python_files_before_it_runs_any(run):
    Path("other.py").write_text("import sys\nprint('it runs', file=sys.stderr)\nraise ValueError")
    Path("study.toml").write_text(
        'spaces = ["other.py:f"]\nstrategies = ["beam", "A.PY:X"]\nmodels = ["m.py:M=saved.npz"]\nrules = "r.py:rule"'
    )
    *notes, _ = run("compare", "study.toml")[2].partition("it runs")[0].split("\n")
    files = [str(Path(name).absolute()) for name in ("other.py", "A.PY", "m.py", "r.py")]
    assert notes == [f"note: study.toml will run the Python file {file!r}" for file in files]

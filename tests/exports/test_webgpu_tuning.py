"""The whole measured loop on a wgpu adapter, and what the other commands make of its records."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.api.training import _of_one_scale
from loopwright.cost_model.models.named import as_model
from loopwright.datasets.records import files
from loopwright.datasets.records.freshness import is_current
from loopwright.measure.binaries.shader_binary import ShaderBinary
from loopwright.measure.outcome import Status
from loopwright.measure.webgpu import adapters
from loopwright.measure.webgpu.resources import AdapterWorker
from loopwright.measure.workers.processes import keeping_workers
from loopwright.search.scoring import Scorer
from loopwright.support.errors import ArgumentError, DeviceError, ExportError, TuningError
from support.adapters import need_adapter
from support.records import RECORD, drawn
from support.running import normal, quietly_traced

ADAPTER = need_adapter()
X = normal(40, 300)
SQUARES = lw.trace(lambda x: (x * x).sum(axis=1), X)
QUICKLY = {"strategy": "random", "model": "analytic"}


@pytest.fixture(scope="module", autouse=True)
def workers():
    with keeping_workers():
        yield


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Run `tune` where neither it nor its workers can import CUDA. Return its folder, its JSON and its notes."""
    folder = tmp_path_factory.mktemp("tuned")
    for package in ("cupy", "cuda"):
        (folder / f"{package}.py").write_text(f"import os; open({str(folder / 'touched')!r}, 'w'); os.abort()")
    (folder / "f.py").write_text("def squares(x):\n    return (x * x).sum(axis=1)")
    options = "f.py:squares --input 40x300 --target webgpu --budget 18 --store records.sqlite --out out --json"
    done = subprocess.run(
        [sys.executable, "-m", "loopwright", "tune", *options.split()],
        cwd=folder, env={**os.environ, "PYTHONPATH": f"{folder}:{os.environ.get('PYTHONPATH', '')}"},
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout), done.stderr


@pytest.mark.slow
def test_the_command_measures_with_no_cuda(tuned):
    folder, report, notes = tuned
    assert (report["measured"], report["trials"], report["failures"]) == (True, 18, {})
    assert (report["card"], report["roofline_us"], report["stopped_early"]) == (ADAPTER.name, None, None)
    assert ("is a CPU" in notes, "roofline" in notes) == (ADAPTER.is_software, False)
    assert not (folder / "touched").exists()
    assert sorted(path.name for path in (folder / "out").glob("[!.]*")) == ["kernel.wgsl", "run.json", "schedule.json"]
    schedule = lw.Schedule.from_json((folder / "out/schedule.json").read_text())
    assert schedule.target.workgroup_bytes == ADAPTER.limit("maxComputeWorkgroupStorageSize")
    assert lw.build(schedule).source == (folder / "out/kernel.wgsl").read_text()


def test_an_adapters_records_carry_its_name_and_are_not_pooled_with_others(tuned, caplog):
    records = files.read([tuned[0] / "records.sqlite"])
    assert {(r.card, r.clock_mhz, r.registers, r.is_of_shader) for r in records} == {(ADAPTER.name, 0, None, True)}
    assert sum(record.origin == "finalist" for record in records) > 1
    assert all(map(is_current, records[:3]))
    assert not is_current(records[0]._replace(code_hash="of an older printer"))
    assert _of_one_scale(records) == records
    assert _of_one_scale([*records, RECORD]) == [RECORD]
    assert "left out" in caplog.text
    with pytest.raises(ArgumentError, match="one adapter at a time"):
        _of_one_scale([*records, records[0]._replace(card="another")])


def test_other_commands_take_the_run_or_refuse_it(tuned, run):
    out, store = str(tuned[0] / "out"), str(tuned[0] / "records.sqlite")
    page = lw.report(out)
    assert ("<h3>WGSL</h3>" in page, "@compute" in page, "roofline" in page) == (True, True, False)
    lw.dataset.save(lw.dataset.load(store), "records.csv")
    assert files.read(["records.csv"]) == files.read([store])
    assert ADAPTER.name in json.loads(run("doctor", "--json")[1])["wgpu"]["detail"]
    assert {"name": "webgpu", "sms": None}.items() <= next(
        row for row in json.loads(run("list", "targets", "--json")[1])["targets"] if row["name"] == "webgpu"
    ).items()
    assert "wgsl" in run("list", "formats")[1]
    for command in (
        ("profile", out),
        ("collect", "--records", "1", "--target", "webgpu"),
        ("tune", "row_sum", "--target", "webgpu", "--scheduler", "nowhere"),
    ):
        status, _, errors = run(*command)
        assert (status, "shader" in errors) == (2, True)


@pytest.mark.parametrize("on", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_winner_runs_on_numpy_and_nothing_is_measured_twice(tmp_path, on):
    first, again = (lw.tune(SQUARES, target="webgpu", budget=4, store=tmp_path / "s", **QUICKLY) for _ in range(2))
    assert [trial.status for trial in first.trials] == [Status.OK] * 4
    assert all(trial.reused for trial in again.trials)
    assert again.time_us == first.time_us
    np.testing.assert_allclose(first.kernel(np.asfortranarray(X)), SQUARES.reference(X), rtol=1e-5)
    for mistake, cause in (
        (lambda: first.kernel(X[1:]), "shape"),
        (lambda: first.kernel(X.tolist()), "NumPy array"),
        (lambda: first.kernel.cubin, "no cubin"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            mistake()


def test_a_sabotaged_shader_is_recorded_as_wrong_and_never_wins(tmp_path, monkeypatch, caplog):
    measure, spared = AdapterWorker.measure, [False, False, True]

    def sabotaged(gpu, pipeline, binary, slow_us):
        source = binary.shaders.source.replace("fma(", "1.001 * fma(")
        assert source != binary.shaders.source
        faulty = ShaderBinary(replace(binary.shaders, source=source))
        return measure(gpu, pipeline, binary if spared and spared.pop(0) else faulty, slow_us)

    monkeypatch.setattr(AdapterWorker, "measure", sabotaged)
    result = lw.tune(SQUARES, target="webgpu", budget=3, store=tmp_path / "one", **QUICKLY)
    assert [trial.status for trial in result.trials] == [Status.WRONG, Status.WRONG, Status.OK]
    assert result.schedule == result.trials[2].schedule
    assert "WRONG RESULT" in caplog.text
    assert [r.time_us for r in files.read([tmp_path / "one"]) if r.status == "wrong"] == [None, None]
    with pytest.raises(TuningError, match="wrong"):
        lw.tune(SQUARES, target="webgpu", budget=1, store=tmp_path / "all", **QUICKLY)


def test_hlsl_is_measured_as_wgsl_and_says_so(tmp_path, caplog):
    result = lw.tune(SQUARES, for_format="hlsl", budget=2, store=tmp_path / "s", **QUICKLY)
    assert (result.measured, result.schedule.target.name) == (True, "d3d11")
    assert "as WGSL" in caplog.text
    assert "numthreads" in result.kernel.source
    assert all("measured as WGSL" in path.read_text() for path in lw.export(result, "hlsl", tmp_path))


def test_a_search_for_wgsl_keeps_to_the_default_limits(tmp_path):
    result = lw.tune(SQUARES, for_format="wgsl", budget=2, store=tmp_path / "s", **QUICKLY)
    assert result.card == ADAPTER.name
    assert "keeps to WebGPU's default limits" in lw.export(result, "wgsl", tmp_path)[0].read_text()


def test_the_model_learns_an_adapters_scale():
    """When measured times are 1,000 times the predicted ones, the untried schedules must not look fast."""
    space = lw.Space(SQUARES, "webgpu")
    scorer = Scorer(space, as_model("learned"))
    points = list(map(scorer.point, drawn(space, 12)))
    expected = 1000 * np.array(scorer.predict(points))
    scorer.adapt({point.key: us for point, us in zip(points[:4], expected, strict=False)})
    np.testing.assert_allclose(scorer.predict(points), expected, rtol=1e-6)


def test_what_cannot_run_is_refused_before_the_search(tmp_path):
    with pytest.raises(ExportError, match="float64"):
        lw.tune(quietly_traced(np.sum, lw.spec((9,), "float64")), target="webgpu", store=tmp_path / "s")
    rows = ADAPTER.largest_binding // 4096 + 1
    with pytest.raises((DeviceError, ExportError), match=r"binds at most|4 GiB"):
        lw.tune(lw.trace(lambda x: x.sum(axis=1), lw.spec((rows, 1024))), target="webgpu", store=tmp_path / "s")


def test_a_long_loop_is_refused_where_the_driver_would_cut_it_short():
    ones = np.ones(70_000, np.float32)
    kernel = lw.build(lw.Schedule(lw.trace(np.sum, ones), "webgpu"))
    if ADAPTER.device.startswith("llvmpipe"):
        with pytest.raises(DeviceError, match="stops at 65,535"):
            kernel(ones)
    else:
        assert kernel(ones) == 70_000


@pytest.mark.parametrize("cause", ["wgpu is missing", "no adapter"])
def test_with_nothing_to_run_on_the_times_are_predicted(monkeypatch, caplog, cause):
    if cause == "no adapter":
        monkeypatch.setattr(adapters, "adapters", tuple)
    else:
        monkeypatch.setattr(adapters, "adapters", adapters.adapters.__wrapped__)
        monkeypatch.setitem(sys.modules, "wgpu", None)
    result = lw.tune(SQUARES, target="webgpu", budget=2, **QUICKLY)
    assert (result.measured, result.card, cause in caplog.text) == (False, None, True)
    assert "@compute" in result.kernel.source
    with pytest.raises(DeviceError, match=cause):
        result.kernel(X)

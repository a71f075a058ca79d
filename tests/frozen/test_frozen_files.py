"""Files that earlier releases wrote, in a folder for each format and version. They are never written again.

The records are copied from the shipped dataset, and `records.json` lists them. The run's and the comparison's times
are four of those. The models are fitted to 120 shipped records, with tiny trees and layers.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.comparing.experiments import EXPERIMENT_VERSION
from loopwright.cost_model.models.model_files import MODEL_VERSION
from loopwright.cost_model.models.named import as_model
from loopwright.datasets.records.store import STORE_VERSION
from loopwright.datasets.records.tables import DATASET_VERSION
from loopwright.ir.loops.steps import STEPS
from loopwright.ir.schedule.serialization import SCHEDULE_VERSION
from loopwright.reports.documents import DOCUMENT_VERSION
from support.running import as_tuple

HERE = Path(__file__).parent
VERSIONS = {
    "schedule": SCHEDULE_VERSION, "store": STORE_VERSION, "dataset": DATASET_VERSION, "model": MODEL_VERSION,
    "document": DOCUMENT_VERSION, "experiment": EXPERIMENT_VERSION,
}  # fmt: skip
NOT_READ_BACK = {"run", "entry", "manifest"}
"""A comparison's kept runs and `jit`'s schedules are caches, and a shader's manifest is for other programs."""
RECORDS = json.loads((HERE / "records.json").read_text())
SPACE = [record for record in RECORDS if record["origin"] == "exhaustive"]
BEST = min(SPACE, key=lambda record: record["time_us"])


def samples(pattern):
    return pytest.mark.parametrize("path", sorted(HERE.glob(pattern)), ids=lambda path: str(path.relative_to(HERE)))


def holds(new, old):
    """Whether all of `old` is in `new`, whose objects may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def keys_of(value):
    if isinstance(value, dict):
        return {(key, *rest) for key, inner in value.items() for rest in {(), *keys_of(inner)}}
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("kind", VERSIONS)
def test_every_version_of_a_format_has_samples(kind):
    assert {int(file.parent.name) for file in (HERE / kind).glob("*/*")} == set(range(1, VERSIONS[kind] + 1))


def test_no_format_with_a_version_is_overlooked():
    package = Path(lw.__file__).parent
    sources = [*package.glob("*.py"), *(file for part in package.iterdir() for file in part.glob("**/*.py"))]
    found = {name.lower() for file in sources for name in re.findall(r"^(\w+)_VERSION\b", file.read_text(), re.M)}
    assert "schedule" in found
    assert found <= {*VERSIONS, *NOT_READ_BACK}


def test_every_kind_of_step_is_in_a_sample():
    files = HERE.glob("schedule/*/*.json")
    assert {step["step"] for file in files for step in json.loads(file.read_text())["steps"]} == set(STEPS)


def _softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def _several(x, picks):
    """The first is a user's reducer, over a product with a constant array."""
    ranked = np.sort(x * [0.25, 0.5, -1, 2, 3, -4], axis=1)
    return ranked[:, -1] - ranked[:, -2], x.sum(1), x.sum(), x.T.ravel()[picks], x.argmax(0), x[:, 0] * np.arange(5)


def _scatters(ids, rows):
    """`rows` is stored by columns."""
    sums, counts = np.zeros((10, 24), rows.dtype), np.zeros(10, np.int32)
    np.add.at(sums, ids, rows)
    np.add.at(counts, ids, 1)
    return sums, counts, np.sort(rows, axis=1)[:, -2:]


def _wide(x):
    return x.astype(np.float32)


MEANINGS = {
    "scatters": _scatters,
    "cloned": lambda x: (x.sum(1) + 1, x.sum(1) * 2),
    "picked": lambda a, b: (np.diagonal(a @ b), ((x := b @ a) - x.max(1)[:, None]).sum(1) + np.diagonal(x)),
    "chained": lambda x, up, down: np.maximum(x @ up.T, 0) @ down,
    "partitioned": lambda x: np.exp(x - x.max(1, keepdims=True)).sum(1),
    "triangular": lambda a, b: np.tril(a) @ b,
    "restricted": lambda a, b: np.tril(a @ b),
    "rolled": lambda x, w: sum(x[tap : tap + 20] @ w[tap] for tap in range(3)),
    "block_scaled": lambda a, b, scales: (np.einsum("ibk,jbk->ijb", _wide(a), _wide(b)) * scales[:, None]).sum(-1),
    "experts": lambda x, w, experts: x @ w[experts],
    "integers": lambda a, b, scales: (a * scales[:, None]) @ b,
    "fragments": lambda a, b: _wide(a) @ _wide(b),
    "gather": lambda x, at: x[at],
    "softmax": _softmax,
    "matmul": np.matmul,
    "rescaled": lambda x, v: _softmax(x) @ v,
    "scaled_product": lambda a, scale, b: (a * scale) @ b,
    "several": _several,
    "stencil": lambda x: np.diff(np.diff(x * x, axis=1), axis=0),
    "centred": lambda x: (x - x.mean(0)) * len(x) ** -0.5,
    "running": lambda x: (x * x + 1).cumsum(),
}


@samples("schedule/*/*.json")
def test_a_schedule_keeps_its_content_and_its_values(path):
    stored, schedule = json.loads(path.read_text()), lw.Schedule.from_json(path.read_bytes())
    assert holds(json.loads(schedule.to_json()), {key: stored[key] for key in ("target", "steps", "pipeline")})
    assert holds(json.loads(schedule.to_json()), {key: stored[key] for key in ("cases", "kernels") if key in stored})
    generator, sizes = np.random.default_rng(0), dict.fromkeys(schedule.pipeline.sizes, 37)
    arrays = [
        generator.integers(-4, 5, spec.shape).astype(spec.dtype.numpy, order="F" if spec.strides else "C")
        for spec in schedule.pipeline.at(**sizes).inputs.values()
    ]
    expected = as_tuple(MEANINGS[path.stem](*(x.astype(float) if x.dtype.kind == "f" else x for x in arrays)))
    for results in (schedule.pipeline.reference(*arrays), lw.build(schedule).emulate(*arrays)):
        for result, wanted in zip(as_tuple(results), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5)


@pytest.mark.parametrize("path", [*HERE.glob("store/*/*"), *HERE.glob("dataset/*/*")], ids=lambda path: path.name)
def test_records_keep_every_column(path, tmp_path):
    table = lw.dataset.load(shutil.copy(path, tmp_path))  # opening a store may migrate it
    assert holds(table.astype(object).where(table.notna(), None).to_dict("records"), RECORDS)
    for row in table.itertuples():
        assert holds([step.as_dict() for step in lw.dataset.schedule(row).steps], json.loads(row.steps))


@samples("store/*/*")
def test_a_store_takes_more_records_and_none_twice(path, tmp_path):
    store, table = shutil.copy(path, tmp_path), lw.dataset.load(HERE / "dataset/1/records.csv")
    lw.dataset.save(table, store)
    lw.dataset.save(table.head(1).assign(repeat="again"), store)
    assert list(lw.dataset.load(store)["repeat"]) == [*table["repeat"], "again"]


def launch_shape(schedule):
    first = schedule.plan.launches[0]
    return {"threads": first.threads, "blocks": first.blocks}


@samples("model/*/*.npz")
def test_a_model_keeps_its_predictions(path):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    model = lw.FeatureModel.load(path, launch_shape) if path.stem == "features" else as_model(path)
    table = lw.dataset.load(HERE / "dataset/1/records.csv")
    descriptions = [model.describe(lw.dataset.schedule(row)) for row in table[table.status == "ok"].itertuples()]
    assert sorted(model.seen) == expected["seen"]
    np.testing.assert_allclose(model.predict(descriptions), expected["predicted_us"], rtol=1e-4)
    np.testing.assert_allclose(model.uncertainty(descriptions), expected["uncertainty"], rtol=1e-3)


@samples("experiment/*/replay.toml")
def test_an_experiment_runs_and_its_result_keeps_every_key(path, run):
    shutil.copy(HERE / "dataset/1/records.parquet", ".")
    status, output, _ = run("compare", str(path), "--json")
    new, old = json.loads(output), json.loads((HERE / "document/1/comparison.json").read_text())
    assert status == 0
    assert holds(new["experiment"], old["experiment"])
    assert keys_of(old) <= keys_of(new)
    assert [result["best_us"] for result in new["results"]] == [[BEST["time_us"]] * 2] * 2


@samples("experiment/*/live.toml")
def test_a_live_experiment_keeps_its_meaning(path, run, monkeypatch):
    def compare(space, *, progress, **options):
        raise lw.Error(json.dumps([str(space.pipeline.inputs["x"]), sorted(space.pipeline.allow), options]))

    monkeypatch.setattr("loopwright.comparing.compare", compare)
    Path("layers.py").write_text("def norm(x):\n    return x.sum(axis=1)")
    pin = {"sum.vector": 4, "sum.loads": "staged"}
    options = {"out": "study", "target": "h200", "scheduler": "tcp://head:8786", "pin": pin}
    given = json.loads(run("compare", str(path))[2].partition("error: ")[2])
    assert given == ["bfloat16[64, 128]", ["tf32"], options]


def test_a_newer_experiment_is_refused_as_such(run):
    Path("new.toml").write_text(f"novelty = 1\nversion = {EXPERIMENT_VERSION + 1}")
    status, _, errors = run("compare", "new.toml")
    assert status == 2
    assert "newer Loopwright" in errors


@samples("document/*/run.json")
def test_a_run_gives_its_measurement_and_its_decisions(path, run):
    shutil.copy(path, ".")
    Path("schedule.json").write_text(json.dumps(json.loads(path.read_text())["schedule"]))
    exported = json.loads(run("export", ".", "--to", "torch", "--out", "kernels", "--json")[1])
    assert (exported["card"], exported["time_us"]) == (BEST["card"], BEST["time_us"])
    Path("rows.py").write_text("def rows(x):\n    return x.sum(axis=1)")
    like = ["--like", ".", "--budget", "0", "--target", "h200", "--model", "analytic", "--out", "again"]
    assert run("tune", "rows.py:rows", "--input", "4096x12288", *like)[0] == 0
    again, stored = (json.loads(file.read_text()) for file in (Path("again/run.json"), path))
    assert holds(again["decisions"], json.loads(BEST["decisions"]))
    assert keys_of(stored) <= keys_of(again)


@samples("document/*/*.json")
def test_a_document_is_reported(path):
    page = lw.report(path)
    assert all(fact in page for fact in (BEST["card"], f"{BEST['time_us']:.1f}", "sum.unroll", "__global__"))

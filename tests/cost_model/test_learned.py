"""The models, on real schedules with made-up times in which the analytic model misses the size of a block."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from scipy.stats import spearmanr

import loopwright as lw
from loopwright.cost_model.features.description import FEATURE_NAMES, analytic_us, features, slowest_launch
from loopwright.cost_model.models import network, trees
from loopwright.cost_model.models.learned import LearnedModel, NetworkModel, TreeModel
from loopwright.cost_model.models.named import as_model
from loopwright.cost_model.models.protocol import Timings
from support.records import drawn, row_sums


@pytest.fixture(scope="module")
def workloads():
    def timings(rows):
        described = [features(candidate.schedule) for candidate in drawn(row_sums(rows), 60)]
        threads = np.array([slowest_launch(each)[FEATURE_NAMES.index("threads")] for each in described])
        return Timings(str(rows), described, np.array([*map(analytic_us, described)]) * (1 + abs(np.log2(threads) - 8)))

    return [timings(rows) for rows in (2048, 8192, 32768, 16384)]


@pytest.fixture(scope="module")
def trained(workloads, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "MEMBERS", 2)
        patch.setattr(trees, "SETTINGS", {**trees.SETTINGS, "max_iter": 60})
        model = LearnedModel()
        model.fit(workloads[:-1])
    model.seen = frozenset({"a digest"})
    model.save(path := tmp_path_factory.mktemp("model") / "größe 1.npz")
    return model, path


def error(model, timings):
    return np.median(abs(np.log(model.predict(timings.descriptions) / timings.times_us)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [TreeModel, NetworkModel, LearnedModel])
def test_each_model_learns_what_the_analytic_model_misses(workloads, trained, kind):
    assert error(kind.load(trained[1]), workloads[-1]) < 0.1 < 0.5 < error(as_model("analytic"), workloads[-1])


def test_a_saved_model_is_the_same_model(workloads, trained):
    (model, path), described = trained, workloads[-1].descriptions
    loaded = as_model(path)
    assert (type(loaded), loaded.seen) == (LearnedModel, {"a digest"})
    assert loaded.predict(described) == pytest.approx(model.predict(described), rel=1e-5)
    assert loaded.predict(described[::-1])[::-1].tolist() == loaded.predict(described).tolist()


def test_a_model_loads_and_adapts_with_no_scikit_learn_and_no_pickle(trained):
    script = (
        "import sys; sys.modules.update(sklearn=None, autograd=None); import loopwright as lw\n"
        "from loopwright.cost_model.models.named import as_model\n"
        "model = as_model(sys.argv[1])\n"
        "rows = [model.describe(lw.Space(lw.workloads.get('row_sum'), 'h100').sample())]\n"
        "print(round(model.adapted(rows, [500.0]).predict(rows)[0]))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, trained[1]], text=True) == "500\n"
    with np.load(trained[1], allow_pickle=False) as arrays:
        assert {array.dtype.kind for array in arrays.values()} <= set("fiu")


def test_a_few_times_from_another_card_correct_a_model_and_shrink_its_uncertainty(workloads):
    model, described = as_model("learned"), workloads[-1].descriptions
    before, threads = model.predict(described), [slowest_launch(x)[FEATURE_NAMES.index("threads")] for x in described]
    fast = np.argsort(before)[:30]
    truth = before * 1.8 * np.where(np.array(threads) >= 256, 1.3, 1.0)
    errors, random = [], np.random.default_rng(0)
    for _ in range(20):  # over a single draw of 15, the median is mostly luck
        known, others = np.split(random.permutation(fast), 2)
        seen, unseen = ([described[n] for n in part] for part in (known, others))
        adapted = model.adapted(seen, truth[known].tolist())
        errors.append(np.median(abs(np.log(adapted.predict(unseen) / truth[others]))))
        assert spearmanr(adapted.predict(unseen) / before[others], truth[others] / before[others]).statistic > 0
        assert adapted.uncertainty(seen).mean() < adapted.uncertainty(unseen).mean() < model.uncertainty(unseen).mean()
    assert np.mean(errors) < 0.12  # a factor between the two, for all alike, would leave 0.13
    assert model.predict(described).tolist() == before.tolist()


@pytest.mark.parametrize(
    ("head", "dropped", "cause"),
    [
        ({"version": 2}, "", "format version 2.*upgrade"),
        ({"features": ["of_the_future"]}, "", "feature 'of_the_future'"),
        ({}, "trees.roots", "damaged"),
        ({"format": "other"}, "", "not a Loopwright model"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(trained, tmp_path, head, dropped, cause):
    with np.load(trained[1]) as content:
        arrays = {name: array for name, array in content.items() if name != dropped}
    arrays["head"] = np.frombuffer(json.dumps(json.loads(arrays["head"].tobytes()) | head).encode(), np.uint8)
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(lw.Error, match=rf"bad\.npz.*{cause}"):
        as_model(tmp_path / "bad.npz")


def test_a_file_that_is_cut_short_or_holds_a_pickle_is_refused(trained, tmp_path):
    (tmp_path / "short.npz").write_bytes(trained[1].read_bytes()[:-100])
    np.savez(tmp_path / "pickled.npz", head=np.array([{}], object))
    assert zipfile.is_zipfile(tmp_path / "pickled.npz")
    for name in ("short", "pickled"):
        with pytest.raises(lw.Error, match=rf"{name}\.npz"):
            as_model(tmp_path / f"{name}.npz")

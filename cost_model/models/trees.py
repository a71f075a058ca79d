"""Gradient-boosted trees that predict how far a time lies from the analytic model's.

scikit-learn grows them. They are kept as plain arrays, so that a file outlives its version and loads without it.
"""

from __future__ import annotations

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from loopwright.cost_model.features.description import Floats
from loopwright.cost_model.models.batches import Batch, Lessons
from loopwright.cost_model.models.model_files import Arrays
from loopwright.support.errors import Error

MEMBERS: Final = 3
"""Each is grown without its own share of the workloads, so their spread shows what rests on few of them."""
SETTINGS: Final = {
    "max_iter": 250, "learning_rate": 0.07, "max_leaf_nodes": 48, "max_depth": 10, "min_samples_leaf": 10,
    "max_features": 0.25, "l2_regularization": 1.0, "early_stopping": False,
}  # fmt: skip
OF_SECOND_LAUNCH: Final = (
    "analytic_us", "over_roofline", "latency_share", "blocks", "threads", "round_trips", "widest_load_bytes",
    "bytes_in_flight", "cluster_blocks", "position", "unique_read_bytes",
)  # fmt: skip
ROWS_AT_ONCE: Final = 256


def _inputs(batch: Batch) -> Floats:
    """All of the slowest launch, and a little of the next."""
    first, second = batch.launch(0), batch.launch(1)
    extra = np.stack([batch.column(name)[second] for name in OF_SECOND_LAUNCH], axis=1) * (batch.sizes > 1)[:, None]
    return np.hstack([batch.rows[first], extra])


def fit(lessons: Lessons, seed: int) -> Arrays:
    return grown(_inputs(lessons), lessons.log_us - np.log(lessons.analytic_us), lessons.workload, lessons.weight, seed)


def grown(inputs: Floats, wanted: Floats, workload: NDArray[np.intp], weight: Floats, seed: int) -> Arrays:
    from sklearn.ensemble import HistGradientBoostingRegressor

    workloads = workload.max() + 1
    share = np.random.default_rng(seed).permutation(workloads)[workload] % (2 * MEMBERS)
    members = []
    for number in range(MEMBERS):
        kept = (share != number) | (workloads < 2 * MEMBERS)
        member = HistGradientBoostingRegressor(**SETTINGS, random_state=(seed + number) % 2**32)
        members.append(member.fit(inputs[kept], wanted[kept], sample_weight=weight[kept]))
    arrays, probe = _as_arrays(members), inputs[:: len(inputs) // ROWS_AT_ONCE + 1]
    if not np.allclose(_walk(arrays, probe), [member.predict(probe) for member in members], atol=1e-4):
        raise Error("this release of scikit-learn keeps its trees in a way that Loopwright cannot read")
    return arrays


def _as_arrays(members: list[Any]) -> Arrays:
    """A leaf leads to itself. scikit-learn has no public view of these trees, so `fit` checks the result."""
    trees = [tree.nodes for member in members for (tree,) in member._predictors]
    sizes = np.array([len(nodes) for nodes in trees])
    nodes, roots = np.concatenate(trees), np.cumsum(sizes) - sizes
    children = np.stack([nodes["left"], nodes["right"]], axis=1) + np.repeat(roots, sizes)[:, None]
    is_leaf = nodes["is_leaf"].astype(bool)
    return {
        "start": np.array([member._baseline_prediction.item() for member in members]),
        "roots": roots.reshape(len(members), -1).astype(np.int32),
        "children": np.where(is_leaf[:, None], np.arange(len(nodes))[:, None], children).astype(np.int32),
        "feature": nodes["feature_idx"].astype(np.int16),
        "threshold": nodes["num_threshold"],
        "value": np.where(is_leaf, nodes["value"], 0).astype(np.float32),
        "depth": np.array(nodes["depth"].max()),
    }


def _walk(arrays: Arrays, inputs: Floats) -> Floats:
    """All trees at once, a level at a time."""
    at, children = np.tile(arrays["roots"].reshape(-1), (len(inputs), 1)), arrays["children"].reshape(-1)
    row_starts = np.arange(0, inputs.size, inputs.shape[1], dtype=np.int32)[:, None]
    for _ in range(min(int(arrays["depth"]), 64)):
        goes_right = inputs.take(row_starts + arrays["feature"].take(at)) > arrays["threshold"].take(at)
        at = children.take(2 * at + goes_right)
    sums = arrays["value"].take(at).reshape(len(inputs), *arrays["roots"].shape).sum(axis=2, dtype=np.float64)
    return np.asarray((sums + arrays["start"]).T)


def excess(arrays: Arrays, inputs: Floats) -> Floats:
    """By each member."""
    parts = [_walk(arrays, inputs[first : first + ROWS_AT_ONCE]) for first in range(0, len(inputs), ROWS_AT_ONCE)]
    return np.concatenate(parts, axis=1)


def predict(arrays: Arrays, batch: Batch) -> Floats:
    """The logarithm of each time, by each member."""
    return np.asarray(excess(arrays, _inputs(batch)) + np.log(batch.analytic_us))

"""The statistics of a comparison. A run's share is the optimum's time divided by the best time that it has found."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from loopwright.cost_model.features.description import Floats
from loopwright.search.replay.runs import Run

CONFIDENCE, RESAMPLES = 0.95, 2000
CURVE_POINTS: Final = 60
"""How many points a convergence curve has, evenly spaced in the logarithm."""


def shares_so_far(runs: Sequence[Run], best_us: float, budget: int) -> Floats:
    """Return each run's share after each measurement, with a row for each run.

    A share is 0 until a candidate works, and stays level once the strategy has no more to propose.
    """
    shares = np.zeros((len(runs), budget))
    for row, run in zip(shares, runs, strict=True):
        row[: len(run.times_us)] = [best_us / time if time else 0 for time in run.times_us]
    return np.maximum.accumulate(shares, axis=1)


def final_shares(runs: Sequence[Run], best_us: float) -> Floats:
    return np.array([best_us / run.best_us if run.best_us else 0 for run in runs])


def with_interval(samples: Floats) -> dict[str, Any]:
    """Return the mean over the first axis with its bootstrap interval, whose ends are None for a single sample."""
    low = high = None
    if len(samples) > 1:
        options = {"n_resamples": RESAMPLES, "confidence_level": CONFIDENCE, "method": "percentile", "random_state": 0}
        low, high = (end.tolist() for end in stats.bootstrap((samples,), np.mean, **options).confidence_interval)
    return {"mean": samples.mean(axis=0).tolist(), "low": low, "high": high}


def distinct_seeds(*methods: Sequence[Run]) -> list[int]:
    """Return the first seed of each different search, or for two methods of each different pair of searches.

    A method that ignores its seed makes the same search every time, which is one piece of evidence and not many.
    """
    first: dict[str, int] = {}
    for seed, runs in enumerate(zip(*methods, strict=True)):
        first.setdefault(repr([run.decisions for run in runs]), seed)
    return list(first.values())


def summarise(runs: Sequence[Run], best_us: float, budget: int, wanted_share: float) -> dict[str, Any]:
    so_far = shares_so_far(runs, best_us, budget)
    needed = [int(row.argmax()) + 1 if row.any() else None for row in so_far >= wanted_share]
    median = float(np.median([count or math.inf for count in needed]))
    counts = np.unique(np.geomspace(1, budget, CURVE_POINTS).round().astype(int))
    ends = [second for run in runs for second in run.seconds] or [0]
    seconds = np.geomspace(max(min(ends), 1e-3), max(*ends, 1e-3), CURVE_POINTS)
    done = np.array([np.searchsorted(run.seconds, seconds * (1 + 1e-9), "right") for run in runs])
    by_seconds = np.take_along_axis(np.pad(so_far, ((0, 0), (1, 0))), done, axis=1)
    return {
        "best_us": [run.best_us for run in runs],
        "distinct_runs": len(distinct_seeds(runs)),
        "share": with_interval(final_shares(runs, best_us)),
        "measurements_to_share": needed,
        "median_measurements_to_share": median if median < math.inf else None,
        "measurements": [len(run.times_us) for run in runs],
        "failures": [run.times_us.count(None) for run in runs],
        "seconds": [run.seconds[-1] if run.seconds else 0.0 for run in runs],
        "by_measurements": {"at": counts.tolist(), **with_interval(so_far[:, counts - 1])},
        "by_seconds": {"at": seconds.tolist(), **with_interval(by_seconds)},
    }


def paired_tests(runs: Mapping[str, Sequence[Run]], best_us: float, budget: int, noise: float) -> list[dict[str, Any]]:
    """Wilcoxon's test of each two methods, seed by seed, adjusted for their number by Benjamini and Hochberg's rule.

    Most methods end at the optimum of a small space. The mean share over the whole run still tells them apart.
    Shares that differ by less than the share `noise` of the larger are tied.
    """
    measures = {
        "final": {method: final_shares(each, best_us) for method, each in runs.items()},
        "throughout": {method: shares_so_far(each, best_us, budget).mean(axis=1) for method, each in runs.items()},
    }
    tests: list[dict[str, Any]] = []
    for (first, second), (measure, shares) in itertools.product(itertools.combinations(runs, 2), measures.items()):
        seeds, gaps = distinct_seeds(runs[first], runs[second]), shares[first] - shares[second]
        untied = gaps[seeds][~_are_tied(shares[first], shares[second], noise)[seeds]]
        p = float(stats.wilcoxon(untied).pvalue) if len(untied) > 1 else 1.0
        counts = {"pairs": len(seeds), "ties": len(seeds) - len(untied)}
        tests.append(
            {"first": first, "second": second, "measure": measure, "lead": float(gaps.mean()), "p": p} | counts
        )
    if not tests:
        return []
    adjusted = stats.false_discovery_control([test["p"] for test in tests])
    return [test | {"adjusted_p": float(p)} for test, p in zip(tests, adjusted, strict=True)]


def _are_tied(first: Floats, second: Floats, noise: float | Floats) -> NDArray[np.bool_]:
    return np.asarray(np.abs(first - second) <= noise * np.maximum(first, second))


def ranks(shares: Floats, noise: Floats) -> Floats:
    """Return each method's rank (a column) in each space (a row), from 1. Methods within the noise share theirs."""
    own, others = shares[:, :, None], shares[:, None, :]
    are_tied = _are_tied(own, others, noise[:, None, None])
    return np.asarray(((others > own) & ~are_tied).sum(axis=2) + (are_tied.sum(axis=2) + 1) / 2)


def mean_curve(curves: Sequence[Mapping[str, Any]], at: Floats) -> dict[str, Any]:
    """Return the mean of several spaces' curves at these points, with its interval over the spaces."""
    steps = [np.pad(x["mean"], (1, 0))[np.searchsorted(x["at"], at * (1 + 1e-9), "right")] for x in curves]
    return {"at": at.tolist(), **with_interval(np.array(steps))}


def importance(decisions: Sequence[Mapping[str, Any]], times_us: Sequence[float | None]) -> dict[str, float]:
    """Return each decision's share of the variance in speed that a random forest explains, largest first."""
    from sklearn.ensemble import RandomForestRegressor

    timed = {tuple(each.items()): time for each, time in zip(decisions, times_us, strict=True) if time}
    values: dict[str, set[Any]] = {}
    for name, value in itertools.chain(*timed):
        values.setdefault(name, set()).add(value)
    orders = {
        name: sorted(each, key=lambda v: (isinstance(v, str), v)) for name, each in values.items() if len(each) > 1
    }
    if not orders or len(set(timed.values())) < 2:
        return {}
    rows = [[order.index(each[n]) if n in each else -1 for n, order in orders.items()] for each in map(dict, timed)]
    forest = RandomForestRegressor(48, max_depth=10, random_state=0).fit(
        rows, min(timed.values()) / np.array([*timed.values()])
    )
    return dict(sorted(zip(orders, forest.feature_importances_.tolist(), strict=True), key=lambda pair: -pair[1]))

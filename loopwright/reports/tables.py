"""Tables of results, for the terminal and the page alike."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from loopwright.reports.documents import label_of_trials


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]


def results_table(comparison: Mapping[str, Any], space: Mapping[str, Any]) -> Table:
    experiment, rows = comparison["experiment"], []
    results = [result for result in comparison["results"] if result["space"] == space["space"]]
    for result in results:
        share, needed = result["share"], result["median_measurements_to_share"]
        interval = "" if share["low"] is None else f"{share['low']:.3f} to {share['high']:.3f}"
        reached = f"{sum(map(bool, result['measurements_to_share']))} of {experiment['seeds']}"
        count = f"over {experiment['budget']}" if needed is None else f"{needed:g}"
        seconds = f"{statistics.median(result['seconds']):.1f}"
        rows.append([result["method"], f"{share['mean']:.3f}", interval, count, reached, seconds])
    where = f" on {space['card']}" if space["card"] else ""
    if space["replayed"]:
        title = f"{space['space']}: replayed; the optimum was measured{where} at {space['optimum_us']:,.1f} µs"
    else:
        title = f"{space['space']}: measured{where}; the best found took {space['best_us'] or float('nan'):,.1f} µs"
    for rules, pinned in {r["rules"]: r["pinned"] for r in results if r["pinned"]}.items():
        title += f"; {len(pinned)} of the decisions of {rules} are pinned"
    wanted = f"{experiment['share']:.4g}"
    return Table(title, ["method", "share", "95% interval", f"trials to {wanted}", "reached", "seconds"], rows)


def tests_table(comparison: Mapping[str, Any], space: Mapping[str, Any], *, first_only: bool = False) -> Table | None:
    """Tabulate the paired tests of a space. With `first_only`, only those of the first method are shown."""
    tests, rows = [test for test in comparison["tests"] if test["space"] == space["space"]], dict[Any, list[str]]()
    for test in (test for test in tests if not first_only or test["first"] == tests[0]["first"]):
        cells = rows.setdefault((test["first"], test["second"]), [test["first"], test["second"]])
        cells += [f"{test['lead']:+.3f}", f"{test['adjusted_p']:.2g}"]
    headers = ["method", "against", "final lead", "p", "lead throughout", "p"]
    return Table("paired tests of the share", headers, list(rows.values())) if rows else None


def trials_table(run: Mapping[str, Any]) -> Table:
    rows, label = [], label_of_trials(run)
    was_run = label != "predicted"
    for number, trial in enumerate(run["trials"], 1):
        changes = (f"{name}={v}" for name, v in trial["decisions"].items() if run["decisions"].get(name) != v)
        outcome = f"{trial['time_us']:,.1f}" if trial["time_us"] else trial["status"]
        if trial["time_us"] and label not in ("measured", "composed"):
            outcome += " composed" if trial.get("composed") else " measured"
        rows.append([str(number), *([outcome] if was_run else []), f"{trial['predicted_us']:,.1f}", " ".join(changes)])
    times = [f"{label} µs", "predicted µs"] if was_run else ["predicted µs"]
    return Table("", ["trial", *times, "where it differs from the best"], rows)

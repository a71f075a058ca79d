"""A comparison's runs as the document that `compare` returns."""

from __future__ import annotations

import datetime
import importlib.metadata
import json
import math
import platform
import random
from collections.abc import Mapping, Sequence
from typing import Any, Final

import loky
import numpy as np

from loopwright.comparing.environments import Environment
from loopwright.comparing.methods import NO_MODEL, Method
from loopwright.comparing.spaces import Plan
from loopwright.reports.documents import COMPARISON, headed
from loopwright.search.replay import statistics
from loopwright.search.replay.runs import Run

PREDICTIONS_KEPT: Final = 300
_PACKAGES: Final = ("numpy", "scipy", "scikit-learn", "optuna")

Runs = dict[str, list[Run]]
"""Each method's runs, one for each seed, by the method's label."""


def summarised(plan: Plan, runs: Mapping[Environment, Runs], experiment: dict[str, Any]) -> dict[str, Any]:
    spaces, results, tests, budget = [], [], [], experiment["budget"]
    for environment, methods in plan.items():
        spaces.append(space := _space(environment, methods, runs[environment]))
        best_us = environment.optimum_us or space["best_us"] or math.inf
        for method in methods:
            own = runs[environment][method.label]
            own_us = environment.own_optimum_us(method) or _best_under_the_rules(method, methods, runs[environment])
            results.append({
                "space": environment.name, "optimum_us": environment.optimum_us, "method": method.label,
                "strategy": method.strategy.name, "model": method.model.name, "rules": method.rules.name,
                **statistics.summarise(own, best_us, budget, experiment["share"]),
                "own_share": statistics.with_interval(statistics.final_shares(own, own_us)),
                "predictions": [] if method.model.name == NO_MODEL else _some_predictions(own),
                "pinned": dict(environment.pins(method)),
            })  # fmt: skip
        paired = statistics.paired_tests(runs[environment], best_us, budget, environment.noise)
        tests += [{"space": environment.name, **test} for test in paired]
    parts = {"overall": _overall(spaces, results), "spaces": spaces, "results": results, "tests": tests}
    return headed(COMPARISON, experiment=experiment, environment=_environment(), **parts)


def _best_under_the_rules(method: Method, methods: Sequence[Method], runs: Runs) -> float:
    alike = (run for other in methods if other.rules.name == method.rules.name for run in runs[other.label])
    return min(run.best_us or math.inf for run in alike)


def _overall(spaces: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return each method's mean share and rank over the spaces in which all methods ran, with intervals over those."""
    found = {(result["space"], result["method"]): result for result in results}
    labels = list(dict.fromkeys(label for _, label in found))
    common = [space for space in spaces if all((space["space"], label) in found for label in labels)]
    if not common:
        return {"spaces": [], "methods": []}
    table = [[found[space["space"], label] for label in labels] for space in common]
    shares, own = (np.array([[x[key]["mean"] for x in row] for row in table]) for key in ("share", "own_share"))
    columns = {"share": shares, "own_share": own}
    columns["rank"] = statistics.ranks(shares, np.array([space["noise"] for space in common]))
    seconds = [second for row in table for result in row for second in result["by_seconds"]["at"]]
    points = {
        "by_measurements": np.array(table[0][0]["by_measurements"]["at"]),
        "by_seconds": np.geomspace(min(seconds), max(seconds), statistics.CURVE_POINTS),
    }
    methods = [
        {"method": label}
        | {name: statistics.with_interval(column[:, n]) for name, column in columns.items()}
        | {name: statistics.mean_curve([row[n][name] for row in table], at) for name, at in points.items()}
        for n, label in enumerate(labels)
    ]
    return {"spaces": [space["space"] for space in common], "methods": methods}


def _space(environment: Environment, methods: Sequence[Method], runs: Runs) -> dict[str, Any]:
    every = [(method, run) for method in methods for run in runs[method.label]]
    winner, best = min(every, key=lambda pair: pair[1].best_us or math.inf)
    schedule = environment.best_schedule(winner, best.best) if best.best_us else None
    decisions = [each for _, run in every for each in run.decisions]
    return {
        "space": environment.name, "optimum_us": environment.optimum_us, "replayed": environment.optimum_us is not None,
        "card": environment.card, "digest": environment.identity, "best_us": best.best_us, "best_method": winner.label,
        "times": environment.times, "stale": environment.is_stale, "noise": environment.noise,
        "best_decisions": dict(best.best), "best_schedule": schedule and json.loads(schedule.to_json()),
        "importance": statistics.importance(decisions, [time for _, run in every for time in run.times_us]),
    }  # fmt: skip


def _environment() -> dict[str, Any]:
    return {
        "date": datetime.date.today().isoformat(),
        "python": platform.python_version(),
        "cores": int(loky.cpu_count()),
        **{package: importlib.metadata.version(package) for package in _PACKAGES},
    }


def _some_predictions(runs: Sequence[Run]) -> list[list[float]]:
    """Return a sample of pairs of a predicted time and the time that was then measured."""
    pairs = [[guess, time] for run in runs for guess, time in zip(run.predicted_us, run.times_us, strict=True) if time]
    return random.Random(0).sample(pairs, min(len(pairs), PREDICTIONS_KEPT))

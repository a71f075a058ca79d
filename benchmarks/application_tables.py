"""The results of `applications.py` as Markdown tables. A column is left out until some application has it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable

from halide_study import PLUGINS
from table import captioned

Cell = Callable[[dict], float | None]


def _time(label: str) -> Cell:
    return lambda case: case["race"].get(label, {}).get("time_us")


def _better_plugin(case: dict) -> float | None:
    return min(filter(None, (_time(plugin)(case) for plugin in PLUGINS)), default=None)


def _ratio(above: Cell, below: Cell) -> Cell:
    return lambda case: above(case) and below(case) and above(case) / below(case)


def _searched(label: str, fact: str) -> Cell:
    return lambda case: case["searches"].get(label, {}).get(fact)


def _sampled(label: str, fact: str) -> Cell:
    return lambda case: case["samples"][label].get(fact)


def _table(caption: str, cases: dict[str, dict], numbers: dict[str, Cell], ratios: dict[str, Cell]) -> str:
    columns = {"application": [*cases, "geometric mean"]}
    for title, cell in (numbers | ratios).items():
        if any(values := [cell(case) for case in cases.values()]):
            are_counts = all(isinstance(value, int | None) for value in values)
            form = ",.2f" if title in ratios else ",.0f" if are_counts else ",.1f"
            mean = statistics.geometric_mean(filter(None, values))
            columns[title] = [*("" if x is None else format(x, form) for x in values), f"**{mean:{form}}**"]
    return captioned(caption, [list(columns), *zip(*columns.values(), strict=True)]) if len(columns) > 1 else ""


def markdown(report: dict) -> str:
    cases = {name: case for name, case in report["cases"].items() if "race" in case}
    setting = f"{report['card']}, {report['compiler']}, Halide 21.0.0, {report['date']}. Median microseconds."
    times = {
        "Loopwright": _time("default"),
        "Halide, Li2018": _time("Li2018"),
        "Halide, Anderson2021": _time("Anderson2021"),
        "ours in Halide": _time("exported"),
        "`torch.compile`": _time("torch.compile"),
        "tuning, s": _searched("default", "seconds"),
    }
    speeds = {
        "speed over the better plugin": _ratio(_better_plugin, _time("default")),
        "the same, of ours in Halide": _ratio(_better_plugin, _time("exported")),
        "speed over `torch.compile`": _ratio(_time("torch.compile"), _time("default")),
    }
    rungs = itertools.pairwise([_better_plugin, *map(_time, ("one-shot", "search", "space", "model", "default"))])
    titles = ("our `anderson2021-one-shot`", "then our search", "then our space", "then our model", "then measuring")
    gains = {title: _ratio(*pair) for title, pair in zip(titles, rungs, strict=True)}
    launches = {
        "launches: Li2018": _sampled("Li2018", "launches"),
        "`li2018`": _searched("li2018", "launches"),
        "Anderson2021": _sampled("Anderson2021-0", "launches"),
        "`anderson2021-one-shot`": _searched("one-shot", "launches"),
        "search, s: Anderson2021's first sample": _sampled("Anderson2021-0", "seconds"),
        "one-shot's 80": _searched("one-shot", "seconds"),
    }
    likeness = {
        "speed of `li2018` over Li2018": _ratio(_time("Li2018"), _time("li2018")),
        "of one-shot over Anderson2021": _ratio(_time("Anderson2021"), _time("one-shot")),
    }
    tables = (
        _table(setting, cases, times, speeds),
        _table("From Halide's better plugin to our default, the speed that each change gives:", cases, {}, gains),
        _table("Our baselines beside the real plugins:", cases, launches, likeness),
    )
    return "\n".join(filter(None, tables))

"""The figures of a comparison and of a report."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Final

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from loopwright.cost_model.roofline.bounds import bounds_us
from loopwright.ir.schedule.schedule import Schedule

COLOURS: Final = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart."""
PANEL_INCHES: Final = (4.4, 3.2)
PANELS_A_ROW: Final = 4
MOST_DECISIONS: Final = 10


def literal(text: object) -> str:
    """Escape text for Matplotlib, which reads TeX between dollar signs and hides labels that start with
    an underscore.
    """
    return str(text).replace("$", r"\$").replace("_", "\u200b_", str(text).startswith("_"))


def as_file(figure: Figure, kind: str) -> bytes:
    """Render a figure, always to the same bytes. Text is kept as text, so that it can be searched and edited."""
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "loopwright", "pdf.fonttype": 42}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := io.BytesIO(), format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
    return file.getvalue()


def _panel(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure(PANEL_INCHES, layout="constrained")
    return figure, _styled(figure.subplots(), across, up)


def _styled(axes: Axes, across: str, up: str) -> Axes:
    axes.set(xlabel=across, ylabel=up, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    return axes


def _logarithmic(axes: Axes, which: str) -> None:
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(1.2, 0.4)))


class _PlainLogFormatter(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _styles(labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), COLOURS))
    return {
        label: {"linestyle": dashes, "color": colour} for label, (dashes, colour) in zip(labels, styles, strict=False)
    }


def _method_styles(comparison: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return _styles(list(dict.fromkeys(result["method"] for result in comparison["results"])))


def convergence_of_methods(comparison: Mapping[str, Any], along: str, only: str | None = None) -> Figure:
    """Plot each method's mean share so far against "measurements" or "seconds", in a panel for each space."""
    spaces = [space for space in comparison["spaces"] if only in (None, space["space"])]
    columns, styles, lines = min(len(spaces), PANELS_A_ROW), _method_styles(comparison), {}
    rows, legend_rows = math.ceil(len(spaces) / columns), math.ceil(len(styles) / (3 * columns))
    figure = Figure((PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows + 0.2 * legend_rows), layout="constrained")
    for number, space in enumerate(spaces, 1):
        across = "seconds of search and of recorded costs" if along == "seconds" and space["replayed"] else along
        up = "share of the optimum" if space["replayed"] else "share of the best found"
        axes, ends = _styled(figure.add_subplot(rows, columns, number), across, up), []
        for result in (result for result in comparison["results"] if result["space"] == space["space"]):
            curve, style = result[f"by_{along}"], styles[result["method"]]
            (lines[result["method"]],) = axes.step(curve["at"], curve["mean"], where="post", **style)
            if curve["low"]:
                axes.fill_between(
                    curve["at"], curve["low"], curve["high"], step="post", color=style["color"], alpha=0.15, linewidth=0
                )
            ends.append(result["by_measurements"]["mean"][len(result["by_measurements"]["mean"]) // 4])
        axes.set_title("" if only else literal(space["space"]), fontsize="medium")
        axes.set_ylim(max(0, min(ends) - 0.05), max(1.0, axes.dataLim.y1) + 0.005)
        _logarithmic(axes, "x")
    labels = list(map(literal, lines))
    figure.legend(
        lines.values(), labels, loc="outside lower center", ncols=3 * columns, frameon=False, fontsize="small"
    )
    return figure


def convergence(times_us: Sequence[float | None], label: str) -> Figure:
    figure, axes = _panel("trial", f"{label} µs")
    times, numbers = np.array(times_us, float), np.arange(1, len(times_us) + 1)
    axes.scatter(numbers, times, 12, COLOURS[5], label="a trial")
    axes.step(numbers, np.fmin.accumulate(times), where="post", color=COLOURS[0], label="the best so far")
    if (failed := np.isnan(times)).any():
        axes.scatter(
            numbers[failed], np.full(failed.sum(), np.nanmax(times)), 20, COLOURS[1], marker="x", label="failed"
        )
    _logarithmic(axes, "y")
    axes.legend(fontsize="small")
    return figure


def predictions(
    pairs: Mapping[str, Sequence[Sequence[float]]], labels: Sequence[str] = (), times: str = "measured"
) -> Figure:
    """Plot predicted against measured times. `labels` lists all of a comparison's methods, to keep their colours."""
    figure, axes = _panel(f"{times} µs", "predicted µs, beforehand")
    styles = _styles(labels or list(pairs))
    for label, each in pairs.items():
        predicted, measured = np.array(each).T
        axes.scatter(measured, predicted, 9, styles[label]["color"], alpha=0.6, linewidths=0, label=literal(label))
    ends = [extreme(pair[1] for each in pairs.values() for pair in each) for extreme in (min, max)]
    axes.plot(ends, ends, color="#888888", linewidth=1, zorder=0)
    _logarithmic(axes, "xy")
    if labels:
        axes.legend(fontsize="small")
    return figure


def roofline(schedule: Schedule, time_us: float, label: str) -> Figure:
    """Plot a kernel under the roofline. Both axes are relative to the card's peaks, so they suit any element type."""
    figure, axes = _panel("arithmetic intensity (ridge point = 1)", "share of peak arithmetic")
    memory_us, arithmetic_us = (max(bound, 1e-9) for bound in bounds_us(schedule.pipeline, schedule.target))
    balance = max(arithmetic_us / memory_us, 1e-4)
    across = np.array([min(0.01, balance / 4), 1, max(100, balance * 4)])
    axes.plot(across, np.minimum(across, 1), color="#444444", label=f"the roofline of {literal(schedule.target.name)}")
    label = f"{label}: {max(memory_us, arithmetic_us) / time_us:.0%} of it"
    axes.scatter([balance], [balance * memory_us / time_us], 40, COLOURS[1], zorder=3, label=label)
    _logarithmic(axes, "xy")
    axes.legend(fontsize="small", loc="lower right")
    return figure


def importance(shares: Mapping[str, float]) -> Figure:
    figure, axes = _panel("share of the variance in speed", "")
    names = list(shares)[:MOST_DECISIONS][::-1]
    axes.barh(range(len(names)), [shares[name] for name in names], color=COLOURS[0])
    axes.set_yticks(range(len(names)), list(map(literal, names)), fontsize="small")
    axes.grid(axis="y", visible=False)
    return figure

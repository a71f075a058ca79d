"""`report`: one HTML page for a tuning run or a comparison. It has no script, and loads nothing."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import jinja2
import tomli_w

from loopwright.api.tuning import Result
from loopwright.ir.hardware.target import ShaderTarget
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.binaries.binary import source_of
from loopwright.reports import curves, documents, figures, tables
from loopwright.reports.tile_maps import tile_maps
from loopwright.search.replay.statistics import importance
from loopwright.support.errors import ArgumentError, Error, FormatError
from loopwright.support.user_files import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Document = Mapping[str, Any]
_CURVES: Final = {"measurements": "Convergence", "seconds": "Convergence in time"}


def report(
    source: Result | Document | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
) -> str:
    """Return the page for what `tune` or `compare` returned, or for the folder that they wrote.

    `out` gets a copy. It replaces only an earlier report that is unchanged, unless `overwrite` is set.
    """
    where = "this document"
    document: Any = source
    if isinstance(source, Result):
        document = documents.of_result(source)
    elif isinstance(source, str | os.PathLike):
        path = documents.find(Path(source).expanduser())
        where, document = str(path), documents.read(path)
    elif not isinstance(source, Mapping):
        raise ArgumentError(f"report takes the result of tune or compare, or its path, not {type(source).__name__}")
    try:
        page = _page(documents.checked(document))
    except Error as error:
        raise FormatError(f"cannot report on {where}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise FormatError(f"cannot report on {where}: it is damaged ({type(error).__name__}: {error})") from None
    if out is not None:
        write_file(out, page.encode(errors="xmlcharrefreplace"), "report", overwrite=overwrite)
    return page


def _page(document: Document) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    if document["format"] == documents.RUN and "by_size" in document:
        return pages.get_template("range.html").render(run=document, **_range(document))
    if document["format"] == documents.RUN:
        return pages.get_template("run.html").render(run=document, **_run(document))
    spaces, repeat = [_space(document, space) for space in document["spaces"]], tomli_w.dumps(document["experiment"])
    table = tables.overall_table(document)
    shown = {title: curves.overall(document, along) for along, title in _CURVES.items() if table}
    overall = {"table": table, "figures": _images(shown)}
    page = pages.get_template("comparison.html")
    return page.render(comparison=document, overall=overall, spaces=spaces, repeat=repeat)


def _run(run: Document) -> dict[str, Any]:
    trials, label = run["trials"], documents.label_of_trials(run)
    was_run = label != "predicted"
    times = [trial["time_us"] for trial in trials]
    pairs = [[trial["predicted_us"], trial["time_us"]] for trial in trials if trial["time_us"] and was_run]
    shares = importance([trial["decisions"] for trial in trials], times)
    kernel = _kernel(run["schedule"], run["time_us"], run["decisions"], documents.label_of(run))
    mattered = "Which decisions mattered" if was_run else "Which decisions mattered to the model"
    shown = {
        "Convergence": figures.convergence(times, label),
        f"Predicted against {label}": figures.predictions({"": pairs}, times=label) if pairs else None,
        mattered: figures.importance(shares) if shares else None,
    }
    return {"kernel": kernel, "figures": _images(shown) | kernel["figures"], "trials": tables.trials_table(run)}


def _range(run: Document) -> dict[str, Any]:
    schedule, label = Schedule.from_json(json.dumps(run["schedule"])), documents.label_of(run)
    shown = {
        f"Time against {name}": figures.time_against_size(run["by_size"], name, label)
        for name in schedule.pipeline.sizes
    }
    return {
        "schedule": schedule,
        "source": source_of(schedule),
        "figures": _images(shown),
        "times": tables.sizes_table(run, label),
    }


def _space(comparison: Document, space: Document) -> dict[str, Any]:
    results = [result for result in comparison["results"] if result["space"] == space["space"]]
    pairs = {result["method"]: result["predictions"] for result in results if result["predictions"]}
    labels = list(dict.fromkeys(result["method"] for result in comparison["results"]))
    times, best = documents.label_of_space(space), space["best_schedule"]
    best = best and _kernel(best, space["best_us"], space["best_decisions"], times)
    shown = {
        **{title: curves.by_space(comparison, along, [space]) for along, title in _CURVES.items()},
        f"Predicted against {times}": (
            figures.predictions(pairs, labels, times) if pairs and times != "predicted" else None
        ),
        "Which decisions mattered": figures.importance(space["importance"]) if space["importance"] else None,
    }
    return {
        **space,
        "times": times,
        "results": tables.results_table(comparison, space),
        "tests": tables.tests_table(comparison, space),
        "figures": _images(shown) | (best["figures"] if best else {}),
        "kernel": best,
    }


def _kernel(stored: Document, time_us: float, decisions: Document, label: str = "measured") -> dict[str, Any]:
    schedule = Schedule.from_json(json.dumps(stored))
    target = schedule.target
    # A WebGPU adapter does not report its peak rates, so there is no roofline for it.
    roofline = figures.roofline(schedule, time_us, label) if target.is_cuda else None
    return {
        "schedule": schedule,
        "decisions": decisions,
        "language": target.language.upper() if isinstance(target, ShaderTarget) else "CUDA",
        "source": source_of(schedule),
        "tile_maps": tile_maps(schedule),
        "figures": _images({"The roofline": roofline}),
    }


def _images(shown: Mapping[str, Figure | None]) -> dict[str, str]:
    """Return each figure as a data URL.

    As an image, an SVG can run no script, and its ids cannot clash with another's.
    """
    return {
        title: "data:image/svg+xml;base64," + base64.b64encode(figures.as_file(figure, "svg")).decode()
        for title, figure in shown.items()
        if figure
    }

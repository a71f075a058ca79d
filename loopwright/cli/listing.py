"""`loopwright list`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from loopwright.cli.output import JsonFlag, print_json, print_table
from loopwright.ir.errors import ArgumentError, unknown


def listing(
    kind: Annotated[
        str | None, typer.Argument(help="workloads, kinds, strategies, models or targets; all by default.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the workloads, the kinds that `collect` generates, strategies, models and targets."""
    sections = _sections()
    if kind is not None and kind not in sections:
        raise ArgumentError(unknown("list", kind, sections))
    chosen = {kind: sections[kind]} if kind else sections
    if as_json:
        print_json(chosen)
        return
    for title, rows in chosen.items():
        cells = ([", ".join(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
        print_table(title, list(rows[0]), cells)


def _sections() -> dict[str, list[dict[str, Any]]]:
    from loopwright.cost_model.models import MODELS
    from loopwright.datasets.generator import KINDS
    from loopwright.datasets.workloads import CATALOGUE
    from loopwright.ir.target import TARGETS
    from loopwright.measure.device import present_card
    from loopwright.search.strategies import STRATEGIES

    card = present_card()
    targets = {**TARGETS, **({card.target.name: card.target} if card else {})}
    return {
        "workloads": [
            {"name": name, "group": workload.group, "inputs": [str(spec) for spec in workload.inputs]}
            for name, workload in CATALOGUE.items()
        ],
        "kinds": [{"name": name, "share": kind.share} for name, kind in KINDS.items()],
        "strategies": [{"name": name, "about": _summary(strategy)} for name, strategy in STRATEGIES.items()],
        "models": [{"name": name, "about": _summary(model)} for name, model in MODELS.items()],
        "targets": [
            {"name": name, "architecture": t.architecture, "sms": t.sms, "bandwidth_gbs": t.bandwidth_gbs}
            for name, t in targets.items()
        ],
    }


def _summary(documented: object) -> str:
    return (documented.__doc__ or "").partition("\n")[0]

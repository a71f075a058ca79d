"""`loopwright collect`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Final

import typer

from loopwright.cli import flags
from loopwright.cli.interruption import INTERRUPTED
from loopwright.cli.output import JsonFlag, print_json
from loopwright.support.errors import ArgumentError

if TYPE_CHECKING:
    from loopwright.search.collection.tally import Collection

NOTABLE_DRIFT: Final = 0.05
"""If the anchor kernels' times move by more than this share, the card is reported as unsteady."""


def collect(
    workloads: Annotated[
        list[str] | None, typer.Argument(help="Catalogue names, or FILE.py:FUNCTION. By default, generated ones.")
    ] = None,
    inputs: flags.Inputs = None,
    records: Annotated[int | None, typer.Option(help="Stop when the store has this many of these workloads.")] = None,
    seconds: flags.Seconds = None,
    each: Annotated[
        int | None, typer.Option(help="Schedules of each workload: 100, or its share of --records.")
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Measure every schedule that --pin leaves.")] = False,
    kinds: Annotated[list[str] | None, typer.Option(help="Generate only these; see `loopwright list kinds`.")] = None,
    renew: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help="Instead, time a sample of these stale records again.")
    ] = None,
    model: flags.Model = "learned",
    seed: Annotated[int, typer.Option(help="Fixes the generated workloads and the sampling.")] = 0,
    target: Annotated[str | None, typer.Option(help="The model of card to use, where there are several.")] = None,
    devices: Annotated[list[str] | None, typer.Option(help="The GPUs' numbers, as 0,1. By default, all.")] = None,
    allow: flags.Allow = None,
    pin: flags.Pin = None,
    rules: Annotated[str, typer.Option(help="The space to measure: default, li2018 or anderson2021.")] = "default",
    store: flags.Store = None,
    scheduler: flags.Scheduler = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure many schedules into a store, for a dataset. The same command resumes a run."""
    from loopwright.api import collecting
    from loopwright.cli.parsing import load_workload, parse_devices, parse_list, parse_pins
    from loopwright.cli.progress import collecting_progress
    from loopwright.datasets.records.store import default_store_path

    if (inputs or allow) and not workloads:
        raise ArgumentError("--input and --allow describe a workload of your own; name one, as FILE.py:FUNCTION")
    pipelines = [load_workload(name, inputs or (), allow or ()) for name in workloads] if workloads else None
    with collecting_progress(records) as progress:
        report = collecting.collect(
            pipelines, store=store, records=records, seconds=seconds, each=each, exhaustive=exhaustive,
            pin=parse_pins(pin or ()), kinds=parse_list(kinds), renew=renew or (), seed=seed, model=model, rules=rules,
            target=target, devices=parse_devices(devices), scheduler=scheduler, progress=progress,
        )  # fmt: skip
    path = str(store or default_store_path())
    if as_json:
        print_json({**vars(report), "store": path})
    else:
        _print(report, path)
        if renew:
            print(", ".join(f"{kind}: {state}" for kind, state in report.kinds.items()) or "no record is stale")
    if report.interrupted:
        raise typer.Exit(INTERRUPTED)


def _print(report: Collection, store: str) -> None:
    notes = [f"{count} {status}" for status, count in report.statuses.items()]
    if report.resumed:
        notes.append(f"{report.resumed} already stored")
    if report.interrupted:
        notes.append("interrupted")
    if report.skipped:
        notes.append(f"{len(report.skipped)} workloads skipped")
    print(f"{report.measured} records in {report.seconds:.1f} s on {report.card}", *notes, sep=", ")
    if report.drift:
        doubt = ": the card is shared, or throttling" if report.drift > NOTABLE_DRIFT else ""
        print(f"the anchor kernels' times moved by {report.drift:.1%}{doubt}")
    print(f"stored in {store}")

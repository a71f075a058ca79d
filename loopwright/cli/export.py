"""`loopwright export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from loopwright.cli import flags
from loopwright.cli.output import JsonFlag, print_json


def export(
    file: flags.ScheduleFile,
    to: Annotated[str, typer.Option(metavar="FORMAT", help=f"{flags.FORMAT_HELP} Or FILE.py:PRINTER.")],
    out: Annotated[Path, flags.path_option("The folder to write to.")],
    name: Annotated[str | None, typer.Option(help="Names the function and files; by default as traced.")] = None,
    store: Annotated[Path | None, typer.Option(help="For kernel-tuner: the store or dataset of its records.")] = None,
    overwrite: flags.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a schedule as files for another project."""
    from loopwright.api import exporting
    from loopwright.cli.earlier_runs import load_schedule, measurement_beside

    schedule = load_schedule(file)
    measurement = measurement_beside(file, schedule)
    paths = [str(path) for path in exporting.write(schedule, measurement, to, out, name, store, overwrite)]
    if as_json:
        card, time_us = measurement or (None, None)
        print_json({"workload": schedule.pipeline.name, "format": to, "files": paths, "card": card, "time_us": time_us})
    else:
        print(*paths, sep="\n")

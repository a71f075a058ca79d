"""`loopwright show`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from loopwright.cli.output import JsonFlag, print_json
from loopwright.ir.errors import Error, FormatError


def show(
    file: Annotated[Path, typer.Argument(help="A schedule.json, or the folder that holds one.")],
    as_json: JsonFlag = False,
) -> None:
    """Print a schedule: its loop nests before and after, and its steps."""
    from loopwright.ir.schedule import Schedule

    file = file / "schedule.json" if file.is_dir() else file
    try:
        schedule = Schedule.from_json(file.read_bytes())
        launches = len(schedule.plan.launches)
    except OSError as error:
        raise FormatError(f"cannot read {file}: {error.strerror}") from None
    except Error as error:
        raise FormatError(f"{file}: {error}") from None
    if as_json:
        print_json({
            "workload": schedule.pipeline.name, "target": schedule.target.name, "launches": launches,
            "before": str(schedule.pipeline), "after": str(schedule),
            "steps": [step.as_dict() for step in schedule.steps],
        })  # fmt: skip
    else:
        print(f"Before:\n{schedule.pipeline}\n\nSteps:", *schedule.steps, sep="\n")
        print(f"\nAfter, for {schedule.target.name}:\n{schedule}")

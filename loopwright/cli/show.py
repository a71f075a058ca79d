"""`loopwright show`."""

from __future__ import annotations

import json

from loopwright.cli import flags
from loopwright.cli.output import JsonFlag, print_json


def show(file: flags.ScheduleFile, as_json: JsonFlag = False) -> None:
    """Print a schedule: its loop nests before and after, and its steps."""
    from loopwright.cli.earlier_runs import load_schedule

    schedule = load_schedule(file)
    launches = max(len(kernel.plan.launches) for kernel in schedule.kernels)
    if as_json:
        stored = json.loads(schedule.to_json())
        print_json({
            "workload": schedule.pipeline.name, "target": schedule.target.name, "launches": launches,
            "before": str(schedule.pipeline), "after": str(schedule),
            **{key: stored[key] for key in ("steps", "cases", "kernels") if key in stored},
        })  # fmt: skip
    else:
        print(f"Before:\n{schedule.pipeline}")
        for number, kernel in enumerate(schedule.kernels, 1):
            print(f"\nSteps of choice {number}:" if schedule.cases else "\nSteps:", *kernel.steps, sep="\n")
        print(f"\nAfter, for {schedule.target.name}:\n{schedule}")

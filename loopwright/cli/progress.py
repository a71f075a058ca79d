"""Live progress of a search, on standard error."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from loopwright.search.trial import Trial


def describe_time(time_us: float, measured: bool, roofline_us: float) -> str:
    return f"{time_us:.1f} µs {'measured' if measured else 'predicted'}, {roofline_us / time_us:.0%} of the roofline"


@contextmanager
def live_progress(name: str, budget: int | None, roofline_us: float) -> Iterator[Callable[[Trial], None]]:
    """A bar on a terminal; elsewhere, a line for each new best."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[best]}", markup=False),
    )
    best_us, best, count = math.inf, "", 0
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(name, total=budget, best="starting")

        def report(trial: Trial) -> None:
            nonlocal best_us, best, count
            count += 1
            bar.advance(task)
            if trial.time_us and trial.time_us < best_us:
                best_us, shown = trial.time_us, best
                best = f"best {describe_time(best_us, trial.measured, roofline_us)}"
                bar.update(task, best=best)
                if not console.is_terminal and best != shown:
                    console.out(f"trial {count}: {best}", highlight=False)

        yield report

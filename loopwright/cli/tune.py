"""`loopwright tune`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopwright.cli import flags
from loopwright.cli.output import INTERRUPTED, JsonFlag, print_json
from loopwright.ir.errors import ArgumentError

if TYPE_CHECKING:
    from loopwright.tuning import Result


def tune(
    workload: Annotated[str, typer.Argument(help="A name from `loopwright list`, or FILE.py:FUNCTION.")],
    inputs: flags.Inputs = None,
    strategy: Annotated[str, typer.Option(help="beam, optuna or random.")] = "beam",
    model: flags.Model = "learned",
    budget: Annotated[int | None, typer.Option(help="The most to measure: 64 unless --seconds is given.")] = None,
    seconds: flags.Seconds = None,
    early_stop: Annotated[bool, typer.Option(help="Stop at the floor, or when no gain is likely.")] = True,
    seed: Annotated[int, typer.Option(help="Fixes the search, given the same times.")] = 0,
    target: Annotated[str | None, typer.Option(help="The card to tune for: the one present, else h100.")] = None,
    allow: flags.Allow = None,
    pin: flags.Pin = None,
    store: flags.Store = None,
    scheduler: flags.Scheduler = None,
    out: Annotated[Path | None, typer.Option(help="A folder for schedule.json and kernel.cu.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search for a workload's fastest kernel. With no GPU, its time is predicted."""
    began = time.monotonic()
    from loopwright import tuning
    from loopwright.cli.parsing import load_model, load_workload, parse_pins
    from loopwright.cli.progress import describe_time, tuning_progress
    from loopwright.cost_model.roofline import roofline_us

    pipeline, pins = load_workload(workload, inputs or (), allow or ()), parse_pins(pin or ())
    if out:
        with _writing(out):
            out.mkdir(parents=True, exist_ok=True)
    with tuning_progress(pipeline.name, budget or (None if seconds else tuning.DEFAULT_BUDGET)) as progress:
        result = tuning.tune(
            pipeline, strategy=strategy, budget=budget, seconds=seconds, early_stop=early_stop, seed=seed,
            model=load_model(model), target=target, store=store, pin=pins, scheduler=scheduler, progress=progress,
        )  # fmt: skip

    roofline = roofline_us(pipeline, result.schedule.target)
    failures = Counter(str(trial.status) for trial in result.trials if trial.time_us is None)
    reused, elapsed = sum(trial.reused for trial in result.trials), time.monotonic() - began
    if as_json:
        print_json({
            "workload": pipeline.name, "time_us": result.time_us, "measured": result.measured,
            "trials": len(result.trials), "reused": reused, "failures": failures, "roofline_us": roofline,
            "target": result.schedule.target.name, "card": result.card, "strategy": strategy, "seed": seed,
            "seconds": elapsed, "interrupted": result.interrupted, "stopped_early": result.stopped_early,
            "decisions": dict(result.decisions),
        })  # fmt: skip
    else:
        where = f"on {result.card}" if result.card else f"for {result.schedule.target.name} (nothing was run on a GPU)"
        notes = [f"{reused} from the store"] * bool(reused) + [f"{n} {status}" for status, n in failures.items()]
        notes += ["interrupted"] * result.interrupted + [f"stopped early: {result.stopped_early}"] * bool(
            result.stopped_early
        )
        print(f"{result.schedule}\n")
        print("decisions:", *(f"{name}={value}" for name, value in result.decisions.items()))
        print(", ".join([f"{len(result.trials)} trials in {elapsed:.1f} s", *notes]))
        print(f"{pipeline.name}: {describe_time(result.time_us, result.measured, roofline)}, {where}")
    if out:
        _save(result, out)
    if result.interrupted:
        raise typer.Exit(INTERRUPTED)


def _save(result: Result, folder: Path) -> None:
    from loopwright.codegen.file_cache import write_whole

    with _writing(folder):
        write_whole(folder / "schedule.json", result.schedule.to_json().encode())
        write_whole(folder / "kernel.cu", result.kernel.source.encode())


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write to the folder {folder}: {error.strerror}") from None

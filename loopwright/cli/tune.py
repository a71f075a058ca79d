"""`loopwright tune`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopwright.cli.output import JsonFlag, print_json
from loopwright.ir.errors import ArgumentError

if TYPE_CHECKING:
    from loopwright.tuning import Result

INTERRUPTED = 130
"""The shell's exit status for Ctrl-C."""


def tune(
    workload: Annotated[str, typer.Argument(help="A name from `loopwright list`, or FILE.py:FUNCTION.")],
    inputs: Annotated[
        list[str] | None, typer.Option("--input", help="One for each argument: 8192x8192:float32.")
    ] = None,
    strategy: Annotated[str, typer.Option(help="beam, optuna or random.")] = "beam",
    model: Annotated[str, typer.Option(help="learned or analytic.")] = "learned",
    budget: Annotated[int | None, typer.Option(help="Candidates to try: 64 unless --seconds is given.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Stop searching after this long.")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the search, given the same times.")] = 0,
    target: Annotated[str | None, typer.Option(help="The card to tune for: the one present, else h100.")] = None,
    allow: Annotated[list[str] | None, typer.Option(help="Looser arithmetic: tf32, fast_fp8, atomics.")] = None,
    pin: Annotated[list[str] | None, typer.Option(help="Fix a decision: sum.vector=4.")] = None,
    store: Annotated[Path | None, typer.Option(help="The SQLite file of measurements.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for schedule.json and kernel.cu.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search for a workload's fastest kernel. With no GPU, its time is predicted."""
    began = time.monotonic()
    from loopwright import tuning
    from loopwright.cli.parsing import load_workload, parse_pins
    from loopwright.cli.progress import describe_time, live_progress
    from loopwright.cost_model.analytic import roofline_us
    from loopwright.measure.device import resolve_target

    pipeline, pins = load_workload(workload, inputs or (), allow or ()), parse_pins(pin or ())
    roofline = roofline_us(pipeline, resolve_target(target))
    if out:
        with _writing(out):
            out.mkdir(parents=True, exist_ok=True)
    with live_progress(pipeline.name, budget or (None if seconds else tuning.DEFAULT_BUDGET), roofline) as progress:
        result = tuning.tune(
            pipeline, strategy=strategy, budget=budget, seconds=seconds, seed=seed, model=model, target=target,
            store=store, pin=pins, progress=progress,
        )  # fmt: skip

    failures = Counter(str(trial.status) for trial in result.trials if trial.time_us is None)
    reused, elapsed = sum(trial.reused for trial in result.trials), time.monotonic() - began
    if as_json:
        print_json({
            "workload": pipeline.name, "time_us": result.time_us, "measured": result.measured,
            "trials": len(result.trials), "reused": reused, "failures": failures, "roofline_us": roofline,
            "target": result.schedule.target.name, "card": result.card, "strategy": strategy, "seed": seed,
            "seconds": elapsed, "interrupted": result.interrupted, "decisions": dict(result.decisions),
        })  # fmt: skip
    else:
        where = f"on {result.card}" if result.card else f"for {result.schedule.target.name} (nothing was run on a GPU)"
        notes = [f"{reused} from the store"] * bool(reused) + [f"{n} {status}" for status, n in failures.items()]
        notes += ["interrupted"] * result.interrupted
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

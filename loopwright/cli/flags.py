"""Arguments and options that several commands take."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer


def _expanded(path: Path | None) -> Path | None:
    """Expand a leading tilde, which a shell leaves as it is in `--out=~/runs`."""
    return path and Path(os.path.expanduser(path))


def path_option(about: str) -> Any:
    return typer.Option(help=about, callback=_expanded)


def path_argument(about: str) -> Any:
    return typer.Argument(help=about, callback=_expanded)


_INPUT_HELP = (
    "One for each argument: 8192x8192:float32; with strides in elements, 8192x64:float32:1,8192; "
    "or with a range, rows=1..8192x64:float32."
)
Inputs = Annotated[list[str] | None, typer.Option("--input", help=_INPUT_HELP)]
Allow = Annotated[list[str] | None, typer.Option(help="Looser arithmetic: tf32, fast_fp8, extra_precision, atomics.")]
Pin = Annotated[list[str] | None, typer.Option(help="Fix a decision: sum.vector=4.")]
Seconds = Annotated[float | None, typer.Option(help="Stop after this long.")]
Store = Annotated[Path | None, path_option("The SQLite file of measurements.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files at --out that are yours, or were edited.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Compile and measure on this Dask cluster.")]
MODEL_HELP = "A name from `loopwright list`, a trained file, or FILE.py:NAME of a model or a feature set."
Model = Annotated[str, typer.Option(help=MODEL_HELP)]
Data = Annotated[
    list[str] | None, typer.Argument(help="Stores, Parquet or CSV files, or `shipped`, which is the default.")
]
Split = Annotated[str, typer.Option(help="What is held out: workloads, kinds, kind:NAME, none or all.")]
TrainingSeed = Annotated[int, typer.Option(help="Fixes the training.")]
FORMAT_HELP = "cuda, torch, halide, triton, kernel-tuner, wgsl or hlsl."
ScheduleFile = Annotated[Path, path_argument("A schedule.json, or the folder that holds one.")]

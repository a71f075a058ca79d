"""`loopwright profile`."""

from __future__ import annotations

from contextlib import closing
from typing import Annotated

import typer

from loopwright.cli import flags
from loopwright.cli.output import JsonFlag, print_json
from loopwright.support.errors import ArgumentError, CompileError


def profile(
    file: flags.ScheduleFile,
    size: Annotated[list[str] | None, typer.Option(help="For a range, the size to run: rows=512.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check and time a schedule, and then launch it once in the NVTX range `loopwright`, for Nsight."""
    from loopwright.cli.earlier_runs import load_schedule
    from loopwright.cli.parsing import parse_sizes
    from loopwright.measure.binaries.binary import Binary, compile_schedule
    from loopwright.measure.runtime.device import require_card

    schedule = load_schedule(file)
    if not schedule.target.is_cuda:
        raise ArgumentError(
            f"profile runs CUDA, and this schedule is a shader for {schedule.target.name}; "
            "the page of `export --to wgsl` checks and times one"
        )
    sizes = parse_sizes(size or ())
    if missing := [name for name in schedule.pipeline.sizes if name not in sizes]:
        raise ArgumentError(f"this schedule is for a range of sizes; choose one with --size {missing[0]}=VALUE")
    pipeline, kernel = schedule.pipeline.at(**sizes), schedule.kernel_for(sizes)
    card, built = require_card(), compile_schedule(kernel)
    if not isinstance(built.binary, Binary):
        raise CompileError(built.error)
    from loopwright.measure.timing.gpu_bench import GpuBench

    with closing(GpuBench(pipeline)) as bench:
        (outcome,) = bench.race([binary := built.binary.at(sizes)])
        bench.launch_for_profiler(binary)
    if as_json:
        print_json(
            {"status": outcome.status, "time_us": outcome.time_us, "message": outcome.message, "card": card.name}
        )
    else:
        result = f"{outcome.time_us:,.1f} µs" if outcome.time_us else f"{outcome.status}: {outcome.message}"
        print(f"{schedule.pipeline.name}: {result}, on {card.name}")
    if outcome.time_us is None:
        raise typer.Exit(1)

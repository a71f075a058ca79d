"""How tuning grows with a pipeline's length, and what it gains by timing kernels alone.

    python benchmarks/long_pipelines.py predicted --out benchmarks/results/long_predicted.md
    python benchmarks/long_pipelines.py measured --out benchmarks/results/long_measured.md

`predicted` tunes with `budget=0` and needs no GPU. Run it on one core, as under `taskset -c 0`, so that no time goes to
starting workers. `measured` tunes from a cold store, once by kernel and once as a whole.
"""

from __future__ import annotations

import argparse
import datetime
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import loopwright as lw
from loopwright.ir.schedule.kernels import kernels_of
from loopwright.measure.workers.processes import keeping_workers

SIDE = 4096


def layer_norm(x):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)


def norms(norm: Callable, count: int) -> lw.Pipeline:
    def chain(x, weight, bias):
        for _ in range(count):
            x = norm(x) * weight + bias
        return x

    return lw.trace(chain, lw.spec((SIDE, SIDE)), lw.spec(SIDE), lw.spec(SIDE))


def different_stages(count: int) -> lw.Pipeline:
    """Norms, maxima and scans, along each axis in turn. Each is narrower than the last, so no two are equal."""

    def chain(x):
        for number in range(count):
            x, axis = x[:, :-8], number % 2
            if number % 3 == 0:
                x = x / np.sqrt((x * x).mean(axis, keepdims=True) + 1)
            else:
                x = x - x.max(axis, keepdims=True) if number % 3 == 1 else x.cumsum(axis)
        return x

    return lw.trace(chain, lw.spec((SIDE, SIDE)))


def residual_blocks(count: int) -> lw.Pipeline:
    """A norm and two products in each block, with intermediates that fit in L2."""

    def chain(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = x + np.maximum(layer_norm(x) @ up, 0) @ down
        return x

    shapes = [(2048, 512), *[(512, 2048), (2048, 512)] * count]
    return lw.trace(chain, *(lw.spec(shape, "bfloat16") for shape in shapes))


GROWING = {
    "RMS norms": lambda count: norms(rms_norm, count),
    "layer norms": lambda count: norms(layer_norm, count),
    "different stages": different_stages,
}
MEASURED = {
    "4 residual blocks": lambda: residual_blocks(4),
    "6 different stages": lambda: different_stages(6),
}


def cpu_seconds(pipeline: lw.Pipeline) -> float:
    def so_far() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began = so_far()
    lw.tune(pipeline, budget=0, target="h200")
    return so_far() - began


def predicted() -> Iterator[str]:
    cpu_seconds(norms(rms_norm, 1))  # imports, and loading the model
    yield f"CPU seconds with `budget=0`, on {len(os.sched_getaffinity(0))} core(s), {datetime.date.today()}.\n"
    yield "| chain | 3 | 30 | ratio |\n|---|--:|--:|--:|"
    for name, pipeline in GROWING.items():
        few, many = (cpu_seconds(pipeline(count)) for count in (3, 30))
        yield f"| {name} | {few:.1f} | {many:.1f} | **{many / few:.1f}** |"


def measured() -> Iterator[str]:
    card = lw.tune(norms(rms_norm, 1), budget=1).card  # workers have then started
    yield f"{card}, {os.cpu_count()} CPU cores, {datetime.date.today()}.\n"
    yield "| pipeline | timed | kernels | trials | seconds | default µs | fastest trial µs | winner, measured µs |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|"
    for name, pipeline in MEASURED.items():
        for by_kernel in (True, False):
            with tempfile.TemporaryDirectory() as scratch:
                began = time.monotonic()
                result = lw.tune(pipeline(), store=Path(scratch) / "records", by_kernel=by_kernel)
            seconds, kernels = time.monotonic() - began, len(kernels_of(result.schedule))
            fastest = min((trial for trial in result.trials if trial.time_us), key=lambda trial: trial.time_us)
            times = (f"{trial.time_us:.1f} {trial.label}" for trial in (result.trials[0], fastest))
            cells = [name, "by kernel" if by_kernel else "whole", kernels, len(result.trials), f"{seconds:.0f}", *times]
            yield f"| {' | '.join(map(str, cells))} | **{result.time_us:.1f}** |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["predicted", "measured"])
    parser.add_argument("--out", type=Path, default=Path("long_pipelines.md"))
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, keeping_workers(), arguments.out.open("w") as out:
        os.environ["LOOPWRIGHT_HOME"] = scratch
        for line in predicted() if arguments.table == "predicted" else measured():
            print(line, file=out, flush=True)
            print(line, flush=True)


if __name__ == "__main__":
    main()

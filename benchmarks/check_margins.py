"""What the check costs on a GPU, and how near right kernels come to failing it.

python benchmarks/check_margins.py cost [CASE ...]
python benchmarks/check_margins.py margins --seconds 60
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

import loopwright as lw
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.check.bounds import NormBound
from loopwright.measure.check.expectation import Expectation
from loopwright.measure.outcome import Status
from loopwright.measure.runtime.device import require_card

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.deep_pipelines import NAMED, deep_pipeline, normed_layers, stack, transformer

LARGE = {
    "large transformer block": lambda: transformer(2048, 1024, "bf16"),
    "large normed layers": lambda: stack(normed_layers, 6, 4096, 2048, "bf16"),
}
DEEP = {**NAMED, **LARGE}
SAMPLED_SCHEDULES, INPUT_SEEDS = 1, 4


def cost(names: list[str]) -> None:
    """Print the time to open each bench, and to check and time its default kernel: once as the fastest so far, and
    again.
    """
    from loopwright.measure.timing.gpu_bench import GpuBench

    print("| case | references | opening (s) | first kernel (s) | again (s) | status |\n|---|---|---|---|---|---|")
    for name in names:
        pipeline = DEEP[name]() if name in DEEP else lw.workloads.get(name)
        binary = compile_schedule(lw.Space(pipeline).default.schedule).binary
        times, references, build = [time.perf_counter()], [], Expectation.__init__
        with mock.patch.object(Expectation, "__init__", lambda *given: references.append(build(*given))):  # noqa: B023
            bench = GpuBench(pipeline)
        with closing(bench):
            for _ in range(2):
                times.append(time.perf_counter())
                outcome = bench.measure(binary, np.inf)
        seconds = " | ".join(f"{x:.2f}" for x in np.diff([*times, time.perf_counter()]))
        print(f"| {name} | {len(references)} | {seconds} | {outcome.status} {outcome.message} |", flush=True)


def _margins_of(seed: int) -> tuple[list[str], list[float]]:
    """Check some kernels of one deep pipeline. Return their statuses, and each error in norm over its bound."""
    from loopwright.measure.timing.gpu_bench import GpuBench

    named = list(NAMED.values())
    pipeline = named[seed // 8 % len(named)]() if seed % 8 == 7 else deep_pipeline(seed)
    space, norms, error = lw.Space(pipeline, require_card().target), [], NormBound.error
    schedules = [space.default.schedule, *map(space.sample, range(seed, seed + SAMPLED_SCHEDULES))]
    binaries = [built.binary for built in map(compile_schedule, schedules) if built.binary]

    def noted(bound: NormBound, xp: object, values: object) -> float:
        found = error(bound, xp, values)
        norms.extend([] if xp is np else [found])  # those on the host are of sabotages
        return found

    untimed = mock.patch.object(GpuBench, "_time", return_value=[[1.0]])  # other processes share the card
    outcomes = []
    with mock.patch.object(NormBound, "error", noted), untimed:
        for inputs in range(INPUT_SEEDS):
            with closing(GpuBench(pipeline, inputs)) as bench:
                outcomes += [bench.race([binary])[0] for binary in binaries]
    for outcome in outcomes:
        if outcome.status is not Status.OK:
            print(f"seed {seed}: {outcome.status}: {outcome.message}", flush=True)
    return [outcome.status.value for outcome in outcomes], norms


def margins(seconds: float, processes: int, first_seed: int) -> None:
    statuses, norms, deadline = Counter(), [], time.monotonic() + seconds
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        results = pool.imap_unordered(_margins_of, range(first_seed, first_seed + 10_000))
        for pipelines in itertools.count():  # noqa: B007
            try:
                found, errors = results.next(max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                break
            statuses.update(found)
            norms += errors
    print(f"{pipelines} pipelines, checks {dict(statuses)}, {len(norms)} norms")
    print("norms over their bounds (median, 99%, largest):", np.quantile(norms or [0], [0.5, 0.99, 1]).round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["cost", "margins"])
    parser.add_argument("cases", nargs="*", default=[*DEEP, *lw.workloads.names()])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--processes", type=int, default=12)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.study == "cost":
        cost(options.cases)
    else:
        margins(options.seconds, options.processes, options.first_seed)

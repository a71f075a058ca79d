"""How many candidates a second are planned, compiled, checked and timed, from a cold store and kernel cache.

python benchmarks/throughput.py --out benchmarks/results/throughput.md
"""

from __future__ import annotations

import argparse
import datetime
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import loopwright as lw
from loopwright.codegen.nvrtc import compiler_version
from loopwright.measure.processes import keeping_workers

SIDE = 2048
WARM_UP = 1
"""Candidates of each workload that go first, untimed, so that workers have started and CuPy has its own kernels."""
ROW_SUM, COLUMN_SUM, ARGMAX = map(lw.workloads.get, ("row_sum", "col_sum", "row_argmax"))


def product(dtype: str) -> lw.Pipeline:
    return replace(lw.trace(lambda a, b: a @ b, *[lw.spec((SIDE, SIDE), dtype)] * 2), name="matmul")


CASES = {
    "row_sum": ([ROW_SUM], 480),
    "col_sum and row_argmax": ([COLUMN_SUM, ARGMAX], 480),
    f"bfloat16 product, {SIDE}³": ([product("bf16")], 192),
    f"float32 product, {SIDE}³": ([product("f32")], 192),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("throughput.md"))
    out = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, keeping_workers():
        os.environ["LOOPWRIGHT_HOME"] = scratch
        for pipelines, _ in CASES.values():
            card = lw.collect(pipelines, each=WARM_UP).card
        lines = [
            f"{card}, {os.cpu_count()} CPU cores, {compiler_version()}, {datetime.date.today()}.",
            "",
            "| workload | candidates | passed the check | seconds | a second |",
            "|---|--:|--:|--:|--:|",
        ]
        for name, (pipelines, records) in CASES.items():
            began = time.monotonic()
            report = lw.collect(pipelines, each=WARM_UP + records // len(pipelines))
            seconds, count = time.monotonic() - began, report.measured
            lines.append(f"| {name} | {count} | {report.statuses['ok']} | {seconds:.1f} | **{count / seconds:.1f}** |")
            out.write_text("\n".join(lines) + "\n")
    print(out.read_text())


if __name__ == "__main__":
    main()

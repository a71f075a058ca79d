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
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.measure.workers.processes import keeping_workers

SIDE = 2048
WARM_UP = 1
"""Candidates of each workload that go first, untimed, so that workers have started and CuPy has its own kernels."""


def product(dtype: str) -> lw.Pipeline:
    return replace(lw.trace(lambda a, b: a @ b, *[lw.spec((SIDE, SIDE), dtype)] * 2), name="matmul")


CASES = {
    "row_sum": (lw.workloads.get("row_sum"), 480),
    "col_sum": (lw.workloads.get("col_sum"), 480),
    "row_argmax": (lw.workloads.get("row_argmax"), 160),
    f"bfloat16 product, {SIDE}³": (product("bf16"), 192),
    f"float32 product, {SIDE}³": (product("f32"), 192),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("throughput.md"))
    out = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, keeping_workers():
        os.environ["LOOPWRIGHT_HOME"] = scratch
        card = lw.collect([pipeline for pipeline, _ in CASES.values()], each=WARM_UP).card
        lines = [
            f"{card}, {os.cpu_count()} CPU cores, {compiler_version()}, {datetime.date.today()}.",
            "",
            "| workload | candidates | passed the check | seconds | a second |",
            "|---|--:|--:|--:|--:|",
        ]
        for name, (pipeline, records) in CASES.items():
            began = time.monotonic()
            report = lw.collect(pipeline, each=WARM_UP + records)
            seconds, count = time.monotonic() - began, report.measured
            lines.append(f"| {name} | {count} | {report.statuses['ok']} | {seconds:.1f} | **{count / seconds:.1f}** |")
            out.write_text("\n".join(lines) + "\n")
    print(out.read_text())


if __name__ == "__main__":
    main()

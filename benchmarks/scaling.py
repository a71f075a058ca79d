"""Time and memory to merge and to train on stores of several sizes. It needs no GPU.

    python benchmarks/scaling.py 1 10 --out benchmarks/results/scaling.md

A size is a multiple of the shipped dataset. Each copy of it is labelled as from another card, so that none is a
duplicate or shares a workload's group. The copies' times are no measurements, and are thrown away.
"""

from __future__ import annotations

import argparse
import datetime
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from loopwright.datasets.records import files


def cost(*arguments: object) -> str:
    """Run a command, and return its CPU seconds and the peak memory of its largest process, as two cells."""
    process = subprocess.Popen([sys.executable, "-m", "loopwright", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"loopwright {arguments[0]} failed")
    return f"{usage.ru_utime + usage.ru_stime:,.0f} | {usage.ru_maxrss >> 10:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="+", type=int)
    parser.add_argument("--model", default="learned")
    parser.add_argument("--out", type=Path, default=Path("scaling.md"))
    arguments, shipped = parser.parse_args(), files.read()
    os.environ["OMP_NUM_THREADS"] = "1"  # threads that wait for each other would count as work
    lines = [
        f"{os.cpu_count()} CPU cores, {datetime.date.today()}. The model is `{arguments.model}`.",
        "",
        "| records | merging, CPU s | its memory, MiB | training, CPU s | its memory, MiB |",
        "|--:|--:|--:|--:|--:|",
    ]
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            *halves, merged, model = (Path(scratch) / name for name in ("a.sqlite", "b.sqlite", "c.parquet", "m.npz"))
            for copy in range(size):
                records = [record._replace(card=f"copy {copy}") for record in shipped]
                files.write(records[: len(records) * 2 // 3], halves[0])  # a third is in both
                files.write(records[len(records) // 3 :], halves[1])
            merging = cost("dataset", *halves, "--check", "none", "--out", merged)
            training = cost("train", merged, "--model", arguments.model, "--out", model)
        lines.append(f"| {size * len(shipped):,} | {merging} | {training} |")
        arguments.out.write_text("\n".join(lines) + "\n")
    print(arguments.out.read_text())


if __name__ == "__main__":
    main()

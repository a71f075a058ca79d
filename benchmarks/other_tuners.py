"""Our strategies beside Kernel Tuner's, on spaces that it measured.

    python benchmarks/other_tuners.py FILE... --out benchmarks/results/other_tuners

It needs no GPU. `--python` names an interpreter that has `kernel_tuner`, if this one does not.
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from table import captioned

import loopwright as lw
from loopwright.search.replay.sources import from_file
from loopwright.search.replay.spaces import Replay
from loopwright.search.replay.statistics import with_interval

BUDGETS = (100, 200)
OURS = ("bayes", "beam", "evolution")
THEIRS = ("adaptive_tabu_greywolf", "hybrid_vndx", "genetic_algorithm", "pso", "random_sample")


def write_cache(replay: Replay, path: Path) -> None:
    """Write a space as Kernel Tuner's plain cache, since it reads neither T4 nor gzip.

    Only configurations with a time are written, so failures cost it no budget.
    """
    rows = [row for row in replay.rows["default"] if row.time_us]
    names = list(rows[0].answers)
    costs = dict.fromkeys(
        ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time"), 0.0
    )
    head = {"device_name": "any", "kernel_name": "any", "problem_size": [1], "tune_params_keys": names}
    head |= {"tune_params": {name: sorted({row.answers[name] for row in rows}) for name in names}, "objective": "time"}
    entries = {",".join(map(str, r.answers.values())): {**r.answers, "time": r.time_us / 1e3, **costs} for r in rows}
    path.write_text(json.dumps({**head, "cache": entries})[:-1] + "\n}")


def theirs(replay: Replay, arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Return each seed's share of the optimum under Kernel Tuner, by strategy and budget. Results are kept on disk."""
    kept = Path(f"{arguments.out}.runs") / f"{replay.digest}-{arguments.seeds}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:

            def run(strategy: str, budget: int) -> tuple[str, list[float]]:
                write_cache(replay, cache := Path(folder, f"{strategy}{budget}.json"))
                script = Path(__file__).with_name("kernel_tuner_runs.py")
                command = [arguments.python, script, cache, strategy, str(budget), str(arguments.seeds)]
                times_ms = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                return f"{strategy} {budget}", [replay.optimum_us / 1e3 / time for time in times_ms]

            shares = dict(threads.map(lambda pair: run(*pair), itertools.product(THEIRS, BUDGETS)))
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(shares))
    return json.loads(kept.read_text())


def ours(file: Path, arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Return the same for our strategies. None knows its budget, so the start of a long run serves as a short run."""
    out = Path(f"{arguments.out}.runs")
    found = lw.compare(file, strategies=OURS, budget=max(BUDGETS), seeds=arguments.seeds, out=out)
    trials, optimum_us = pd.read_csv(out / "trials.csv"), found["spaces"][0]["optimum_us"]
    return {
        f"{method} {budget}": list(optimum_us / rows[rows.measurement <= budget].groupby("seed").time_us.min())
        for budget in BUDGETS
        for method, rows in trials.groupby("method")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--out", type=Path, default=Path("other_tuners"), help="the table's path, with no suffix")
    arguments = parser.parse_args()
    columns = {}
    for file in arguments.files:
        (replay,) = from_file(file)
        shares = theirs(replay, arguments) | ours(file, arguments)
        for budget in BUDGETS:
            columns[f"{replay.name}, {budget}"] = [shares[f"{name} {budget}"] for name in (*OURS, *THEIRS)]

    def cell(shares: list[float]) -> str:
        return "{mean:.3f} ({low:.2f} to {high:.2f})".format(**with_interval(np.array(shares)))

    labels = [*(f"**{name}**" for name in OURS), *THEIRS]
    rows = [["space, budget", *labels], *([name, *map(cell, shares)] for name, shares in columns.items())]
    table = captioned(f"{arguments.seeds} seeds, {datetime.date.today()}.", rows)
    Path(f"{arguments.out}.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()

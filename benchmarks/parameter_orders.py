"""Beam search against random search on other tuners' files, with their parameters in several orders. It needs no GPU.

python benchmarks/parameter_orders.py FILE... --out benchmarks/results/parameter_orders
"""

from __future__ import annotations

import argparse
import datetime
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from table import captioned
from threadpoolctl import threadpool_limits

from loopwright.cost_model.models.decisions import DecisionModel, UnaskedModel
from loopwright.search.replay.runs import run_once
from loopwright.search.replay.sources import from_file
from loopwright.search.scoring import Scorer
from loopwright.search.strategies import STRATEGIES

BUDGET, ORDERS = 100, ("the file's", "reversed", "shuffled", "shuffled again")
METHODS = {"beam": DecisionModel, "random": UnaskedModel}


def shares(file: Path, order: int, seeds: int) -> list[float]:
    """Return each method's mean share of the optimum, with the parameters in one of `ORDERS`."""
    (replay,) = from_file(file)
    names = list(replay.rows["default"][0].answers)[:: -1 if order == 1 else 1]
    if order > 1:
        random.Random(order).shuffle(names)
    rows = [row._replace(answers={name: row.answers[name] for name in names}) for row in replay.rows["default"]]
    replay = replace(replay, rows={"default": rows})
    table, runner, best_us = replay.table("default"), replay.runner("default"), replay.optimum_us

    def share(method: str, seed: int) -> float:
        scorer = Scorer(table, METHODS[method]())
        return best_us / run_once(scorer, STRATEGIES[method].strategy, runner, BUDGET, seed).best_us

    with threadpool_limits(1):
        return [np.mean([share(method, order * seeds + seed) for seed in range(seeds)]) for method in METHODS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("parameter_orders"), help="the table's path, with no suffix")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        runs = [
            [pool.submit(shares, x, order, arguments.seeds) for x in arguments.files] for order in range(len(ORDERS))
        ]
        found = np.array([[run.result() for run in row] for row in runs])
    rows = [
        [order, *(f"{beam:.3f}; {blind:.3f}" for beam, blind in (*row, mean)), f"{(1 - mean[0]) / (1 - mean[1]):.2f}"]
        for order, row, mean in zip(ORDERS, found, found.mean(axis=1), strict=True)
    ]
    head = ["order", *(file.name.partition(".")[0] for file in arguments.files), "mean", "shortfall over random's"]
    caption = f"Shares of the optimum after {BUDGET} measurements, of `beam`; of `random`. {arguments.seeds} seeds"
    Path(f"{arguments.out}.md").write_text(table := captioned(f"{caption}, {datetime.date.today()}.", [head, *rows]))
    print(table)


if __name__ == "__main__":
    main()

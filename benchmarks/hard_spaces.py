"""How hard each listed replay space is. It needs no GPU.

python benchmarks/hard_spaces.py --out benchmarks/results/hard_spaces
"""

from __future__ import annotations

import argparse
import datetime
import math
import random
from contextlib import closing
from pathlib import Path

import numpy as np
from table import captioned

from loopwright.cost_model.models.decisions import UnaskedModel
from loopwright.cost_model.models.named import DEFAULT_MODEL, as_model
from loopwright.measure.workers.compilers import CompilerPool
from loopwright.search.replay.runs import run_once
from loopwright.search.replay.sources import shipped
from loopwright.search.replay.spaces import ComposedReplay, Replay
from loopwright.search.sampling import variant
from loopwright.search.scoring import Scorer
from loopwright.search.strategies.drawing import draw_new

BUDGET, NEAR = 50, 1.05
FIRST_TEMPERATURE, COOLING, TRIES = 0.3, 0.92, 50


class Annealer:
    """Simulated annealing from a random schedule. With `sign=-1` it is the twin that takes slower for better."""

    def __init__(self, scorer: Scorer, seed: int, sign: int = 1) -> None:
        self._scorer, self._generator, self._sign = scorer, random.Random(seed), sign
        self._proposed, self._current, self._temperature = set(), None, FIRST_TEMPERATURE

    def ask(self, count: int) -> list:
        space = self._scorer.space
        for _ in range(TRIES if self._current else 0):
            candidate = space.complete(variant(self._scorer.point(self._current.candidate), self._generator))
            if candidate.key not in self._proposed:
                self._proposed.add(candidate.key)
                return [candidate]
        return draw_new(space, self._generator, 1, self._proposed)

    def tell(self, trials: list) -> None:
        (trial,), self._temperature = trials, self._temperature * COOLING
        if trial.time_us:
            loss = self._sign * math.log(trial.time_us / self._current.time_us) if self._current else 0
            if loss <= 0 or self._generator.random() < math.exp(-loss / self._temperature):
                self._current = trial


def row_of(replay: Replay, seeds: int, cores: CompilerPool) -> list[str]:
    table, runner, best_us = replay.table("default"), replay.runner("default"), replay.optimum_of("default")
    candidates, rows, model = list(table.candidates()), replay.by_key("default"), as_model(DEFAULT_MODEL)
    times = np.array([rows[candidate.key].time_us or math.inf for candidate in candidates])
    favourite = model.predict(list(map(replay.describer("default", model.describe, cores), candidates))).argmin()

    def annealed(sign: int) -> float:
        def strategy(scorer: Scorer, seed: int) -> Annealer:
            return Annealer(scorer, seed, sign)

        runs = [run_once(Scorer(table, UnaskedModel()), strategy, runner, BUDGET, seed) for seed in range(seeds)]
        return float(np.mean([best_us / run.best_us for run in runs]))

    annealer, twin = annealed(1), annealed(-1)
    shares = (f"{share:.3f}" for share in (best_us / times[favourite], annealer, twin))
    return [
        replay.name,
        f"{len(times):,}",
        f"{(times <= NEAR * best_us).mean():.2%}",
        *shares,
        f"{annealer / twin - 1:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("hard_spaces"), help="the table's path, with no suffix")
    arguments = parser.parse_args()
    with closing(CompilerPool()) as cores:
        rows = [row_of(x, arguments.seeds, cores) for x in shipped().values() if not isinstance(x, ComposedReplay)]
    head = ["space", "schedules", "within 5%", "the model's first pick", "annealer", "its twin", "margin"]
    caption = f"Shares of the optimum, with {BUDGET} measurements and {arguments.seeds} seeds, {datetime.date.today()}."
    Path(f"{arguments.out}.md").write_text(table := captioned(caption, [head, *rows]))
    print(table)


if __name__ == "__main__":
    main()

"""One search of a comparison, and what is kept of it."""

from __future__ import annotations

import json
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Final

import numpy as np

from loopwright.datasets.records.record import Choice
from loopwright.measure.outcome import Status
from loopwright.search.scoring import Scorer
from loopwright.search.strategies import StrategyFactory
from loopwright.search.tree.trial import Trial
from loopwright.search.tuning.runners import TrialRunner
from loopwright.search.tuning.tuner import search
from loopwright.support.errors import TuningError
from loopwright.support.file_cache import write_whole

RUN_VERSION: Final = 1


@dataclass
class Run:
    """The history of one search. Each list has an item for each trial."""

    decisions: list[Mapping[str, Choice]] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    times_us: list[float | None] = field(default_factory=list)
    predicted_us: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """The time from the start of the search to the end of each trial."""
    best_us: float | None = None
    """The best time found, or None if every trial failed."""
    best: Mapping[str, Choice] = field(default_factory=dict)
    version: int = RUN_VERSION

    def save(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self)).encode())

    @staticmethod
    def load(path: Path) -> Run | None:
        """Read a saved run. Return None if it is missing, damaged, outdated or incomplete, and must be run again."""
        try:
            run = Run(**json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError):
            return None
        return run if run.version == RUN_VERSION and Status.NOT_RUN not in run.statuses else None


@contextmanager
def _global_generators_from(seed: int) -> Iterator[None]:
    """Seed the global generators of `random` and NumPy for a while, since a plug-in may draw from them."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def run_once(
    scorer: Scorer,
    strategy: StrategyFactory,
    runner: TrialRunner,
    budget: int,
    seed: int,
    cost_seconds: Callable[[Trial], float] = lambda trial: 0.0,
) -> Run:
    """Run one search and return its history. Where nothing really runs, `cost_seconds` charges for each trial."""
    run, start = Run(), time.monotonic()

    def note(trial: Trial) -> None:
        nonlocal start
        start -= cost_seconds(trial)
        run.decisions.append(trial.decisions)
        run.statuses.append(trial.status.value)
        run.times_us.append(trial.time_us)
        run.predicted_us.append(trial.predicted_us)
        run.seconds.append(round(time.monotonic() - start, 4))

    try:
        with _global_generators_from(seed):
            found = search(scorer, strategy(scorer, seed), runner, budget, progress=note)
    except TuningError:
        return run
    if found.interrupted:  # half a run would count against its method
        raise KeyboardInterrupt
    run.best_us, run.best = found.best.time_us, found.best.decisions
    return run

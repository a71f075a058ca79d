"""`tune`: the whole loop, from a pipeline to its best kernel."""

from __future__ import annotations

import math
import numbers
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Final

from loopwright.codegen.nvrtc import compiler_version
from loopwright.cost_model.protocol import CostModel, as_model
from loopwright.datasets.records import Choice, Setting
from loopwright.datasets.store import Store
from loopwright.ir.errors import ArgumentError, DeviceError
from loopwright.ir.pipeline import Pipeline
from loopwright.ir.schedule import Schedule
from loopwright.ir.target import Target
from loopwright.kernel import Kernel, build
from loopwright.measure.device import Card, present_card
from loopwright.measure.workers import BenchWorker, CompilerPool
from loopwright.search.decisions import Rule
from loopwright.search.judges import DeviceJudge, Judge, ModelJudge
from loopwright.search.scoring import Scorer
from loopwright.search.space import Space
from loopwright.search.strategies import StrategyFactory, as_strategy
from loopwright.search.trial import Trial
from loopwright.search.tuner import search

DEFAULT_BUDGET: Final = 64
_UNBOUNDED: Final = 1 << 62


@dataclass(frozen=True)
class Result:
    schedule: Schedule
    kernel: Kernel
    time_us: float
    measured: bool
    """If not, `time_us` is the cost model's prediction, and the kernel has been compiled but not run."""
    decisions: Mapping[str, Choice]
    trials: tuple[Trial, ...] = field(repr=False)
    card: str | None
    """Where it was measured."""
    interrupted: bool
    """Whether Ctrl-C ended the search, so that this is the best so far."""


def tune(
    pipeline: Pipeline,
    *,
    strategy: str | StrategyFactory = "beam",
    budget: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    model: str | CostModel = "learned",
    target: str | Target | None = None,
    store: str | os.PathLike[str] | None = None,
    pin: Mapping[str, Choice] | None = None,
    rules: Sequence[Rule] = (),
    progress: Callable[[Trial], None] | None = None,
) -> Result:
    """Search a pipeline's space and return the fastest kernel that passed the check.

    The search ends after `budget` candidates or `seconds`, whichever comes first; with neither, after 64 candidates.
    With no GPU, a `target` that is not the GPU present, or `budget=0`, nothing is run and the time is predicted.
    Measurements go to the SQLite file `store`, by default in the user's cache folder, and are never repeated.
    """
    _check_limits(budget, seconds, seed)
    if progress is not None and not callable(progress):
        raise ArgumentError(f"progress must be a function that takes a trial, not {progress!r}")
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    make_strategy, cost_model = as_strategy(strategy), as_model(model, int(seed) % 2**32)
    space = Space(pipeline, target, pin=pin, rules=rules)
    card = present_card()
    card = card if card and card.target == space.target and budget != 0 else None
    with ExitStack() as stack:
        judge: Judge = ModelJudge()
        pool = None
        if card:
            _check_fits(pipeline, card)
            records = stack.enter_context(closing(Store(store)))
            bench = stack.enter_context(closing(BenchWorker(pipeline)))
            pool = stack.enter_context(closing(CompilerPool()))
            cost_model.fit([], [])  # its library loads while the bench computes the reference
            setting = Setting(card.name, card.target.clock_mhz, card.driver, compiler_version())
            judge = DeviceJudge(pipeline, setting, records, pool, bench)
        scorer = Scorer(space, cost_model, pool, deadline)
        limit = budget or (_UNBOUNDED if card and seconds is not None else DEFAULT_BUDGET)
        found = search(scorer, make_strategy(scorer, int(seed)), judge, limit, deadline, progress)
    best, kernel = found.best, build(found.best.schedule)
    assert best.time_us is not None
    kernel.cubin  # noqa: B018 - a winner that was only predicted must at least compile
    name = card.name if card else None
    return Result(
        best.schedule, kernel, best.time_us, best.measured, best.decisions, found.trials, name, found.interrupted
    )


def _check_limits(budget: object, seconds: object, seed: object) -> None:
    if budget is not None and not (isinstance(budget, numbers.Integral) and int(budget) >= 0):
        raise ArgumentError(f"budget must be a whole number of candidates, 0 or more, not {budget!r}")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < float(seconds) < math.inf):
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
    if not isinstance(seed, numbers.Integral):
        raise ArgumentError(f"seed must be a whole number, not {seed!r}")


def _check_fits(pipeline: Pipeline, card: Card) -> None:
    needed = sum(spec.bytes for spec in (*pipeline.inputs.values(), *pipeline.output_specs))
    if needed > card.memory_bytes:
        raise DeviceError(
            f"the inputs and outputs of {pipeline.name} take {needed / 2**30:.0f} GiB, "
            f"and {card.name} has {card.memory_bytes / 2**30:.0f} GiB"
        )

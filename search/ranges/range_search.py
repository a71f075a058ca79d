"""Tuning a range: whole searches at a few sizes, whose winners' decisions are then tried at all the others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Final, NamedTuple, cast

from loopwright.cost_model.models.protocol import CostModel, reads_decisions
from loopwright.ir.algebra.sizes import Size
from loopwright.ir.schedule.schedule import Case, Schedule
from loopwright.measure.outcome import UncheckedError
from loopwright.measure.workers.resources import Cores, Gpu
from loopwright.search.ranges import choices
from loopwright.search.ranges.cells import Cell, Point, affordable, cells_of, elements_at, spread_out
from loopwright.search.ranges.choices import Answers, RangedKernel, Subject
from loopwright.search.ranges.covering import Covering
from loopwright.search.ranges.judges import Judge, MeasuringJudge, PredictingJudge
from loopwright.search.ranges.proposals import borrowed, with_descent
from loopwright.search.ranges.widening import widened
from loopwright.search.scoring import Scorer
from loopwright.search.tree.trial import Trial
from loopwright.search.tuning.kernel_runner import BENCH_BYTES_AN_ELEMENT
from loopwright.search.tuning.tuner import Search
from loopwright.support.errors import ScheduleError, TuningError


class Effort(NamedTuple):
    cells: int
    searches: int
    rounds: int
    """Of the descent in each cell."""


MEASURED, PREDICTED = Effort(56, 6, 3), Effort(16, 3, 0)
"""For a pipeline with one size. With more, there are three times as many cells, and twice as many searches."""
_DESCENTS_AT_ONCE: Final = 4
MOST_SEARCHED_ELEMENTS: Final = 1 << 26
SMALL_ELEMENTS: Final = 1 << 20
"""Below this, a kernel's time is mostly that of its launch, so searches are spread more thinly."""


class SizeTime(NamedTuple):
    """The time of a range's kernel at one size."""

    sizes: dict[str, int]
    time_us: float
    choice: int
    """Its kernel's position in the schedule's `kernels`."""


class RangeSearch(NamedTuple):
    schedule: Schedule
    by_size: tuple[SizeTime, ...]
    """From the smallest arrays to the largest."""
    decisions: Answers
    """Those of the kernel for the largest."""
    trials: tuple[Trial, ...]


def search_range(
    subject: Subject, search_at: Callable[[Point], Search], cores: Cores, gpu: Gpu | None, model: CostModel
) -> RangeSearch:
    pipeline, held = subject.pipeline, _held_sizes(subject)
    (most_cells, most_searches, rounds), count = MEASURED if gpu else PREDICTED, min(2, len(pipeline.sizes))
    cells = cells_of(pipeline, held, most_cells * (3 if count > 1 else 1))
    searches = _searched(subject, cells, held, most_searches * count or 1, search_at)

    def proposals(cell: Cell) -> list[Answers]:
        starts = borrowed(cell, searches)
        if not rounds or reads_decisions(model):  # such a model knows nothing outside a search
            return starts
        return with_descent(Scorer(subject.space(cell.point), model, cores), starts, rounds)

    with ThreadPoolExecutor(_DESCENTS_AT_ONCE) as threads:
        tasks = list(zip(cells, threads.map(proposals, cells), strict=True))
    lost = cast("list[RangedKernel] | str", "the compiler crashed")
    found = cores.map(functools.partial(choices.kernels_for, choices.shipped(subject), held), tasks, lost)
    proposed = dict(zip(cells, found, strict=True))
    for cell, refusal in proposed.items():
        if isinstance(refusal, str):
            raise TuningError(f"no schedule is legal for all of {Case(cell.ranges, Schedule(pipeline))}: {refusal}")
    judge: Judge = MeasuringJudge(subject, gpu, cores) if gpu else PredictingJudge(subject, model)
    covering = Covering(subject, judge, {cell: list(x) for cell, x in proposed.items() if not isinstance(x, str)})
    covering.time_cells()
    parts = covering.choose()
    while gpu and not covering.pass_their_checks(parts, gpu.card.memory_bytes / 2 / BENCH_BYTES_AN_ELEMENT):
        parts = covering.choose()
    schedules = {kernel: kernel.schedule for kernel in dict.fromkeys(part.kernel for part in parts)}
    schedule = Schedule(pipeline, subject.target).choosing(Case(x.ranges, schedules[x.kernel]) for x in parts)
    timed = _own_times(subject, covering)
    by_size = (
        SizeTime(dict(zip(pipeline.sizes, point, strict=True)), time_us, schedule.kernels.index(schedules[kernel]))
        for point, kernel, time_us in timed
    )
    trials = tuple(trial for search in searches.values() for trial in search.trials)
    return RangeSearch(schedule, tuple(by_size), timed[-1][1].decisions, trials)


def _held_sizes(subject: Subject) -> list[str]:
    """Return the sizes past which the default kernel for the middle of the ranges cannot go."""
    sizes = list(subject.pipeline.sizes.values())
    middle = [size.between(math.isqrt(size.least * size.most), size.most).least for size in sizes]
    try:
        schedule = subject.space(tuple(middle)).default.schedule
        lower = [size.between(1, value) for size, value in zip(sizes, middle, strict=True)]
        reached = widened(schedule, subject.pipeline, lower).ranges
    except ScheduleError:
        return []
    return [size.name for size, own in zip(sizes, reached, strict=True) if own.most < size.most]


def _searched(
    subject: Subject, cells: Sequence[Cell], held: Sequence[str], count: int, search_at: Callable[[Point], Search]
) -> dict[Cell, Search]:
    """Search at sizes that are far apart, all at once. They share the cores, and take turns on the card."""
    pipeline = subject.pipeline
    smaller = [cell._replace(point=affordable(pipeline, cell.point, held, MOST_SEARCHED_ELEMENTS)) for cell in cells]
    weights = [min(1, elements_at(pipeline, cell.point) / SMALL_ELEMENTS) ** 0.25 for cell in smaller]
    chosen, threads, found = spread_out(smaller, weights, count), ThreadPoolExecutor(count), dict[Cell, Search]()
    try:
        for cell, future in [(cell, threads.submit(search_at, cell.point)) for cell in chosen]:
            with suppress(*[UncheckedError] * bool(found)):  # as at a size so small that the result is a constant
                found[cell] = future.result()
    finally:
        threads.shutdown(wait=False)  # Ctrl-C does not wait for them
    return found


def _own_times(subject: Subject, covering: Covering) -> list[tuple[Point, RangedKernel, float]]:
    """Return each point at which the kernel that serves it was timed, from the smallest arrays to the largest."""
    cells = sorted(covering.chosen, key=lambda cell: all(map(Size.has, cell.ranges, cell.point)))
    kernels = {cell.point: covering.chosen[cell] for cell in cells}  # of those timed at one point, its own cell's
    found = [(point, kernel, us) for point, kernel in kernels.items() if (us := covering.time_us(point, kernel))]
    return sorted(found, key=lambda each: elements_at(subject.pipeline, each[0]))

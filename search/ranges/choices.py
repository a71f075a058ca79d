"""The kernels that are tried in a cell: the schedules that some decisions give at its size, widened and compiled."""

from __future__ import annotations

import functools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from loopwright.datasets.records.record import Choice
from loopwright.ir.algebra.sizes import Size, Symbolic
from loopwright.ir.hardware.target import Target
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.schedule.schedule import Schedule, steps_to_json
from loopwright.measure.binaries.binary import Binary, compile_schedule
from loopwright.search.ranges.cells import Cell, Point
from loopwright.search.ranges.widening import widened
from loopwright.search.rule_sets.named import RulesLike
from loopwright.search.scoring import unshipped
from loopwright.search.space import Space
from loopwright.support.errors import ArgumentError, ScheduleError

Answers = Mapping[str, Choice]


@dataclass(frozen=True)
class Subject:
    """A pipeline with run-time numbers, and what shapes its space at each size."""

    pipeline: Pipeline
    target: Target
    floats: Mapping[str, float]
    """The values at which its float arguments are checked and timed."""
    pin: Answers | None
    rules: RulesLike

    def values(self, point: Point) -> dict[str, Any]:
        return {**dict(zip(self.pipeline.sizes, point, strict=True)), **self.floats}

    def at(self, point: Point) -> Pipeline:
        return self.pipeline.at(**self.values(point))

    def space(self, point: Point, like: Answers | None = None) -> Space:
        """Return the space at one size. A pin that it cannot have, such as a tile that is too large, is left out."""
        try:
            return Space(self.at(point), self.target, pin=self.pin, rules=self.rules, like=like)
        except ArgumentError:
            return Space(self.at(point), self.target, like={**(like or {}), **(self.pin or {})}, rules=self.rules)


@dataclass(frozen=True)
class RangedKernel:
    """Steps with the ranges for which they are compiled."""

    ranges: tuple[Size, ...]
    steps: str
    decisions: Answers = field(compare=False)
    text: str = field(compare=False, repr=False)
    """The schedule as JSON, so that only those which are kept are replayed."""
    tiles: Sequence[Sequence[int]] = field(compare=False)
    """For each size, the lengths of the tiles and vectors that its axes are cut into."""

    @property
    def schedule(self) -> Schedule:
        return Schedule.from_json(self.text)

    def serves(self, cell: Cell) -> bool:
        return all(x.holds(part) and x.has(n) for x, part, n in zip(self.ranges, cell.ranges, cell.point, strict=True))


def shipped(subject: Subject) -> bytes:
    """Pickle a subject once for all workers. Its rules may be a user's own functions."""
    return bytes(cloudpickle.dumps(subject))


def kernel_for(pickled: bytes, held: Collection[str], cell: Cell, request: Answers | int) -> RangedKernel | str:
    """Return a cell's kernel for some answers or for the seed of random ones, or why that is not legal in the cell."""
    subject: Subject = unshipped(pickled)
    space = _space(pickled, cell.point)
    candidate = space.draw(random.Random(request)) if isinstance(request, int) else space.complete(request)
    if candidate is None:
        return "its decisions rule out the pinned ones"
    ranges = [
        subject.pipeline.sizes[part.name].between(min(part.least, value), part.most, part.multiple)
        for part, value in zip(cell.ranges, cell.point, strict=True)
    ]
    try:
        wider, schedule = widened(candidate.schedule, subject.pipeline, ranges, held)
    except ScheduleError as error:
        return str(error)
    tiles = [sorted(set(_tiles(schedule, size))) for size in wider]
    return RangedKernel(wider, steps_to_json(schedule), candidate.answers, schedule.to_json(), tiles)


@functools.lru_cache(maxsize=16)
def _space(pickled: bytes, point: Point) -> Space:
    subject: Subject = unshipped(pickled)
    return subject.space(point)


def _tiles(schedule: Schedule, size: Size) -> Iterator[int]:
    """Yield the strides of the loops along each axis whose length depends on a size."""
    for nest in schedule.nests:
        for axis in nest.layout.axes:
            if isinstance(axis.extent, Symbolic) and size in axis.extent.leaves:
                strides = (loop.stride for loop in nest.layout.along(axis.name))
                yield from (stride for stride in strides if isinstance(stride, int) and stride > 1)


def compiled_kernel(text: str) -> Binary | str:
    """Return a schedule's machine code, or the compiler's error."""
    try:
        built = compile_schedule(Schedule.from_json(text))
    except ScheduleError as error:
        return str(error)
    return built.binary if isinstance(built.binary, Binary) else built.error

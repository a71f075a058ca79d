"""Covering the cells of a range with a few kernels, each of which is near the fastest in its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.sizes import Size
from loopwright.measure.outcome import Outcome, Status, UncheckedError
from loopwright.search.ranges.cells import Cell, Point, affordable, distance, elements_at
from loopwright.search.ranges.choices import RangedKernel, Subject
from loopwright.search.ranges.judges import Judge
from loopwright.support.errors import TuningError

TOLERANCE, TOLERANCE_US = 0.015, 0.03
"""A kernel serves a cell if it is no further than this share, plus this time, behind the fastest there."""
MOST_NEIGHBOURS: Final = 4
"""How many of the kernels that won in nearby cells are timed in a cell, beside its own."""
_SAYS_NOTHING: Final = (Status.OK, Status.NOT_RUN, Status.UNCHECKED)
"""These outcomes belong to a size. Any other condemns the kernel at all sizes."""


class Part(NamedTuple):
    """Neighbouring cells that have one kernel."""

    ranges: tuple[Size, ...]
    kernel: RangedKernel


class Covering:
    def __init__(self, subject: Subject, judge: Judge, proposed: Mapping[Cell, Sequence[RangedKernel]]) -> None:
        self._subject, self._judge, self._proposed = subject, judge, proposed
        self._outcomes: dict[Point, dict[RangedKernel, Outcome]] = {}
        self._condemned: set[RangedKernel] = set()
        self.chosen: dict[Cell, RangedKernel] = {}

    def time_us(self, point: Point, kernel: RangedKernel) -> float:
        outcome = self._outcomes[point].get(kernel)
        return (outcome and outcome.time_us) or 0.0

    def _try(self, point: Point, kernels: Sequence[RangedKernel]) -> None:
        known = self._outcomes.setdefault(point, {})
        if new := [x for x in dict.fromkeys(kernels) if x not in known and x not in self._condemned]:
            known |= zip(new, self._judge.outcomes(point, new), strict=True)
            self._condemned.update(x for x in new if known[x].status not in _SAYS_NOTHING)

    def _good(self, cell: Cell) -> list[RangedKernel]:
        """Return the kernels that are about the fastest in a cell, fastest first."""
        outcomes = self._outcomes[cell.point]
        times = {x: y.time_us for x, y in outcomes.items() if y.time_us and x.serves(cell) and x not in self._condemned}
        limit = min(times.values(), default=0) * (1 + TOLERANCE) + TOLERANCE_US
        return sorted((kernel for kernel, time_us in times.items() if time_us <= limit), key=times.__getitem__)

    def time_cells(self) -> None:
        """Time each cell's own kernels, and those that won in the nearest cells before it."""
        self._judge.expect(kernel for kernels in self._proposed.values() for kernel in kernels)
        winners: dict[Cell, RangedKernel] = {}
        for cell, own in self._proposed.items():
            near = (winners[other] for other in sorted(winners, key=lambda other: distance(cell, other)))
            neighbours = [kernel for kernel in dict.fromkeys(near) if kernel.serves(cell)][:MOST_NEIGHBOURS]
            self._try(cell.point, [*neighbours, *own])
            if good := self._good(cell):
                winners[cell] = next((kernel for kernel in good if kernel in neighbours), good[0])

    def choose(self) -> list[Part]:
        """Keep, one after another, the kernel that is good in the most cells that have none yet."""
        good = {cell: self._good(cell) or self._borrowed(cell) for cell in self._proposed}
        kept: list[RangedKernel] = []
        while waiting := [kernels for kernels in good.values() if not any(kernel in kept for kernel in kernels)]:
            offered = [kernel for kernels in waiting for kernel in kernels]
            kept.append(max(dict.fromkeys(offered), key=offered.count))
        self.chosen = {cell: next(x for x in kept if x in kernels) for cell, kernels in good.items()}
        kinds = ([Part(x.ranges, y) for x, y in self.chosen.items() if x.is_aligned is kind] for kind in (True, False))
        return [part for parts in kinds for part in _joined(parts)]

    def _borrowed(self, cell: Cell) -> list[RangedKernel]:
        """Return, for a cell where nothing could be checked, the nearest kernel that was and that serves it.

        At the smallest sizes a result may be a constant, like the softmax of one value, and no check of it can fail.
        """
        outcomes = list(self._outcomes[cell.point].values())
        for other in sorted(self._proposed, key=lambda other: distance(cell, other)):
            if found := [kernel for kernel in self._good(other) if kernel.serves(cell)]:
                return found[:1]
        failure = next((outcome for outcome in outcomes if not outcome.time_us), Outcome(Status.WRONG))
        if failure.status is Status.UNCHECKED:
            raise UncheckedError(failure.message)
        raise TuningError(
            f"no kernel works at {self._subject.values(cell.point)}; the first failure was: "
            f"{failure.status}: {failure.message}"
        )

    def pass_their_checks(self, parts: Sequence[Part], most_elements: float) -> bool:
        """Check each kernel at the ends of the ranges that it serves, and beside the multiples of its tiles."""
        wanted: dict[Point, list[RangedKernel]] = {}
        for kernel in dict.fromkeys(part.kernel for part in parts):
            own = [part.ranges for part in parts if part.kernel == kernel]
            for point in self._telling_points(kernel, own, most_elements):
                if all(map(Size.has, kernel.ranges, point)):
                    wanted.setdefault(point, []).append(kernel)
        for point, kernels in wanted.items():
            self._try(point, kernels)
        return self._condemned.isdisjoint(part.kernel for part in parts)

    def _telling_points(
        self, kernel: RangedKernel, served: Sequence[Sequence[Size]], most_elements: float
    ) -> Iterator[Point]:
        pipeline = self._subject.pipeline
        low = tuple(min(size.least for size in sizes) for sizes in zip(*served, strict=True))
        high = tuple(max(size.most for size in sizes) for sizes in zip(*served, strict=True))
        yield low
        tops = [affordable(pipeline, high, [name], most_elements) for name in pipeline.sizes]
        yield from (top for top in tops if elements_at(pipeline, top) <= most_elements)
        # Any size that it is compiled for tests the same code, so these are small, and shared with other kernels.
        for side in (-1, 1):
            for which in (0, -1):
                yield tuple(
                    _beside(x, tiles, which, side) for x, tiles in zip(kernel.ranges, kernel.tiles, strict=True)
                )


def _beside(size: Size, tiles: Sequence[int], which: int, side: int) -> int:
    """Return the value on one side of the first multiple, within a range, of its shortest or its longest tile."""
    inside = [tile for tile in tiles if tile < size.most] or [1]
    border = (size.least // inside[which] + 1) * inside[which]
    value = (border + side * size.multiple) // size.multiple * size.multiple
    return min(max(value, size.least), size.most)


def _joined(parts: Sequence[Part]) -> list[Part]:
    """Join the parts that have one kernel and touch along one size, until none do. Return the smallest first."""
    found = list(parts)
    while True:
        for first, second in itertools.permutations(found, 2):
            differing = [(n, a, b) for n, (a, b) in enumerate(zip(first.ranges, second.ranges, strict=True)) if a != b]
            if first.kernel == second.kernel and len(differing) == 1:
                ((number, low, high),) = differing
                if low.most + low.multiple == high.least:
                    both = Size(low.name, low.least, high.most, multiple=low.multiple)
                    found[found.index(first)] = first._replace(
                        ranges=(*first.ranges[:number], both, *first.ranges[number + 1 :])
                    )
                    found.remove(second)
                    break
        else:
            return sorted(found, key=lambda part: [size.least for size in part.ranges])

"""Covering the cells of a range with a few kernels, each of which is near the fastest in its own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.sizes import Size
from loopwright.measure.outcome import Outcome, Status, UncheckedError
from loopwright.search.ranges.cells import Cell, Point, affordable, distance, elements_at
from loopwright.search.ranges.choices import RangedKernel, Subject
from loopwright.search.ranges.judges import Judge
from loopwright.support.errors import TuningError

TOLERANCE, TOLERANCE_US = 0.02, 0.03
"""A kernel serves a cell if it is no further than this share, plus this time, behind the fastest there."""
_SAYS_NOTHING: Final = (Status.OK, Status.NOT_RUN, Status.UNCHECKED)
"""These outcomes belong to a size. Any other condemns the kernel at all sizes."""


class Part(NamedTuple):
    """Neighbouring cells that have one kernel."""

    ranges: tuple[Size, ...]
    kernel: RangedKernel


class Covering:
    def __init__(self, subject: Subject, judge: Judge, cells: Sequence[Cell]) -> None:
        self._subject, self._judge, self._cells = subject, judge, cells
        self._outcomes: dict[Point, dict[RangedKernel, Outcome]] = defaultdict(dict)
        self._condemned: set[RangedKernel] = set()
        self._winners: dict[Cell, RangedKernel] = {}
        self.chosen: dict[Cell, RangedKernel] = {}

    def time_us(self, point: Point, kernel: RangedKernel) -> float:
        outcome = self._outcomes[point].get(kernel)
        return (outcome and outcome.time_us) or 0.0

    def _note(self, point: Point, outcomes: Mapping[RangedKernel, Outcome]) -> None:
        self._outcomes[point].update(outcomes)
        self._condemned.update(kernel for kernel, outcome in outcomes.items() if outcome.status not in _SAYS_NOTHING)

    def _good(self, cell: Cell) -> list[RangedKernel]:
        """Return the kernels that are about the fastest in a cell, fastest first."""
        outcomes = self._outcomes[cell.point]
        times = {x: y.time_us for x, y in outcomes.items() if y.time_us and x.serves(cell) and x not in self._condemned}
        limit = min(times.values(), default=0) * (1 + TOLERANCE) + TOLERANCE_US
        return sorted((kernel for kernel, time_us in times.items() if time_us <= limit), key=times.__getitem__)

    def add(self, cell: Cell, outcomes: Mapping[RangedKernel, Outcome]) -> None:
        """Note what kernels did in a cell. Among the good ones, one that has won elsewhere wins here too."""
        self._note(cell.point, outcomes)
        if good := self._good(cell):
            self._winners[cell] = next((kernel for kernel in good if kernel in self._winners.values()), good[0])

    def winners_near(self, cell: Cell) -> list[RangedKernel]:
        """Return the kernels that have won in any cell, from the nearest to the furthest."""
        nearest = sorted(self._winners, key=lambda other: distance(cell, other))
        return [x for x in dict.fromkeys(map(self._winners.__getitem__, nearest)) if x not in self._condemned]

    def choose(self) -> list[Part]:
        """Keep, one after another, the kernel that is good in the most cells that have none yet."""
        good = {cell: self._good(cell) or self._borrowed(cell) for cell in self._cells}
        kept: list[RangedKernel] = []
        while waiting := [kernels for kernels in good.values() if not any(kernel in kept for kernel in kernels)]:
            offered = [kernel for kernels in waiting for kernel in kernels]
            kept.append(max(dict.fromkeys(offered), key=offered.count))
        self.chosen = {cell: next(x for x in kept if x in kernels) for cell, kernels in good.items()}
        kinds = ([Part(x.ranges, y) for x, y in self.chosen.items() if x.is_aligned is kind] for kind in (True, False))
        return [part for parts in kinds for part in _joined(parts)]

    def _borrowed(self, cell: Cell) -> list[RangedKernel]:
        """Return, for a cell where nothing was timed, the kernel of the nearest cell that was, and which serves it.

        A larger cell is preferred, since its time bounds this one's. A cell has no times if the time for tuning ran
        out, or if its result is a constant, like the softmax of one value, so that no check of it can fail.
        """
        outcomes = list(self._outcomes[cell.point].values())
        for other in sorted(self._cells, key=lambda x: (any(map(int.__lt__, x.point, cell.point)), distance(cell, x))):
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
            if new := [
                x for x in dict.fromkeys(kernels) if x not in self._outcomes[point] and x not in self._condemned
            ]:
                with self._judge.at(point) as timer:
                    self._note(point, dict(zip(new, timer(new), strict=True)))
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

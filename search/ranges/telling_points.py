"""The sizes at which a range's kernel is checked: its ends, and both sides of the multiples of its tiles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loopwright.ir.algebra.sizes import Size
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.search.ranges.cells import Box, Point, affordable, elements_at
from loopwright.search.ranges.choices import RangedKernel
from loopwright.support.integers import ceil_div


def telling_points(
    pipeline: Pipeline,
    kernel: RangedKernel,
    served: Sequence[Box],
    checked: Sequence[Point],
    planned: Iterable[Point],
    most_elements: float,
) -> list[Point]:
    """Return the points that a kernel needs beside those where it has been `checked`.

    Each new point costs a reference, so one that is `planned` for another kernel is preferred where it tells as much.
    """
    low = tuple(min(size.least for size in sizes) for sizes in zip(*served, strict=True))
    high = tuple(max(size.most for size in sizes) for sizes in zip(*served, strict=True))
    tops = [affordable(pipeline, high, [name], most_elements) for name in pipeline.sizes]
    ends = [low, *(top for top in tops if elements_at(pipeline, top) <= most_elements)]
    found = [point for point in ends if all(map(Size.has, kernel.ranges, point))]
    shared = [point for point in planned if all(map(Size.has, kernel.ranges, point))]
    for side in (-1, 1):
        for which in (-1, 0):
            tiles = [_cutting(size, own)[which] for size, own in zip(kernel.ranges, kernel.tiles, strict=True)]
            # Any size that it is compiled for tests the same code, so this one is small.
            first = tuple(_beside(size, tile, side) for size, tile in zip(kernel.ranges, tiles, strict=True))
            alike = (
                point
                for point in (*checked, *found, *shared)
                if all((ours - theirs) % tile == 0 for ours, theirs, tile in zip(point, first, tiles, strict=True))
                if all(map(int.__ge__, point, first))
            )
            found.append(next(alike, first))
    return list(dict.fromkeys(found))


def _cutting(size: Size, tiles: Sequence[int]) -> list[int]:
    """Return the tiles of which a range has a multiple below its end, from the shortest to the longest."""
    return [tile for tile in tiles if (size.most - 1) // tile * tile >= size.least - 1 and tile < size.most] or [1]


def _beside(size: Size, tile: int, side: int) -> int:
    """Return the value on one side of the first multiple of a tile within a range."""
    border = max(1, ceil_div(size.least - side * size.multiple, tile)) * tile
    value = (border + side * size.multiple) // size.multiple * size.multiple
    return min(max(value, size.least), size.most)

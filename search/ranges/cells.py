"""Cutting ranges into cells, in each of which one kernel is chosen by its time at one point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.sizes import Size, Symbolic, alignment, at
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.pipeline.pipeline import Pipeline

Point = tuple[int, ...]
"""A value for each of a pipeline's sizes."""

_LADDERS: Final = ((2, (4, 5, 6, 7)), (2, (2, 3)), (2, (1,)), (4, (1,)), (8, (1,)), (32, (1,)), (1 << 40, (1,)))
"""From the finest to the coarsest. The cells' tops are powers of two that are a base apart, times some fractions."""
HELD_WEIGHT: Final = 6
"""A size along which a kernel holds its data gets this many times the cells, as each needs a kernel."""
MOST_TIMED_ELEMENTS: Final = 5 << 25
"""More elements would only take longer to check, and would rank the kernels alike."""
UNALIGNED_DISTANCE: Final = 3.0
"""In choosing where to search, rows that are not whole vectors are this many doublings away from those that are."""


class Cell(NamedTuple):
    ranges: tuple[Size, ...]
    point: Point
    """Where its kernels are timed: at its top, or for very large arrays at smaller sizes."""
    is_aligned: bool


def vector_multiples(pipeline: Pipeline) -> dict[str, int]:
    """Return the sizes that decide whether an array's rows are whole vectors, with the multiple at which they are."""
    found: dict[str, int] = {}
    for spec in (*pipeline.as_stored.inputs.values(), *pipeline.output_specs):
        row = spec.shape[-1] * spec.dtype.bytes if len(spec.shape) > 1 else 0
        if isinstance(row, Symbolic) and (needed := VECTOR_BYTES // math.gcd(VECTOR_BYTES, alignment(row))) > 1:
            found |= {size.name: max(needed * size.multiple, found.get(size.name, 1)) for size in row.leaves}
    return found


def elements_at(pipeline: Pipeline, point: Point) -> int:
    total = sum(spec.size for spec in (*pipeline.inputs.values(), *pipeline.output_specs))
    return int(at(total, dict(zip(pipeline.sizes, point, strict=True))))


def cells_of(pipeline: Pipeline, held: Collection[str], most: int) -> list[Cell]:
    """Return about `most` cells, those with aligned rows first, and each kind from the largest to the smallest.

    `held` names the sizes past whose tuned value a kernel cannot go.
    """
    sizes, multiples = list(pipeline.sizes.values()), vector_multiples(pipeline)
    multiples = multiples if all(_has_multiples(pipeline.sizes[name], x) for name, x in multiples.items()) else {}
    choices = [[_tops(size, *ladder) for ladder in _LADDERS] for size in sizes]

    def coarseness(tops: Sequence[Sequence[int]]) -> float:
        """Return the doublings that a cell spans, summed over the sizes."""
        spans = (math.log2(size.most / size.least) * (HELD_WEIGHT if size.name in held else 1) for size in sizes)
        return sum(span / len(own) for span, own in zip(spans, tops, strict=True))

    room = max(1, most // (2 if multiples else 1))
    tops = [own[-1] for own in choices]
    while finer := [
        [*tops[:n], other, *tops[n + 1 :]]
        for n, own in enumerate(choices)
        for other in [x for x in own if len(x) > len(tops[n])][-1:]
        if math.prod(map(len, tops)) // len(tops[n]) * len(other) <= room
    ]:
        tops = min(finer, key=coarseness)
    cells = []
    for is_aligned in (True, False) if multiples else (True,):
        parts = [_parts(x, own, multiples.get(x.name, 1), is_aligned) for x, own in zip(sizes, tops, strict=True)]
        for each in itertools.product(*parts):
            ranges, top = tuple(part for part, _ in each), tuple(value for _, value in each)
            cells.append(Cell(ranges, affordable(pipeline, top, held, MOST_TIMED_ELEMENTS), is_aligned))
    return cells


def _has_multiples(size: Size, multiple: int) -> bool:
    return size.most // multiple * multiple >= size.least


def _tops(size: Size, base: int, starts: Sequence[int]) -> list[int]:
    """Return the tops of a ladder's cells. One that would have little but the range's least is left out."""
    highest = 1 << (size.most - 1).bit_length()
    powers = (highest // base**power for power in range(highest.bit_length()))
    values = {start * power // starts[0] for power in powers for start in starts}
    return sorted({size.most, *(x for x in values if size.has(x) and x >= size.least * math.isqrt(base))})


def _parts(size: Size, tops: Sequence[int], multiple: int, is_aligned: bool) -> list[tuple[Size, int]]:
    """Return the ranges between some tops, highest first, each with the value at which it is timed.

    An unaligned row is read from the vector in which it starts. So its cells end a vector short of the aligned ones.
    """
    if is_aligned or multiple == 1:
        ends = values = sorted(filter(size.has, {top // multiple * multiple for top in tops}))
    else:
        highest = size.most if size.most // size.multiple % 2 else size.most - size.multiple
        short = (top // multiple * multiple - multiple + size.multiple for top in tops[:-1])
        values = sorted({highest, *(value for value in short if max(size.least, multiple) <= value < highest)})
        ends = [*values[:-1], size.most]
    starts, step = [size.least, *(end + 1 for end in ends)], multiple if is_aligned else 1
    return [(size.between(low, high, step), x) for low, high, x in zip(starts, ends, values, strict=False)][::-1]


def affordable(pipeline: Pipeline, point: Point, kept: Collection[str], most_elements: float) -> Point:
    """Return a point with its largest sizes halved until its arrays are small enough. Those in `kept` stay."""
    values, multiples = dict(zip(pipeline.sizes, point, strict=True)), vector_multiples(pipeline)
    while elements_at(pipeline, tuple(values.values())) > most_elements:
        halves = {name: _halved(values[name], multiples.get(name, x.multiple)) for name, x in pipeline.sizes.items()}
        shrinking = [name for name, half in halves.items() if name not in kept and pipeline.sizes[name].has(half)]
        if not (shrinking := [name for name in shrinking if halves[name] < values[name]]):
            break
        name = max(shrinking, key=values.__getitem__)
        values[name] = halves[name]
    return tuple(values.values())


def _halved(value: int, multiple: int) -> int:
    """Return about half a value, with the same remainder, so that its rows are as well aligned."""
    return value - value // 2 // multiple * multiple


def distance(first: Cell, second: Cell) -> float:
    doublings = (math.log2(ours / theirs) for ours, theirs in zip(first.point, second.point, strict=True))
    return math.hypot(*doublings, UNALIGNED_DISTANCE * (first.is_aligned != second.is_aligned))


def spread_out(cells: Sequence[Cell], weights: Sequence[float], count: int) -> list[Cell]:
    """Return the first cell, and then each that lies furthest from those before it, by `weights` times its distance."""
    chosen = [cells[0]]
    while len(chosen) < count:
        gaps = [
            weight * min(distance(cell, other) for other in chosen) for cell, weight in zip(cells, weights, strict=True)
        ]
        if not max(gaps):
            break
        chosen.append(cells[gaps.index(max(gaps))])
    return chosen

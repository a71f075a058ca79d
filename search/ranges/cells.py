"""Cutting ranges into cells, in each of which one kernel is chosen by its time at one point."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.sizes import Size, Symbolic, alignment, at
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.pipeline.pipeline import Pipeline

Point = tuple[int, ...]
"""A value for each of a pipeline's sizes."""
Box = tuple[Size, ...]
"""A part of the range of each size."""

SHORT_EXTENT: Final = 4
"""Widths and distances are measured with this added to the sizes, since the shortest extents all fit in one tile."""
NARROWEST: Final = 0.2
"""A cell that spans fewer doublings than this is not cut."""
WIDE: Final = 2
"""A cell that spans more doublings is timed in its middle. Any other is timed at its top, which bounds its times."""
SHORTEST_ROW: Final = 8
"""No cell ends at a shorter row, whose result may be a constant that no check can test."""
SMALL_ELEMENTS: Final = 1 << 20
"""Below this, a kernel's time is mostly that of its launch, so cells and searches are spread more thinly."""
HELD_WEIGHT: Final = 9
"""A size along which a kernel holds its data gets this many times the cells, as each needs a kernel."""
MOST_TIMED_ELEMENTS: Final = 5 << 25
"""More elements would only take longer to check, and would rank the kernels alike."""
UNALIGNED_DISTANCE: Final = 3.0
"""In choosing where to search, rows that are not whole vectors are this many doublings away from those that are."""


class Cell(NamedTuple):
    ranges: Box
    point: Point
    """Where its kernels are timed: within it, or for very large arrays at smaller sizes."""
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


def weight_of(pipeline: Pipeline, point: Point) -> float:
    """Return how much the choice of a kernel matters at a point, from 0 to 1."""
    return float(min(1, elements_at(pipeline, point) / SMALL_ELEMENTS) ** (1 / 3))


def cells_of(pipeline: Pipeline, held: Collection[str], most: int) -> list[Cell]:
    """Return at most `most` cells, those with aligned rows first, and each kind from the largest to the smallest.

    `held` names the sizes past whose tuned value a kernel cannot go.
    """
    sizes, multiples = tuple(pipeline.sizes.values()), vector_multiples(pipeline)
    multiples = multiples if all(_has_multiples(pipeline.sizes[name], x) for name, x in multiples.items()) else {}
    kinds = (True, False) if multiples else (True,)
    boxes, cells = _bisected(pipeline, held, {*held, *multiples}, most // len(kinds)), []
    for is_aligned, box in itertools.product(kinds, sorted(boxes, key=_top, reverse=True)):
        parts = [
            _part(x, own, multiples.get(x.name, 1), is_aligned=is_aligned, is_held=x.name in held)
            for x, own in zip(sizes, box, strict=True)
        ]
        if len(found := [part for part in parts if part]) == len(parts):
            ranges, top = tuple(size for size, _ in found), tuple(value for _, value in found)
            cells.append(Cell(ranges, affordable(pipeline, top, held, MOST_TIMED_ELEMENTS), is_aligned))
    return cells


def _has_multiples(size: Size, multiple: int) -> bool:
    return size.most // multiple * multiple >= size.least


def _top(box: Box) -> Point:
    return tuple(size.most for size in box)


def _bisected(pipeline: Pipeline, held: Collection[str], rows: Collection[str], most: int) -> list[Box]:
    """Cut the widest side of any box in two, until there are enough boxes or none is wide."""

    @functools.cache
    def widest_cut(box: Box) -> tuple[float, int, int]:
        """Return the weighted width of the side to cut, or 0 if there is none, with its position and its middle."""
        weight, cuts = weight_of(pipeline, top := _top(box)), [(0.0, 0, 0)]
        for number, size in enumerate(box):
            width = weight * _width(size)
            middle = _middle(size)
            lower = (*top[:number], middle, *top[number + 1 :])
            # A cut is of no use if both halves are so large that they would be timed at the same smaller size.
            is_telling = size.name in held or elements_at(pipeline, lower) <= MOST_TIMED_ELEMENTS or width > WIDE
            if width > NARROWEST and middle >= (SHORTEST_ROW if size.name in rows else 1) and is_telling:
                cuts.append((width * (HELD_WEIGHT if size.name in held else 1), number, middle))
        return max(cuts)

    boxes = [tuple(pipeline.sizes.values())]
    while len(boxes) < most and widest_cut(box := max(boxes, key=widest_cut))[0]:
        _, number, middle = widest_cut(box)
        halves = box[number].between(1, middle), box[number].between(middle + 1, box[number].most)
        boxes.remove(box)
        boxes += [(*box[:number], half, *box[number + 1 :]) for half in halves]
    return boxes


def _width(size: Size) -> float:
    return math.log2((size.most + SHORT_EXTENT) / (size.least - 1 + SHORT_EXTENT))


def _middle(size: Size) -> int:
    """Return the roundest value near the middle of a range on a log scale, or 0 if it has only one value.

    Tiles and waves end at round sizes, so that is where the best kernel changes.
    """
    low, high = size.least - 1 + SHORT_EXTENT, size.most + SHORT_EXTENT
    first, last = ((low * (high / low) ** share - SHORT_EXTENT) / size.multiple for share in (0.3, 0.7))
    steps = (1 << power for power in reversed(range(size.most.bit_length())))
    value = next((x for step in steps if (x := int(last) // step * step) >= first), int(last)) * size.multiple
    return max(value, size.least) if size.least < size.most else 0


def _part(whole: Size, side: Size, multiple: int, *, is_aligned: bool, is_held: bool) -> tuple[Size, int] | None:
    """Return a box's side as the range of a cell, with the value at which it is timed, or None if that is empty.

    An unaligned row is read from the vector in which it starts. So its cells end a vector short of the aligned ones.
    """
    if is_aligned or multiple == 1:
        if not _has_multiples(side, multiple):
            return None
        own = side.between(1, side.most, multiple)
        return own, _middle(own) if _width(own) > WIDE and not is_held else own.most
    low, high = (top // multiple * multiple - multiple + whole.multiple for top in (side.least - 1, side.most))
    if side.most == whole.most:
        own = whole.between(low + 1, whole.most)
        odd = own.most - (0 if own.most // own.multiple % 2 else own.multiple)
        return own, odd if odd >= max(own.least, 2) else own.most
    return (whole.between(low + 1, high), high) if high >= max(low + 1, whole.least) else None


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
    doublings = (
        math.log2((a + SHORT_EXTENT) / (b + SHORT_EXTENT)) for a, b in zip(first.point, second.point, strict=True)
    )
    return math.hypot(*doublings, UNALIGNED_DISTANCE * (first.is_aligned != second.is_aligned))


def spread_out(pipeline: Pipeline, cells: Sequence[Cell]) -> list[Cell]:
    """Return the first cell, and then each that lies furthest from those before it, with small arrays counting less."""
    weights = {cell: weight_of(pipeline, cell.point) for cell in cells}
    gaps, order = dict.fromkeys(cells, math.inf), []
    while gaps:
        order.append(last := max(gaps, key=gaps.__getitem__))
        gaps = {cell: min(gap, weights[cell] * distance(cell, last)) for cell, gap in gaps.items() if cell != last}
    return order

"""Boxes of an array's elements, each a range of indices in every dimension. Ranges ascend, and may have a step.

Where an end is known only at run time, boxes are compared conservatively: they may overlap, and may be left uncovered.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias, cast

from loopwright.ir.algebra.index import Index
from loopwright.ir.algebra.sizes import divides, gcd, greater, lesser
from loopwright.ir.algebra.unknowns import is_fixed, surely


@dataclass(frozen=True)
class _RunTimeRange:
    start: int
    step: int
    length: int


Box: TypeAlias = tuple[range, ...]

_MOST_RESIDUES: Final = 8
"""Removing every nth index leaves n - 1 ranges. Past this many, `without` gives up."""


def stretch(start: int, last: int, step: int = 1) -> range:
    """Return the indices from `start` up to and with `last`."""
    if is_fixed(start, last, step):
        return range(start, last + 1, step)
    return cast(range, _RunTimeRange(start, step, (last - start) // step + 1))


def length(indices: range) -> int:
    return indices.length if isinstance(indices, _RunTimeRange) else len(indices)


def last(indices: range) -> int:
    return indices.start + (length(indices) - 1) * indices.step


def is_plain(*boxes: Box) -> bool:
    return all(type(each) is range for box in boxes for each in box)


def whole(shape: Sequence[int]) -> Box:
    return tuple(stretch(0, extent - 1) for extent in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(length, box))


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def around(at: Sequence[Index]) -> Box:
    """Return a box that holds every value of some indices."""
    return tuple(stretch(index.low, index.high, gcd(*index.terms.values()) or 1) for index in at)


def hull(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that holds all of `boxes`."""

    def spanning(ranges: Sequence[range]) -> range:
        start = lesser(*(each.start for each in ranges))
        step = gcd(*(each.start - start for each in ranges), *(each.step for each in ranges if length(each) != 1))
        return stretch(start, greater(*map(last, ranges)), step or 1)

    return tuple(map(spanning, zip(*boxes, strict=True)))


def contains(outer: Box, inner: Box) -> bool:
    """Return whether one box surely holds another."""
    return all(
        surely(a.start <= b.start) and surely(last(b) <= last(a)) and divides(a.step, b.start - a.start)
        and (length(b) == 1 or divides(a.step, b.step))
        for a, b in zip(outer, inner, strict=True)
    )  # fmt: skip


def intersection(first: Box, second: Box) -> Box | None:
    """Return a box that holds all the elements that two boxes share, or None if they surely share none."""
    common = []
    for a, b in zip(first, second, strict=True):
        if not (both := _common(a, b)):
            return None
        common.append(both)
    return tuple(common)


def _common(a: range, b: range) -> range:
    """Return the indices that two ranges share, by the Chinese remainder theorem."""
    if not is_plain((a, b)):
        are_apart = surely(last(a) < b.start) or surely(last(b) < a.start)
        return range(0) if are_apart else b if contains((a,), (b,)) else a
    low, stop = max(a.start, b.start), min(a.stop, b.stop)
    if a.step == b.step == 1:
        return range(low, stop)
    divisor, step = math.gcd(a.step, b.step), math.lcm(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    shared = a.start + (b.start - a.start) // divisor * pow(a.step // divisor, -1, b.step // divisor) * a.step
    return range(low + (shared - low) % step, stop, step)


def without(box: Box, removed: Box) -> list[Box]:
    """Return boxes that hold the elements of `box` that are not in `removed`.

    They hold no others, unless the steps are too unlike: `box` then comes back whole.
    """
    common = intersection(box, removed)
    if common is None:
        return [box]
    if not is_plain(*((a, b) for a, b in zip(box, removed, strict=True) if not contains((b,), (a,)))):
        return [box]
    parts = []
    for dimension, (own, gone) in enumerate(zip(box, common, strict=True)):
        if contains((removed[dimension],), (own,)):
            continue
        residues = gone.step // own.step if len(gone) > 1 else 1
        if residues > _MOST_RESIDUES:
            return [box]
        rest = [range(own.start, gone.start, own.step), range(gone[-1] + own.step, own.stop, own.step)]
        rest += [range(gone.start + n * own.step, gone[-1], gone.step) for n in range(1, residues)]
        parts += [(*common[:dimension], each, *box[dimension + 1 :]) for each in rest if each]
    return parts

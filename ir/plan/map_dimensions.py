"""What both of the TMA's modes share: the dimensions of a tensor map, and finding them in an address."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.digits import Digits
from loopwright.ir.algebra.index import Atom, Guard, Index, Var
from loopwright.ir.algebra.sizes import greater, lesser
from loopwright.ir.algebra.unknowns import possibly
from loopwright.ir.plan.nodes import PixelWalk
from loopwright.support.errors import ScheduleError

MAX_RANK: Final = 5
UNEVEN: Final = "each axis must take equal steps forwards"


class Obstacle(ScheduleError):
    """The reason that no tensor map describes a read."""


class Dimension(NamedTuple):
    coordinate: Index
    """It is in terms of the reader's axes. Where it lies outside `0..extent`, the TMA reads 0."""
    extent: int
    stride: int

    @staticmethod
    def of(atom: Atom, stride: int) -> Dimension:
        return Dimension(Index({atom: 1}), atom.span[1] + 1, stride)

    @staticmethod
    def spanning(coordinate: Index, stride: int) -> Dimension:
        """Return the dimension that holds every value of a coordinate, counted from the lowest."""
        return Dimension(coordinate - coordinate.low, coordinate.high - coordinate.low + 1, stride)


class Addressing(NamedTuple):
    """How the TMA finds the elements of a read, for boxes of any size."""

    offset: int
    dimensions: tuple[Dimension, ...]
    """The contiguous one comes first."""
    rows: int
    """The position of the dimension along which a box's rows lie."""
    run: int = 0
    """If it is not 0, the rows of one box must lie within an aligned run of this many, such as a page."""
    open_axes: frozenset[Var] = frozenset()
    """The axes past whose ends the TMA may read other elements, and not zeros."""
    walk: PixelWalk | None = None
    shifts: tuple[Index, ...] = ()
    """With a walk, what the instruction adds to each spatial coordinate of every pixel: the window's tap."""

    @property
    def reach(self) -> int:
        """One more than the highest address that lies within the map."""
        return self.offset + sum((each.extent - 1) * each.stride for each in self.dimensions) + 1


def digits_in(axis: Var, indices: Iterable[Index]) -> Digits:
    if (digits := Digits.of(axis, indices)) is None:
        raise Obstacle(UNEVEN)
    return digits


def bounded_dimensions(address: Index, guards: Sequence[Guard]) -> tuple[list[Dimension], Index]:
    """Return a dimension for each index that guards bound, with those bounds as edges, and the address's rest."""
    ranges: dict[Index, tuple[int, int]] = {}
    for value, limit in (guard for guard in guards if possibly(guard.value.high >= guard.limit)):
        unit, most = math.gcd(*value.terms.values()), limit - value.constant - 1
        direction = next((address.terms.get(atom, 0) * step for atom, step in value.terms.items()), 0)
        if not direction:
            raise Obstacle("its border does not lie at an edge of what it reads")
        form = Index({atom: step // unit for atom, step in value.terms.items()}) * (1 if direction > 0 else -1)
        low, high = ranges.get(form, form.span)
        ranges[form] = (low, lesser(high, most // unit)) if direction > 0 else (greater(low, -(most // unit)), high)
    found = []
    for form, (low, high) in ranges.items():
        atom, step = next(iter(form.terms.items()))
        found.append(Dimension(form - low, high - low + 1, address.terms.get(atom, 0) // step))
        address -= found[-1].coordinate * found[-1].stride
        if found[-1].stride < 1 or high < low or not form.terms.keys().isdisjoint(address.terms):
            raise Obstacle("its border does not lie at an edge of what it reads")
    return found, address

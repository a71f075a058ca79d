"""Sets of an array's elements that lie at regular strides, and the sets that indices reach.

Where an index is too irregular to follow, the answer is a subset of what it reaches, so every count is a lower bound.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from loopwright.ir.algebra.index import Div, Index, Mod, Var

MOST_MARKED_ELEMENTS: Final = 1 << 28
"""A union is counted by marking a byte for each element of its range. Past this, only its largest member counts."""


class Lattice(NamedTuple):
    """The positions `start + sum(n * stride)`, for each `n` below its count. No position occurs twice."""

    start: int
    digits: tuple[tuple[int, int], ...]
    """Strides and counts, from the shortest stride up."""

    @property
    def size(self) -> int:
        return math.prod(count for _, count in self.digits)

    @property
    def index(self) -> Index:  # type: ignore[override]
        """A position, as a function of one new variable for each digit."""
        parts = ((Var(f"digit{n}", count, "lattice").index, stride) for n, (stride, count) in enumerate(self.digits))
        return Index.sum(parts, self.start)

    def view(self, flat: NDArray[Any]) -> NDArray[Any]:
        """Return its elements of a one-dimensional array, without a copy."""
        assert self.start >= 0 and self.index.high < flat.size
        shape, strides = [count for _, count in self.digits], [stride * flat.itemsize for stride, _ in self.digits]
        return as_strided(flat[self.start :], shape, strides)


def lattice_of(position: Index) -> Lattice:
    """Return the values that a position with no gather takes, or a subset. Windows that overlap count once."""
    (position,) = without_division([position])
    digits: list[tuple[int, int]] = []
    for stride, count in sorted((abs(c), atom.span[1] + 1) for atom, c in position.terms.items()):
        reach = sum(step * (steps - 1) for step, steps in digits)
        last_stride, last_count = digits[-1] if digits else (0, 0)
        if last_stride and stride % last_stride == 0 and stride <= last_stride * last_count:
            digits[-1] = last_stride, last_count + (count - 1) * stride // last_stride
        elif (skip := reach // stride + 1) < count:  # only steps that clear the earlier digits are sure to be new
            digits.append((stride * skip, (count - 1) // skip + 1))
    return Lattice(position.low, tuple(digits))


def without_division(indices: Sequence[Index]) -> list[Index]:
    """Return linear indices that together take the same values, or some of them.

    A variable under a division is split into two digits where that removes the division, and is otherwise shortened.
    """
    while atom := _innermost_division(indices):
        terms = atom.operand.terms
        var = max(atom.operand.variables, key=lambda var: (abs(terms[var]) * var.extent, var))
        period = atom.divisor // math.gcd(atom.divisor, terms[var])
        if 1 < period < var.extent:
            outer = Var(f"{var.name}.outer", var.extent // period, var.scope)
            value = outer.index * period + Var(f"{var.name}.inner", period, var.scope).index
        else:
            value = Var(f"{var.name}.half", var.extent // 2, var.scope).index
        indices = [index.substitute({var: value}) for index in indices]
    return list(indices)


def _innermost_division(indices: Sequence[Index]) -> Div | Mod | None:
    found = next((atom for index in indices for atom in index.terms if isinstance(atom, Div | Mod)), None)
    return found and (_innermost_division([found.operand]) or found)


def union_size(lattices: Collection[Lattice]) -> int:
    """Return how many positions are in any of them, or for a very large array, in the largest."""
    largest = max((lattice.size for lattice in lattices), default=0)
    first = min((lattice.start for lattice in lattices), default=0)
    length = max((lattice.index.high + 1 for lattice in lattices), default=0) - first
    if len(lattices) < 2 or length > MOST_MARKED_ELEMENTS:
        return largest
    marks = np.zeros(length, bool)
    for lattice in lattices:
        lattice._replace(start=lattice.start - first).view(marks)[...] = True
    return int(np.count_nonzero(marks))

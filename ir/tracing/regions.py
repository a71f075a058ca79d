"""The part of an array that a write changes, seen in both directions.

A read asks whether an element is in the region, and which value it got. A kernel that writes in place asks where each
value goes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from loopwright.ir.algebra.expr import TRUE, Expr, all_of, element_at, is_inside
from loopwright.ir.algebra.index import ZERO, Index, Var
from loopwright.ir.algebra.unknowns import magnitude, possibly
from loopwright.ir.pipeline.stage import axes_of
from loopwright.ir.tracing import boxes
from loopwright.ir.tracing.boxes import Box

Found: TypeAlias = tuple[Expr, list[Index]]
"""The test that an element is in a region, and the region's own indices for it. They are stray if the test fails."""


class Region(NamedTuple):
    """The point `axes_of(shape)` of a region is the array's element `at`, if `condition` holds there."""

    shape: tuple[int, ...]
    at: tuple[Index, ...]
    box: Box
    """A box that holds all its elements."""
    find: Callable[[Sequence[Index]], Found]
    """The inverse of `at`."""
    condition: Expr = TRUE
    is_block: bool = False
    """Whether it is all of `box`, in order."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Piece(NamedTuple):
    """A region, and the value at each of its points."""

    region: Region
    value: Expr

    def at(self, indices: Sequence[Index]) -> tuple[Expr, Expr]:
        """Return the test that this piece holds an element of the array, and its value if it does."""
        is_held, own = self.region.find(indices)
        return is_held, element_at(self.value, axes_of(self.region.shape), own)


def points(shape: Sequence[int]) -> tuple[Index, ...]:
    """Return the indices of any element of an array of this shape."""
    return tuple(axis.index for axis in axes_of(shape))


def steps_to(offset: Index, step: int, count: int) -> tuple[Expr, Index]:
    """Return the test that `offset` is one of the first `count` multiples of `step`, and which multiple it is."""
    if count == 1:
        return is_inside(offset, 1), ZERO
    offset = offset if step > 0 else offset * -1
    # Where the test holds, rounding the constant up changes nothing. `x[0::2]` and `x[1::2]` then share their quotient.
    number = (offset + -offset.constant % abs(step)) // abs(step)
    return all_of([is_inside(number, count), is_inside(offset % abs(step), 1)]), number


def block(box: Box) -> Region:
    def find(at: Sequence[Index]) -> Found:
        found = [
            steps_to(index - each.start, each.step, boxes.length(each)) for index, each in zip(at, box, strict=True)
        ]
        return all_of(test for test, _ in found), [own for _, own in found]

    shape = boxes.shape_of(box)
    at = tuple(index * each.step + each.start for index, each in zip(points(shape), box, strict=True))
    return Region(shape, at, box, find, is_block=True)


def window(
    shape: Sequence[int], at: Sequence[Index], address: Index, position: Callable[[Sequence[Index]], Index]
) -> Region | None:
    """Return the region of a view whose elements are at `at`, or None unless its strides keep them apart.

    `position` counts the elements of the viewed array in the order of its memory, and `address` is that count for `at`.
    """
    axes, box = axes_of(shape), boxes.around(at)
    moving = [[atom for atom in index.terms if atom.variables] for index in at]
    used = [atom for atoms in moving for atom in atoms]
    is_slice = all(len(atoms) < 2 for atoms in moving) and len(used) == sum(possibly(extent > 1) for extent in shape)
    if is_slice and set(used) == {axis for axis in axes if axis.is_long}:
        return Region(tuple(shape), tuple(at), box, lambda indices: _find_in_slice(axes, at, indices))

    strides = {axis: address.stride(axis) or 0 for axis in axes if axis.is_long}
    ascending, reach = sorted(strides, key=lambda axis: magnitude(strides[axis])), 0
    for axis in ascending:
        if possibly(abs(strides[axis]) <= reach):
            return None
        reach += abs(strides[axis]) * (axis.extent - 1)
    lowest = address.substitute({axis: ZERO + (axis.extent - 1) * (stride < 0) for axis, stride in strides.items()})

    def find(indices: Sequence[Index]) -> Found:
        rest, tests, own = position(indices) - lowest, [], {}
        for axis in reversed(ascending):
            number, rest = rest // abs(strides[axis]), rest % abs(strides[axis])
            tests.append(is_inside(number, axis.extent))
            own[axis] = number if strides[axis] > 0 else number * -1 + (axis.extent - 1)
        return all_of([*tests, is_inside(rest, 1)]), [own.get(axis, ZERO) for axis in axes]

    return Region(tuple(shape), tuple(at), box, find)


def _find_in_slice(axes: Sequence[Var], at: Sequence[Index], indices: Sequence[Index]) -> Found:
    tests, own = [], dict.fromkeys(axes, ZERO)
    for ours, theirs in zip(at, indices, strict=True):
        axis = next((atom for atom in ours.terms if isinstance(atom, Var)), None)
        if axis is None:
            tests.append(is_inside(theirs - ours, 1))
        else:
            step = ours.terms[axis]
            test, own[axis] = steps_to(theirs - (ours - axis.index * step), step, axis.extent)
            tests.append(test)
    return all_of(tests), list(own.values())


def only_if(region: Region, test: Expr) -> Region:
    """Return a region that is empty unless a test holds, which must not depend on its axes."""

    def find(at: Sequence[Index]) -> Found:
        is_held, own = region.find(at)
        return all_of([test, is_held]), own

    return region._replace(find=find, condition=all_of([test, region.condition]))


def as_block(piece: Piece) -> Piece:
    """Return the piece of a view as a block, if the view fills its box. Otherwise return it as it is."""
    region = piece.region
    if region.size != boxes.volume(region.box) or region.condition is not TRUE:
        return piece
    filled = block(region.box)
    return Piece(filled, element_at(piece.value, axes_of(region.shape), region.find(filled.at)[1]))

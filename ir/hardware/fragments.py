"""Fragment layouts: which warp, lane and register holds each element of a matrix instruction's operand or result.

They are those of the PTX manual. All instructions here have the same three, which differ only in their sizes.
"""

from __future__ import annotations

import math
from enum import StrEnum
from typing import Final, Literal, NamedTuple

from loopwright.ir.algebra.index import ZERO, Index, unflatten

WARP_ROWS: Final = 16
"""The rows of a result that one warp holds."""
COLUMN_GROUP: Final = 8
"""An instruction's columns come in groups of this many."""
QUAD_LANES: Final = 4
"""This many neighbouring lanes share a row of a result, or of a left operand."""
QUADS: Final = 8
"""The quads of a warp, which hold as many consecutive rows."""


class MatrixAxis(StrEnum):
    """An axis of `result[rows, columns] += left[rows, terms] * right[terms, columns]`."""

    ROWS = "rows"
    COLUMNS = "columns"
    TERMS = "terms"


class Part(NamedTuple):
    """One digit of a fragment layout: `extent` steps of `stride` elements along `axis`."""

    axis: MatrixAxis
    name: str
    extent: int
    stride: int
    owner: Literal["warp", "lane", "register", "packed"]
    """The elements of a packed part lie side by side in one 32-bit register."""


class Fragment(NamedTuple):
    """A layout. The parts of each owner, read in order as a mixed-radix number, give the warp, lane or register."""

    parts: tuple[Part, ...]

    def owned_by(self, *owners: str) -> list[Part]:
        return [part for part in self.parts if part.owner in owners]

    @property
    def registers(self) -> int:
        """How many registers it takes in each thread."""
        return math.prod(part.extent for part in self.owned_by("register"))

    def position(self, owner: str, number: Index) -> dict[MatrixAxis, Index]:
        """Return how far along each axis the elements of a warp, lane or register lie from those of the first."""
        parts, position = self.owned_by(owner), dict.fromkeys(MatrixAxis, ZERO)
        for part, digit in zip(parts, unflatten(number, [part.extent for part in parts]), strict=True):
            position[part.axis] += digit * part.stride
        return position


def result_fragment(warps: int, columns: int) -> Fragment:
    """Return the accumulators' layout. Of every 8 columns, a lane holds two neighbours in two rows that are 8 apart."""
    return Fragment(
        (
            Part(MatrixAxis.ROWS, "warp", warps, WARP_ROWS, "warp"),
            Part(MatrixAxis.ROWS, "lane", QUADS, 1, "lane"),
            Part(MatrixAxis.COLUMNS, "lane", QUAD_LANES, 2, "lane"),
            Part(MatrixAxis.COLUMNS, "group", columns // COLUMN_GROUP, COLUMN_GROUP, "register"),
            Part(MatrixAxis.ROWS, "half", 2, QUADS, "register"),
            Part(MatrixAxis.COLUMNS, "pair", 2, 1, "register"),
        )
    )


def left_fragment(warps: int, packed: int) -> Fragment:
    """Return the layout of a left operand in registers, with `packed` terms in each.

    With two terms in a register, this is the layout of 16 columns of a result. So one product's accumulators, rounded
    in pairs, are the next one's left operand with no exchange between lanes.
    """
    return Fragment(
        (
            Part(MatrixAxis.ROWS, "warp", warps, WARP_ROWS, "warp"),
            Part(MatrixAxis.ROWS, "lane", QUADS, 1, "lane"),
            Part(MatrixAxis.TERMS, "lane", QUAD_LANES, packed, "lane"),
            Part(MatrixAxis.TERMS, "half", 2, QUAD_LANES * packed, "register"),
            Part(MatrixAxis.ROWS, "half", 2, QUADS, "register"),
            Part(MatrixAxis.TERMS, "packed", packed, 1, "packed"),
        )
    )


def right_fragment(columns: int, packed: int) -> Fragment:
    """Return the layout of a right operand in registers, with `packed` terms in each."""
    return Fragment(
        (
            Part(MatrixAxis.COLUMNS, "lane", QUADS, 1, "lane"),
            Part(MatrixAxis.TERMS, "lane", QUAD_LANES, packed, "lane"),
            Part(MatrixAxis.COLUMNS, "group", columns // COLUMN_GROUP, COLUMN_GROUP, "register"),
            Part(MatrixAxis.TERMS, "half", 2, QUAD_LANES * packed, "register"),
            Part(MatrixAxis.TERMS, "packed", packed, 1, "packed"),
        )
    )

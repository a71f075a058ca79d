"""The memory that an array and its views share: its first values, and the pieces that were written over them.

Nothing is copied at a write. A read is resolved while tracing: it skips the pieces that it cannot touch or that later
ones hide, and chooses among the rest by tests on its indices.

    x[1:] = y; x[:3]    becomes    where(i >= 1, y[i - 1], x[i])
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra.expr import Const, Expr, Load, Op, element_at, index_operations, select, unchecked
from loopwright.ir.algebra.index import Index, flatten, unflatten
from loopwright.ir.algebra.unknowns import largest, smallest
from loopwright.ir.pipeline.stage import MOST_FOLDED_OPERATIONS, Stage, axes_of
from loopwright.ir.tracing import boxes
from loopwright.ir.tracing.boxes import Box
from loopwright.ir.tracing.recording import current
from loopwright.ir.tracing.regions import Piece, block, points
from loopwright.ir.tracing.rolling import rolled
from loopwright.support.errors import TraceError

MOST_CHOICES: Final = 16
"""The most pieces that one read chooses among. More are first gathered into stages, which later reads use too.

That keeps the work for an element, and the time to trace a read, independent of the number of writes.
"""
_FEWEST_ROLLED: Final = 4
"""A read of fewer pieces than this does not look for a loop among them."""
_MOST_UNCOVERED_BOXES: Final = 32
"""A read tracks what no piece has covered yet in at most so many boxes. Past that, it may keep some hidden pieces."""


def as_element(label: str, shape: Sequence[int], value: Expr) -> Expr:
    """Return `value` in a form that an array can hold: itself if it is only a short load, and otherwise a stage's."""
    if not isinstance(unchecked(value), Op) and index_operations([value]) <= MOST_FOLDED_OPERATIONS:
        return value
    return current().add(Stage(label, axes_of(shape), (value,)))[0]


class Memory:
    def __init__(self, shape: Sequence[int], element: Expr, order: Sequence[int] | None = None) -> None:
        self.shape, self.dtype = tuple(shape), element.dtype
        self.order = range(len(shape)) if order is None else order
        """The dimensions in the order in which NumPy would lay them out, outermost first."""
        self.is_order_known = True
        self.version = 0
        """How many writes there have been."""
        self.changes: list[Piece] | None = None
        """For an argument, each write as a kernel could do it: to no more elements than it changes."""
        self.was_assigned = False
        """Whether it was the target of an assignment, even one to no elements."""
        self._base = element
        self._pieces: list[Piece] = []
        self._bounds: np.ndarray[Any, Any] | None = None
        """For each piece, its lowest indices and then its highest ones negated. One comparison finds all overlaps."""
        self._doubtful: list[Memory] = []
        self._is_in_doubt = False

    def position_of(self, at: Sequence[Index]) -> Index:
        """Return how many elements come before one, in `order`."""
        return flatten([at[d] for d in self.order], [self.shape[d] for d in self.order])

    def indices_at(self, position: Index) -> list[Index]:
        """The inverse of `position_of`."""
        indices = dict(zip(self.order, unflatten(position, [self.shape[d] for d in self.order]), strict=True))
        return [indices[d] for d in range(len(self.shape))]

    def may_be_shared_with(self, other: Memory) -> None:
        """Note that NumPy may or may not hold both in one place, so a write to either leaves the other unknown."""
        self._doubtful.append(other)
        other._doubtful.append(self)

    def write(self, piece: Piece, change: Piece | None = None) -> None:
        """Lay a piece over the memory. `change` is the same write for `changes`, if a smaller piece can do it."""
        self.check_known()
        self.version += 1
        self._add(piece)
        if self.changes is not None:
            self.changes.append(change or piece)
        pending = list(self._doubtful)
        while pending:
            if (other := pending.pop()) is not self and not other._is_in_doubt:
                other._is_in_doubt, other.version = True, other.version + 1
                pending += other._doubtful

    def read(self, shape: Sequence[int], at: Sequence[Index]) -> Expr:
        """Return the element of the array of `shape` whose elements are now at `at`."""
        self.check_known()
        box = boxes.around(at)
        pieces, is_covered = self._visible(box)
        if pieces and not is_covered and self.version == 1 and isinstance(self._base, Const):
            # This is padding. All windows read one stage, so a schedule that stores it makes one copy and not many.
            padded = as_element("assign", self.shape, self._chosen(pieces, points(self.shape)))
            return as_element("assign", shape, element_at(padded, axes_of(self.shape), at))
        if len(pieces) >= _FEWEST_ROLLED and (merged := rolled([p for p in pieces if self._is_intact(p)])):
            for piece in merged:
                self._add(piece)
            pieces, is_covered = self._visible(box)
        if len(pieces) > MOST_CHOICES:
            # All of each piece is gathered, not just what this read needs, so that no later read meets them again.
            wider = boxes.hull([piece.region.box for piece in pieces])
            pieces = self._visible(wider)[0]
            while len(pieces) > 1:
                pieces = self._gathered(pieces, wider)
            self._add(pieces[0])
        return as_element("assign", shape, self._chosen(pieces, at, is_covered=is_covered))

    def is_covered(self, box: Box) -> bool:
        """Return whether every element of a box is sure to have been written."""
        return self._visible(box)[1]

    def check_known(self) -> None:
        """Refuse to go on if a write to another array may or may not have changed this one."""
        if self._is_in_doubt:
            raise TraceError(
                "whether this array sees an earlier write depends on whether NumPy's reshape made a view or a copy, "
                "which cannot be told here; call .copy() before the reshape to make it a view, or after it for a copy"
            )

    def _add(self, piece: Piece) -> None:
        """Add a piece, and drop those that it hides."""
        box, count = piece.region.box, len(self._pieces)
        if piece.region.is_block and boxes.shape_of(box) == self.shape:
            self._base, self._pieces = piece.value, []
            return
        if self._bounds is None or count == len(self._bounds):
            self._bounds = np.resize([0] if self._bounds is None else self._bounds, (2 * count + 4, 2 * len(box)))
        own = [*(smallest(each.start) for each in box), *(-largest(boxes.last(each)) for each in box)]
        for number in np.flatnonzero((self._bounds[:count] >= own).all(1) if piece.region.is_block else ())[::-1]:
            if boxes.contains(box, self._pieces[number].region.box):
                del self._pieces[number]
                self._bounds[number : count - 1] = self._bounds[number + 1 : count]
                count -= 1
        self._bounds[count] = own
        self._pieces.append(piece)

    def _near(self, box: Box) -> list[Piece]:
        """Return the pieces whose bounds overlap a box's, newest first."""
        if self._bounds is None or not self._pieces:
            return []
        limits = [*(largest(boxes.last(each)) for each in box), *(-smallest(each.start) for each in box)]
        numbers = np.flatnonzero((self._bounds[: len(self._pieces)] <= limits).all(1))
        return [self._pieces[number] for number in numbers[::-1].tolist()]

    def _is_intact(self, piece: Piece) -> bool:
        """Return whether a piece is a block that no later one overlaps."""
        box = piece.region.box
        overlapping = (other for other in self._near(box) if boxes.intersection(other.region.box, box) is not None)
        return piece.region.is_block and boxes.is_plain(box) and piece is next(overlapping)

    def _visible(self, box: Box) -> tuple[list[Piece], bool]:
        """Return the pieces that may show in a box, oldest first, and whether they cover it."""
        visible, uncovered = [], [box]
        for piece in self._near(box):
            if any(boxes.intersection(part, piece.region.box) is not None for part in uncovered):
                visible.append(piece)
                if piece.region.is_block:
                    rest = [left for part in uncovered for left in boxes.without(part, piece.region.box)]
                    uncovered = rest if len(rest) <= _MOST_UNCOVERED_BOXES else uncovered
                if not uncovered:
                    break
        return visible[::-1], not uncovered

    def _chosen(self, pieces: Sequence[Piece], at: Sequence[Index], *, is_covered: bool = False) -> Expr:
        """Return the value at `at` of the last of `pieces` that holds it."""
        value = pieces[0].at(at)[1] if is_covered else element_at(self._base, axes_of(self.shape), at)
        for piece in pieces[1:] if is_covered else pieces:
            value = select(*piece.at(at), value)
        return value

    def _gathered(self, pieces: Sequence[Piece], box: Box) -> list[Piece]:
        """Return fewer pieces that give the same values in `box`: a stage over the hull of each run of them."""
        earlier, result = Memory(self.shape, self._base), []
        for start in range(0, len(pieces), MOST_CHOICES):
            run = pieces[start : start + MOST_CHOICES]
            region = block(boxes.hull([boxes.intersection(piece.region.box, box) or box for piece in run]))
            value = earlier._chosen([*earlier._visible(region.box)[0], *run], region.at)
            result.append(Piece(region, as_element("assign", region.shape, value)))
            if isinstance(stored := result[-1].value, Load) and stored is not value:
                current().kept.add(stored.tensor)
            earlier._add(result[-1])
        return result

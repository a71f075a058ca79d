"""When each stage of a kernel runs, read from the nests alone. `tree` puts their statements in the same order."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Final

from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.nest import Nest
from loopwright.ir.plan.shared_space import Lifetime, Position

_SPACING: Final = 4
"""Siblings are numbered this far apart, which leaves room for a reduction's start before one and its finish after."""


class Timeline:
    """The positions of a kernel's stages. `members` are in the forest's order."""

    def __init__(self, nests: LoopForest, members: Sequence[Nest]) -> None:
        self._nests = nests
        self._number = {nest.name: _SPACING * n for n, nest in enumerate(members)}
        self._inside: dict[str, list[Position]] = {}
        """For each stage and each depth, the position of the stage's own code within that many of its loops."""
        self._visit(nests.root(members[0]), ())

    def _visit(self, nest: Nest, outer: Position) -> None:
        """At each depth, the inner loops run in the turn of the latest stage that they hold."""
        placed = [(child, child.place.depth) for child in self._nests.children(nest.name) if child.place]
        position, self._inside[nest.name] = outer, []
        for depth in range(len(nest.loops) + 1):
            position += (max([self._number[nest.name], *(self._number[c.name] for c, at in placed if at > depth)]),)
            self._inside[nest.name].append(position)
        for child, depth in placed:
            self._visit(child, (*self._inside[nest.name][depth][:-1], self._number[child.name]))

    def result(self, nest: Nest) -> Lifetime:
        """Return the time from the writing of a stage's results to their last read in the kernel."""
        inside = self._inside[nest.name]
        written = _shifted(inside[nest.reduction_depth], 1) if nest.stage.reduce_axes else inside[-1]
        readers = [reader.name for reader in self._nests.readers(nest.name) if reader.name in self._inside]
        return Lifetime.covering([written, *(self._inside[name][-1] for name in readers)])

    def state(self, nest: Nest) -> Lifetime:
        """Return the time from a reduction's start until just before its finish, where its results take over."""
        if nest.place and nest.place.starts_at is not None:
            return _throughout(self._inside[nest.place.parent][nest.place.starts_at][:-1])
        loops = self._inside[nest.name][nest.reduction_depth]
        return Lifetime(loops, loops)

    def whole_loop(self, nest: Nest) -> Lifetime:
        """Return the whole run of the loop in which `nest` is placed."""
        assert nest.place is not None
        return _throughout(self._inside[nest.place.parent][nest.place.depth][:-1])


def _shifted(position: Position, by: int) -> Position:
    return (*position[:-1], position[-1] + by)


def _throughout(loop: Position) -> Lifetime:
    return Lifetime((*loop, -1), (*loop, sys.maxsize))

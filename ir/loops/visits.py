"""Which iterations of a reduction's loop a block has to visit, and how much work that leaves each block."""

from __future__ import annotations

import functools
import math
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra import formulas as f
from loopwright.ir.algebra.expr import TRUE, Expr, index_value, loads
from loopwright.ir.algebra.index import Guard, Index, Var
from loopwright.ir.algebra.intervals import Tile
from loopwright.ir.algebra.loop_ranges import Range, solve
from loopwright.ir.algebra.sizes import typical
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.live_terms import Masks
from loopwright.ir.pipeline.needed_results import needed_results
from loopwright.ir.pipeline.stage import Stage

MOST_COUNTED: Final = 1 << 18
"""The most iterations that are tested to estimate how many are visited."""
_UNIFORM: Final = (Owner.BLOCK, Owner.SERIAL, Owner.REGISTER)
"""The owners of the loops that have one value in a whole cluster, while the loops inside them run."""


def masks_of(nests: LoopForest) -> Masks:
    return Masks({nest.name: nest.stage for nest in nests}, nests.pipeline.tables)


def where_needed(nests: LoopForest, stage: Stage) -> Expr:
    """Return where the readers of a sum use its results, as far as tables and unchanged inputs say."""
    inputs = nests.pipeline.inputs.keys() - nests.pipeline.updates.keys()
    return needed_results(stage, [reader.stage for reader in nests.readers(stage.name)], masks_of(nests), inputs)


def is_in_memory(nests: LoopForest, tensor: str, reader: Nest) -> bool:
    """Return whether a tensor that `reader` depends on lies in global memory, unchanged, while that kernel runs."""
    kernel, made = nests.kernel(reader), nests.by_name.get(tensor)
    readers = {each.name for each in nests.readers(tensor)}
    if made is not None:
        return tensor not in kernel and not made.stage.sink and not readers <= nests.kernel(made)
    # The planner orders a write into an input only after the kernels whose stages read it.
    writers = {nest.name for nest in nests if nest.stage.sink and nest.stage.sink.into == tensor}
    is_unchanged = not writers or (kernel.isdisjoint(writers) and not kernel.isdisjoint(readers))
    return tensor in nests.pipeline.arrays and is_unchanged


def holds(guard: Guard) -> Expr:
    return f.less(index_value(guard.value), f.number(guard.limit))


class Visits:
    """The iterations of one loop of a kernel's root in which some term of the block, or its cluster, may be live."""

    def __init__(self, nests: LoopForest, root: Nest, loop: str) -> None:
        self._nests, self._root, self.masks = nests, root, masks_of(nests)
        self.depth, self.var = root.depth_inside(loop), root.var(root.loop(loop))
        self._outer = [each for each in root.loops[: self.depth - 1] if each.owner in _UNIFORM]
        self._fixed = frozenset({self.var, *map(root.var, self._outer)})
        self._stand_ins: dict[Var, Index] = {}
        """Variables for the quotients and remainders that place a tile, which are far fewer than the tiles."""
        self._live = self._live_terms()

    def tile(self, *, reads_data: bool = True) -> Tile:
        """Return the bounds over one iteration. Without `reads_data`, they hold for all inputs."""
        fixed = {*self._fixed, *self._stand_ins}
        return Tile(fixed, self.masks.arrays, lambda x: reads_data and is_in_memory(self._nests, x, self._root))

    @functools.cached_property
    def _needed(self) -> Expr:
        return self.tile().possibly(self._live)

    @property
    def condition(self) -> Expr:
        """The test of whether an iteration is visited, in terms of the loops around it and of data."""
        return self._needed.substitute(self._stand_ins)

    @functools.cached_property
    def range(self) -> Range:
        first, stop, is_exact = solve(self._needed, self.var)
        return Range(first.substitute(self._stand_ins), stop.substitute(self._stand_ins), is_exact)

    @property
    def depends_on_data(self) -> bool:
        return any(load.tensor not in self.masks.arrays for load in loads([self._needed]))

    def _live_terms(self) -> Expr:
        """Return where a term is live in any reduction that keeps its state across the loop."""
        nests, root, found = self._nests, self._root, []
        for nest in (nest for nest in nests if nests.is_inside(nest, root.name, self.depth)):
            if nest is root or (nest.place and nest.place.starts_at is not None and nest.place.starts_at < self.depth):
                point = {axis: self._with_stand_ins(index) for axis, index in nest.point.items()}
                tail = (holds(x._replace(value=self._with_stand_ins(x.value))) for x in nest.guards(reduces=True))
                live = f.both(self.masks.live(nest.stage), nest.needed or TRUE)
                found.append(f.both(live.substitute(point), *tail))
            elif nests.is_output(nest.name) or nest.stage.sink or not self._is_read_only_inside(nest):
                return TRUE
        return f.either(*found)

    def _is_read_only_inside(self, nest: Nest) -> bool:
        return all(self._nests.is_inside(x, self._root.name, self.depth) for x in self._nests.readers(nest.name))

    def _with_stand_ins(self, index: Index) -> Index:
        parts = []
        for atom, coefficient in index.terms.items():
            part = Index({atom: 1})
            if not isinstance(atom, Var) and not part.lookups and atom.variables <= self._fixed - {self.var}:
                new = Var(f"tile{len(self._stand_ins)}", part.high + 1, "\0visits")
                var = next((var for var, value in self._stand_ins.items() if value == part), new)
                self._stand_ins[var], part = part, var.index
            parts.append((part, coefficient))
        return Index.sum(parts, index.constant)

    @functools.cached_property
    def _for_any_data(self) -> Expr:
        return self.tile(reads_data=False).possibly(self._live)

    @functools.cached_property
    def trips(self) -> Any:
        """The most iterations that are visited, with an axis for each loop around this one that all threads share.

        An axis along which that does not change has length 1. Past `MOST_COUNTED`, the numbers are estimates.
        """
        condition, loops = self._for_any_data, [self._root.var(loop) for loop in self._outer]
        own = sorted(condition.variables - {self.var})
        used = {var for each in own for var in self._stand_ins.get(each, each.index).variables}
        sizes = [math.prod(typical(var.extent) for var in each) for each in (own, used)]
        extent = typical(self.var.extent)
        if max(sizes) > MOST_COUNTED:
            return np.full([1] * len(loops), extent * f.sampled_share(condition, self.masks.arrays))
        values = f.grid([*own, self.var])
        values[self.var] = values[self.var][..., :: 1 + sizes[0] * extent // MOST_COUNTED]
        shape = np.broadcast_shapes(*(each.shape for each in values.values()))
        counts = np.broadcast_to(f.evaluate(condition, values, self.masks.arrays), shape).mean(-1) * extent
        around = dict(zip(loops, f.grid(x if x in used else x._replace(extent=1) for x in loops).values(), strict=True))
        at = tuple(f.evaluate(index_value(self._stand_ins.get(var, var.index)), around, {}) for var in own)
        return counts[at] + np.zeros([1] * len(loops))

    @property
    def share(self) -> float:
        """The share of all iterations that are visited, if data masks none."""
        return float(self.trips.mean()) / int(typical(self.var.extent))

    def share_with(self, condition: Expr) -> float:
        """Estimate the share of the visited iterations in which a condition on the loops holds."""
        visited, arrays = self._for_any_data.substitute(self._stand_ins), self.masks.arrays
        return min(1.0, f.sampled_share(f.both(visited, condition), arrays) / max(self.share, 1 / f.SAMPLES))

    @property
    def is_uneven(self) -> bool:
        """Whether tiles are known to differ in their numbers of iterations."""
        return bool(self.trips.min() < self.trips.max())

    def growing_loops(self) -> list[Digit]:
        """Return the loops over blocks whose later iterations have more work."""
        found = []
        for axis, loop in enumerate(self._outer):
            means = np.moveaxis(self.trips, axis, 0).reshape(self.trips.shape[axis], -1).mean(1)
            half = len(means) // 2
            if loop.owner is Owner.BLOCK and half and means[-half:].sum() > means[:half].sum():
                found.append(loop)
        return found

    def trips_of_blocks(self) -> Any:
        """Return each block's or cluster's mean number of visits to a tile, in the order in which they start."""
        shape = [loop.extent for loop in self._outer]
        if math.prod(shape) > MOST_COUNTED:
            return np.array([self.trips.mean()])
        serial = tuple(axis for axis, loop in enumerate(self._outer) if loop.owner is not Owner.BLOCK)
        trips = np.broadcast_to(self.trips, shape)
        if dealing := self._root.persistent:  # in the last round, some blocks get no tile
            tiles = next(axis.extent for axis in self._root.layout.axes if axis.name == dealing[0].axis)
            worker, turn, *_ = np.indices(shape, sparse=True)
            trips = trips * (worker + turn * dealing[1].stride < tiles)
        return trips.mean(serial).ravel()

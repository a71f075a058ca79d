"""Steps that shape one stage's loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from loopwright.ir.algebra.index import ZERO, Index, flatten, unflatten
from loopwright.ir.algebra.unknowns import is_fixed, largest, possibly
from loopwright.ir.hardware.target import WARP_LANES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Limit, Nest
from loopwright.ir.loops.steps.base import Step, chosen_read, require_no_children, require_serial
from loopwright.support.errors import ScheduleError, unknown
from loopwright.support.integers import ceil_div, round_up
from loopwright.support.names import fresh


def merged(nest: Nest, loops: Sequence[Digit], name: str) -> Nest:
    """Replace adjacent loops by one that runs along a new axis."""
    extents = [loop.extent for loop in loops]
    axis = nest.new_axis(name, math.prod(extents))
    rest = nest.without(dict(zip(loops, unflatten(axis.index, extents), strict=True)))
    position, reduces = nest.loops.index(loops[0]), nest.folds(loops[0])
    return rest.with_axis(axis, position, Digit(name, axis.name, axis.extent), reduces=reduces)


def owned(nest: Nest, loop: Digit, owner: Owner) -> Nest:
    """Return the nest with a serial loop handed to `owner`, if that owner can take it."""
    require_serial(loop)
    if owner is not Owner.BLOCK and not is_fixed(loop.extent):  # threads and registers are counted for the longest
        nest = merged(nest, [loop], loop.name) if _has_higher_digits(nest, loop) else nest
        own = nest.loop(loop.name)
        loop = own._replace(extent=largest(own.extent))
        nest = replace(nest, layout=nest.layout.replacing(own, loop))
    if owner is Owner.LANE and WARP_LANES % loop.extent:
        raise ScheduleError(
            f"loop {loop.name!r} has extent {loop.extent}, which does not divide a warp's {WARP_LANES} lanes; "
            "split it by a power of two first"
        )
    if owner is Owner.BLOCK and nest.place:
        raise ScheduleError(f"the stage runs inside the blocks of {nest.place.parent!r}")
    return replace(nest, layout=nest.layout.replacing(loop, loop._replace(owner=owner)))


def _has_higher_digits(nest: Nest, loop: Digit) -> bool:
    return any(other != loop and possibly(other.stride >= loop.stride) for other in nest.layout.along(loop.axis))


def as_owner(name: str, allowed: Sequence[Owner]) -> Owner:
    if name not in allowed:
        raise ScheduleError(unknown("owner", name, [owner.value for owner in allowed]))
    return Owner(name)


def _free_loop_name(name: str, taken: set[str]) -> str:
    if not name or name in taken:
        raise ScheduleError(f"cannot name a loop {name!r}: the name is empty or taken")
    return name


def _distinct_loops(nest: Nest, names: Sequence[str]) -> list[Digit]:
    if len(set(names)) != len(names):
        raise ScheduleError("a loop is named twice")
    return [nest.loop(name) for name in names]


@dataclass(frozen=True)
class Split(Step):
    """Put a new loop of `factor` iterations inside `loop`, which keeps its name.

    Before and after:

        for k in 0..100:  ->  for k in 0..4:
            f(k)                  for k_inner in 0..32:
                                      if 32*k + k_inner < 100:
                                          f(32*k + k_inner)

    The new loop is named `inner`, or `<loop>_inner`. The factor need not divide the extent: the tail is masked.
    """

    kind = "split"
    loop: str
    factor: int
    inner: str | None = None

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        loop = nest.loop(self.loop)
        if self.factor < 1:
            raise ScheduleError("the factor must be at least 1")
        require_serial(loop)
        require_no_children(nests, nest, [loop])
        taken = {other.name for other in nest.loops}
        name = _free_loop_name(fresh(f"{loop.name}_inner", taken) if self.inner is None else self.inner, taken)
        if loop.extent % self.factor and _has_higher_digits(nest, loop):
            # Only the end of an axis can be masked, so an inner loop that splits unevenly becomes an axis itself.
            nest = merged(nest, [loop], loop.name)
            loop = nest.loop(loop.name)
        outer = loop._replace(extent=ceil_div(loop.extent, self.factor), stride=loop.stride * self.factor)
        inner = loop._replace(name=name, extent=self.factor)
        return nests.updated(replace(nest, layout=nest.layout.replacing(loop, outer, inner)))


@dataclass(frozen=True)
class Fuse(Step):
    """Replace adjacent loops by one, which is named `name` or after all of them.

    Before and after:

        for i in 0..5:      ->  for i_j in 0..35:
            for j in 0..7:          f(i_j // 7, i_j % 7)
                f(i, j)

    Either all of the loops are reduction loops, or none is.
    """

    kind = "fuse"
    loops: Sequence[str]
    name: str | None = None

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        loops = _distinct_loops(nest, self.loops)
        if not loops:
            raise ScheduleError("name the loops to fuse")
        first = nest.loops.index(loops[0])
        if list(nest.loops[first : first + len(loops)]) != loops:
            raise ScheduleError("the loops must be adjacent, outermost first; reorder them")
        if len({nest.folds(loop) for loop in loops}) > 1:
            raise ScheduleError("the loop of a reduction or a scan cannot share a counter with an output loop")
        for loop in loops:
            require_serial(loop)
        require_no_children(nests, nest, loops)
        taken = {other.name for other in nest.loops if other not in loops}
        name = _free_loop_name(fresh("_".join(self.loops), taken) if self.name is None else self.name, taken)
        return nests.updated(merged(nest, loops, name))


@dataclass(frozen=True)
class Peel(Step):
    """Start a contiguous loop early, at the nearest element of `tensor` whose offset is a `multiple` of elements.

    Before and after:

        for j in 0..10:  ->  shift = 10*i % 4
            f(x[i, j])       for j in 0..12:
                                 if 0 <= j - shift < 10:
                                     f(x[i, j - shift])

    Rows of any width can then be split into aligned vectors. What lies before and after a row is masked. `tensor` may
    be the stage itself, to align its stores. `read` picks among several reads of the tensor.
    """

    kind = "peel"
    stage_fields = ("tensor",)
    loop: str
    tensor: str
    multiple: int
    _: KW_ONLY
    read: int = 0

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        loop, stage = nest.loop(self.loop), nest.stage
        if self.multiple < 1:
            raise ScheduleError("the multiple must be at least 1")
        require_serial(loop)
        require_no_children(nests, nest, nest.loops)
        if len(nest.layout.along(loop.axis)) != 1:
            raise ScheduleError(f"loop {loop.name!r} is part of a split one; peel first, then split")
        is_own = self.tensor == nest.name
        own = [x.indices[0] for x in stage.body[2:]] if stage.sink else [axis.index for axis in stage.axes]
        at = own if is_own else chosen_read(stage, self.tensor, self.read).at
        address = flatten(at, nests.shape(self.tensor))
        old = next(axis for axis in nest.layout.axes if axis.name == loop.axis)
        # The shift is derived from the stage's own axes, so that stages with the same rows get an identical one.
        moving = {axis for axis, value in nest.coordinates.items() if old in value.variables}
        start = Index({a: c for a, c in address.terms.items() if moving.isdisjoint(a.variables)}, address.constant)
        if (address - start).substitute(nest.coordinates) != old.index or address.lookups:
            raise ScheduleError(f"loop {loop.name!r} does not run along contiguous elements of {self.tensor!r}")
        positive = {atom: c % self.multiple for atom, c in start.terms.items() if c % self.multiple}
        # A loop of one iteration gets no shift: it moves no address, so its shift would depend on the loops inside it.
        own_shift = Index(positive, start.constant) % self.multiple if old.is_long else ZERO
        shift = own_shift.substitute(nest.coordinates)
        moves = any(var in nest.spanned if var.scope else var.name in nest.reduced for var in shift.variables)
        if moves and not nest.folds(loop):
            raise ScheduleError("the alignment changes from one term to the next, and a result cannot move with it")
        axis = nest.new_axis(loop.name, round_up(old.extent + own_shift.high, self.multiple))
        shifted, digit = nest.without({loop: axis.index - shift}), Digit(loop.name, axis.name, axis.extent)
        return nests.updated(shifted.with_axis(axis, nest.loops.index(loop), digit, reduces=nest.folds(loop)))


@dataclass(frozen=True)
class Wrap(Step):
    """Lengthen a tile's loop to a `multiple`. The added iterations repeat the first ones, and store nothing.

    Before and after:

        for j in 0..6:   ->  for j in 0..8:
            t[j] = f(j)          v = f(j % 6)
                                 if j < 6: t[j] = v

    The tail of a split reads beyond the tile, so the boxes of the stage's producers grow to cover it. After `wrap`, a
    split by a divisor of `multiple` has no tail, and they do not.
    """

    kind = "wrap"
    loop: str
    multiple: int

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        loop = nest.loop(self.loop)
        if self.multiple < 1:
            raise ScheduleError("the multiple must be at least 1")
        if nest.place is None or nest.place.region is None:
            raise ScheduleError("only a tile that compute_at or cache placed can repeat its work")
        if nest.folds(loop):
            raise ScheduleError(f"loop {loop.name!r} is a reduction, so it would count some terms twice")
        require_serial(loop)
        require_no_children(nests, nest, nest.loops)
        axis = nest.new_axis(loop.name, round_up(loop.extent, self.multiple))
        wrapped = nest.without({loop: axis.index % loop.extent})
        wrapped = replace(wrapped, limits=(*wrapped.limits, Limit(axis.index, loop.extent, reduces=False)))
        digit = Digit(loop.name, axis.name, axis.extent)
        return nests.updated(wrapped.with_axis(axis, nest.loops.index(loop), digit, reduces=False))


@dataclass(frozen=True)
class Reorder(Step):
    """Put these loops in this order, outermost first, in the positions that they hold now. Other loops stay.

    Before and after:

        for i:          ->  for k:  # loops=["k", "i"]
            for j:              for j:
                for k:              for i:
    """

    kind = "reorder"
    loops: Sequence[str]

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        wanted = iter(_distinct_loops(nest, self.loops))
        digits = tuple(next(wanted) if loop.name in self.loops else loop for loop in nest.loops)
        require_no_children(nests, nest, (old for old, new in zip(nest.loops, digits, strict=True) if old != new))
        return nests.updated(replace(nest, layout=replace(nest.layout, digits=digits)))


@dataclass(frozen=True)
class Bind(Step):
    """Run each iteration of an output loop on its own "block", block of a "cluster", "warp" or "lane".

    Before and after:

        for i in 0..64:  ->  i = blockIdx.x  # in a grid of 64
            f(i)             f(i)

    The extents of loops that are bound to the same level multiply. A scan's loop may be bound too: its blocks then pass
    their totals on to each other within one launch. For a reduction loop, use `rfactor`.
    """

    kind = "bind"
    loop: str
    to: str

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        loop, owner = nest.loop(self.loop), as_owner(self.to, (Owner.BLOCK, Owner.CLUSTER, Owner.WARP, Owner.LANE))
        if nest.reduces(loop):
            raise ScheduleError(
                f"loop {loop.name!r} is a reduction, so its iterations would race on one result; "
                f"use rfactor({self.stage!r}, {self.loop!r}, {self.to!r})"
            )
        for child in nests.children(nest.name):
            if nest.var(loop) in child.spanned:
                raise ScheduleError(f"stage {child.name!r} reduces over that loop; bind it first, then place the stage")
        return nests.updated(owned(nest, loop, owner))


@dataclass(frozen=True)
class Unroll(Step):
    """Unroll a loop fully, so that the values that it indexes can stay in registers.

    Before and after:

        for j in 0..3:  ->  f(0); f(1); f(2)
            f(j)
    """

    kind = "unroll"
    loop: str

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        return nests.updated(owned(nest, nest.loop(self.loop), Owner.REGISTER))


@dataclass(frozen=True)
class Vectorize(Step):
    """Unroll the innermost loop, and load or store up to 16 bytes at once where an access is contiguous and aligned.

    Before and after:

        for j in 0..4:      ->  v = x[0:4]
            y[j] = f(x[j])      y[0:4] = f(v[0]), f(v[1]), f(v[2]), f(v[3])
    """

    kind = "vectorize"
    loop: str

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        loop = nest.loop(self.loop)
        if loop != nest.loops[-1]:
            raise ScheduleError(f"only the innermost loop, {nest.loops[-1].name!r}, can be a vector; reorder first")
        unrolled = nest if loop.owner is Owner.REGISTER else owned(nest, loop, Owner.REGISTER)
        return nests.updated(replace(unrolled, vector=loop.name))


@dataclass(frozen=True)
class Stream(Step):
    """Mark the stage's loads of the input `tensor` as streaming, so that the caches need not keep the data.

    Before and after:

        for i:              ->  for i:
            y[i] = f(x[i])          y[i] = f(streaming_load(x[i]))

    If `tensor` is the stage's own name, its stores are marked instead.
    """

    kind = "stream"
    stage_fields = ("tensor",)
    tensor: str

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        allowed = [source for source in nest.stage.sources if source in nests.pipeline.inputs] + [nest.name]
        if self.tensor not in allowed:
            raise ScheduleError(f"of the inputs that it reads, and itself: {unknown('tensor', self.tensor, allowed)}")
        return nests.updated(replace(nest, streamed=nest.streamed | {self.tensor}))


@dataclass(frozen=True)
class StoreTiles(Step):
    """Have each warp gather tiles of the stage's results in shared memory, and the TMA write them out.

    Before and after:

        for i, j in tile:      ->  for i, j in tile:
            y[i, j] = f(i, j)          staging[i, j] = f(i, j)
                                   tma_store(y[tile], staging)
    """

    kind = "store_tiles"

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        if nest.stage.scan_axis or nest.is_spanning or (nest.place and nest.place.frame is None):
            raise ScheduleError("only a map or a reduction that writes whole tiles of an array can store them")
        return nests.updated(replace(nest, stores_tiles=True))


@dataclass(frozen=True)
class Snake(Step):
    """In a reduction's register tile, run the loops inside `loop` backwards in every other iteration of `loop`.

    Before and after:

        for i in 0..2:                  ->  for i in 0..2:
            for j in 0, 1, 2, 3:                for j in (3, 2, 1, 0) if i % 2 else (0, 1, 2, 3):
                c[i, j] += a[i] * b[j]              c[i, j] += a[i] * b[j]

    Each row then starts with the operand on which the last one ended.
    """

    kind = "snake"
    loop: str

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        if not nest.stage.reduce_axes:
            raise ScheduleError("the stage is not a reduction")
        return nests.updated(replace(nest, snake=snaking_loops(nest, self.loop)[0].name))


def snaking_loops(nest: Nest, name: str) -> tuple[Digit, ...]:
    """Return the loop `name` and those inside it, if they can snake."""
    loops = nest.loops[nest.depth_inside(name) - 1 :]
    if any(loop.owner is not Owner.REGISTER or nest.reduces(loop) or loop.extent.bit_count() > 1 for loop in loops):
        raise ScheduleError(f"to snake, {name!r} and the loops in it must be unrolled output loops of a power of two")
    return loops

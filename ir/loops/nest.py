"""A nest: one stage with its loops and its place. Steps turn nests into other nests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from loopwright.ir.algebra.expr import Load
from loopwright.ir.algebra.index import ZERO, Guard, Index, Var, below, flatten, within
from loopwright.ir.hardware.instructions import MatrixUnit
from loopwright.ir.loops.layout import Digit, Layout, reach
from loopwright.ir.pipeline.stage import Stage
from loopwright.support.errors import ScheduleError, unknown
from loopwright.support.names import fresh

OnChip: TypeAlias = Literal["shared", "register", "parked"]
"""Parked values are one thread's own, as in registers, but lie in shared memory."""


class Limit(NamedTuple):
    """`value < extent` holds for the iterations that count; the others are a tail."""

    value: Index
    extent: int
    reduces: bool


class Region(NamedTuple):
    """A box of a tensor that starts at `base`, which outer loops move."""

    base: Mapping[str, Index]
    box: tuple[Var, ...]
    memory: Layout
    """It has the box's axes. A swizzle may lengthen them, and what it adds holds nothing."""

    @staticmethod
    def dense(base: Mapping[str, Index], box: Sequence[Var]) -> Region:
        return Region(base, tuple(box), Layout.row_major(box))

    def locate(self, axes: Sequence[Var], at: Sequence[Index]) -> tuple[Index, tuple[Guard, ...]]:
        """The offset of the element `at` of a tensor with these `axes`, and the conditions that it is in the box."""
        local = {axis.name: index - self.base[axis.name] for axis, index in zip(axes, at, strict=True)}
        guards = tuple(guard for axis in self.box for guard in within(local[axis.name], axis.extent))
        return self.memory.offset(local), guards


class Engine(StrEnum):
    """What moves the values of a stage that runs ahead."""

    REGISTERS = "registers"
    ASYNC = "async"
    TMA = "tma"


class Ring(NamedTuple):
    engine: Engine
    slots: int


class Matrix(NamedTuple):
    """The innermost `loops` of a nest are one matrix instruction, along these three axes of its stage."""

    unit: MatrixUnit
    loops: tuple[Digit, ...]
    rows: Var
    columns: Var
    terms: Var

    @property
    def thread_loops(self) -> list[Digit]:
        return [loop for loop in self.loops if loop.owner.is_parallel]

    @property
    def depth(self) -> int:
        """How many terms it takes."""
        return self.loops[len(self.thread_loops)].extent


@dataclass(frozen=True)
class Placement:
    """Inside the first `depth` loops of `parent`."""

    parent: str
    depth: int
    memory: OnChip | None = None
    """None leaves the choice to the plan: registers where every thread reads only what it holds."""
    region: Region | None = None
    frame: Mapping[str, str] | None = None
    """Only for a consumer: which of its axes runs along each axis of the host."""
    starts_at: int | None = None
    """Only for a consumer that reduces over loops of the host: the depth at which it starts and finishes."""


@dataclass(frozen=True)
class Nest:
    stage: Stage
    layout: Layout
    """The loops, outermost first, as digits. Its axes are the stage's own until a step fuses or cuts them."""
    coordinates: Mapping[Var, Index]
    """Each axis of the stage, in terms of the layout's axes and the loops around this nest."""
    reduced: frozenset[str]
    """The layout's axes along which terms combine, in a reduction or a scan."""
    limits: tuple[Limit, ...] = ()
    """The tails of axes that are no longer in the layout."""
    place: Placement | None = None
    factored: frozenset[str] = frozenset()
    """The reduction loops whose iterations each have a partial state."""
    vector: str | None = None
    ring: Ring | None = None
    matrix: Matrix | None = None
    snake: str | None = None
    """The loop in whose odd iterations those inside it run backwards."""
    stores_tiles: bool = False
    persistent: tuple[Digit, ...] = ()
    """The loops over the blocks, and over the tiles that each takes in turn."""
    min_blocks: int | None = None
    prefix: str = ""
    streamed: frozenset[str] = frozenset()
    """The tensors, its own among them, that the caches need not keep."""

    @staticmethod
    def of(stage: Stage) -> Nest:
        axes = stage.axes + stage.reduce_axes
        reduced = frozenset(axis.name for axis in stage.folded_axes)
        return Nest(stage, Layout.row_major(axes), {axis: axis.index for axis in axes}, reduced)

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def loops(self) -> tuple[Digit, ...]:
        return self.layout.digits

    @cached_property
    def is_shaped(self) -> bool:
        """Whether a step has changed its loops."""
        is_marked = bool(self.min_blocks or self.prefix or self.stores_tiles)
        return is_marked or self.layout != Layout.row_major(self.stage.axes + self.stage.reduce_axes)

    @property
    def runs_ahead(self) -> bool:
        return self.ring is not None and self.ring.slots > 1

    @property
    def comes_by_tma(self) -> bool:
        return self.ring is not None and self.ring.engine is Engine.TMA

    def loop(self, name: str) -> Digit:
        for loop in self.loops:
            if loop.name == name:
                return loop
        raise ScheduleError(f"in stage {self.name!r}: " + unknown("loop", name, (loop.name for loop in self.loops)))

    def depth_inside(self, loop: str | None) -> int:
        """How many loops surround the body of `loop`. None is the top of the nest."""
        return 0 if loop is None else self.loops.index(self.loop(loop)) + 1

    def var(self, loop: Digit) -> Var:
        return loop.var(self.name)

    def folds(self, loop: Digit) -> bool:
        return loop.axis in self.reduced

    def reduces(self, loop: Digit) -> bool:
        """Whether all iterations of a loop make one result. Those of a scan each have their own."""
        return loop.axis in self.reduced and self.stage.scan_axis is None

    @property
    def is_spanning(self) -> bool:
        """Whether it reduces over loops of its host."""
        return self.place is not None and self.place.starts_at is not None

    @cached_property
    def spanned(self) -> frozenset[Var]:
        """The loops of its host across which it keeps its state."""
        folded, kept = (
            {var for axis in axes for var in self.coordinates[axis].variables if var.scope}
            for axes in (self.stage.reduce_axes, self.stage.axes)
        )
        return frozenset(folded - kept if self.is_spanning else ())

    @cached_property
    def reduction_depth(self) -> int:
        """How many loops surround the whole reduction. A matrix instruction lies wholly inside it."""
        if self.is_spanning:
            return 0
        at_once = self.matrix.loops if self.matrix else ()
        return next((depth for depth, x in enumerate(self.loops) if self.reduces(x) or x in at_once), len(self.loops))

    @cached_property
    def _axis_values(self) -> dict[Var, Index]:
        return self.layout.coordinates(self.name)

    @cached_property
    def point(self) -> dict[Var, Index]:
        """Each axis of the stage in terms of loops."""
        return {axis: value.substitute(self._axis_values) for axis, value in self.coordinates.items()}

    def at(self, load: Load) -> tuple[Index, ...]:
        """Where one of the stage's loads reads, in terms of loops."""
        return tuple(index.substitute(self.point) for index in load.at)

    def term_position(self) -> Index:
        """Where in the reduction's own order an iteration's term stands."""
        axes = self.stage.folded_axes
        return flatten([self.point[axis] for axis in axes], [axis.extent for axis in axes])

    def guards(self, *, reduces: bool) -> tuple[Guard, ...]:
        """The conditions that exclude the tails of the reduced axes, or of the others."""
        limits = [*self.limits, *(Limit(a.index, a.extent, a.name in self.reduced) for a in self.layout.axes)]
        values = [limit.value.substitute(self._axis_values) for limit in self.limits] + [*self._axis_values.values()]
        pairs = zip(values, limits, strict=True)
        return tuple(g for value, limit in pairs if limit.reduces == reduces for g in below(value, limit.extent))

    def without(self, parts: Mapping[Digit, Index]) -> Nest:
        """Take digits out of the layout and give each a value, which may use axes that the caller then adds."""
        digits = tuple(digit for digit in self.loops if digit not in parts)
        axes, values, limits = [], {}, []
        for axis in self.layout.axes:
            leaving = [(value, digit.stride) for digit, value in parts.items() if digit.axis == axis.name]
            if not leaving:
                axes.append(axis)
                continue
            staying = [digit for digit in digits if digit.axis == axis.name]
            rest = Var(axis.name, reach(staying))
            axes += [rest] if staying else []
            values[axis] = Index.sum([(rest.index, 1), *leaving])
            if values[axis].high >= axis.extent:
                limits.append(Limit(values[axis], axis.extent, axis.name in self.reduced))
            if values[axis].low < 0:
                limits.append(Limit(values[axis] * -1, 1, axis.name in self.reduced))
        return replace(
            self,
            layout=Layout(tuple(axes), digits),
            coordinates={axis: value.substitute(values) for axis, value in self.coordinates.items()},
            limits=(*(limit._replace(value=limit.value.substitute(values)) for limit in self.limits), *limits),
            reduced=self.reduced.intersection(axis.name for axis in axes),
        )

    def with_axis(self, axis: Var, position: int, digit: Digit, *, reduces: bool) -> Nest:
        """Add an axis whose only digit is the loop at `position`."""
        digits = (*self.loops[:position], digit._replace(axis=axis.name, stride=1), *self.loops[position:])
        reduced = self.reduced | {axis.name} if reduces else self.reduced
        return replace(self, layout=Layout((*self.layout.axes, axis), digits), reduced=reduced)

    def new_axis(self, name: str, extent: int) -> Var:
        return Var(fresh(name, {axis.name for axis in self.layout.axes}), extent)

    def inside(self, depth: int) -> Nest:
        """What is left of the nest within one iteration of its first `depth` loops."""
        return self.without({loop: self.var(loop).index for loop in self.loops[:depth]})


def bounding_box(
    axes: Sequence[Var], accesses: Sequence[Sequence[Index]], fixed: frozenset[Var], *, clamp: bool = True
) -> tuple[dict[str, Index], list[Var]]:
    """The base and the box that hold all `accesses` to a tensor while the variables in `fixed` stand still.

    An axis along which the accesses do not move together with `fixed` is taken whole. `clamp` leaves out a tail
    that lies beyond the tensor wherever it starts, so that whole rows stay one contiguous run.
    """
    base, box = {}, []
    for dimension, axis in enumerate(axes):
        outers, inners = set(), []
        for access in accesses:
            index = access[dimension]
            moving = {a: c for a, c in index.terms.items() if not a.variables <= fixed}
            outers.add(Index({a: c for a, c in index.terms.items() if a not in moving}))
            inners.append(Index(moving, index.constant))
        tangled = any(inner.variables & fixed for inner in inners)
        if len(outers) > 1 or tangled or any(access[dimension].lookups for access in accesses):
            base[axis.name] = ZERO
            box.append(axis)
        else:
            low = min(inner.low for inner in inners)
            base[axis.name] = start = outers.pop() + low
            length = max(inner.high for inner in inners) - low + 1
            box.append(Var(axis.name, max(1, min(length, axis.extent - start.low)) if clamp else length))
    return base, box

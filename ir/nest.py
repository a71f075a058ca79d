"""A nest: one stage with its loops and its place. Steps turn nests into other nests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from loopwright.ir.errors import ScheduleError, unknown
from loopwright.ir.expr import Load
from loopwright.ir.index import ZERO, Guard, Index, Var, below, flatten
from loopwright.ir.layout import Digit, Layout, Owner, reach
from loopwright.ir.names import fresh
from loopwright.ir.pipeline import Pipeline
from loopwright.ir.stage import Stage


class Limit(NamedTuple):
    """`value < extent` holds for the iterations that count; the others are a tail."""

    value: Index
    extent: int
    reduces: bool


class Region(NamedTuple):
    """A box of a tensor that starts at `base`, which outer loops move. `memory` has the box's axes."""

    base: Mapping[str, Index]
    memory: Layout


@dataclass(frozen=True)
class Place:
    """Inside the first `depth` loops of `host`."""

    host: str
    depth: int
    memory: Literal["shared", "register"] | None = None
    """None leaves the choice to the plan: registers where every thread reads only what it holds."""
    region: Region | None = None
    frame: Mapping[str, str] | None = None
    """Only for a consumer: which of its axes runs along each axis of the host."""


@dataclass(frozen=True)
class Nest:
    stage: Stage
    layout: Layout
    """The loops, outermost first, as digits. Its axes are the stage's own until a step fuses or cuts them."""
    coordinates: Mapping[Var, Index]
    """Each axis of the stage, in terms of the layout's axes and the loops around this nest."""
    reduced: frozenset[str]
    """The layout's axes that are reduced over."""
    limits: tuple[Limit, ...] = ()
    """The tails of axes that are no longer in the layout."""
    place: Place | None = None
    factored: frozenset[str] = frozenset()
    """The reduction loops whose iterations each have a partial state."""
    vector: str | None = None
    pipelined: bool = False
    min_blocks: int | None = None

    @staticmethod
    def of(stage: Stage) -> Nest:
        axes = stage.axes + stage.reduce_axes
        reduced = frozenset(axis.name for axis in stage.reduce_axes)
        return Nest(stage, Layout.row_major(axes), {axis: axis.index for axis in axes}, reduced)

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def loops(self) -> tuple[Digit, ...]:
        return self.layout.digits

    @property
    def is_shaped(self) -> bool:
        """Whether a step has changed its loops."""
        return self.layout != Layout.row_major(self.stage.axes + self.stage.reduce_axes) or bool(self.min_blocks)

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

    def reduces(self, loop: Digit) -> bool:
        return loop.axis in self.reduced

    @cached_property
    def reduction_depth(self) -> int:
        """How many loops surround the whole reduction."""
        return next((depth for depth, loop in enumerate(self.loops) if self.reduces(loop)), len(self.loops))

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
        axes = self.stage.reduce_axes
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


@dataclass(frozen=True)
class Nests:
    """The nests of a whole pipeline, each after those that it reads."""

    pipeline: Pipeline
    by_name: Mapping[str, Nest]

    @staticmethod
    def of(pipeline: Pipeline) -> Nests:
        return Nests(pipeline, {stage.name: Nest.of(stage) for stage in pipeline.stages})

    def __iter__(self) -> Iterator[Nest]:
        return iter(self.by_name.values())

    def __getitem__(self, name: str) -> Nest:
        if name not in self.by_name:
            raise ScheduleError(unknown("stage", name, self.by_name))
        return self.by_name[name]

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.by_name[tensor].stage.shape if tensor in self.by_name else self.pipeline.arrays[tensor].shape

    def is_output(self, name: str) -> bool:
        return any(output.stage == name for output in self.pipeline.outputs)

    def readers(self, tensor: str) -> list[Nest]:
        return [nest for nest in self if tensor in nest.stage.sources]

    def guests(self, host: str) -> list[Nest]:
        """The nests that are placed in the loops of `host`."""
        return [nest for nest in self if nest.place and nest.place.host == host]

    def consumers(self, host: str) -> list[Nest]:
        """The guests that `consume_at` placed."""
        return [guest for guest in self.guests(host) if guest.place and guest.place.frame is not None]

    def frames(self, host: Nest) -> list[tuple[Stage, Mapping[str, str]]]:
        """The host and its consumers, each with its frame."""
        own = {axis.name: axis.name for axis in host.stage.axes}
        return [(host.stage, own), *((c.stage, c.place.frame or {}) for c in self.consumers(host.name) if c.place)]

    def root(self, nest: Nest) -> Nest:
        """The nest whose kernel `nest` runs in."""
        while nest.place:
            nest = self.by_name[nest.place.host]
        return nest

    def is_inside(self, nest: Nest, host: str, depth: int) -> bool:
        """Whether the body of `nest` runs within the first `depth` loops of `host`."""
        reached = len(nest.loops)
        while nest.name != host:
            if nest.place is None:
                return False
            reached, nest = nest.place.depth, self.by_name[nest.place.host]
        return reached >= depth

    def around(self, host: str, depth: int) -> list[tuple[Var, Owner]]:
        """The first `depth` loops of `host` and all loops around them, outermost first."""
        nest = self.by_name[host]
        outer = self.around(nest.place.host, nest.place.depth) if nest.place else []
        return outer + [(nest.var(loop), loop.owner) for loop in nest.loops[:depth]]

    def updated(self, *nests: Nest) -> Nests:
        return Nests(self.pipeline, {**self.by_name, **{nest.name: nest for nest in nests}})

    def with_producer(self, producer: Nest, reader: Nest) -> Nests:
        """Add a new nest just before `reader`, which is updated too."""
        by_name = {}
        for name, nest in self.by_name.items():
            by_name.update({producer.name: producer, name: reader} if name == reader.name else {name: nest})
        return Nests(self.pipeline, by_name)

    def new_name(self, wanted: str | None, default: str) -> str:
        taken = {*self.by_name, *self.pipeline.arrays, *(stage.name for stage in self.pipeline.stages)}
        if wanted is not None and (not wanted or wanted in taken):
            raise ScheduleError(f"cannot name a stage {wanted!r}: the name is empty or taken")
        return wanted or fresh(default, taken)


def bounding_box(
    axes: Sequence[Var], accesses: Sequence[Sequence[Index]], fixed: frozenset[Var]
) -> tuple[dict[str, Index], list[Var]]:
    """The base and the box that hold all `accesses` to a tensor while the variables in `fixed` stand still.

    An axis along which the accesses do not move together with `fixed` is taken whole.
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
            base[axis.name] = outers.pop() + low
            box.append(Var(axis.name, max(inner.high for inner in inners) - low + 1))
    return base, box

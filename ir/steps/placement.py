"""Steps that say where a stage runs: in its readers, in a consumer's loop, or in a producer's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, Literal

from loopwright.ir.errors import ScheduleError, unknown
from loopwright.ir.expr import Load, rewrite
from loopwright.ir.frames import find_frame
from loopwright.ir.index import ZERO, Index, Var, flatten
from loopwright.ir.layout import Digit, Layout
from loopwright.ir.names import fresh
from loopwright.ir.nest import Nest, Nests, Place, Region, bounding_box
from loopwright.ir.stage import Stage
from loopwright.ir.steps.base import Step, require_untouched

_MEMORIES: Final[dict[str, Literal["shared", "register"]]] = {"shared": "shared", "register": "register"}


@dataclass(frozen=True)
class Inline(Step):
    kind = "inline"

    def change(self, nests: Nests, nest: Nest) -> Nests:
        if nest.stage.reducer:
            raise ScheduleError("a reduction has loops of its own; use compute_at")
        readers = nests.readers(nest.name)
        if not readers:
            raise ScheduleError("no stage reads it")
        if not nests.is_output(nest.name):
            require_untouched(nests, nest)
        elif nest.place or nests.guests(nest.name):
            raise ScheduleError("the stage shares its kernel with others; inline before placing stages")
        nests = nests.updated(*(replace(r, stage=r.stage.inlining({nest.name: nest.stage})) for r in readers))
        if nests.is_output(nest.name):
            return nests
        return Nests(nests.pipeline, {other.name: other for other in nests if other.name != nest.name})


@dataclass(frozen=True)
class ComputeAt(Step):
    kind = "compute_at"
    consumer: str
    loop: str | None
    memory: str | None = None

    def change(self, nests: Nests, nest: Nest) -> Nests:
        host = nests[self.consumer]
        depth = host.depth_inside(self.loop)
        require_untouched(nests, nest)
        if nests.is_output(nest.name):
            raise ScheduleError("an output must be computed whole, once; use consume_at on its readers, or inline")
        readers = nests.readers(nest.name)
        for reader in readers:
            if not nests.is_inside(reader, host.name, depth):
                raise ScheduleError(
                    f"stage {reader.name!r} reads it from outside that loop; place {reader.name!r} first"
                )
        reads = [(reader, load) for reader in readers for load in reader.stage.loads if load.tensor == nest.name]
        place = Place(host.name, depth, None if self.memory is None else _as_memory(self.memory))
        if place.memory != "register":
            return nests.updated(_boxed(nests, nest.stage, place, [reader.at(load) for reader, load in reads]))
        own = {load.at for reader, load in reads if reader.name == host.name}
        if len(own) != 1 or any(index.lookups for at in own for index in at):
            raise ScheduleError(f"to be held in registers, it must be read by {host.name!r} at one place, no gather")
        return nests.updated(_following(host, nest.stage, place, own.pop()))


@dataclass(frozen=True)
class Cache(Step):
    kind = "cache"
    tensor: str
    loop: str | None
    memory: str = "shared"
    name: str | None = None
    read: int = 0
    order: tuple[str, ...] | None = None
    pad: int = 0

    def change(self, nests: Nests, nest: Nest) -> Nests:
        place = Place(nest.name, nest.depth_inside(self.loop), _as_memory(self.memory))
        if self.tensor not in nest.stage.sources:
            raise ScheduleError(f"among those it reads: {unknown('tensor', self.tensor, nest.stage.sources)}")
        reads = [load for load in nest.stage.loads if load.tensor == self.tensor]
        if not 0 <= self.read < len(reads):
            raise ScheduleError(f"the stage reads {self.tensor!r} at {len(reads)} place(s), numbered from 0")
        load = reads[self.read]
        # The copy runs over the reader's axes, so that a strided, reshaped or gathered operand is a dense tile too.
        axes = axes_by_stride(nest.stage, load, nests.shape(self.tensor))
        stage = Stage(nests.new_name(self.name, f"{self.tensor}_{self.memory}"), axes, (load,))
        cached = Load(load.dtype, stage.name, 0, tuple(axis.index for axis in axes))
        if place.memory == "shared":
            copy = _boxed(nests, stage, place, [nest.at(cached)], self.order, self.pad)
        elif self.order is not None or self.pad:
            raise ScheduleError("order and pad are for shared memory")
        else:
            copy = _following(nest, stage, place, cached.at)
        body = rewrite(nest.stage.body, lambda node: cached if node is load else node)
        return nests.with_producer(copy, replace(nest, stage=replace(nest.stage, body=body)))


@dataclass(frozen=True)
class ConsumeAt(Step):
    kind = "consume_at"
    producer: str
    loop: str | None

    def change(self, nests: Nests, nest: Nest) -> Nests:
        host, stage = nests[self.producer], nest.stage
        depth = host.depth_inside(self.loop)
        require_untouched(nests, nest)
        if host.place:
            raise ScheduleError(
                f"{host.name!r} is itself placed; name {nests.root(host).name!r}, whose loops it shares"
            )
        if depth > host.reduction_depth:
            raise ScheduleError(
                f"inside reduction loop {host.loops[host.reduction_depth].name!r}, the results of {host.name!r} "
                "are not yet complete; name a loop outside it"
            )
        for other in nests.consumers(host.name):
            if other.place and other.place.depth != depth:
                raise ScheduleError(f"consumer {other.name!r} is at another loop; all must be at the same one")
        frame = find_frame(stage, nests.frames(host))

        inner = host.inside(depth)
        source = {frame[a.name]: inner.coordinates[a] for a in host.stage.axes if a.name in frame}
        coordinates = {axis: source[axis.name] for axis in stage.axes + stage.reduce_axes if axis.name in source}
        spatial = {axis.name for axis in inner.layout.axes} - inner.reduced
        consumer = _inheriting(inner, stage, coordinates, spatial, Place(host.name, depth, frame=frame))
        folded = {var for axis in stage.reduce_axes if axis in coordinates for var in coordinates[axis].variables}
        kept = {var for axis in stage.axes if axis in coordinates for var in coordinates[axis].variables}
        if folded & kept or any(var.scope for var in folded):
            raise ScheduleError(
                f"it reduces over an axis of {host.name!r} that the outer loops cut up or fuse with another; "
                "keep that axis whole inside the loop"
            )
        reduced = {var.name for var in folded}
        limits = [limit for limit in inner.limits if not limit.reduces]
        return nests.updated(
            replace(
                consumer,
                reduced=consumer.reduced | reduced,
                limits=tuple(limit._replace(reduces=bool(limit.value.variables & folded)) for limit in limits),
                factored=frozenset(d.name for d in consumer.loops if d.axis in reduced and d.owner.is_parallel),
            )
        )


@dataclass(frozen=True)
class Prefetch(Step):
    kind = "prefetch"

    def change(self, nests: Nests, nest: Nest) -> Nests:
        if nest.place is None or nest.place.frame is not None or nest.place.depth == 0:
            raise ScheduleError("only a stage that cache or compute_at put inside a loop can run an iteration ahead")
        if nest.stage.reducer:
            raise ScheduleError("a reduction cannot run ahead; prefetch the cache that feeds it")
        return nests.updated(replace(nest, pipelined=True))


def axes_by_stride(stage: Stage, load: Load, shape: Sequence[int]) -> tuple[Var, ...]:
    """The axes of `stage` that `load` uses, from the one that moves furthest in memory to the contiguous one."""
    address = flatten(load.at, shape)

    def distance(axis: Var) -> float:
        stride = address.stride(axis)
        return abs(stride) if stride else 1.5  # an irregular step is worse than 1, and most often short

    return tuple(sorted((a for a in stage.axes + stage.reduce_axes if a in load.variables), key=distance, reverse=True))


def _as_memory(name: str) -> Literal["shared", "register"]:
    if name not in _MEMORIES:
        raise ScheduleError(unknown("memory", name, _MEMORIES))
    return _MEMORIES[name]


def _boxed(
    nests: Nests,
    stage: Stage,
    place: Place,
    accesses: Sequence[Sequence[Index]],
    order: Sequence[str] | None = None,
    pad: int = 0,
) -> Nest:
    """A nest with fresh loops over the box that holds `accesses`."""
    fixed = frozenset(var for var, _ in nests.around(place.host, place.depth))
    base, box = bounding_box(stage.axes, accesses, fixed)
    by_name = {axis.name: axis for axis in box}
    if order is not None and sorted(order) != sorted(by_name):
        raise ScheduleError(f"order must name each axis of the tile once: {', '.join(by_name)}")
    if pad < 0:
        raise ScheduleError("pad cannot be negative")
    region = Region(base, Layout.row_major([by_name[name] for name in order or by_name], pad))
    whole = Nest.of(stage)
    coordinates = {**whole.coordinates, **{a: base[a.name] + by_name[a.name].index for a in stage.axes}}
    layout = Layout.row_major((*box, *stage.reduce_axes))
    return replace(whole, layout=layout, coordinates=coordinates, place=replace(place, region=region))


def _following(reader: Nest, stage: Stage, place: Place, at: Sequence[Index]) -> Nest:
    """A nest in which each thread computes just the elements that it reads at `at`."""
    inner = reader.inside(place.depth)
    coordinates = {axis: index.substitute(inner.coordinates) for axis, index in zip(stage.axes, at, strict=True)}
    used = {var.name for value in coordinates.values() for var in value.variables if not var.scope}
    return _inheriting(inner, stage, coordinates, used, place)


def _inheriting(model: Nest, stage: Stage, coordinates: Mapping[Var, Index], kept: set[str], place: Place) -> Nest:
    """A nest with the loops of `model` along its axes `kept`, then a fresh loop for each axis not in `coordinates`."""
    digits: list[Digit] = []
    for digit in model.loops:
        if digit.axis in kept:
            digits.append(digit)
        elif digit.owner.is_parallel and any(outer.owner is digit.owner for outer in digits):
            digits.append(digit._replace(axis="", stride=0))  # keeps the outer digits on the same threads
    axes = [axis for axis in model.layout.axes if axis.name in kept]
    complete, reduced = dict(coordinates), set()
    for axis in stage.axes + stage.reduce_axes:
        if axis.extent == 1:
            complete.setdefault(axis, ZERO)
        elif axis not in complete:
            own = Var(fresh(axis.name, {a.name for a in axes} | {d.name for d in digits}), axis.extent)
            axes.append(own)
            digits.append(Digit(own.name, own.name, own.extent))
            complete[axis] = own.index
            reduced |= {own.name} if axis in stage.reduce_axes else set()
    vector = model.vector if digits and digits[-1].name == model.vector else None
    return Nest(stage, Layout(tuple(axes), tuple(digits)), complete, frozenset(reduced), place=place, vector=vector)

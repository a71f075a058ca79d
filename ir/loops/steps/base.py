"""What all steps share: their form as data, and checks that several of them make."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self, get_type_hints

import msgspec
import numpy as np

from loopwright.ir.algebra.expr import Load
from loopwright.ir.algebra.unknowns import is_fixed
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline import scatters
from loopwright.ir.pipeline.stage import Stage
from loopwright.support import limits
from loopwright.support.errors import FormatError, ScheduleError, unknown
from loopwright.support.schemas import Mismatch, converted, struct_of


@dataclass(frozen=True)
class Step(ABC):
    """One change to a pipeline's loop nests.

    Its fields are strings, integers, booleans and lists of names, so that a schedule can be stored and replayed. A list
    is held as a tuple. A field that is added later needs a default, at which it is left out of the JSON.
    """

    kind: ClassVar[str]
    stage_fields: ClassVar[tuple[str, ...]] = ()
    """The fields, other than `stage`, that name stages or arrays. One called `name` names a new stage."""
    stage: str

    def __post_init__(self) -> None:
        values = vars(self)
        schema, name_lists = _signature(type(self))
        for name, value in values.items():
            if isinstance(value, np.integer):
                values[name] = int(value)
        for name, default in name_lists.items():
            if values[name] is not default:
                values[name] = _as_names(values[name])
        try:
            converted(values, schema)
        except Mismatch as error:
            raise ScheduleError(f"{self.kind}: {error.key} {error.problem}") from None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Return the step that has these stored arguments, or raise a `FormatError` that names the wrong one."""
        known = [field.name for field in fields(cls)]
        for key in arguments:
            if key not in known:
                raise FormatError(f"{cls.kind}: {unknown('key', key, known)}")
        try:
            converted(arguments, _signature(cls).schema)
        except Mismatch as error:
            raise FormatError(f"{cls.kind} takes {', '.join(known)}, and {error}") from None
        return cls(**arguments)

    def apply(self, nests: LoopForest) -> LoopForest:
        """Return the nests after the step. If it is not legal, the error quotes the step and gives the reason."""
        try:
            nest = nests[self.stage]
            if nest.stage.size == 0:
                raise ScheduleError("the stage has no elements")
            changed = self.change(nests, nest)
            if self.stage in changed.by_name:
                _check_size(changed.by_name[self.stage])
                _check_children(nest, changed)
            return changed
        except ScheduleError as error:
            raise ScheduleError(f"cannot {self}: {error}") from None

    @abstractmethod
    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        """Return the nests after the step, or raise `ScheduleError` with the reason that it is not legal."""

    def as_dict(self) -> dict[str, Any]:
        """Return the step as it is stored: its kind under "step", and the fields that differ from their defaults."""
        return {"step": self.kind, **{f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}}

    def __str__(self) -> str:
        required = [repr(getattr(self, f.name)) for f in fields(self) if f.default is MISSING]
        given = self.as_dict()
        options = [f"{f.name}={given[f.name]!r}" for f in fields(self) if f.default is not MISSING and f.name in given]
        return f"{self.kind}({', '.join(required + options)})"


class _Signature(NamedTuple):
    schema: type[msgspec.Struct]
    name_lists: dict[str, Any]
    """The default of each field that is a list of names."""


@functools.cache
def _signature(step: type[Step]) -> _Signature:
    """Read the types of a step's fields. This is cached because the search builds steps by the thousand."""
    types = get_type_hints(step)
    name_lists = {f.name: f.default for f in fields(step) if types[f.name] in (Sequence[str], Sequence[str] | None)}
    return _Signature(struct_of(step, types), name_lists)


def _as_names(names: Any) -> tuple[Any, ...]:
    """Return any iterable of names, or a single name, as a tuple."""
    if not isinstance(names, Iterable):
        raise ScheduleError(f"expected a list of names, not {names!r}")
    return (names,) if isinstance(names, str) else tuple(names)


def _check_children(before: Nest, nests: LoopForest) -> None:
    """Refuse to fix the length of a loop whose length was given at run time, if a stage already runs inside it."""
    if not nests.pipeline.is_ranged:
        return
    after = nests[before.name]
    lost = {before.var(loop) for loop in before.loops if not is_fixed(loop.extent)} - set(map(after.var, after.loops))
    for child in nests.children(before.name) if lost else ():
        if any(not lost.isdisjoint(index.variables) for index in child.coordinates.values()):
            raise ScheduleError(f"stage {child.name!r} runs inside a loop of varying length; shape that loop first")


def _check_size(nest: Nest) -> None:
    subject = f"stage {nest.name!r}"
    limits.LOOPS.check(subject, len(nest.loops), ScheduleError)
    limits.POINTS.check(subject, math.prod([loop.extent for loop in nest.loops]), ScheduleError)
    limits.INDEX_OPERATIONS.check(subject, sum([at.operations for at in nest.coordinates.values()]), ScheduleError)


def chosen_read(stage: Stage, tensor: str, number: int) -> Load:
    """Return the load with this `number` among a stage's loads of `tensor`."""
    if tensor not in stage.sources:
        raise ScheduleError(f"among those it reads: {unknown('tensor', tensor, stage.sources)}")
    reads = [load for load in stage.loads if load.tensor == tensor]
    if not 0 <= number < len(reads):
        raise ScheduleError(f"the stage reads {tensor!r} at {len(reads)} place(s), numbered from 0")
    return reads[number]


def read_number(stage: Stage, load: Load) -> int:
    """Return the position of `load` among the stage's loads of its tensor. It is the inverse of `chosen_read`."""
    return [other for other in stage.loads if other.tensor == load.tensor].index(load)


def require_order(order: Sequence[str] | None, axes: Collection[str]) -> list[str]:
    """Return the axes in the given `order`, which must name each once, or as they are if there is none."""
    if order is not None and sorted(order) != sorted(axes):
        raise ScheduleError(f"order must name each axis of the tile once: {', '.join(axes)}")
    return list(axes if order is None else order)


def require_serial(loop: Digit) -> None:
    if loop.owner is not Owner.SERIAL:
        state = "unrolled" if loop.owner is Owner.REGISTER else f"bound to {loop.owner}s"
        raise ScheduleError(f"loop {loop.name!r} is already {state}")


def require_no_children(nests: LoopForest, nest: Nest, loops: Iterable[Digit]) -> None:
    """Refuse if a stage is placed inside any of these loops.

    A placed stage's region was worked out from the loops around it, so those loops must stay as they are.
    """
    for loop in loops:
        for child in nests.children(nest.name):
            if child.place and child.place.depth > nest.loops.index(loop):
                raise ScheduleError(
                    f"stage {child.name!r} is placed inside loop {loop.name!r}; "
                    "shape the loops first, then place stages in them"
                )


def require_root(nests: LoopForest, nest: Nest) -> None:
    if nest.place:
        raise ScheduleError(f"the stage runs in the kernel of {nests.root(nest).name!r}; name that stage")


def require_readers(nests: LoopForest, nest: Nest) -> list[Nest]:
    """Return the nests that read a stage, or refuse if there are none."""
    if readers := nests.readers(nest.name):
        return readers
    raise ScheduleError("no stage reads it")


def require_untouched(nests: LoopForest, nest: Nest) -> None:
    """Refuse unless the nest is unscheduled: it is not placed, has no children, and its loops are unchanged."""
    if nest.place:
        raise ScheduleError(f"the stage is already placed in {nest.place.parent!r}")
    if children := nests.children(nest.name):
        raise ScheduleError(f"stage {children[0].name!r} is placed in its loops")
    if nest.is_shaped:
        raise ScheduleError("its loops were already changed; place a stage first, then shape its loops")


def require_scatter(nests: LoopForest, nest: Nest) -> scatters.Scatter:
    """Return the parts of an unscheduled scatter, or refuse."""
    require_untouched(nests, nest)
    if scatter := scatters.as_scatter(nest.stage):
        return scatter
    raise ScheduleError("the stage is not a scatter, as `np.add.at` and `np.bincount` make")


def require_no_sink(nest: Nest) -> None:
    """Refuse a stage whose values do not lie at its own points."""
    if nest.stage.sink:
        raise ScheduleError(f"stage {nest.name!r} computes where each of its values goes")

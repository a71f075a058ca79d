"""What all steps share: their form as data, and checks that several of them make."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Final

import numpy as np

from loopwright.ir.algebra.expr import Load
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.stage import Stage
from loopwright.support import limits
from loopwright.support.errors import ScheduleError, unknown

_FIELD_TYPES: Final[dict[str, tuple[type, str]]] = {
    "str": (str, "a name"),
    "int": (int, "a whole number"),
    "bool": (bool, "True or False"),
    "tuple[str, ...]": (tuple, "a list of names"),
}


@dataclass(frozen=True)
class Step(ABC):
    """One change to the nests. Its fields are plain values, so a schedule can be stored and replayed."""

    kind: ClassVar[str]
    stage: str

    def __post_init__(self) -> None:
        for field in fields(self):
            value, annotation = getattr(self, field.name), str(field.type)
            if isinstance(value, list | np.integer):
                value = tuple(value) if isinstance(value, list) else int(value)
                object.__setattr__(self, field.name, value)
            expected, described = _FIELD_TYPES[annotation.removesuffix(" | None")]
            fits = isinstance(value, expected) and isinstance(value, bool) == (expected is bool)
            if isinstance(value, tuple):
                fits = fits and all(isinstance(item, str) for item in value)
            if not fits and not (value is None and annotation.endswith("None")):
                raise ScheduleError(f"{self.kind}: {field.name} must be {described}, not {value!r}")

    def apply(self, nests: LoopForest) -> LoopForest:
        try:
            nest = nests[self.stage]
            if nest.stage.size == 0:
                raise ScheduleError("the stage has no elements")
            changed = self.change(nests, nest)
            if self.stage in changed.by_name:
                _check_size(changed.by_name[self.stage])
            return changed
        except ScheduleError as error:
            raise ScheduleError(f"cannot {self}: {error}") from None

    @abstractmethod
    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        """Return the nests after the step, or raise `ScheduleError` with the reason that it is not legal."""

    def as_dict(self) -> dict[str, Any]:
        return {"step": self.kind, **{f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}}

    def __str__(self) -> str:
        required = [repr(getattr(self, f.name)) for f in fields(self) if f.default is MISSING]
        given = self.as_dict()
        options = [f"{f.name}={given[f.name]!r}" for f in fields(self) if f.default is not MISSING and f.name in given]
        return f"{self.kind}({', '.join(required + options)})"


def _check_size(nest: Nest) -> None:
    subject = f"stage {nest.name!r}"
    limits.LOOPS.check(subject, len(nest.loops), ScheduleError)
    limits.POINTS.check(subject, math.prod([loop.extent for loop in nest.loops]), ScheduleError)
    limits.INDEX_OPERATIONS.check(subject, sum([at.operations for at in nest.coordinates.values()]), ScheduleError)


def chosen_read(stage: Stage, tensor: str, number: int) -> Load:
    if tensor not in stage.sources:
        raise ScheduleError(f"among those it reads: {unknown('tensor', tensor, stage.sources)}")
    reads = [load for load in stage.loads if load.tensor == tensor]
    if not 0 <= number < len(reads):
        raise ScheduleError(f"the stage reads {tensor!r} at {len(reads)} place(s), numbered from 0")
    return reads[number]


def require_order(order: Sequence[str] | None, axes: Collection[str]) -> list[str]:
    if order is not None and sorted(order) != sorted(axes):
        raise ScheduleError(f"order must name each axis of the tile once: {', '.join(axes)}")
    return list(axes if order is None else order)


def require_serial(loop: Digit) -> None:
    if loop.owner is not Owner.SERIAL:
        state = "unrolled" if loop.owner is Owner.REGISTER else f"bound to {loop.owner}s"
        raise ScheduleError(f"loop {loop.name!r} is already {state}")


def require_no_children(nests: LoopForest, nest: Nest, loops: Iterable[Digit]) -> None:
    """A placed stage's region was worked out from the loops around it, so those loops must stay as they are."""
    for loop in loops:
        for child in nests.children(nest.name):
            if child.place and child.place.depth > nest.loops.index(loop):
                raise ScheduleError(
                    f"stage {child.name!r} is placed inside loop {loop.name!r}; "
                    "shape the loops first, then place stages in them"
                )


def require_untouched(nests: LoopForest, nest: Nest) -> None:
    if nest.place:
        raise ScheduleError(f"the stage is already placed in {nest.place.parent!r}")
    if children := nests.children(nest.name):
        raise ScheduleError(f"stage {children[0].name!r} is placed in its loops")
    if nest.is_shaped:
        raise ScheduleError("its loops were already changed; place a stage first, then shape its loops")

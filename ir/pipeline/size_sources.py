"""Where each of a pipeline's sizes can be read: the extent of an input from which it follows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from loopwright.ir.algebra.polynomials import Spelling
from loopwright.ir.algebra.sizes import Size, Symbolic, at
from loopwright.ir.algebra.unknowns import is_fixed, surely
from loopwright.ir.pipeline.stage_graph import StageGraph
from loopwright.support.errors import ArgumentError, unknown

_ORDINARY_FLOAT: Final = 0.37


class Source(NamedTuple):
    """An extent that is `start + step * (size // size.multiple)`. Both may depend on the sizes of earlier sources."""

    size: Size
    input: int
    dimension: int
    start: int
    step: int

    def solved(self, extent: str, spelling: Spelling) -> str:
        """Return the size as a formula of the extent. If that fits no size, the result is some other number."""
        start, step = (f"({x.text(spelling)})" if isinstance(x, Symbolic) else str(x) for x in (self.start, self.step))
        above = f"({extent} - {start})" if self.start else extent
        if self.step == self.size.multiple:
            return above
        return f"{above} {spelling.division} {step}" + (f" * {self.size.multiple}" if self.size.multiple > 1 else "")


def size_sources(pipeline: StageGraph) -> list[Source]:
    """Return a source for each size, or raise if one has none."""
    extents = [
        (number, dimension, extent)
        for number, spec in enumerate(pipeline.inputs.values())
        for dimension, extent in enumerate(spec.shape)
        if isinstance(extent, Symbolic)
    ]
    extents.sort(key=lambda each: each[2] not in pipeline.sizes.values())
    found: dict[str, Source] = {}
    for number, dimension, extent in extents * len(pipeline.sizes):
        if len(new := [leaf for leaf in extent.leaves if leaf.name not in found]) == 1:
            size = new[0]
            start = extent.at({size.name: 0})
            step = extent.at({size.name: size.multiple}) - start
            if surely(step > 0) and extent == start + step * (size // size.multiple):
                found[size.name] = Source(size, number, dimension, start, step)
    for name in pipeline.sizes.keys() - found.keys():
        raise ArgumentError(f"no input of {pipeline.name} has an axis from whose length the size {name!r} follows")
    return list(found.values())


def sizes_in(pipeline: StageGraph, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the sizes that arrays of these shapes have, or raise if one is outside its range."""
    for (name, spec), shape in zip(pipeline.inputs.items(), shapes, strict=False):
        if len(shape) != len(spec.shape):
            raise ArgumentError(f"argument {name!r} must have shape {spec.shape}, but has {tuple(shape)}")
    values: dict[str, int] = {}
    for size, number, dimension, start, step in size_sources(pipeline):
        steps, rest = divmod(shapes[number][dimension] - at(start, values), at(step, values))
        if rest or not size.has(steps * size.multiple):
            name, spec = list(pipeline.inputs.items())[number]
            raise ArgumentError(
                f"argument {name!r} must have shape {spec.shape}, where {size.name} is {size.words}, "
                f"but has {tuple(shapes[number])}"
            )
        values[size.name] = steps * size.multiple
    return values


def check_sizes(pipeline: StageGraph, values: Mapping[str, Any]) -> None:
    """Raise unless each value, which may be a narrower size, lies in the range of its name."""
    for name, value in values.items():
        if name in pipeline.floats:
            least, most = pipeline.floats[name].bounds
            if is_fixed(value) and not least <= value <= most:
                raise ArgumentError(f"the float {name!r} is from {least} to {most}, and cannot be {value!r}")
        elif name not in pipeline.sizes:
            raise ArgumentError(unknown("size", name, pipeline.sizes))
        else:
            size = pipeline.sizes[name]
            if not (
                size.holds(value)
                if isinstance(value, Size)
                else isinstance(value, int | np.integer) and size.has(int(value))
            ):
                given = value.words if isinstance(value, Size) else repr(value)
                raise ArgumentError(f"the size {name!r} is {size.words}, and cannot be {given}")


def example_of(pipeline: StageGraph) -> dict[str, Any]:
    """Return values that no rule takes for special: the highest odd one of each size, and for each float one near 1."""
    floats = {name: x.bounds for name, x in pipeline.floats.items()}
    values = {
        name: min(max(math.copysign(_ORDINARY_FLOAT, most), least), most) for name, (least, most) in floats.items()
    }
    return {name: x.most - x.multiple * (1 - x.most // x.multiple % 2) for name, x in pipeline.sizes.items()} | values

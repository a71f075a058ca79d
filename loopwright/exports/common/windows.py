"""Cropping a pipeline to what a few elements of an output need, so that their reference is cheap at any size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, TypeAlias

from loopwright.ir.algebra.expr import Expr, Load, rewrite, substitute
from loopwright.ir.algebra.index import Var
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.products import tensor_factors
from loopwright.ir.pipeline.reference import stored_stages
from loopwright.ir.pipeline.rewrites import second_passes
from loopwright.ir.pipeline.stage import Output, Spec, Stage

Box: TypeAlias = tuple[range, ...]

EDGE: Final = 2
"""The extent of a window along each axis. An axis of extent 1 would vanish, and a product would stop looking like
one."""
_TERMS_OF_BLAS: Final = 256
"""BLAS computes about this many terms of a matrix product in the time that NumPy takes for one other term."""


@dataclass(frozen=True)
class Window:
    """A pipeline that is cropped to a box of one output."""

    pipeline: Pipeline
    """The cropped pipeline, with that one output and only the stages that it needs."""
    boxes: Mapping[str, Box]
    """Where each of its arrays and stages lies in the original."""

    @property
    def elements(self) -> int:
        return sum(math.prod(map(len, box)) for box in self.boxes.values())

    @property
    def work(self) -> int:
        """An estimate of the cost of the window's reference, in elements and terms."""
        return self.elements + sum(
            stage.points // (_TERMS_OF_BLAS if tensor_factors(stage, frozenset(["tf32"])) else 1)
            for stage in self.pipeline.stages
            if stage.reduce_axes
        )


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def window(pipeline: Pipeline, output: Output, box: Box) -> Window:
    """Crop a pipeline to a window that covers at least `box` of the output's stage."""
    stages = stored_stages(pipeline)
    shapes = {name: spec.shape for name, spec in pipeline.arrays.items()} | {s.name: s.shape for s in stages}
    boxes = {output.stage: box}
    for stage in reversed(stages):
        if stage.name in boxes:
            _add_needs(stage, boxes, shapes)
    needed = [stage for stage in stages if stage.name in boxes]
    boxes |= {name: whole(shapes[name]) for name in pipeline.tables}
    cropped = [_cropped(stage, boxes) for stage in needed]
    if not _are_checked_alike(needed, cropped, pipeline.allow):
        boxes, cropped = {name: whole(shapes[name]) for name in boxes}, needed
    extents = {name: tuple(map(len, box)) for name, box in boxes.items()}
    inputs = {name: Spec(extents[name], spec.dtype) for name, spec in pipeline.inputs.items() if name in boxes}
    outputs = (replace(output, shape=extents[output.stage]),)
    return Window(replace(pipeline, inputs=inputs, stages=tuple(cropped), outputs=outputs), boxes)


def _add_needs(stage: Stage, boxes: dict[str, Box], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Grow the boxes of the stage's sources until they hold all that its own box reads."""
    boxes[stage.name] = tuple(
        range(axis.extent) if axis == stage.scan_axis else part
        for axis, part in zip(stage.axes, boxes[stage.name], strict=True)
    )
    for load in _within(stage, boxes[stage.name]).loads:
        read = [_widened(*at.span, extent) for at, extent in zip(load.at, shapes[load.tensor], strict=True)]
        boxes[load.tensor] = tuple(
            range(min(a.start, b.start), max(a.stop, b.stop))
            for a, b in zip(read, boxes.get(load.tensor, read), strict=True)
        )


def _widened(low: int, high: int, extent: int) -> range:
    """Return a range within the axis that covers `low` to `high`, and has at least `EDGE` elements if possible."""
    start = max(0, min(low, extent - EDGE))
    return range(start, min(extent, max(high + 1, start + EDGE)))


def _within(stage: Stage, box: Box) -> Stage:
    """Restrict a stage to a box. It still reads its sources at their original positions."""
    axes = {axis: Var(axis.name, len(part), axis.scope) for axis, part in zip(stage.axes, box, strict=True)}
    values = {axis: axes[axis].index + part.start for axis, part in zip(stage.axes, box, strict=True)}
    return replace(stage, axes=tuple(axes.values()), body=substitute(stage.body, values))


def _cropped(stage: Stage, boxes: Mapping[str, Box]) -> Stage:
    """Restrict a stage to its box, and make it read from the boxes of its sources."""

    def moved(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return node.with_indices(tuple(at - part.start for at, part in zip(node.at, boxes[node.tensor], strict=True)))

    part = _within(stage, boxes[stage.name])
    return replace(part, body=rewrite(part.body, moved))


def _are_checked_alike(stages: Sequence[Stage], cropped: Sequence[Stage], allow: frozenset[str]) -> bool:
    """Whether cropping keeps every product and second pass recognisable. The tolerance gives those more room."""
    return second_passes(stages) <= second_passes(cropped) and all(
        bool(tensor_factors(before, allow)) <= bool(tensor_factors(after, allow))
        for before, after in zip(stages, cropped, strict=True)
    )

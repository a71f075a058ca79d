"""The transpose of a linear function, derived by `vjp`. Backward operators and transposed convolutions are such."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from loopwright.ir.algebra.expr import Expr, Load, rewrite
from loopwright.ir.gradients import vjp
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.recording import current
from loopwright.ir.tracing.trace import traced


def pulled_back(function: Callable[..., Any], arrays: Sequence[Traced], position: int, gradient: Any) -> Any:
    """Return the gradient of one of a function's arrays, given that of its result."""
    forward = traced(function, [Spec(x.shape, x.element_type) for x in arrays], ())
    (found,) = _inlined(vjp(forward, wrt=position), [*arrays, gradient])
    return found


def _inlined(pipeline: Pipeline, arguments: Sequence[Traced]) -> list[Traced]:
    """Record a pipeline's stages in the function that is being traced, and return its results."""
    arrays = {name: [x] for name, x in zip(pipeline.inputs, arguments, strict=True)}
    arrays |= {name: [as_traced(table.array())] for name, table in pipeline.tables.items()}

    def resolved(node: Expr) -> Expr:
        return arrays[node.tensor][node.field].at(node.at) if isinstance(node, Load) else node

    for stage in pipeline.stages:
        fields = current().add(replace(stage, body=rewrite(stage.body, resolved)))
        arrays[stage.name] = [Traced(stage.shape, field) for field in fields]
    return [arrays[output.stage][output.field].reshape(output.shape) for output in pipeline.outputs]

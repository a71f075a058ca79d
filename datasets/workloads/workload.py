"""A case of the catalogue: a NumPy function with the shapes and types of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.ir.gradients import vjp
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec
from loopwright.ir.tracing import trace


@dataclass(frozen=True)
class Workload:
    group: str
    function: Callable[..., Any]
    inputs: tuple[Spec, ...]
    allow: tuple[str, ...] = ()
    with_gradients: bool = False
    """Whether the pipeline also takes a gradient for each result, and returns those of the inputs."""
    with_results: bool = True
    """Whether it then returns the results too, before the gradients."""

    def traced(self, inputs: Sequence[Spec] = ()) -> Pipeline:
        """Return the pipeline, for the function's own inputs or for others."""
        forward = trace(self.function, *(inputs or self.inputs), allow=self.allow)
        return vjp(forward, results=self.with_results) if self.with_gradients else forward

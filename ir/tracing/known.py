"""The values of an array that no input decides, found while tracing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra.expr import Expr
from loopwright.ir.pipeline.reference import Evaluator
from loopwright.ir.pipeline.scatters import useful_points
from loopwright.ir.pipeline.stage import Stage, axes_of
from loopwright.ir.tracing.recording import current
from loopwright.ir.tracing.rounding import with_numpys_rounding

MOST_POINTS_EVALUATED: Final = 1 << 22
"""Values that take more work than this to find count as unknown, even if no input decides them."""


def known_values(shape: Sequence[int], element: Expr) -> np.ndarray[Any, Any] | None:
    """Return the values of an array, with floats in float64, or None if only a kernel can find them."""
    recording, own = current(), Stage("", axes_of(shape), (element,))
    stages, tables, pending = dict[str, Stage](), {}, list(own.sources)
    while pending:
        name = pending.pop()
        if name in recording.inputs or name in recording.sorts:
            return None
        if name in recording.tables:
            tables[name] = recording.tables[name]
        elif name not in stages:
            stages[name] = recording.stages[name]
            pending += stages[name].sources
    if any(x.run_time_numbers for x in (own, *stages.values())):
        return None
    if own.size + sum(map(useful_points, stages.values())) > MOST_POINTS_EVALUATED:
        return None
    ordered = [stage for name, stage in recording.stages.items() if name in stages] if stages else []
    values: np.ndarray[Any, Any] = Evaluator(np).last_stage(with_numpys_rounding([*ordered, own], (), ()), tables)
    return values

"""The tolerance for inputs that contain NaNs or infinities, where some results of a right kernel are unspecified."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.ir.algebra.expr import Op, walk
from loopwright.ir.algebra.reducers import Monoid
from loopwright.ir.pipeline.reference import Value
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.pipeline.stage_graph import StageGraph
from loopwright.measure.check.tolerance import TolerantEvaluator


class NonFiniteEvaluator(TolerantEvaluator):
    """Gives an infinite radius, which accepts any value, to these results:

    - a NaN or an infinity that is cast to an integer;
    - the sign of a NaN;
    - a sum with an infinite term that may be a product. It is infinite or NaN, depending on whether a schedule moves
      a scale out of the sum or rounds a small factor to zero.
    """

    def prepare(self, pipeline: StageGraph) -> None:
        super().prepare(pipeline)
        self._after_products: set[str] = set()
        for stage in pipeline.stages:
            multiplies = any(isinstance(x, Op) and x.name in ("multiply", "divide") for x in walk(stage.body))
            if multiplies or not self._after_products.isdisjoint(stage.sources):
                self._after_products.add(stage.name)

    def operate(self, node: Op, operands: Sequence[Value]) -> Value:
        value, last = super().operate(node, operands), operands[-1].data
        if node.name in ("cast", "convert") and node.dtype.kind == "int" and last.dtype.kind == "f":
            return self._unbounded(value, ~self.xp.isfinite(last))
        if node.name in ("signbit", "copysign"):
            return self._unbounded(value, self.xp.isnan(last))
        return value

    def fold_rows(self, stage: Stage, reducer: Monoid, terms: Sequence[Value]) -> list[Value]:
        state = super().fold_rows(stage, reducer, terms)
        if reducer.kind == "sum" and stage.name in self._after_products and terms[0].data.dtype.kind == "f":
            return [self._unbounded(state[0], self.xp.isinf(terms[0].data).any(axis=-1))]
        return state

    def contract(self, stage: Stage, left: Value, right: Value, rank: int) -> Value:
        has_infinity = self._in_any_term(self.xp.isinf(left.data), self.xp.isinf(right.data), rank)
        return self._unbounded(super().contract(stage, left, right, rank), has_infinity)

    def _unbounded(self, value: Value, where: Any) -> Value:
        if not where.any():
            return value
        return self._valued(value.data, self.xp.where(where, np.inf, 0.0 if value.radius is None else value.radius))

"""An input that is changed in place, as a function: its new values, and their gradient."""

from __future__ import annotations

from loopwright.ir.algebra.dtypes import FLOAT32
from loopwright.ir.algebra.expr import Expr, Load, all_of, constant, convert, select
from loopwright.ir.algebra.index import Index
from loopwright.ir.algebra.reducers import simple
from loopwright.ir.gradients.builder import Builder
from loopwright.ir.gradients.conditions import are_equal, as_number, moved, negated, test
from loopwright.ir.gradients.inversion import inverted
from loopwright.ir.gradients.reductions import Seeds
from loopwright.ir.gradients.terms import Term
from loopwright.ir.pipeline.scatters import scatter_stage
from loopwright.ir.pipeline.stage import Stage


class Update:
    """A stage whose sink is an input."""

    def __init__(self, builder: Builder, stage: Stage) -> None:
        assert stage.sink is not None and stage.sink.into is not None
        self._builder, self._stage = builder, stage
        self._value, self._condition, *coordinates = stage.body
        self._at: list[Index] = [coordinate.indices[0] for coordinate in coordinates]
        self._axes = builder.axes(stage.sink.into)
        self._inverse = inverted(self._at, stage.axes, self._axes)
        self.old = Load(builder.arrays[stage.sink.into].dtype, stage.sink.into, 0, tuple(a.index for a in self._axes))
        """The input's element, over its own axes."""

    def new_values(self) -> Expr:
        """Return the input's element afterwards. The points that write it agree, so their maximum is its value."""
        return select(self._is_written(), convert(self._over_writers("max", self._value), self.old.dtype), self.old)

    def seeds(self, adjoint: Term) -> tuple[Seeds, Seeds]:
        """Given the adjoint of the new values, return those of the values that are written and of those that stay."""
        places = dict(zip(self._axes, self._at, strict=True))
        written = adjoint.at(places).masked(self._condition, is_guard=True)
        if self._inverse.free:  # points that write one element share its gradient
            written = written.over(moved(self._writers(), places))
        kept = adjoint.masked(negated(self._is_written()))
        return Seeds(self._stage.axes, [(self._value, written)]), Seeds(self._axes, [(self.old, kept)])

    def _writers(self) -> Expr:
        return self._over_writers("sum", constant(1, FLOAT32))

    def _is_written(self) -> Expr:
        inverse = self._inverse
        if inverse.free:
            return all_of([inverse.is_read, test("greater", self._writers(), constant(0, FLOAT32))])
        return all_of([inverse.is_read, moved(self._writes(), inverse.view)])

    def _writes(self) -> Expr:
        """Return whether a point of the inverse writes. With no scatter to see to it, that includes its destination."""
        inverse = self._inverse
        tests = [inverse.is_valid, moved(self._condition, inverse.solution)]
        if inverse.scattered and not self._is_a_scatter:
            tests.append(are_equal(inverse.scattered[0].index, inverse.scattered[1]))
        return all_of(tests)

    @property
    def _is_a_scatter(self) -> bool:
        return bool(self._inverse.free and self._inverse.scattered and self._inverse.scattered[0].is_long)

    def _over_writers(self, kind: str, value: Expr) -> Expr:
        """Return the reduction of `value` over the points that write each element. It is arbitrary if none does."""
        inverse, value = self._inverse, moved(value, self._inverse.solution)
        if inverse.free:
            label = f"{kind}_{self.old.tensor}"
            term = select(self._writes(), convert(value, value.dtype.held), simple(kind, value.dtype).identity[0])
            if inverse.scattered and self._is_a_scatter:
                axis, destination = inverse.scattered
                stage = scatter_stage(label, kind, inverse.axes, axis, inverse.free, as_number(destination), term)
                (value,) = self._builder.add(stage)
            else:
                value = self._builder.reduced(label, kind, term, inverse.axes, inverse.free, term.dtype)
        return moved(value, inverse.view)

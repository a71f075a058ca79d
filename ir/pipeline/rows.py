"""Seeing what a sum's term depends on along its row, through the stages that it reads."""

from __future__ import annotations

from collections.abc import Mapping

from loopwright.ir.algebra.expr import Expr, Load, loads, substitute
from loopwright.ir.algebra.index import Var
from loopwright.ir.pipeline.stage import Stage


def sole_axis(stage: Stage) -> Var | None:
    """Return the axis that a stage reduces, if exactly one is longer than 1."""
    long_axes = [axis for axis in stage.reduce_axes if axis.is_long]
    return long_axes[0] if len(long_axes) == 1 else None


class Row:
    """The terms of one result of a sum over `axis`. Every expression here is in the axes of that sum.

    The row's *scores* are the largest arrays that `weight` reads along the axis. A *statistic* is a reduction of
    those scores along the same axis, such as their maximum. It is known only when the whole row has been seen.
    """

    def __init__(self, stages: Mapping[str, Stage], axis: Var, weight: Expr) -> None:
        self.stages, self.axis = stages, axis
        along = [load for load in self._reached(weight, through_reductions=False) if self.moves(load)]
        rank = max((len(load.variables) for load in along), default=0)
        self._scores = {load for load in along if len(load.variables) == rank}

    def moves(self, value: Expr) -> bool:
        """Return whether a value changes from one term to the next."""
        return self.axis in value.variables

    def reads_scores(self, stage: Stage) -> bool:
        return not {load.tensor for load in self._scores}.isdisjoint(stage.sources)

    def terms(self, load: Load) -> tuple[Expr, ...]:
        """Return the terms that were folded into `load`, if it reads one result of a reduction as long as the row."""
        stage = self.stages.get(load.tensor)
        axis = sole_axis(stage) if stage else None
        if stage is None or axis is None or axis.extent != self.axis.extent or self.moves(load):
            return ()
        return substitute(stage.body, {**dict(zip(stage.axes, load.at, strict=True)), axis: self.axis.index})

    def statistics(self, value: Expr) -> list[Load]:
        """Return the statistics that a value depends on, the nearest first."""
        return [
            load
            for load in self._reached(value, through_reductions=True)
            if any(self._scores.intersection(self._reached(x, through_reductions=False)) for x in self.terms(load))
        ]

    def over_inputs(self, value: Expr) -> Expr | None:
        """Return a value with the maps that it reads written out, if it then reads only inputs, and gathers none."""
        stage = Stage("", (), (value,))
        while producers := {name: self.stages[name] for name in stage.sources if name in self.stages}:
            if any(made.reducer or made.sink or not made.inlines_in_proportion([stage]) for made in producers.values()):
                return None
            stage = stage.inlining(producers)
        return None if any(load.children for load in stage.loads) else stage.body[0]

    def _reached(self, value: Expr, *, through_reductions: bool) -> list[Load]:
        """Return the loads of `value`, and those of the maps behind them."""
        found = loads([value])
        seen = set(found)
        for load in found:
            stage = self.stages.get(load.tensor)
            if stage is None or stage.sink:
                continue
            if stage.reducer:
                behind = self.terms(load) if through_reductions else ()
            else:
                behind = substitute([stage.body[load.field]], dict(zip(stage.axes, load.at, strict=True)))
            new = [source for source in loads(behind) if source not in seen]
            seen.update(new)
            found += new
        return found

"""The short search in one cell, among kernels that take their sizes at run time."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Final, TypeAlias, cast

from loopwright.cost_model.models.protocol import CostModel, reads_decisions
from loopwright.ir.schedule.schedule import Case, Schedule
from loopwright.measure.outcome import Outcome
from loopwright.measure.workers.resources import Cores
from loopwright.search.ranges.cells import Cell, distance
from loopwright.search.ranges.choices import Answers, RangedKernel, Subject, kernel_for, shipped
from loopwright.search.ranges.judges import Judge
from loopwright.search.ranges.proposals import hopeful, with_descent
from loopwright.search.scoring import Scorer
from loopwright.search.tree.decision_tree import Key
from loopwright.search.tree.trial import fastest_first
from loopwright.search.tuning.tuner import Search
from loopwright.support.errors import TuningError

MOST_NEIGHBOURS: Final = 4
"""How many of the kernels that won nearby are timed in a cell as they are."""
NEAREST_WINNERS, NEAREST_SEARCHES = 3, 2
"""How many other cells, and how many of the searched sizes, lend their winners' decisions to a cell."""
LEADERS: Final = 3
"""How many of a search's best schedules are tried in its own cell. One may suffer more than another from a range."""
MOST_DRAWN: Final = 40
"""How many random schedules are tried in a cell where none of the proposed ones is legal for every size."""

Outcomes: TypeAlias = dict[RangedKernel, Outcome]


class CellSearch:
    def __init__(
        self,
        subject: Subject,
        held: Collection[str],
        searches: Mapping[Cell, Search],
        judge: Judge,
        cores: Cores,
        model: CostModel,
    ) -> None:
        self._subject, self._searches, self._judge, self._cores, self._model = subject, searches, judge, cores, model
        self._kernel_for = functools.partial(kernel_for, shipped(subject), held)

    def run(self, cell: Cell, near: Sequence[RangedKernel], rounds: int) -> Outcomes:
        """Time the `near` winners and what their decisions give here, and then `rounds` batches from the model."""
        answers = [*(kernel.decisions for kernel in near[:NEAREST_WINNERS]), *self._searched(cell)]
        scorer = None
        if rounds and not reads_decisions(self._model):  # such a model knows nothing outside a search
            scorer = Scorer(self._subject.space(cell.point), self._model, self._cores)
            answers = with_descent(scorer, answers, rounds)
        own = self._kernels(cell, answers)
        neighbours = [kernel for kernel in near if kernel.serves(cell)][:MOST_NEIGHBOURS]
        batch = [*neighbours, *(_legal(own) or self._drawn(cell, own))]
        outcomes, times_us = Outcomes(), dict[Key, float | None]()
        with self._judge.at(cell.point) as timer:
            for left in reversed(range(rounds + 1)):
                new = [kernel for kernel in dict.fromkeys(batch) if kernel not in outcomes]
                outcomes |= zip(new, timer(new), strict=True)
                if not (scorer and left):
                    break
                for point, kernel in zip(scorer.complete(answers), own, strict=True):
                    if point:
                        times_us[point.key] = None if isinstance(kernel, str) else outcomes[kernel].time_us
                answers = hopeful(scorer, times_us)
                batch = _legal(own := self._kernels(cell, answers))
        return outcomes

    def _searched(self, cell: Cell) -> list[Answers]:
        """Return the decisions of the winners at the nearest searched sizes, and the rules' defaults."""
        searches = self._searches
        nearest = sorted(searches, key=lambda other: distance(cell, other))[:NEAREST_SEARCHES]
        leaders = fastest_first(searches[nearest[0]].trials)[: LEADERS if nearest[0].point == cell.point else 0]
        return [*(searches[other].best.decisions for other in nearest), *(trial.decisions for trial in leaders), {}]

    def _kernels(self, cell: Cell, requests: Sequence[Answers | int]) -> list[RangedKernel | str]:
        lost = cast("RangedKernel | str", "the compiler crashed")
        return list(self._cores.map(functools.partial(self._kernel_for, cell), requests, lost))

    def _drawn(self, cell: Cell, refusals: Sequence[RangedKernel | str]) -> list[RangedKernel]:
        if drawn := _legal(self._kernels(cell, range(MOST_DRAWN))):
            return drawn[:LEADERS]
        sizes = Case(cell.ranges, Schedule(self._subject.pipeline))
        raise TuningError(f"no schedule is legal for all of {sizes}: {refusals[-1]}")


def _legal(found: Sequence[RangedKernel | str]) -> list[RangedKernel]:
    return [kernel for kernel in found if isinstance(kernel, RangedKernel)]

"""The decisions that are tried in a cell: those of the nearest searches, and what the model makes of them there."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Final

from loopwright.search.ranges.cells import Cell, distance
from loopwright.search.ranges.choices import Answers
from loopwright.search.scoring import Point, Scorer
from loopwright.search.tree.trial import fastest_first
from loopwright.search.tuning.tuner import Search

NEAREST_SEARCHES: Final = 2
"""How many of the searched sizes lend their winners' decisions to a cell."""
LEADERS: Final = 3
"""How many of a search's best schedules are tried in its own cell. One may suffer more than another from a range."""
MOST_CHANGES: Final = 48
"""How many changes of one decision a round of the descent looks at."""
MOST_DESCENDED, LEAST_GAIN = 2, 0.02
"""How many of the descent's schedules are compiled and timed, and by how much the model must favour them."""


def borrowed(cell: Cell, searches: Mapping[Cell, Search]) -> list[Answers]:
    """Return the decisions of the winners at the nearest searched sizes, and the rules' defaults."""
    nearest = sorted(searches, key=lambda other: distance(cell, other))[:NEAREST_SEARCHES]
    leaders = fastest_first(searches[nearest[0]].trials)[: LEADERS if nearest[0].point == cell.point else 0]
    return [*(searches[other].best.decisions for other in nearest), *(trial.decisions for trial in leaders), {}]


def with_descent(scorer: Scorer, starts: list[Answers], rounds: int) -> list[Answers]:
    """Add to some answers the best that the model finds near them.

    A tile or a number of warps that won at one size seldom divides another well, which the model can see.
    """
    known = {point.key: point for point in scorer.complete(starts) if point}
    if not known:
        return starts
    limit_us, expanded = min(scorer.predict([*known.values()])) * (1 - LEAST_GAIN), set()
    for _ in range(rounds):
        if best := next((x for x in scorer.ranked([*known.values()]) if x.key not in expanded), None):
            expanded.add(best.key)
            known |= {point.key: point for point in scorer.complete(_changes(best)) if point}
    leaders = scorer.ranked([*known.values()])[:MOST_DESCENDED]
    return starts + [dict(x.key) for x, us in zip(leaders, scorer.predict(leaders), strict=True) if us < limit_us]


def _changes(point: Point) -> list[Answers]:
    """Return a point's answers with one changed, or a sample of those. Each decision's nearest choices come first."""
    near = [(each.name, choice) for each in point.decisions for choice in each.neighbours]
    far = [(x.name, y) for x in point.decisions for y in x.choices if y != x.value and y not in x.neighbours]
    generator = random.Random(0)
    changes = [*generator.sample(near, len(near)), *generator.sample(far, len(far))][:MOST_CHANGES]
    return [{**dict(point.key), name: choice} for name, choice in changes]

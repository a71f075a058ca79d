"""The decisions that are tried in a cell: what the cost model makes of those that won nearby."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Final

from loopwright.search.ranges.choices import Answers
from loopwright.search.scoring import Point, Scorer
from loopwright.search.tree.decision_tree import Key

MOST_CHANGES: Final = 48
"""How many changes of one decision a round of the descent looks at."""
MOST_DESCENDED, LEAST_GAIN = 2, 0.02
"""How many of the descent's schedules are compiled and timed, and by how much the model must favour them."""
FEWEST_HOPEFUL, MOST_HOPEFUL = 2, 4
"""How many schedules are timed in each round after the first. Those past the fewest must promise a gain."""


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


def hopeful(scorer: Scorer, times_us: Mapping[Key, float | None]) -> list[Answers]:
    """Return the untried schedules that may well beat the fastest so far, by the model as adapted to these times."""
    if not (timed := {key: us for key, us in times_us.items() if us}):
        return []
    best = min(timed, key=timed.__getitem__)
    scorer.complete(_changes(scorer.points[best]))
    scorer.adapt(timed)
    leaders = scorer.ranked([x for x in scorer.points.values() if x.key not in times_us], optimism=1)[:MOST_HOPEFUL]
    promising = sum(us < timed[best] * (1 - LEAST_GAIN) for us in scorer.predict(leaders, optimism=1))
    return [dict(point.key) for point in leaders[: max(FEWEST_HOPEFUL, promising)]]


def _changes(point: Point) -> list[Answers]:
    """Return a point's answers with one changed, or a sample of those. Each decision's nearest choices come first."""
    near = [(each.name, choice) for each in point.decisions for choice in each.neighbours]
    far = [(x.name, y) for x in point.decisions for y in x.choices if y != x.value and y not in x.neighbours]
    generator = random.Random(0)
    changes = [*generator.sample(near, len(near)), *generator.sample(far, len(far))][:MOST_CHANGES]
    return [{**dict(point.key), name: choice} for name, choice in changes]

"""Coordinate descent over all kernels of a long pipeline at once.

The cost of scoring one schedule grows with the pipeline's length, so trying every decision alone would be quadratic.
Instead one try changes a kind of decision, such as `vector`, in every kernel, and each kernel keeps the answer under
which its own launches are predicted to be fastest. The number of tries then does not depend on the length.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from loopwright.search.recombination import Timed, recombined
from loopwright.search.scoring import Point, Scorer
from loopwright.search.tree.decisions import Decision


def descend(scorer: Scorer, start: Point, only: Container[str] | None = None) -> Point:
    """Return the best point that one pass over the kinds of decision finds. The others are left in the scorer.

    `only` names the decisions that may change. By default all may.
    """
    best, done = start, set[str]()
    while left := [
        decision
        for decision in best.decisions
        if len(decision.choices) > 1 and _kind(decision) not in done and (only is None or decision.name in only)
    ]:
        done.add(kind := _kind(left[0]))
        best = _with_best_answers(scorer, best, [decision for decision in left if _kind(decision) == kind])
    return best


def _kind(decision: Decision) -> str:
    return decision.name.rpartition(".")[2]


def _with_best_answers(scorer: Scorer, point: Point, decisions: Sequence[Decision]) -> Point:
    """Try each choice in all these decisions, and then each kernel's best."""
    choices = max((decision.choices for decision in decisions), key=len)
    changed = [dict(point.key) | {decision.name: choice for decision in decisions} for choice in choices]
    tried = [point, *filter(None, scorer.complete(changed))]
    timed = [Timed(dict(each.key), scorer.kernel_times(each)) for each in tried if each.kernels]
    mixed = scorer.complete([recombined(timed).answers] if timed else [])
    return scorer.ranked([*tried, *filter(None, mixed)])[0]

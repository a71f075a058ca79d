"""Coordinate descent over all kernels of a long pipeline at once.

The cost of scoring one schedule grows with the pipeline's length, so trying every decision alone would be quadratic.
Instead one try changes a kind of decision, such as `vector`, in every kernel, and each kernel keeps the answer under
which its own launches are predicted to be fastest. The number of tries then does not depend on the length.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from loopwright.datasets.records.record import Choice
from loopwright.search.scoring import Point, Scorer
from loopwright.search.tree.decisions import Decision


def descend(scorer: Scorer, start: Point) -> Point:
    """Return the best point that one pass over the kinds of decision finds. The others are left in the scorer."""
    best, done = start, set[str]()
    while kind := next((_kind(d) for d in best.decisions if len(d.choices) > 1 and _kind(d) not in done), None):
        done.add(kind)
        best = _with_best_answers(scorer, best, kind)
    return best


def _kind(decision: Decision) -> str:
    return decision.name.rpartition(".")[2]


def _with_best_answers(scorer: Scorer, point: Point, kind: str) -> Point:
    """Try each choice in all decisions of a kind, and then each kernel's best."""
    decisions = [decision for decision in point.decisions if _kind(decision) == kind]
    choices = max((decision.choices for decision in decisions), key=len)
    changes = [{decision.name: choice for decision in decisions} for choice in choices]
    tried = [point, *filter(None, scorer.complete([_changed(point, change) for change in changes]))]
    mixed = scorer.complete([_changed(point, _best_of_each_kernel(scorer, tried, decisions))])
    return scorer.ranked([*tried, *filter(None, mixed)])[0]


def _changed(point: Point, answers: Mapping[str, Choice]) -> dict[str, Choice]:
    return {**dict(point.key), **answers}


def _best_of_each_kernel(scorer: Scorer, points: Sequence[Point], decisions: Sequence[Decision]) -> dict[str, Choice]:
    """Return, for each decision, its answer in the point where its stage's kernel is fastest.

    Two points are compared only where that kernel has the same stages in both, and so does the same work.
    """
    kernels, answers = [scorer.kernel_times(point) for point in points], [dict(point.key) for point in points]
    best = {}
    for decision in decisions:
        stage = decision.name.rpartition(".")[0].removesuffix(".combine")
        if (first := kernels[0].get(stage)) is not None:
            options = [
                (times[stage].time_us, number)
                for number, times in enumerate(kernels)
                if stage in times and times[stage].stages == first.stages and decision.name in answers[number]
            ]
            best[decision.name] = answers[min(options)[1]][decision.name]
    return best

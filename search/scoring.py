"""A space as a cost model sees it. Each path is planned and described once, however often the model is refitted."""

from __future__ import annotations

import functools
import math
import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle

from loopwright.cost_model.protocol import CostModel
from loopwright.datasets.records import Choice
from loopwright.measure.workers import CompilerPool
from loopwright.search.decisions import Decision
from loopwright.search.space import Candidate, Key, Space


@dataclass(frozen=True, eq=False)
class Point:
    """A candidate with the model's description in the place of its schedule, which is much larger."""

    decisions: tuple[Decision, ...]
    description: Any

    @cached_property
    def key(self) -> Key:
        return tuple((decision.name, decision.value) for decision in self.decisions)


class Scorer:
    def __init__(
        self, space: Space, model: CostModel, pool: CompilerPool | None = None, deadline: float = math.inf
    ) -> None:
        self.space, self._model, self._deadline = space, model, deadline
        self.points: dict[Key, Point] = {}
        """Everything that has been described so far."""
        self._completions: dict[frozenset[tuple[str, Choice]], Point | None] = {}
        self._pool = pool if pool and pool.processes > 2 else None
        try:
            self._shipped = cloudpickle.dumps((space, model)) if self._pool else b""
        except (pickle.PicklingError, TypeError):  # a user's model or rule that must stay in this process
            self._pool = None

    def point(self, candidate: Candidate) -> Point:
        if candidate.key not in self.points:
            self.points[candidate.key] = Point(candidate.decisions, self._model.describe(candidate.schedule))
        return self.points[candidate.key]

    def complete(self, partial_answers: Sequence[Mapping[str, Choice]]) -> list[Point | None]:
        """What `Space.complete` makes of each. Past the deadline, none that is new, so that a strategy soon ends."""
        if time.monotonic() > self._deadline:
            return [self._completions.get(frozenset(answers.items())) for answers in partial_answers]
        keys = [frozenset(answers.items()) for answers in partial_answers]
        missing = list(dict.fromkeys(key for key in keys if key not in self._completions))
        if self._pool and len(missing) > 1:
            futures = [self._pool.submit(_describe, self._shipped, dict(key)) for key in missing]
            for key, future in zip(missing, futures, strict=True):
                point = future.result()
                self._completions[key] = point and self.points.setdefault(point.key, point)
        else:
            for key in missing:
                candidate = self.space.complete(dict(key))
                self._completions[key] = self.point(candidate) if candidate else None
        return [self._completions[key] for key in keys]

    def candidate(self, key: Key) -> Candidate:
        candidate = self.space.complete(dict(key))
        assert candidate is not None
        return candidate

    def predict(self, points: Sequence[Point]) -> list[float]:
        return [float(us) for us in self._model.predict([point.description for point in points])] if points else []

    def ranked(self, points: Sequence[Point]) -> list[Point]:
        """Fastest first, by the model. Ties keep their order."""
        times = self.predict(points)
        return [points[n] for n in sorted(range(len(points)), key=times.__getitem__)]

    def fit(self, times_us: Mapping[Key, float | None]) -> None:
        self._model.fit([self.points[key].description for key in times_us], list(times_us.values()))


_unpickled = functools.lru_cache(maxsize=1)(pickle.loads)


def _describe(shipped: bytes, answers: Mapping[str, Choice]) -> Point | None:
    """Runs in a worker of the pool."""
    space, model = _unpickled(shipped)
    candidate = space.complete(answers)
    return None if candidate is None else Point(candidate.decisions, model.describe(candidate.schedule))

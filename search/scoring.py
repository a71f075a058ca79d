"""Scoring a space with a cost model. Each path is planned and described once, however often the model adapts."""

from __future__ import annotations

import functools
import math
import pickle
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final

import cloudpickle
import numpy as np

from loopwright.cost_model.features.description import FEATURE_NAMES, Floats
from loopwright.cost_model.models.protocol import CostModel, checked_predictions, reads_decisions
from loopwright.datasets.records.record import Choice
from loopwright.ir.schedule.kernels import Members, kernels_of
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.workers.resources import Cores
from loopwright.search.space import Space
from loopwright.search.tree.decision_tree import Candidate, Key, Tree
from loopwright.search.tree.decisions import Decision
from loopwright.search.tree.trial import KernelTime

CAUTION: Final = 1.0
"""How many standard deviations are added to a predicted time when a winner is chosen with no measurement."""

Request = Mapping[str, Choice] | int
"""Answers to complete, or the seed of a random path."""


@dataclass(frozen=True, eq=False)
class Point:
    """A candidate with the model's description in the place of its schedule, which is much larger."""

    decisions: tuple[Decision, ...]
    description: Any
    kernels: Sequence[Members] = ()
    """Its kernels, if the description is the built-in one, which has a row for each launch."""

    @cached_property
    def key(self) -> Key:
        return tuple((decision.name, decision.value) for decision in self.decisions)


@dataclass(frozen=True)
class _Path:
    """Where a schedule is in its space. The process that needs the schedule derives it, which can take seconds."""

    space: Tree
    key: Key
    shipped: bytes = field(repr=False)

    @property
    def schedule(self) -> Schedule:
        return self.space.at(self.key).schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return _shipped_path, (self.shipped, self.key)


Describe = Callable[[Candidate], Any]


def describer(model: CostModel) -> Describe:
    """Return the function that describes a candidate for this model.

    It reads the candidate's schedule, or only its answers if the model has `describe_decisions`.
    """
    if reads_decisions(model):
        of_answers = model.describe_decisions  # type: ignore[attr-defined]
        return lambda candidate: of_answers(candidate.answers)
    of_schedule = model.describe
    return lambda candidate: of_schedule(candidate.schedule)


class Scorer:
    """A space and a cost model together, as a strategy uses them. It describes schedules on all cores."""

    def __init__(
        self,
        space: Tree,
        model: CostModel,
        cores: Cores | None = None,
        deadline: float = math.inf,
        describe: Describe | None = None,
        *,
        by_kernel: bool = False,
    ) -> None:
        """`describe` replaces the model's own function, for a caller that already has the descriptions."""
        self.by_kernel = by_kernel
        """Whether kernels may be searched apart, because their times are measured alone or only predicted."""
        self.reads_decisions = reads_decisions(model)
        """Whether the model sees answers and no schedules, so that it learns within the search alone."""
        self.has_covariance = callable(getattr(model, "covariance", None))
        """Whether the model says how its errors on different schedules go together."""
        self._describe_one = describe or describer(model)
        self.space, self._trained, self._model, self._deadline = space, model, model, deadline
        self.points: dict[Key, Point] = {}
        """Everything that has been described so far."""
        self._scale = 1.0
        """Measured times over predicted ones on a WebGPU adapter, whose speed is unknown. It stays 1 for CUDA."""
        self._completions: dict[frozenset[tuple[str, Choice]], Point | None] = {}
        self._cores = cores if cores and cores.processes > 1 else None
        try:
            self._shipped = cloudpickle.dumps((space, self._describe_one)) if self._cores else b""
        except (pickle.PicklingError, TypeError):  # a user's model or rule that must stay in this process
            self._cores = None

    @property
    def processes(self) -> int:
        """How many schedules it describes at once."""
        return self._cores.processes if self._cores else 1

    def over(self, space: Tree) -> Scorer:
        """Return a scorer of another space, with the same cores and the model as it was trained."""
        return Scorer(space, self._trained, self._cores, self._deadline)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Have all workers load the space and the model now, in parallel with the caller's work.

        Otherwise each would do so at its first task, and hold up a different step of the search.
        """
        with ExitStack() as stack:
            if self._cores:
                tasks = [self._shipped] * self._cores.processes
                stack.enter_context(closing(self._cores.map(_load_shipped, tasks, None)))
            yield

    def point(self, candidate: Candidate) -> Point:
        if candidate.key not in self.points:
            self.points[candidate.key] = _point(candidate, self._describe_one)
        return self.points[candidate.key]

    def candidate(self, key: Key) -> Candidate:
        """Return the candidate with this key. If it has been described, its schedule is derived only on demand."""
        if self._cores and isinstance(self.space, Space) and key in self.points:
            return Candidate(self.points[key].decisions, _Path(self.space, key, self._shipped))
        return self.space.at(key)

    def complete(self, partial_answers: Sequence[Mapping[str, Choice]]) -> list[Point | None]:
        """Return the point that `Space.complete` gives for each set of answers.

        Past the deadline, answers that have not been seen before give None, so that a strategy soon ends.
        """
        keys = [frozenset(answers.items()) for answers in partial_answers]
        if time.monotonic() <= self._deadline:
            missing = list(dict.fromkeys(key for key in keys if key not in self._completions))
            self._completions.update(zip(missing, self._describe(list(map(dict, missing))), strict=True))
        return [self._completions.get(key) for key in keys]

    def draw(self, generator: random.Random, count: int) -> list[Point]:
        """Return the points of `count` random paths, some of which may be the same."""
        return list(filter(None, self._describe([generator.getrandbits(62) for _ in range(count)])))

    def _describe(self, requests: Sequence[Request]) -> list[Point | None]:
        if self._cores and len(requests) > 1:
            points = list(self._cores.map(functools.partial(_describe_shipped, self._shipped), requests, None))
        else:
            points = [_describe(self.space, self._describe_one, request, self.points) for request in requests]
        points = [point and self.points.setdefault(point.key, point) for point in points]
        self._completions.update((frozenset(point.key), point) for point in points if point)
        return points

    def predict(self, points: Sequence[Point], optimism: float = 0.0) -> list[float]:
        """Return the predicted times in microseconds, lowered by `optimism` standard deviations."""
        if not points:
            return []
        times = checked_predictions(self._model, [point.description for point in points]) * self._scale
        if optimism:
            times = times * np.exp(-optimism * self.uncertainty(points))
        return list(map(float, times))

    def kernel_times(self, point: Point) -> list[KernelTime]:
        """Return the predicted time of each kernel, or nothing if the model does not read single launches."""
        rows = [point.description[list(kernel.launches)] for kernel in point.kernels]
        return list(map(KernelTime, point.kernels, map(float, checked_predictions(self._model, rows) if rows else ())))

    def uncertainty(self, points: Sequence[Point]) -> Floats:
        """Return the standard deviation of the logarithm of each predicted time."""
        return np.asarray(self._model.uncertainty([point.description for point in points]), np.float64)

    def expected_gains(self, points: Sequence[Point], best_us: float) -> Floats:
        """Return each point's expected improvement on `best_us`, in the logarithm of the time."""
        return expected_gains(np.log(best_us / np.array(self.predict(points))), self.uncertainty(points))

    def covariance(self, points: Sequence[Point]) -> Floats:
        """Return the covariance of the logarithms of the times. They are independent unless the model says how not."""
        if joint := getattr(self._model, "covariance", None):
            return np.asarray(joint([point.description for point in points]), np.float64)
        return np.diag(self.uncertainty(points) ** 2)

    def ranked(self, points: Sequence[Point], optimism: float = 0.0) -> list[Point]:
        """Return the points by predicted time, fastest first. Ties keep their order."""
        times = self.predict(points, optimism)
        return [points[n] for n in sorted(range(len(points)), key=times.__getitem__)]

    def adapt(self, times_us: Mapping[Key, float | None]) -> None:
        """Adapt the trained model to all the times so far. A failure's time is None."""
        descriptions, times = [self.points[key].description for key in times_us], [*times_us.values()]
        if isinstance(self.space, Space) and not self.space.target.is_cuda and any(times):
            guesses = checked_predictions(self._trained, descriptions)
            self._scale = statistics.median(us / guess for us, guess in zip(times, guesses, strict=True) if us)
        self._model = self._trained.adapted(descriptions, [us and us / self._scale for us in times])


def expected_gains(leads: Floats, spreads: Floats) -> Floats:
    """Return the mean of the positive part of normal variables, whose own means are `leads`."""
    from scipy.special import ndtr

    spreads = np.maximum(spreads, 1e-9)
    scores = leads / spreads
    return np.asarray(spreads * (scores * ndtr(scores) + np.exp(-(scores**2) / 2) / math.sqrt(2 * math.pi)))


unshipped = functools.lru_cache(maxsize=32)(pickle.loads)
"""Unpickles, once in each worker, what the parent process pickled for many tasks."""


def _describe(space: Tree, describe: Describe, request: Request, known: Mapping[Key, Point]) -> Point | None:
    candidate = space.draw(random.Random(request)) if isinstance(request, int) else space.complete(request)
    if candidate is None:
        return None
    return known.get(candidate.key) or _point(candidate, describe)


def _point(candidate: Candidate, describe: Describe) -> Point:
    description, source = describe(candidate), candidate.source
    has_rows = isinstance(description, np.ndarray) and description.shape[1:] == (len(FEATURE_NAMES),)
    return Point(
        candidate.decisions, description, kernels_of(source) if has_rows and isinstance(source, Schedule) else ()
    )


def _load_shipped(shipped: bytes) -> None:
    unshipped(shipped)


def _shipped_path(shipped: bytes, key: Key) -> _Path:
    return _Path(unshipped(shipped)[0], key, shipped)


def _describe_shipped(shipped: bytes, request: Request) -> Point | None:
    space, describe = unshipped(shipped)
    return _describe(space, describe, request, {})

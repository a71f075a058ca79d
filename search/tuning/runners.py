"""Trial runners turn candidates into trials: by measuring on a GPU, or with no GPU by asking the cost model."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final, Protocol

from loopwright.cost_model.models.protocol import CostModel
from loopwright.datasets.records.record import Origin
from loopwright.measure.binaries.binary import CRASHED, compile_schedule
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.resources import Cores
from loopwright.search.scoring import CAUTION, Scorer
from loopwright.search.tree.decision_tree import Candidate, Key
from loopwright.search.tree.trial import Trial
from loopwright.search.tuning.recording import Entry, Recorder

FINALISTS: Final = 6
"""How many of the fastest candidates are timed again to choose the winner."""


class TrialRunner(Protocol):
    measures: bool

    def run(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        """Yield a trial for each candidate, in order."""

    def finalists(self, leaders: Sequence[Trial]) -> Iterable[Trial]:
        """Given the timed trials, fastest first, return those from which to choose the winner, with trusted times."""


class SteadyRunner:
    """The base of runners that give a candidate the same time whenever it is tried, so that the fastest simply wins."""

    measures = True

    def finalists(self, leaders: Sequence[Trial]) -> list[Trial]:
        return list(leaders[:1])


class PredictingRunner(SteadyRunner):
    """Gives each candidate a model's prediction in the place of a measurement, from which the search then learns."""

    def __init__(self, model: CostModel) -> None:
        self._model = model

    def run(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        times_us = self._model.predict([self._model.describe(candidate.schedule) for candidate in candidates])
        for candidate, time_us, predicted_us in zip(candidates, times_us, predictions, strict=True):
            yield Trial(candidate, Status.OK, float(time_us), False, predicted_us)


class ModelRunner:
    """Takes the cost model's predictions for times. They are never stored."""

    measures = False

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def run(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        for candidate, time_us in zip(candidates, predictions, strict=True):
            yield Trial(candidate, Status.OK, time_us, False, time_us)

    def finalists(self, leaders: Sequence[Trial]) -> list[Trial]:
        """Return the best trial that compiles, or all the failures if none does.

        The lowest of many predictions is often the model's error, so trials are ranked by a pessimistic prediction.
        """
        results, by_key = [], {trial.key: trial for trial in leaders}
        for point in self._scorer.ranked([self._scorer.points[key] for key in by_key], optimism=-CAUTION):
            trial = by_key[point.key]
            built = compile_schedule(trial.schedule)
            if built.binary:
                return [trial]
            results.append(_with_outcome(trial, Outcome(Status.COMPILE_ERROR, message=built.error)))
        return results


class DeviceRunner:
    """Compiles, checks and times candidates on a GPU, through the store."""

    measures = True

    def __init__(self, recorder: Recorder, cores: Cores, *, reuse: bool = True) -> None:
        """With `reuse=False`, kernels are compiled even if they are in the cache."""
        self._recorder, self._cores = recorder, cores
        self._compile = functools.partial(compile_schedule, reuse=reuse)
        self._entries: dict[Key, Entry] = {}

    def run(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        compiled = self._cores.map(self._compile, [candidate.schedule for candidate in candidates], CRASHED)
        entries = self._recorder.ahead(Entry.of(*pair) for pair in zip(candidates, compiled, strict=True))
        for candidate, predicted_us, entry in zip(candidates, predictions, entries, strict=True):
            self._entries[candidate.key] = entry
            trial = Trial(candidate, Status.OK, None, True, predicted_us, reused=self._recorder.finds(entry))
            yield _with_outcome(trial, self._recorder.measure(entry, Origin.TUNING))

    def finalists(self, leaders: Sequence[Trial]) -> Iterator[Trial]:
        """Time the fastest distinct kernels again, in turns, because the lowest of many noisy times is too low.

        While all of them fail, the next few are tried. The leaders need not have been run whole before.
        """
        waiting, raced = deque(replace(trial, measured=True, kernels=()) for trial in leaders), set[str]()
        while waiting:
            group, failures = self._next_group(waiting, raced)
            yield from failures
            outcomes = self._recorder.race([self._entries[trial.key] for trial in group])
            yield from map(_with_outcome, group, outcomes)
            if any(outcome.time_us for outcome in outcomes):
                return

    def _next_group(self, waiting: deque[Trial], raced: set[str]) -> tuple[list[Trial], list[Trial]]:
        """Take the next finalists whose code is not in `raced`, and add it. Return also those that cannot be raced."""
        group, failures = list[Trial](), list[Trial]()
        while taken := [waiting.popleft() for _ in range(min(len(waiting), FINALISTS - len(group)))]:
            for trial, entry in zip(taken, self._compiled(taken), strict=True):
                if failure := self._recorder.failure(entry):
                    failures.append(_with_outcome(trial, failure))
                elif entry.code_hash not in raced:
                    raced.add(entry.code_hash)
                    group.append(trial)
        return group, failures

    def _compiled(self, trials: Sequence[Trial]) -> list[Entry]:
        new = [trial.candidate for trial in trials if trial.key not in self._entries]
        compiled = self._cores.map(self._compile, [candidate.schedule for candidate in new], CRASHED)
        self._entries.update((each.key, Entry.of(each, built)) for each, built in zip(new, compiled, strict=True))
        return [self._entries[trial.key] for trial in trials]


def _with_outcome(trial: Trial, outcome: Outcome) -> Trial:
    return replace(trial, status=outcome.status, time_us=outcome.time_us, message=outcome.message)

"""What turns candidates into trials: the GPU, through the store, or with no GPU the cost model."""

from __future__ import annotations

import datetime
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final, Protocol

from loopwright.codegen.file_cache import digest
from loopwright.datasets.records import Record, Setting
from loopwright.datasets.store import Store
from loopwright.ir.pipeline import Pipeline
from loopwright.measure.binary import Binary
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers import BenchWorker, CompilerPool
from loopwright.search.space import Candidate, Key
from loopwright.search.trial import Trial

FINALISTS: Final = 6
SLOW_RATIO, SLOW_MARGIN_US = 3.0, 50.0
"""A candidate whose first launch takes this much longer than the best is not launched again."""

_log = logging.getLogger("loopwright")


class Judge(Protocol):
    measures: bool

    def judge(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        """Yield a trial for each candidate, in order."""

    def finalists(self, leaders: Sequence[Trial]) -> list[Trial]:
        """Given the timed trials, fastest first, return some of the first with times that can be trusted."""


class ModelJudge:
    """Takes the model's word. Nothing that it says is stored."""

    measures = False

    def judge(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        for candidate, time_us in zip(candidates, predictions, strict=True):
            yield Trial(candidate.schedule, candidate.answers, Status.OK, time_us, False, time_us)

    def finalists(self, leaders: Sequence[Trial]) -> list[Trial]:
        return list(leaders[:1])


class DeviceJudge:
    """Compiles, checks and times. Each outcome is stored at once, and none that is stored is measured again."""

    measures = True

    def __init__(
        self, pipeline: Pipeline, setting: Setting, store: Store, pool: CompilerPool, bench: BenchWorker
    ) -> None:
        self._setting, self._store, self._pool, self._bench = setting, store, pool, bench
        self._known = store.outcomes(pipeline, setting)
        self._binaries: dict[Key, Binary] = {}
        self._best_us = math.inf

    def judge(self, candidates: Sequence[Candidate], predictions: Sequence[float]) -> Iterator[Trial]:
        compiled = self._pool.compile([candidate.schedule for candidate in candidates])
        for candidate, predicted_us, built in zip(candidates, predictions, compiled, strict=True):
            trial = Trial(candidate.schedule, candidate.answers, Status.OK, None, True, predicted_us)
            if isinstance(built, Outcome):
                yield self._record(trial, None, built)
                continue
            self._binaries[trial.key] = built
            outcome = self._known.get((built.code_hash, ""))
            trial = replace(trial, reused=outcome is not None)
            outcome = outcome or self._bench.measure(built, SLOW_RATIO * self._best_us + SLOW_MARGIN_US)
            self._best_us = min(self._best_us, outcome.time_us or math.inf)
            yield self._record(trial, built, outcome)

    def finalists(self, leaders: Sequence[Trial]) -> list[Trial]:
        """The fastest of many noisy times flatters its schedule, so the leaders are timed again, in turns."""
        distinct: dict[str, Trial] = {}
        for trial in leaders:
            distinct.setdefault(self._binaries[trial.key].code_hash, trial)
        hashes = list(distinct)
        results: list[Trial] = []
        for first in range(0, len(hashes), FINALISTS):
            group = hashes[first : first + FINALISTS]
            race, binaries = digest(*sorted(group)), [self._binaries[distinct[code].key] for code in group]
            known = [self._known[code, race] for code in group if (code, race) in self._known]
            outcomes = known if len(known) == len(group) else self._bench.race(binaries)
            for code, binary, outcome in zip(group, binaries, outcomes, strict=True):
                results.append(self._record(distinct[code], binary, outcome, race))
            if any(trial.time_us for trial in results):
                break
        return results

    def _record(self, trial: Trial, binary: Binary | None, outcome: Outcome, race: str = "") -> Trial:
        code_hash = binary.code_hash if binary else digest(*map(str, trial.schedule.steps))
        if (code_hash, race) not in self._known:
            self._known[code_hash, race] = outcome
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            record = Record(trial.schedule, trial.decisions, code_hash, outcome, self._setting, now, race=race)
            if binary:
                usage = binary.compiled
                record = replace(
                    record, registers=usage.registers, spill_bytes=usage.spill_bytes, shared_bytes=binary.shared_bytes
                )
            self._store.add(record)
        if outcome.status is Status.WRONG:
            _log.error(
                "WRONG RESULT: this is a fault in Loopwright's compiler, not in your function. The schedule is in %s "
                "with code hash %s, and will not be used. %s",
                self._store.path, code_hash, outcome.message,
            )  # fmt: skip
        return replace(trial, status=outcome.status, time_us=outcome.time_us, message=outcome.message)

"""Filling a store with measurements of many pipelines.

Several pipelines are in hand at once, each in a thread, so that the compilers stay busy while a GPU computes a
reference or the model picks a round.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Final

from loopwright.cost_model.protocol import CostModel
from loopwright.datasets.records import Choice
from loopwright.datasets.store import Store
from loopwright.ir.errors import DeviceError
from loopwright.ir.pipeline import Pipeline
from loopwright.measure.lab import Lab
from loopwright.search.recording import Recorder
from loopwright.search.space import Space
from loopwright.search.survey import Station, Survey
from loopwright.search.tally import Collection, LimitReached, Tally

PIPELINES_A_GPU: Final = 8
SKIPS_IN_A_ROW: Final = 12
"""After so many workloads that cannot be measured, the fault is taken to be the machine's."""


@dataclass(frozen=True)
class Job:
    pipeline: Pipeline
    count: int | None
    """How many of its schedules the store should come to hold. None means all."""
    pin: Mapping[str, Choice] = field(default_factory=dict)


class Collector:
    def __init__(self, lab: Lab, store: Store, model: CostModel, tally: Tally, seed: int = 0) -> None:
        self._lab, self._store, self._model, self._tally, self._seed = lab, store, model, tally, seed
        self._skips_in_a_row = 0

    def run(self, jobs: Iterable[Job]) -> Collection:
        began, waiting, gpus, report = time.monotonic(), iter(jobs), self._lab.gpus, self._tally.report
        with ExitStack() as stack:
            stations = [stack.enter_context(closing(Station(gpu, self._store))) for gpu in gpus]
            lanes, anchors = stations * PIPELINES_A_GPU, [station.anchors for station in stations]
            with ThreadPoolExecutor(len(lanes)) as threads:
                try:
                    futures = [threads.submit(self._work, waiting, station) for station in lanes]
                    wait(futures, return_when=FIRST_EXCEPTION)
                except KeyboardInterrupt:
                    report.interrupted = True
                finally:
                    self._tally.stop()
            if not report.interrupted:
                for future in futures:
                    future.result()
                for each in anchors if report.measured else ():
                    each.time_now()
        report.drift, report.seconds = max(each.drift for each in anchors), time.monotonic() - began
        return report

    def _work(self, waiting: Iterator[Job], station: Station) -> None:
        with suppress(LimitReached):
            while True:
                self._tally.check_time()
                with self._tally.lock:
                    if (job := next(waiting, None)) is None:
                        return
                    # Jobs get their parts of the limit in order, so a run that is resumed ends like one that was not.
                    share = self._tally.reserve(job.count or 0)
                self._serve(job, share, station)

    def _serve(self, job: Job, share: int, station: Station) -> None:
        space, tally = Space(job.pipeline, station.gpu.card.target, pin=job.pin), self._tally
        try:
            with closing(Recorder(job.pipeline, station.gpu, self._store)) as recorder:
                survey = Survey(space, self._lab.cores, recorder, station, tally, self._seed)
                if job.count is None:
                    survey.exhaust(job.pin)
                else:
                    tally.give_back(share - survey.sample(share, self._model))
                survey.repeat_some()
        except DeviceError as error:
            with tally.lock:
                tally.give_back(share)
                tally.report.skipped.append(f"{job.pipeline!r}: {error}")
                self._skips_in_a_row += 1
            if self._skips_in_a_row >= SKIPS_IN_A_ROW:
                raise
            logging.getLogger("loopwright").warning("warning: skipped %r: %s", job.pipeline, error)
        else:
            with tally.lock:
                tally.report.workloads += 1
                self._skips_in_a_row = 0

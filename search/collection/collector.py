"""Filling a store with measurements of many pipelines.

Several pipelines are in hand at once, each in a thread, so that the compilers stay busy while a GPU computes a
reference or the model picks a round.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Final

from loopwright.cost_model.models.protocol import CostModel
from loopwright.datasets.records.record import Choice, Origin, pins_text
from loopwright.datasets.records.store import Store
from loopwright.ir.hardware.target import Target
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.measure.workers.processes import leaving_the_cores_to_workers
from loopwright.measure.workers.resources import Resources
from loopwright.search.collection.sampler import SharedGpu, SpaceSampler
from loopwright.search.collection.tally import Collection, LimitReached, Tally
from loopwright.search.rule_sets.named import DEFAULT_RULES
from loopwright.search.slices import Free, Slice
from loopwright.search.space import Space
from loopwright.support.errors import DeviceError

PIPELINES_A_GPU: Final = 8
"""How many pipelines are worked on at once for each GPU. Compiling is the bottleneck, so it must never wait."""
MOST_THREADS: Final = 4096
"""In effect no limit: threads start only as GPUs join."""
LOOK_SECONDS: Final = 2.0
"""How often the cluster is asked for GPUs that have joined."""
SKIPS_IN_A_ROW: Final = 12
"""After this many workloads in a row cannot be measured, the machine is taken to be at fault and the run ends."""


@dataclass(frozen=True)
class Job:
    pipeline: Pipeline
    count: int | None
    """How many of the pipeline's schedules the store should hold in the end. None means all."""
    pin: Mapping[str, Choice] = field(default_factory=dict)
    rules: str = DEFAULT_RULES
    free: Free | None = None
    """For a kernel of a composed space, the only decisions that vary."""

    def space(self, target: Target) -> Space:
        if self.free is None:
            return Space(self.pipeline, target, pin=self.pin, rules=self.rules)
        return Slice(self.pipeline, target, self.free, self.pin, self.rules)


class Collector:
    def __init__(self, resources: Resources, store: Store, model: CostModel, tally: Tally, seed: int = 0) -> None:
        self._resources, self._store, self._model, self._tally, self._seed = resources, store, model, tally, seed
        self._skips_in_a_row = 0

    def run(self, jobs: Iterable[Job]) -> Collection:
        began, report = time.monotonic(), self._tally.report
        shared_gpus: list[SharedGpu] = []
        with ExitStack() as stack:
            with leaving_the_cores_to_workers(), ThreadPoolExecutor(MOST_THREADS) as threads:
                try:
                    self._oversee(iter(jobs), threads, shared_gpus, stack)
                except BaseException as error:
                    self._tally.stop()
                    self._resources.stop_waiting()
                    if not isinstance(error, KeyboardInterrupt):
                        raise
                    report.interrupted = True
            for shared_gpu in shared_gpus if report.measured and not report.interrupted else ():
                shared_gpu.anchors.time_now()
        if report.skipped and not (report.measured or report.resumed):
            raise DeviceError(f"no workload could be measured; the first was {report.skipped[0]}")
        report.drift = max((shared_gpu.anchors.drift for shared_gpu in shared_gpus), default=0.0)
        report.seconds = time.monotonic() - began
        return report

    def _oversee(self, jobs: Iterator[Job], threads: Executor, shared_gpus: list[SharedGpu], stack: ExitStack) -> None:
        """Start the threads of each GPU, including GPUs that join later, and wait until all have ended or one fails."""
        running: set[Future[None]] = set()
        while True:
            new = [
                stack.enter_context(closing(SharedGpu(gpu, self._store)))
                for gpu in self._resources.gpus[len(shared_gpus) :]
            ]
            shared_gpus += new
            running |= {threads.submit(self._work, jobs, shared_gpu) for shared_gpu in new * PIPELINES_A_GPU}
            ended, running = wait(running, LOOK_SECONDS, FIRST_EXCEPTION)
            for future in ended:
                future.result()
            if not running:
                return
            self._resources.look_for_gpus()

    def _work(self, waiting: Iterator[Job], shared_gpu: SharedGpu) -> None:
        """Take jobs one after another, until there are none or a limit is reached."""
        with suppress(LimitReached):
            while True:
                self._tally.check_time()
                with self._tally.lock:
                    if (job := next(waiting, None)) is None:
                        return
                    # Jobs reserve their records in order, so a resumed run ends with the same ones as an unbroken run.
                    share = self._tally.reserve(job.count or 0)
                self._serve(job, share, shared_gpu)

    def _serve(self, job: Job, share: int, shared_gpu: SharedGpu) -> None:
        """Measure one job, with `share` records reserved for it. Skip it with a warning if the GPU cannot run it."""
        space = job.space(shared_gpu.gpu.card.target)
        tally, sampler = self._tally, None
        try:
            with shared_gpu.recording(job.pipeline) as recorder:
                sampler = SpaceSampler(space, self._resources.cores, recorder, shared_gpu, tally, self._seed)
                if job.count is None:
                    origin = Origin.EXHAUSTIVE if job.free is None else Origin.COMPOSED
                    sampler.exhaust(pins_text(job.pin, job.rules), origin)
                else:
                    sampler.sample(share, self._model)
                sampler.repeat_some()
        except DeviceError as error:
            with tally.lock:
                tally.report.skipped.append(f"{job.pipeline!r}: {error}")
                self._skips_in_a_row += 1
            if self._skips_in_a_row >= SKIPS_IN_A_ROW:
                raise
            logging.getLogger("loopwright").warning("warning: skipped %r: %s", job.pipeline, error)
        else:
            with tally.lock:
                tally.report.workloads += 1
                self._skips_in_a_row = 0
        finally:
            tally.give_back(share - (sampler.sampled if sampler else 0))

"""Fixed kernels that are timed now and then while collecting, so that a card's drift shows in the data."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace
from functools import cached_property
from typing import Final

from loopwright.datasets.records.record import Origin
from loopwright.datasets.records.store import Store
from loopwright.ir.pipeline.stage import spec
from loopwright.ir.tracing import trace
from loopwright.measure.workers.resources import Gpu
from loopwright.search.space import Space
from loopwright.search.tuning.recording import Entry, Recorder

INTERVAL_SECONDS: Final = 10.0
"""The time between two timings of the anchors."""


class Anchors:
    """Two fixed kernels on one GPU. One is bound by memory bandwidth, and the other by the clock."""

    def __init__(self, gpu: Gpu, store: Store) -> None:
        pipelines = [
            replace(trace(lambda x: x.sum(axis=1), spec((6144, 8192))), name="memory_anchor"),
            replace(trace(lambda a, b: a @ b, spec((1536, 512)), spec((512, 2816))), name="clock_anchor"),
        ]
        self._spaces = [Space(pipeline, gpu.card.target) for pipeline in pipelines]
        self._recorders = [Recorder(pipeline, gpu, store) for pipeline in pipelines]
        self._times: list[list[float]] = [[] for _ in pipelines]
        self._last, self._lock = -math.inf, threading.Lock()

    @cached_property
    def _entries(self) -> list[Entry]:
        return [Entry.of(space.default) for space in self._spaces]

    def time_if_due(self) -> None:
        with self._lock:
            if time.monotonic() < self._last + INTERVAL_SECONDS:
                return
            self._last = time.monotonic()
        self.time_now()

    def time_now(self) -> None:
        for recorder, entry, times in zip(self._recorders, self._entries, self._times, strict=True):
            if time_us := recorder.measure_again(entry, Origin.ANCHOR).time_us:
                times.append(time_us)

    @property
    def drift(self) -> float:
        """The largest share by which an anchor's slowest timing exceeded its fastest."""
        return max((max(times) / min(times) - 1 for times in self._times if times), default=0.0)

    def close(self) -> None:
        for recorder in self._recorders:
            recorder.close()

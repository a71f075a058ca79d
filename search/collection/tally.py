"""The limits and the running count of a collection, which all its threads share."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loopwright.measure.outcome import Outcome


@dataclass
class Collection:
    """What a run of `collect` has done."""

    card: str
    measured: int = 0
    resumed: int = 0
    """How many records of the same workloads the store already had. They count towards the limits."""
    statuses: Counter[str] = field(default_factory=Counter)
    workloads: int = 0
    skipped: list[str] = field(default_factory=list)
    """Why each workload that could not be measured was left out."""
    drift: float = 0.0
    """The largest share by which an anchor kernel's slowest timing exceeded its fastest."""
    kinds: dict[str, str] = field(default_factory=dict)
    """After a renewal: for each kind that had stale records, "renewed" or still "stale"."""
    kernels: list[dict[str, Any]] = field(default_factory=list)
    """For a model: each kernel's `digest`, `region`, `uses`, fastest `time_us` and `weight` in the model's time."""
    seconds: float = 0.0
    interrupted: bool = False


class LimitReached(Exception):
    """Ends a thread's work when the collection's records or seconds are used up."""


class Tally:
    def __init__(
        self,
        card: str,
        records: float = math.inf,
        deadline: float = math.inf,
        progress: Callable[[Collection], None] | None = None,
    ) -> None:
        self.report, self.lock = Collection(card), threading.RLock()
        self._left, self._deadline, self._progress = records, deadline, progress

    def stop(self) -> None:
        self._deadline = -math.inf

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise LimitReached

    def reserve(self, wanted: int) -> int:
        """Reserve up to `wanted` of the records that the limit still allows, and return how many were granted."""
        with self.lock:
            if self._left <= 0:
                raise LimitReached
            granted = int(min(wanted, self._left))
            self._left -= granted
            return granted

    def give_back(self, unused: int) -> None:
        with self.lock:
            self._left += unused

    def note(self, outcome: Outcome | None = None, resumed: int = 0) -> None:
        with self.lock:
            self.report.resumed += resumed
            if outcome:
                self.report.measured += outcome.status.is_recorded
                self.report.statuses[outcome.status.value] += 1
            if self._progress:
                self._progress(self.report)

"""A trial: one candidate, and what became of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from loopwright.datasets.records import Choice
from loopwright.ir.schedule import Schedule
from loopwright.measure.outcome import Status
from loopwright.search.space import Key


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    decisions: Mapping[str, Choice]
    status: Status
    time_us: float | None
    """None if it failed."""
    measured: bool
    """If not, the time is the model's and the schedule was not run."""
    predicted_us: float
    """What the model expected beforehand."""
    message: str = ""
    reused: bool = False
    """Whether the store already had this machine code's outcome."""

    @property
    def key(self) -> Key:
        return tuple(self.decisions.items())

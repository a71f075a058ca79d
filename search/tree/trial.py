"""A trial: one candidate, and what became of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from loopwright.datasets.records.record import Choice
from loopwright.ir.schedule.kernels import Members
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.outcome import Status
from loopwright.search.tree.decision_tree import Candidate, Key


class KernelTime(NamedTuple):
    members: Members
    time_us: float | None
    """The time of all its launches, or None if it failed."""


def time_label(*, measured: bool, composed: bool) -> str:
    """Return the word that must stand beside a time wherever it is shown."""
    return "measured" if measured else "composed" if composed else "predicted"


@dataclass(frozen=True)
class Trial:
    candidate: Candidate = field(repr=False)
    status: Status
    time_us: float | None
    """The time, or None if the candidate failed."""
    measured: bool
    """Whether the whole schedule was run. If not, the time is `composed`, or else the model's prediction."""
    predicted_us: float
    """What the model expected beforehand."""
    message: str = ""
    reused: bool = False
    """Whether the store already had this machine code's outcome."""
    kernels: tuple[KernelTime, ...] = field(default=(), repr=False)
    """The measured time of each kernel, in a search that times kernels alone."""

    @property
    def composed(self) -> bool:
        """Whether the time is the sum of those of its kernels, each measured alone."""
        return len(self.kernels) > 1

    @property
    def label(self) -> str:
        return time_label(measured=self.measured, composed=self.composed)

    @property
    def schedule(self) -> Schedule:
        return self.candidate.schedule

    @property
    def decisions(self) -> Mapping[str, Choice]:
        return self.candidate.answers

    @property
    def key(self) -> Key:
        return self.candidate.key


def fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials that have a time, fastest first. Ties keep their order."""
    return sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us or 0)

"""What came of trying a kernel, and the protocol of whatever tries it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, TypeVar

from loopwright.support.errors import DeviceError

Code = TypeVar("Code", contravariant=True)


class Status(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile error"
    LAUNCH_ERROR = "launch error"
    WRONG = "wrong"
    TIMEOUT = "timeout"
    NOT_RUN = "not run"
    """The machine lacked memory or disk at the time. That says nothing of the kernel, so no record has it."""
    UNCHECKED = "unchecked"
    """No check of the kernel could fail, so it was not timed. No record has this either."""

    @property
    def is_recorded(self) -> bool:
        return self not in (Status.NOT_RUN, Status.UNCHECKED)


class UncheckedError(DeviceError):
    """A pipeline's kernels cannot be measured, because no check of them could fail."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    samples_us: tuple[float, ...] = ()
    """Only a kernel that passed the check has any."""
    message: str = ""

    @property
    def time_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.samples_us else None


class Bench(Protocol[Code]):
    """Holds one pipeline's inputs and reference. It lives in a worker, which a kernel may crash or hang."""

    def measure(self, binary: Code, slow_us: float) -> Outcome:
        """Check a kernel and time it. One that takes over `slow_us` is launched only once."""

    def race(self, binaries: Sequence[Code]) -> list[Outcome]:
        """Check kernels again and time them at length, in turns."""

    def close(self) -> None:
        """Give the card's memory back, for other processes."""

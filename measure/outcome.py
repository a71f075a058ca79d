"""The result of trying a kernel, and the protocol of the benches that check and time kernels."""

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
    """The machine ran out of memory or disk. That says nothing about the kernel, so it is never stored."""
    UNCHECKED = "unchecked"
    """No check of the kernel could fail, so it was not timed. It is never stored either."""

    @property
    def is_recorded(self) -> bool:
        return self not in (Status.NOT_RUN, Status.UNCHECKED)


class UncheckedError(DeviceError):
    """A pipeline's kernels cannot be measured, because no check of them could fail."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    samples_us: tuple[float, ...] = ()
    """The measured times. It is empty unless the kernel passed the check."""
    message: str = ""

    @property
    def time_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.samples_us else None


class Bench(Protocol[Code]):
    """Checks and times the kernels of one pipeline, whose inputs and reference it holds.

    It lives in a worker process, because a kernel may crash or hang.
    """

    def measure(self, binary: Code, slow_us: float) -> Outcome:
        """Check a kernel and time it.

        A kernel that is slower than `slow_us` gets only a rough time, from one launch.
        """

    def race(self, binaries: Sequence[Code]) -> list[Outcome]:
        """Check the kernels again and time them at length, interleaved so that they can be compared."""

    def close(self) -> None:
        """Free the GPU memory that the bench holds."""

"""The one timer, for our kernels and their rivals alike: device time, with host gaps excluded."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import cupy

from loopwright.ir.errors import DeviceError
from loopwright.measure.support import spin

MAX_BATCH_CALLS: Final = 50
MAX_ROTATIONS: Final = 64
LONG_CALL_US: Final = 1e5
"""One sample of so long a call is as good as many."""
_ATTEMPTS: Final = 8


@contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    """Names what is launched inside it, for Nsight."""
    cupy.cuda.nvtx.RangePush(name)
    try:
        yield
    finally:
        cupy.cuda.nvtx.RangePop()


def rotations(input_bytes: int, l2_bytes: int) -> int:
    """How many copies of the inputs to take in turn, so that no call finds its own still in L2."""
    return min(MAX_ROTATIONS, math.ceil(3 * l2_bytes / max(input_bytes, 1)))


class Stopwatch:
    """Times one call, made on CuPy's current stream."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self._host_us = 40.0

    def once(self) -> tuple[float, bool]:
        """One call, exactly, and whether the host was so slow to queue it that it may look slower than it is."""
        return self._batch(1)

    def sample(self, calls: int) -> float:
        """The mean over `calls` in a row, all of them queued before the first began."""
        for _ in range(_ATTEMPTS):
            microseconds, had_gaps = self._batch(calls)
            if not had_gaps:
                return microseconds
        raise DeviceError("a call cannot be timed without host gaps, because it waits for the device")

    def _batch(self, calls: int) -> tuple[float, bool]:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        spin(100 + 1.5 * self._host_us * calls)
        began = time.perf_counter()
        start.record()
        for _ in range(calls):
            self._call()
        stop.record()
        had_gaps = bool(start.done)
        host_us = (time.perf_counter() - began) * 1e6 / calls
        self._host_us = max(host_us, 2 * self._host_us) if had_gaps else max(host_us, self._host_us / 2)
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) * 1e3 / calls, had_gaps


def time_in_turns(calls: Sequence[Callable[[], object]], rounds: int, batch_us: float) -> list[list[float]]:
    """Microseconds a call, one sample a round. Rivals take turns, so that a drifting clock hits them alike."""
    watches = [Stopwatch(call) for call in calls]
    firsts = [watch.once() for watch in watches]
    sizes = [min(MAX_BATCH_CALLS, math.ceil(batch_us / us)) for us, _ in firsts]
    samples = [[us] if us >= LONG_CALL_US and not had_gaps else [] for us, had_gaps in firsts]
    for number in range(rounds):
        for turn in range(len(calls)):
            rival = (turn + number) % len(calls)  # no rival always follows the same hot one at the start
            if not samples[rival] or samples[rival][0] < LONG_CALL_US:
                with nvtx_range("time"):
                    samples[rival].append(watches[rival].sample(sizes[rival]))
    return samples

"""The one timer, for our kernels and their rivals alike: device time, with host gaps excluded."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import cupy

from loopwright.measure.timing.helper_kernels import spin
from loopwright.measure.timing.turns import take_turns
from loopwright.support.errors import DeviceError

_ATTEMPTS: Final = 8


@contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    """Names what is launched inside it, for Nsight."""
    cupy.cuda.nvtx.RangePush(name)
    try:
        yield
    finally:
        cupy.cuda.nvtx.RangePop()


class Stopwatch:
    """Times one call, made on CuPy's current stream."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self._host_us = 40.0

    def once(self) -> tuple[float, bool]:
        """One call, exactly, and whether the host was so slow to queue it that it may look slower than it is."""
        return self._batch(1)

    def sample(self, calls: int) -> float:
        """The mean over `calls` in a row, all of them queued before the first began.

        If that keeps failing, it takes fewer: calls of many launches each can fill the driver's queue.
        """
        for attempt in range(_ATTEMPTS):
            microseconds, had_gaps = self._batch(calls)
            if not had_gaps:
                return microseconds
            calls = (calls + 1) // 2 if attempt else calls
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
    """Microseconds a call, one sample a round."""
    return take_turns([Stopwatch(call) for call in calls], rounds, batch_us, lambda: nvtx_range("time"))

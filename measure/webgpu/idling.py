"""Keeping a GPU's clock up between timings.

A graphics driver lowers the clock when the GPU is mostly idle, as it is while the host checks a result, and takes
about a second to raise it again. An H100 then runs one shader up to six times slower.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

import numpy as np

from loopwright.codegen.shaders import Binding, Dispatch
from loopwright.measure.webgpu.device import Device, Stage
from loopwright.support.errors import DeviceError

WARM_UP_SECONDS: Final = 1.5
"""How long the GPU spins before the first timing, for its clock to rise."""
PATIENCE_SECONDS: Final = 15.0
"""The idler stops if nothing has been timed for this long."""
SPIN_US: Final = 8000.0
"""The length of one spin. A timing waits at most this long, and the host's gap between spins is far shorter."""
_MOST_TURNS: Final = 1 << 24
_SPIN: Final = """
@group(0) @binding(0) var<storage, read_write> state: array<u32>;
@compute @workgroup_size(64) fn spin(@builtin(global_invocation_id) id: vec3u) {
    var x = id.x | 1u;
    let turns = state[0];
    for (var turn = 0u; turn < turns; turn++) { x = (x * 1664525u) ^ (x >> 7u); }
    if (x == 0u) { state[1] = x; }
}"""


class Idler:
    """A thread that spins the GPU, except while something is timed."""

    def __init__(self, device: Device) -> None:
        self._device, self._state = device, device.allocate(8)
        dispatch = Dispatch("spin", (1024, 1, 1), threads=64, workgroup_bytes=0, bindings=(Binding(0, 0, True),))
        self._call = device.compile([Stage(_SPIN, dispatch)]).bound([self._state])
        self._gpu, self._may_spin = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._warm_at = self._until = 0.0
        self.spins = 0

    def start(self) -> None:
        self._until = time.monotonic() + PATIENCE_SECONDS
        self._may_spin.set()
        if not (self._thread and self._thread.is_alive()):
            self._warm_at = time.monotonic() + WARM_UP_SECONDS
            self._thread = threading.Thread(target=self._spin, daemon=True)
            self._thread.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait until the GPU's clock is up, and stop spinning for the length of the block."""
        self.start()
        time.sleep(max(0.0, self._warm_at - time.monotonic()))
        self._may_spin.clear()
        try:
            with self._gpu:
                yield
        finally:
            self.start()

    def stop(self) -> None:
        self._until = 0.0
        if self._thread:
            self._thread.join()

    def _spin(self) -> None:
        turns = 64.0
        with suppress(DeviceError):  # a candidate has lost the device, and its own call will say so
            while self._may_spin.wait() and time.monotonic() < self._until:
                with self._gpu:
                    self._device.write(self._state, np.array([turns], np.uint32))
                    microseconds = self._device.time_us([self._call])
                    self.spins += 1
                turns = min(max(turns * min(SPIN_US / microseconds, 4), 1), _MOST_TURNS)


@functools.cache
def idler_of(device: Device) -> Idler | None:
    """Return the device's idler, which all benches share so that none spins while another times.

    A software adapter has none, because the check needs the CPU's cores.
    """
    return None if device.adapter.is_software else Idler(device)

"""Timing several kernels in interleaved rounds, with any device's clock."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Final, Protocol

MAX_BATCH_CALLS: Final = 50
MAX_ROTATIONS: Final = 64
ROTATED_L2_SIZES: Final = 3
"""The copies of the inputs that are timed in turn add up to this many times the size of L2."""
LONG_CALL_US: Final = 1e5
"""A call that takes this long is timed only once, because more samples would add no precision."""


class Watch(Protocol):
    """Times one call on the device."""

    def once(self) -> tuple[float, bool]:
        """Time exactly one call. Also return whether the time may be too long."""

    def sample(self, calls: int) -> float:
        """Return the mean time of `calls` consecutive calls, with no gap between them."""


def rotations(input_bytes: int, l2_bytes: int) -> int:
    """Return how many copies of the inputs to cycle through, so that no call finds its inputs still in L2."""
    return min(MAX_ROTATIONS, math.ceil(ROTATED_L2_SIZES * l2_bytes / max(input_bytes, 1)))


def take_turns(
    watches: Sequence[Watch],
    rounds: int,
    batch_us: float,
    marked: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> list[list[float]]:
    """Return, for each watch, the microseconds per call in each round.

    The watches take turns, so that a drifting GPU clock affects them alike.
    """
    firsts = [watch.once() for watch in watches]
    sizes = [min(MAX_BATCH_CALLS, math.ceil(batch_us / us)) for us, _ in firsts]
    samples = [[us] if us >= LONG_CALL_US and not had_gaps else [] for us, had_gaps in firsts]
    for number in range(rounds):
        for turn in range(len(watches)):
            rival = (turn + number) % len(watches)  # each round starts with a different watch
            if not samples[rival] or samples[rival][0] < LONG_CALL_US:
                with marked():
                    samples[rival].append(watches[rival].sample(sizes[rival]))
    return samples

"""How rivals take turns at being timed, whatever the clock."""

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
"""One sample of so long a call is as good as many."""


class Watch(Protocol):
    """Times one call on the device."""

    def once(self) -> tuple[float, bool]:
        """One call, exactly, and whether it may look slower than it is."""

    def sample(self, calls: int) -> float:
        """The mean over `calls` in a row, with no gap between them."""


def rotations(input_bytes: int, l2_bytes: int) -> int:
    """How many copies of the inputs to take in turn, so that no call finds its own still in L2."""
    return min(MAX_ROTATIONS, math.ceil(ROTATED_L2_SIZES * l2_bytes / max(input_bytes, 1)))


def take_turns(
    watches: Sequence[Watch],
    rounds: int,
    batch_us: float,
    marked: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> list[list[float]]:
    """Microseconds a call, one sample a round. Rivals take turns, so that a drifting clock hits them alike."""
    firsts = [watch.once() for watch in watches]
    sizes = [min(MAX_BATCH_CALLS, math.ceil(batch_us / us)) for us, _ in firsts]
    samples = [[us] if us >= LONG_CALL_US and not had_gaps else [] for us, had_gaps in firsts]
    for number in range(rounds):
        for turn in range(len(watches)):
            rival = (turn + number) % len(watches)  # no rival always follows the same hot one at the start
            if not samples[rival] or samples[rival][0] < LONG_CALL_US:
                with marked():
                    samples[rival].append(watches[rival].sample(sizes[rival]))
    return samples

"""How far two timings of one schedule lie apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopwright.datasets.records.record import Origin, Record


class Spread(NamedTuple):
    """Of the difference between two times, as a share of the shorter."""

    pairs: int
    median: float
    ninth_decile: float


def spread(pairs: Sequence[tuple[float | None, float | None]]) -> Spread:
    """A kernel that failed only once is infinitely far from itself."""
    gaps = [max(a, b) / min(a, b) - 1 if a and b else math.inf if a or b else 0.0 for a, b in pairs]
    return Spread(len(gaps), *map(float, np.quantile(gaps or [0.0], [0.5, 0.9], method="higher")))


def repeat_noise(records: Sequence[Record]) -> Spread:
    first = {(r.digest, r.card, r.code_hash): r.time_us for r in reversed(records) if not r.repeat}
    repeats = [((r.digest, r.card, r.code_hash), r.time_us) for r in records if r.origin == Origin.REPEAT]
    return spread([(first[key], time_us) for key, time_us in repeats if key in first])

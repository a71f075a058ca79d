"""A schedule as a vector of numbers."""

from __future__ import annotations

import math
from typing import Final

import numpy as np
from numpy.typing import NDArray

from loopwright.cost_model.analytic import LAUNCH_US, Terms, terms
from loopwright.cost_model.counting import count
from loopwright.cost_model.counts import Counts
from loopwright.ir.schedule import Schedule

_DERIVED: Final = ("waves", "last_wave_fill", "sm_balance", "resident_warps", "sm_bytes_in_flight", "register_slack")
FEATURE_NAMES: Final = (
    "analytic_us",
    "launches",
    "other_launches_us",
    "other_launches_blocks",
    "other_launches_round_trips",
    *Counts.__match_args__,
    *(f"{name}_us" for name in Terms._fields),
    *_DERIVED,
)
"""After the first five, all describe the launch that the analytic model finds slowest."""


def features(schedule: Schedule) -> NDArray[np.float64]:
    target = schedule.target
    launches = [(terms(counts := count(launch, target), target), counts) for launch in schedule.plan.launches]
    if not launches:
        return np.array([LAUNCH_US] + [0.0] * (len(FEATURE_NAMES) - 1))
    *others, (times, main) = sorted(launches, key=lambda pair: pair[0].total_us)
    others_us = sum(pair[0].total_us for pair in others)
    sm_blocks = main.blocks / target.sms
    waves, resident_threads = sm_blocks / main.resident_blocks, main.threads * min(main.resident_blocks, sm_blocks)
    return np.array(
        [
            times.total_us + others_us,
            len(launches),
            others_us,
            sum(counts.blocks for _, counts in others),
            sum(counts.round_trips for _, counts in others),
            *vars(main).values(),
            *times,
            waves,
            waves / math.ceil(waves),
            sm_blocks / math.ceil(sm_blocks),
            resident_threads / 32,
            resident_threads * main.bytes_in_flight,
            main.register_cap / main.wanted_registers,
        ]
    )

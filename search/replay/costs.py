"""What a replayed trial would have cost in time, where its file does not say."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import Final

from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.timing.bench import BATCH_US, ROUNDS
from loopwright.search.tree.trial import Trial
from loopwright.support.file_cache import cached, digest

COMPILED_SAMPLES: Final = 3
CHECK_SECONDS: Final = 0.008
"""How long a busy H200 takes to load a kernel and check it."""


def compile_seconds(schedules: Sequence[Schedule]) -> float:
    """Return the median time that one core here takes to compile these. It is cached, so that runs agree."""

    def timed(schedule: Schedule) -> float:
        began = time.monotonic()
        compile_schedule(schedule, reuse=False)
        return time.monotonic() - began

    def make() -> bytes:
        return str(statistics.median(map(timed, schedules))).encode()

    key = digest("compile seconds", compiler_version(), *(schedule.to_json() for schedule in schedules))
    return float(cached("features", key, make))


def trial_seconds(compiling: float, trial: Trial) -> float:
    """Return the time to compile, check and time a trial's kernels, if compiling each takes `compiling` seconds."""
    times_us: Sequence[float | None] = [kernel.time_us for kernel in trial.kernels] or [trial.time_us]
    return compiling * len(times_us) + CHECK_SECONDS + ROUNDS * max(BATCH_US, sum(filter(None, times_us))) / 1e6

"""Which of a pipeline's stages each launch of a schedule works on, so that its time can be credited to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright.ir.schedule.schedule import Schedule


class KernelTime(NamedTuple):
    stages: frozenset[str]
    time_us: float
    """With the launches that only prepare for it, such as one that packs an operand or makes partial sums."""


def stages_by_launch(schedule: Schedule) -> tuple[frozenset[str], ...]:
    """Return the traced stages of each launch. One that has none gets those of the launch that reads its results."""
    nests, traced = schedule.nests, {stage.name for stage in schedule.pipeline.stages}

    def served(name: str) -> frozenset[str]:
        members = nests.kernel(nests[name])
        readers = (reader.name for member in members for reader in nests.readers(member) if reader.name not in members)
        return frozenset(members & traced) or frozenset().union(*map(served, readers))

    return tuple(served(x.stage) if x.stage in nests.by_name else frozenset() for x in schedule.plan.launches)


def times_by_stage(launches: Sequence[frozenset[str]], times_us: Sequence[float]) -> dict[str, KernelTime]:
    """Return the time of each stage's kernel, given the stages and the time of each launch."""
    totals: dict[frozenset[str], float] = {}
    for stages, time_us in zip(launches, times_us, strict=True):
        totals[stages] = totals.get(stages, 0.0) + time_us
    return {stage: KernelTime(stages, time_us) for stages, time_us in totals.items() for stage in stages}

"""A model's distinct kernels, each with its weight in the model's time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

from loopwright.cost_model.models.protocol import CostModel, checked_predictions
from loopwright.datasets.records.record import Setting
from loopwright.datasets.records.store import Store
from loopwright.ir.hardware.target import Target
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.ir.schedule.parts import cut
from loopwright.measure.runtime.device import Card
from loopwright.search.collection.collector import Job
from loopwright.search.space import Space
from loopwright.support.errors import ScheduleError

FEWEST_RECORDS: Final = 8
"""Even the lightest kernel gets so many, if there are enough for all, so that its weight is near the truth."""


class ModelKernel(NamedTuple):
    pipeline: Pipeline
    region: str
    """The name of the first region that has it."""
    uses: int
    """How often one pass through the model runs it."""
    predicted_us: float
    """The time of its default schedule."""


def kernels_of_model(regions: Mapping[Pipeline, int], target: Target, model: CostModel) -> list[ModelKernel]:
    """Cut the default schedule of each region into kernels, and return those with the most time first."""
    uses, first = Counter[Pipeline](), dict[Pipeline, ModelKernel]()
    for region, count in regions.items():
        schedules = [whole := Space(region, target).default.schedule]
        with suppress(ScheduleError):  # it is then measured whole
            schedules = [part.schedule for part in cut(whole)]
        for schedule in schedules:
            uses[schedule.pipeline] += count
            if schedule.pipeline not in first:
                (time_us,) = checked_predictions(model, [model.describe(schedule)])
                first[schedule.pipeline] = ModelKernel(schedule.pipeline, region.name, 0, float(time_us))
    kernels = (kernel._replace(uses=uses[pipeline]) for pipeline, kernel in first.items())
    return sorted(kernels, key=lambda kernel: -kernel.uses * kernel.predicted_us)


def jobs_for(kernels: Sequence[ModelKernel], records: int | None, each: int | None) -> list[Job]:
    """Give each kernel `each` schedules or, if that is None, a few and a share of `records` by its predicted time."""
    if each is not None:
        return [Job(kernel.pipeline, each) for kernel in kernels]
    times = [kernel.uses * kernel.predicted_us for kernel in kernels]
    fewest = max(1, min(FEWEST_RECORDS, (records or 0) // len(kernels)))
    spare = max(0, (records or 0) - fewest * len(kernels))
    return [Job(x.pipeline, fewest + int(spare * us / sum(times))) for x, us in zip(kernels, times, strict=True)]


def weighed(kernels: Sequence[ModelKernel], store: Store, card: Card) -> list[dict[str, Any]]:
    """Return each kernel's fastest stored time, and its share of those times' sum, heaviest first."""
    setting, rows = Setting.of(card), list[dict[str, Any]]()
    for kernel in kernels:
        records = store.records_of(digest := fingerprint(kernel.pipeline), setting)
        best_us = min((record.time_us for record in records if record.time_us), default=None)
        rows.append({"digest": digest, "region": kernel.region, "uses": kernel.uses, "time_us": best_us})
    total = sum(row["uses"] * (row["time_us"] or 0) for row in rows)
    rows = [{**row, "weight": row["time_us"] and row["uses"] * row["time_us"] / total} for row in rows]
    return sorted(rows, key=lambda row: -(row["weight"] or 0))

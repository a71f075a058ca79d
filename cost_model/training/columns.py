"""Columns that a written dataset may have beside its records: features, and source text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.cost_model.features.description import FEATURE_NAMES, slowest_launch
from loopwright.cost_model.training.examples import cached_features
from loopwright.datasets.records.record import Record, in_chunks
from loopwright.measure.binaries.binary import source_of
from loopwright.measure.workers.resources import Cores
from loopwright.support.errors import CompileError


def extra_columns(records: Sequence[Record], cores: Cores, *, with_features: bool, with_source: bool) -> dict[str, Any]:
    """Return the features or the source that today's compiler gives each record.

    They are empty if it refuses the steps.
    """
    columns: dict[str, Any] = {}
    if with_features:
        rows = np.array(_gathered(_features, records, cores), np.float32).reshape(-1, len(FEATURE_NAMES))
        columns |= {f"feature_{name}": column for name, column in zip(FEATURE_NAMES, rows.T, strict=True)}
    if with_source:
        columns["source"] = _gathered(_sources, records, cores)
    return columns


def _gathered(task: Any, records: Sequence[Record], cores: Cores) -> list[Any]:
    values = [value for chunk in cores.map(task, in_chunks(records), list[Any]()) for value in chunk]
    if len(values) < len(records):
        raise CompileError("a worker crashed while it replayed the records")
    return values


def _features(records: Sequence[Record]) -> list[Any]:
    found, missing = cached_features(records), np.full(len(FEATURE_NAMES), math.nan)
    return [slowest_launch(found[number]) if number in found else missing for number in range(len(records))]


def _sources(records: Sequence[Record]) -> list[Any]:
    return [source_of(schedule) if (schedule := record.replayed()) else "" for record in records]

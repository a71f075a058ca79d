"""Measurements as a pandas table: the shipped ones, or your own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pandas as pd

from loopwright.datasets import files, tables
from loopwright.ir.errors import ArgumentError
from loopwright.ir.formats import schedule_from_parts
from loopwright.ir.schedule import Schedule

__all__ = ["load", "save", "schedule"]


def load(*sources: files.Source) -> pd.DataFrame:
    """The shipped dataset, or these stores, Parquet files, CSV files and tables, merged with no duplicates."""
    return tables.to_table(files.read(sources))


def save(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the records' own columns as `.parquet` or `.csv`, or add them to a `.sqlite` store."""
    records = files.read([table])
    files.check_replaceable(Path(path).expanduser(), records)
    files.write(records, path)


def schedule(row: Any) -> Schedule:
    """Replay one row of a table, from `iloc` or `itertuples`."""
    parts = [getattr(row, column, None) for column in ("pipeline", "target", "steps")]
    if not all(isinstance(part, str) for part in parts):
        raise ArgumentError(
            f"expected one row of a dataset, with its pipeline, target and steps, not {type(row).__name__}"
        )
    return schedule_from_parts(*map(str, parts))

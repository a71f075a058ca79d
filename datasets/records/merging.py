"""Merging tables without losing a record, or a cell of a column that the user added."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Final, NamedTuple

import pandas as pd

from loopwright.datasets.records import tables
from loopwright.datasets.records.record import Record, identity

ROUNDING: Final = 1e-12
"""A spreadsheet keeps 15 digits, so numbers this close are the same."""


class Dataset(NamedTuple):
    records: list[Record]
    extras: pd.DataFrame
    """The columns that are no part of a record, with a row for each record."""

    def as_table(self) -> pd.DataFrame:
        table = tables.to_table(self.records)
        for name in self.extras.columns.intersection(table.columns):  # labels that the user has changed
            table[name] = self.extras[name].astype(object).where(self.extras[name].notna(), table[name]).astype("str")
        return pd.concat([table, self.extras.drop(columns=table.columns, errors="ignore")], axis="columns")


def distinct(records: Iterable[Record]) -> list[Record]:
    """Return the first of each set of duplicates."""
    found: dict[Hashable, Record] = {}
    for record in records:
        found.setdefault(identity(record), record)
    return list(found.values())


def merged(parts: Sequence[Dataset], recomputed: Collection[str] = ()) -> Dataset:
    """Keep the first of each set of duplicates, and fill its empty cells from the others.

    In the `recomputed` columns, the last value counts.
    """
    records, extras, numbers = _stacked(parts)
    kept = distinct(records)
    if len(kept) == len(records) or extras.columns.empty:
        return Dataset(kept, extras.iloc[: len(kept)])
    groups = extras.groupby(numbers)
    newest = {name: groups[name].last() for name in recomputed}
    return Dataset(kept, groups.first().assign(**newest).reset_index(drop=True))


def first_conflict(parts: Sequence[Dataset], recomputed: Collection[str]) -> str | None:
    """Describe a value that `merged` would lose, since duplicates disagree about it."""
    records, extras, numbers = _stacked(parts)
    repeated = numbers[numbers.duplicated(keep=False)]
    versions = {records[row]: row for row in reversed(repeated.index)}  # exact copies, the usual case, are skipped
    differing = numbers[sorted(versions.values())].loc[lambda some: some.duplicated(keep=False)].index
    own = pd.DataFrame([records[row] for row in differing], differing, Record._fields, object)
    # The digest stands for the pipeline, whose name is no part of what was measured.
    for name, column in (*own.drop(columns="pipeline").items(), *extras.loc[repeated.index].items()):
        if name in recomputed:
            continue
        firsts: dict[int, tuple[int, Any]] = {}
        for row, value in column.dropna().items():
            first_row, first = firsts.setdefault(numbers.iat[row], (row, value))
            if first_row != row and not _is_same(first, value):
                return f"record {first_row + 1} has {str(first)[:40]!r} as its {name}, and not {str(value)[:40]!r}"
    return None


def _stacked(parts: Sequence[Dataset]) -> tuple[list[Record], pd.DataFrame, pd.Series]:
    """Return all the rows, and for each a number that it shares with its duplicates."""
    records, found = [record for part in parts for record in part.records], dict[Hashable, int]()
    numbers = pd.Series([found.setdefault(identity(record), len(found)) for record in records], dtype=int)
    return records, pd.concat([part.extras for part in parts], ignore_index=True), numbers


def _is_same(first: Any, second: Any) -> bool:
    """Return whether two cells hold the same value. CSV holds as text what other tables hold as a number or a list."""
    if str(first) == str(second):
        return True
    if pd.api.types.is_list_like(first) and pd.api.types.is_list_like(second) and not isinstance(first, dict):
        return len(first) == len(second) and all(map(_is_same, first, second))
    try:
        if str(first).isdecimal() and str(second).isdecimal():
            return int(first) == int(second)
        return math.isclose(float(first), float(second), rel_tol=ROUNDING)
    except (TypeError, ValueError):
        return False

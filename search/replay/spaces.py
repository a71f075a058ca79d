"""The spaces that can be replayed: the shipped ones, those in a user's dataset, and other tuners' files."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from loopwright.datasets.records import files
from loopwright.datasets.records.labels import labels
from loopwright.datasets.records.other_tuners import Row, is_other_tuners, read_other_tuners
from loopwright.datasets.records.record import RULES_PIN, Choice, Origin, Record
from loopwright.measure.outcome import Status
from loopwright.search.replay.table import MeasuredSpace
from loopwright.search.rule_sets.named import DEFAULT_RULES
from loopwright.search.space import Space
from loopwright.search.tree.decision_tree import Key
from loopwright.support.errors import ArgumentError, Error, FormatError
from loopwright.support.file_cache import digest

BASELINES: Final = files.SHIPPED.with_name("baselines.parquet")


@dataclass(frozen=True)
class Replay:
    """The measured spaces of one workload on one card."""

    name: str
    card: str | None
    rows: Mapping[str, Sequence[Row]]
    """The measurements, by the name of the set of rules that made them."""

    @property
    def record(self) -> Record | None:
        """Any one of the records, or None for another tuner's file."""
        return next(iter(self.rows.values()))[0].record

    @functools.cached_property
    def optimum_us(self) -> float:
        return min(row.time_us for rows in self.rows.values() for row in rows if row.time_us)

    @functools.cached_property
    def digest(self) -> str:
        return digest(*(repr(row[:4]) for rules in sorted(self.rows) for row in self.rows[rules]))

    @property
    def pins(self) -> dict[str, dict[str, Choice]]:
        """For each set of rules, the decisions that were held fixed while its space was measured."""
        return {rules: _pins(rows[0].record.pins)[1] if rows[0].record else {} for rules, rows in self.rows.items()}

    def by_key(self, rules: str) -> dict[Key, Row]:
        """Return the rows of one set of rules by their answers. Of two with the same answers, the first is kept."""
        found: dict[Key, Row] = {}
        for row in self.rows[rules]:
            found.setdefault(tuple(row.answers.items()), row)
        return found

    def table(self, rules: str) -> MeasuredSpace:
        record = self.rows[rules][0].record
        try:
            return MeasuredSpace(self.by_key(rules), _defaults(record) if record else {})
        except FormatError as error:
            raise FormatError(f"cannot replay {self.name}: {error}") from None


@functools.cache
def shipped() -> dict[str, Replay]:
    sources = [path for path in (files.SHIPPED, BASELINES) if path.exists()]
    return {replay.name: replay for replay in _of_records(files.read(sources, origin=Origin.EXHAUSTIVE))}


def from_file(path: Path) -> list[Replay]:
    with suppress(OSError):  # the reader names the cause
        if is_other_tuners(path):
            rows, card = read_other_tuners(path)
            return [Replay(path.name.partition(".json")[0] or path.name, card, {DEFAULT_RULES: rows})]
    if not (found := _of_records(files.read([path], origin=Origin.EXHAUSTIVE))):
        raise ArgumentError(f"{path} holds no measured space; make one with `loopwright collect --exhaustive`")
    return found


def _of_records(records: Sequence[Record]) -> list[Replay]:
    """Group exhaustive records into replays. A baseline's space joins each default space of its workload and card."""
    groups: defaultdict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for r in records:
        groups[r.pipeline, r.card, r.pins].append(Row(json.loads(r.decisions), Status(r.status), r.time_us, record=r))
    by_workload: defaultdict[tuple[str, str], list[tuple[str, list[Row]]]] = defaultdict(list)
    for (pipeline, card, pins), rows in groups.items():
        if any(row.time_us for row in rows):
            by_workload[pipeline, card].append((_pins(pins)[0], rows))
    found, names = [], Counter[str]()
    for (pipeline, card), spaces in by_workload.items():
        baselines = {rules: rows for rules, rows in spaces if rules != DEFAULT_RULES}
        for own in [{rules: rows} for rules, rows in spaces if rules == DEFAULT_RULES] or [{}]:
            names[name := labels(pipeline).workload] += 1
            found.append(Replay(name if names[name] == 1 else f"{name}#{names[name]}", card, own | baselines))
    return found


def _pins(text: str) -> tuple[str, dict[str, Choice]]:
    """Split a record's pins into the name of its set of rules and the pinned decisions."""
    pins = json.loads(text or "{}")
    return pins.pop(RULES_PIN, DEFAULT_RULES), pins


def _defaults(record: Record) -> Mapping[str, Choice]:
    """Return the default answers of a record's space, or none if today's rules no longer make that space."""
    rules, pins = _pins(record.pins)
    try:
        return Space(record.schedule.pipeline, record.schedule.target, pin=pins, rules=rules).default.answers
    except Error:
        return {}

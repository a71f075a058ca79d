"""Finding the spaces that can be replayed: the shipped ones, those in a user's dataset, and other tuners' files."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Final

from loopwright.datasets.records import compositions, files
from loopwright.datasets.records.labels import labels
from loopwright.datasets.records.noise import tie_margin
from loopwright.datasets.records.other_tuners import Row, is_other_tuners, read_other_tuners
from loopwright.datasets.records.record import Origin, Record, split_pins
from loopwright.measure.outcome import Status
from loopwright.search.replay.composed import measured_groupings, table_of
from loopwright.search.replay.spaces import ComposedReplay, Replay
from loopwright.search.rule_sets.named import DEFAULT_RULES
from loopwright.support.errors import ArgumentError

BASELINES: Final = files.SHIPPED.with_name("baselines.parquet")


@functools.cache
def shipped() -> dict[str, Replay]:
    records = files.read([path for path in (files.SHIPPED, BASELINES) if path.exists()])
    return {replay.name: replay for replay in of_records(records, compositions.read(compositions.SHIPPED))}


def from_file(path: Path) -> list[Replay]:
    with suppress(OSError):  # the reader names the cause
        if is_other_tuners(path):
            rows, card = read_other_tuners(path)
            return [Replay(path.name.partition(".json")[0] or path.name, card, {DEFAULT_RULES: rows})]
    if not (found := of_records(files.read([path]), compositions.read(compositions.SHIPPED))):
        raise ArgumentError(f"{path} holds no measured space; make one with `loopwright collect --exhaustive`")
    return found


def of_records(records: Sequence[Record], known: Sequence[compositions.Composition] = ()) -> list[Replay]:
    """Return the exhaustive spaces among some records, and those of the compositions whose kernels they hold."""
    found, names, noise = [], Counter[str](), tie_margin(records)
    for replay in (*_listed(records), *_composed(records, known)):
        names[replay.name] += 1
        name = replay.name if names[replay.name] == 1 else f"{replay.name}#{names[replay.name]}"
        found.append(replace(replay, name=name, noise=noise))
    return found


def _row(record: Record) -> Row:
    return Row(json.loads(record.decisions), Status(record.status), record.time_us, record=record)


def _listed(records: Sequence[Record]) -> Iterator[Replay]:
    """A baseline's space joins each default space of its workload and card."""
    groups = defaultdict[tuple[str, str, str], list[Row]](list)
    for record in (record for record in records if record.origin == Origin.EXHAUSTIVE):
        groups[record.pipeline, record.card, record.pins].append(_row(record))
    by_workload = defaultdict[tuple[str, str], list[tuple[str, list[Row]]]](list)
    for (pipeline, card, pins), rows in groups.items():
        if any(row.time_us for row in rows):
            by_workload[pipeline, card].append((split_pins(pins)[0], rows))
    for (pipeline, card), spaces in by_workload.items():
        baselines = {rules: rows for rules, rows in spaces if rules != DEFAULT_RULES}
        for own in [{rules: rows} for rules, rows in spaces if rules == DEFAULT_RULES] or [{}]:
            yield Replay(labels(pipeline).workload, card, own | baselines)


def _composed(records: Sequence[Record], known: Sequence[compositions.Composition]) -> Iterator[Replay]:
    tables = defaultdict[str, defaultdict[tuple[str, str], list[Row]]](lambda: defaultdict(list))
    for record in (record for record in records if record.origin == Origin.COMPOSED):
        tables[record.card][record.digest, record.pins].append(_row(record))
    for card, measured in tables.items():
        for pipeline in dict.fromkeys(each.pipeline for each in known):
            own = {x.rules: x for x in known if x.pipeline == pipeline and measured_groupings(x, measured)}
            rows = {
                rules: [row for table in dict.fromkeys(map(table_of, x.places)) for row in measured.get(table, ())]
                for rules, x in own.items()
            }
            if own:
                yield ComposedReplay(labels(pipeline).workload, card, rows, compositions=own)

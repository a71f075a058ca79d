"""Timing a sample of a dataset's stale records again, with today's machine code."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from loopwright.datasets.records.freshness import audit, reviewed, to_retime
from loopwright.datasets.records.record import Origin, Record, in_chunks
from loopwright.datasets.records.store import Store
from loopwright.measure.binaries.binary import CRASHED, compile_schedule
from loopwright.measure.workers.resources import Resources
from loopwright.search.collection.tally import Collection, LimitReached, Tally
from loopwright.search.tuning.recording import Entry, Recorder
from loopwright.support.errors import DeviceError


def renew(records: Sequence[Record], resources: Resources, store: Store, tally: Tally) -> Collection:
    """Time a sample of each kind's stale records again, and store the new times.

    When they are later read together with the old records, they renew each kind in which the times agree.
    """
    began, ours = time.monotonic(), [record for record in records if record.card == resources.card.name]
    if not ours:
        cards = ", ".join(sorted({record.card for record in records})) or "no card"
        raise DeviceError(f"the records are from {cards}, so {resources.card.name} cannot renew them")
    ours = _with_renewals(ours, store)  # an interrupted run may have stored some
    stale = [verdict for verdict in audit(ours, resources.cores, every_record=True) if verdict.stale]
    chosen = [record for verdict in stale if not verdict.is_renewed for record in to_retime(verdict)]
    try:
        with suppress(LimitReached):
            for chunk in in_chunks(sorted(chosen, key=lambda record: record.digest)):
                _retime(chunk, resources, store, tally)
    except KeyboardInterrupt:
        tally.report.interrupted = True
    verdicts = reviewed(stale, _with_renewals(ours, store), resources.cores)
    tally.report.kinds = {verdict.kind: verdict.state for verdict in verdicts}
    tally.report.seconds = time.monotonic() - began
    return tally.report


def _with_renewals(records: Sequence[Record], store: Store) -> list[Record]:
    return list(dict.fromkeys([*records, *store.records(Origin.RENEWAL)]))


def _retime(records: Sequence[Record], resources: Resources, store: Store, tally: Tally) -> None:
    schedules = [record.schedule for record in records]
    with closing(Recorder(schedules[0].pipeline, resources.gpus[0], store)) as recorder:
        for record, built in zip(records, resources.cores.map(compile_schedule, schedules, CRASHED), strict=True):
            tally.check_time()
            tally.reserve(1)
            tally.note(recorder.measure_again(Entry(record.steps, json.loads(record.decisions), built), Origin.RENEWAL))
    tally.report.workloads += 1

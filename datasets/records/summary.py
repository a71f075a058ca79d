"""A dataset in a few figures."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from loopwright.datasets.records.labels import FAMILIES, labels
from loopwright.datasets.records.noise import repeat_noise
from loopwright.datasets.records.record import Origin, Record, by_workload


def summarise(records: Sequence[Record]) -> dict[str, Any]:
    """Return a dataset's summary figures.

    A "measurement" is the first timing of a distinct kernel that passed the check.
    """
    first = [record for record in records if not record.repeat]
    timed = [record for group in by_workload(records) for record in group]
    families = {family: [r.digest for r in timed if labels(r.pipeline).family == family] for family in FAMILIES}
    schedules = {(r.pipeline, r.card, r.pins, r.decisions) for r in first if r.origin == Origin.EXHAUSTIVE}
    spaces = Counter((labels(pipeline).workload, card, pins) for pipeline, card, pins, _ in schedules)
    anchors = defaultdict(list)
    for record in records:
        if record.origin == Origin.ANCHOR and record.time_us:
            anchors[labels(record.pipeline).kind, record.card, record.code_hash].append(record.time_us)
    return {
        "records": len(records),
        "measurements": len(timed),
        "workloads": len({record.digest for record in timed}),
        "kinds": len({labels(record.pipeline).kind for record in timed}),
        "cards": Counter(record.card for record in records),
        "statuses": Counter(record.status for record in first),
        "origins": Counter(record.origin for record in records),
        "families": {name: {"workloads": len(set(d)), "measurements": len(d)} for name, d in families.items() if d},
        "spaces": [{"workload": w, "card": card, "schedules": n} for (w, card, _), n in sorted(spaces.items())],
        "repeat_noise": repeat_noise(records)._asdict(),
        "anchors": [
            {"name": name, "card": card, "timings": len(times), "least_us": min(times), "most_us": max(times)}
            for (name, card, _), times in sorted(anchors.items())
        ],
    }

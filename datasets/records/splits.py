"""Named splits into training and held-out records.

Each is a fixed rule over workloads, so no workload is on both sides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from loopwright.datasets.records.labels import labels
from loopwright.datasets.records.record import Record
from loopwright.support.errors import ArgumentError, unknown

ONE_IN: Final = 8
"""The split "workloads" holds out one workload in this many, chosen by its digest."""
HELD_OUT_KINDS: Final = frozenset({"row_argmax", "layernorm", "running_max", "swiglu"})
"""The split "kinds" holds out these, one of each family."""
REPLAYED: Final = frozenset({
    "adb85429a81587ddcef853b1d480c7c7", "4cb8dd65f613ad3d254601744b9e9be0", "4876460848eefe0580b82833bef434cb",
    "7f1bd2efa6fa2e81729e71cc05f1d8db", "d795f9d6646f32de5bc4d50aa308fe87", "491492e81abf4d5ffc1bdc5f5e9621dc",
    "c05c276870e40e0f237f4f98f89a4fdb", "5aac06fe59d864b80f7c230b11ef1f74", "3b0c9341acf46c5cc3c5dd782fe9e75e",
})  # fmt: skip
"""The digests of the exhaustive spaces that any release has shipped.

They are held out, because a model must not have seen a space on which it is replayed. None is ever removed, so that the
split of a stored dataset stays as it was.
"""
SPLITS: Final = ("workloads", "kinds", "kind:NAME", "none", "all")


def is_held_out(digest: str) -> bool:
    return int(digest, 16) % ONE_IN == 0 or digest in REPLAYED


def is_by_kind(name: str) -> bool:
    return name == "kinds" or (isinstance(name, str) and name.startswith("kind:"))


def split(records: Sequence[Record], name: str) -> tuple[list[Record], list[Record]]:
    """Return the records to train on, and those that are held out."""
    digests = held_out_digests(records, name)
    return [r for r in records if r.digest not in digests], [r for r in records if r.digest in digests]


def held_out_digests(records: Sequence[Record], name: str) -> set[str]:
    if name in ("workloads", "none", "all"):
        return {r.digest for r in records if name == "all" or (name == "workloads" and is_held_out(r.digest))}
    if not is_by_kind(name):
        raise ArgumentError(unknown("split", name, SPLITS))
    kinds = HELD_OUT_KINDS if name == "kinds" else {name.removeprefix("kind:")}
    digests = {record.digest for record in records if labels(record.pipeline).kind in kinds}
    if not digests and name != "kinds":
        raise ArgumentError(unknown("kind", min(kinds), sorted({labels(r.pipeline).kind for r in records})))
    return digests

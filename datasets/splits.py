"""Named splits. Each is a fixed rule over workloads, so that no workload's records lie on both sides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final

from loopwright.datasets.labels import labels
from loopwright.datasets.records import Origin, Record
from loopwright.ir.errors import ArgumentError, unknown

ONE_IN: Final = 8
HELD_OUT_KINDS: Final = frozenset({"row_argmax", "layernorm", "running_max", "swiglu"})
"""One of each family."""
SPLITS: Final = ("workloads", "kinds", "kind:NAME", "none", "all")


def is_held_out(digest: str) -> bool:
    return int(digest, 16) % ONE_IN == 0


def split(records: Sequence[Record], name: str) -> tuple[list[Record], list[Record]]:
    """The records to train on, and those held out."""
    holds_out = _rule(records, name)
    return [r for r in records if not holds_out(r)], [r for r in records if holds_out(r)]


def _rule(records: Sequence[Record], name: str) -> Callable[[Record], bool]:
    if name in ("none", "all"):
        return lambda record: name == "all"
    if name == "workloads":
        digests = {r.digest for r in records if r.origin == Origin.EXHAUSTIVE or is_held_out(r.digest)}
    elif name == "kinds":
        digests = {r.digest for r in records if labels(r.pipeline).kind in HELD_OUT_KINDS}
    elif isinstance(name, str) and name.startswith("kind:"):
        digests = {r.digest for r in records if labels(r.pipeline).kind == name[5:]}
        if not digests:
            raise ArgumentError(unknown("kind", name[5:], sorted({labels(r.pipeline).kind for r in records})))
    else:
        raise ArgumentError(unknown("split", name, SPLITS))
    return lambda record: record.digest in digests

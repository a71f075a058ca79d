"""Named splits into training and held-out records.

Each is a fixed rule. All but those by card are rules over workloads, so that no workload is on both sides.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final

from loopwright.datasets.records.labels import labels
from loopwright.datasets.records.record import Origin, Record
from loopwright.datasets.records.structures import structure
from loopwright.support.errors import ArgumentError, unknown

ONE_IN: Final = 8
"""The split "workloads" holds out one workload in this many, chosen by its digest."""
ONE_STRUCTURE_IN: Final = 5
"""The split "structures" holds out all workloads of one structure in this many."""
HELD_OUT_KINDS: Final = frozenset({"row_argmax", "layernorm", "running_max", "swiglu"})
"""The split "kinds" holds out these, one of each family."""
REPLAYED: Final = frozenset({
    "adb85429a81587ddcef853b1d480c7c7", "4cb8dd65f613ad3d254601744b9e9be0", "4876460848eefe0580b82833bef434cb",
    "7f1bd2efa6fa2e81729e71cc05f1d8db", "d795f9d6646f32de5bc4d50aa308fe87", "491492e81abf4d5ffc1bdc5f5e9621dc",
    "c05c276870e40e0f237f4f98f89a4fdb", "5aac06fe59d864b80f7c230b11ef1f74", "3b0c9341acf46c5cc3c5dd782fe9e75e",
    "d11d0aa48f7feacb967f43b38a25a9d8", "9a42142364f647319c10f39fbbeecf04", "de1494befb05784ac49e50c91767e811",
    "cb6babe27b4242140cba106fe5816f54", "046fa2f1ae167cf442f7c4bda436bf56", "40ba459972e7e6628b6c1a7eb1b48677",
    "55fbae1bb51107e793157f38bd79091a", "dbd152e8203dd5b40d8e18e73cb4ea06", "97611f3874d15fe55dc0477daf3ef88b",
    "063310346abcdcff60e75d34baeb7af6", "d9532544c2e98c5cac7f75306b6a2724", "ebdd32064049011b9be71dd3565b87c3",
    "56a45f4f6ed19d7cfe6374dff0a77793", "c6d47c4a92e41b4f4e835a8b7fbdd53b",
})  # fmt: skip
"""The digests of the exhaustive and composed spaces that any release has shipped.

They are held out, because a model must not have seen a space on which it is replayed. None is ever removed, so that the
split of a stored dataset stays as it was.
"""
SPLITS: Final = ("workloads", "structures", "kinds", "kind:NAME", "cards", "card:NAME", "none", "all")


def is_held_out(digest: str) -> bool:
    return int(digest, 16) % ONE_IN == 0 or digest in REPLAYED


def needs_refitting(name: str) -> bool:
    """Return whether a split holds out more than single workloads, so that a model's `seen` cannot show a leak."""
    return name not in ("workloads", "none", "all")


def split(records: Sequence[Record], name: str) -> tuple[list[Record], list[Record]]:
    """Return the records to train on, and those that are held out."""
    holds_out = rule(records, name)
    return [r for r in records if not holds_out(r)], [r for r in records if holds_out(r)]


def column(records: Sequence[Record], name: str) -> list[str]:
    """Return each record's side of a split, as a table names it."""
    holds_out = rule(records, name)
    return ["held_out" if holds_out(record) else "train" for record in records]


def rule(records: Sequence[Record], name: str) -> Callable[[Record], bool]:
    """Return the test of whether a split holds a record out. A name that these records lack is refused."""
    match str(name).partition(":"):
        case "workloads", "", _:
            replayed = {record.digest for record in records if record.origin == Origin.COMPOSED}
            return lambda record: is_held_out(record.digest) or record.digest in replayed
        case "structures", "", _:
            return lambda record: int(structure(record.pipeline), 16) % ONE_STRUCTURE_IN == 0
        case "kinds", "", _:
            return lambda record: labels(record.pipeline).kind in HELD_OUT_KINDS
        case "kind", ":", kind:
            if kind not in (kinds := sorted({labels(record.pipeline).kind for record in records})):
                raise ArgumentError(unknown("kind", kind, kinds))
            return lambda record: labels(record.pipeline).kind == kind
        case "cards", "", _:
            counts = Counter(sorted(record.card for record in records))
            if len(counts) < 2:
                raise ArgumentError("the split 'cards' needs records from two models of card or more")
            commonest = counts.most_common(1)[0][0]
            return lambda record: record.card != commonest
        case "card", ":", word:
            cards = sorted({record.card for record in records})
            if not (named := {card for card in cards if word and word.lower() in card.lower()}):
                raise ArgumentError(unknown("card", word, cards))
            return lambda record: record.card in named
        case "none" | "all", "", _:
            return lambda record: name == "all"
    raise ArgumentError(unknown("split", name, SPLITS))

"""Whether the later passes over a row share its kernel, and where the row waits for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from loopwright.ir.expr import Load
from loopwright.ir.index import Var
from loopwright.ir.nests import Nests
from loopwright.ir.stage import Stage
from loopwright.search.decisions import Choose
from loopwright.search.rules.fusion import Follower, followers
from loopwright.search.rules.memory import Peel
from loopwright.search.rules.structure import is_gather, is_read_once, keeps_order, state_bytes
from loopwright.search.rules.tiling import Demand

MAX_HELD_LOADS: Final = 4
SMALL_POINTS: Final = 1 << 20
"""Below this, a launch saved is worth more than a card kept busy."""


@dataclass(frozen=True)
class Row:
    """How a stage walks the terms of one result."""

    stage: Stage
    axes: Sequence[Var]
    peel: Peel | None

    def match(self, follower: Follower) -> tuple[Load, list[Var]] | None:
        """If a follower can take these very loops: its read of the row, and its own axes in this order."""
        if keeps_order(self.stage) or keeps_order(follower.stage):
            return None
        found = (self._read_by(follower, load) for load in ([self.peel.load] if self.peel else self.stage.loads))
        return next((each for each in found if each and set(each[1]) == set(follower.own_axes)), None)

    def repeat(self, follower: Follower, load: Load) -> Load | None:
        """The follower's read of what its thread has read before, at `load`."""
        match, found = self.match(follower), self._read_by(follower, load)
        return found[0] if match and found and found[1] == match[1] and not is_gather(load) else None

    def _read_by(self, follower: Follower, load: Load) -> tuple[Load, list[Var]] | None:
        found = follower.reading(load) if is_read_once(self.stage, load) else None
        return found and (found[0], [found[1][axis] for axis in self.axes if axis.extent > 1])


@dataclass(frozen=True)
class Fusion:
    """The followers that share a kernel, and the loads that they repeat."""

    demand: Demand
    following: Sequence[Follower] = ()
    held: Sequence[Load] = ()
    hold: str = "again"
    """Where those wait: in a "register", "parked" in shared memory, or nowhere, to be read "again"."""

    @property
    def crosses(self) -> bool:
        return any(follower.crosses for follower in self.following)


def choose_fusion(nests: Nests, row: Row, alone: Demand, possible: Sequence[Follower], choose: Choose) -> Fusion:
    stage, target = row.stage, alone.target
    # A reduction across rows needs each thread to see the same columns in every row, which peeling undoes.
    options = {} if row.peel else _ways(nests, row, alone, possible)
    options = options or _ways(nests, row, alone, [follower for follower in possible if not follower.crosses])
    fills_card = stage.size * target.cluster_blocks >= target.sms * (1 if alone.is_inner else 16)
    if options and choose("fuse", [True, False], fills_card or stage.size * stage.depth < SMALL_POINTS):
        return options[choose("hold", list(options), next(iter(options)))]
    epilogues = followers(nests, stage, 1)
    return Fusion(alone, epilogues if options or not epilogues or choose("fuse", [True, False], True) else ())


def _ways(nests: Nests, row: Row, alone: Demand, following: Sequence[Follower]) -> dict[str, Fusion]:
    """Each place for the row in which it fits under some tiling."""
    wide = [follower for follower in following if follower.own_axes]
    if not wide:
        return {}
    held = [load for load in row.stage.loads if any(row.repeat(follower, load) for follower in wide)][:MAX_HELD_LOADS]
    row_states = sum(state_bytes(f.stage) for f in wide if f.stage.reducer and not f.crosses)
    whole = replace(
        alone,
        is_whole=True,
        state_bytes=alone.state_bytes + row_states,
        crossing_words=sum(state_bytes(follower.stage) // 4 for follower in wide if follower.crosses),
        may_cluster=alone.may_cluster and not any(follower.stage.scan_axis for follower in wide),
    )
    stored = [load.dtype if load.tensor in nests.pipeline.arrays else load.dtype.held for load in held]
    demands = {
        "register": replace(whole, held_words=sum(max(1, dtype.bytes // 4) for dtype in stored)),
        "parked": replace(whole, parked_bytes=sum(dtype.bytes for dtype in stored)),
        "again": whole,
    }
    places = ["register"] if whole.crossing_words else list(demands) if held else ["again"]
    return {
        place: Fusion(demands[place], following, () if place == "again" else held, place)
        for place in places
        if demands[place].lane_choices()
    }

"""Which later stages can run in a stage's kernel, straight after it."""

from __future__ import annotations

import math
from typing import Final, NamedTuple

from loopwright.ir.errors import ScheduleError
from loopwright.ir.frames import find_frame
from loopwright.ir.index import Var
from loopwright.ir.nest import Nests
from loopwright.ir.stage import Stage
from loopwright.search.rules.structure import product_axes

MAX_FOLLOWERS: Final = 16


class Follower(NamedTuple):
    stage: Stage
    own_axes: tuple[Var, ...]
    """The axes that the host lacks: none for an epilogue, the row for softmax's later passes."""


def followers(nests: Nests, host: Stage, widest: int) -> list[Follower]:
    """The consumers that need nothing but the host's results, each other's, and what earlier kernels made.

    For each of the host's results, one may reduce or write up to `widest` elements.
    """
    members = [(host, {axis.name: axis.name for axis in host.axes})]
    found: list[Follower] = []
    held = {host.name}
    for nest in nests:
        stage = nest.stage
        if nest.place or nest.is_shaped or stage is host or held.isdisjoint(stage.sources) or not stage.size:
            continue
        if not all(source in held or _is_made_earlier(nests, source) for source in stage.sources):
            continue
        try:
            frame = find_frame(stage, members)
        except ScheduleError:
            continue
        own = tuple(a for a in stage.axes + stage.reduce_axes if a.extent > 1 and a.name not in frame.values())
        if stage.reducer and (own != tuple(a for a in stage.reduce_axes if a.extent > 1) or product_axes(stage)):
            continue
        if math.prod(axis.extent for axis in own) <= widest and len(found) < MAX_FOLLOWERS:
            found.append(Follower(stage, own))
            if stage.reducer or not own:  # a whole row of results is not kept for later readers
                held.add(stage.name)
                members.append((stage, frame))
    return found


def _is_made_earlier(nests: Nests, tensor: str) -> bool:
    nest = nests.by_name.get(tensor)
    return nest is None or nest.place is not None or nest.is_shaped

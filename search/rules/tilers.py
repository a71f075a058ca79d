"""Tilers: functions that shape only the loops of a kernel's anchor, and leave its other stages to the place phase."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.fusion import Consumer, fusable_consumers
from loopwright.search.rules.grouping import Group
from loopwright.search.rules.placing import place
from loopwright.search.tree.decisions import Choose, Rule
from loopwright.support.errors import ArgumentError


@dataclass
class Tiler:
    """A rule that is given the anchor of a group, and whose result gets the group's other stages placed in it."""

    function: Rule

    def __call__(self, schedule: Schedule, name: str, choose: Choose, group: Group | None = None) -> Schedule | None:
        group = group or Group(name)
        tiled = self.function(schedule, group.anchor, choose)
        return with_group(schedule, tiled, group) if isinstance(tiled, Schedule) else tiled


def tiler(function: Rule) -> Tiler:
    """Make a rule of a function that only splits, reorders and binds the loops of the stage that it is given.

    The stage's producers are then computed in its tiles, and the maps that follow it run in its kernel.
    """
    if not callable(function):
        raise ArgumentError(f"lw.tiler takes a function of a schedule, a stage's name and `choose`, not {function!r}")
    made = Tiler(function)
    functools.update_wrapper(made, function, updated=())
    return made


def with_group(before: Schedule, tiled: Schedule, group: Group, *, with_totals: bool = False) -> Schedule:
    """Place the group, and the anchor's epilogues, in the loops that the anchor has in `tiled`.

    A tiler may have placed some of them itself, or moved the anchor's work to a new stage. Then nothing more is placed.
    """
    anchor, after = before.nests[group.anchor].stage, tiled.nests
    untouched = [after.by_name.get(producer.name) is before.nests[producer.name] for producer in group.producers]
    if not all(untouched) or anchor.name not in after.by_name or after[anchor.name].place:
        return tiled
    if after[anchor.name].stage.reduce_axes != anchor.reduce_axes:
        return tiled
    return place(tiled, group, epilogues_of(tiled, anchor.name, with_totals=with_totals))


def epilogues_of(schedule: Schedule, anchor: str, *, with_totals: bool) -> list[Consumer]:
    """Return the maps that can follow the anchor and, `with_totals`, the reductions of all of its results."""
    stage = schedule.stage(anchor)
    found = fusable_consumers(schedule.nests, stage, 1, crossing=with_totals, target=schedule.target)
    return [consumer for consumer in found if not consumer.reduces_across or consumer.stage.size == 1]


def choose_totals(schedule: Schedule, anchor: str, choose: Choose) -> bool:
    """Decide whether reductions of all of the anchor's results, such as a solver's residual, run in its kernel."""
    has_totals = any(consumer.reduces_across for consumer in epilogues_of(schedule, anchor, with_totals=True))
    return has_totals and choose("totals", [True, False], True)

"""Scatters for the rule sets that come from Halide: atomics where the order of terms is free, and otherwise a sort."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Final, TypeAlias

from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules import RULES
from loopwright.search.rules.scatter import choose_methods
from loopwright.search.tree.decisions import C, Chooser, default_among

Phase: TypeAlias = Callable[[Schedule, Sequence[str], Chooser], Schedule]
"""A part of a rule set, which is applied to the named stages."""

_WANTED: Final = {"method": ("atomic", "sorted"), "fuse": (False,)}
"""The answers that differ from Loopwright's own defaults, the best first."""


def derive_with_scatters(schedule: Schedule, chooser: Chooser, *phases: Phase) -> Schedule:
    """Make each scatter visit its terms once, and run a rule set's phases.

    They get an atomic scatter as a map over its terms. They do not get the stages of a sorted one, which take
    Loopwright's default loops. That happens last, so that no other stage joins their kernels.
    """
    schedule, left = choose_methods(schedule, lambda _: _answer, may_join=False)
    traced = {stage.name for stage in schedule.pipeline.stages}
    ends = {step.stage for step in schedule.steps if step.kind == "sort"}
    sorting = {*left.sorting, *ends, *(x for name in ends for x in schedule.stage(name).sources if x not in traced)}
    for phase in phases:
        schedule = phase(schedule, [name for name in schedule.nests.by_name if name not in sorting], chooser)
    for name, tiler in left.tilers.items():
        schedule = tiler(schedule, name, _answer)
    for name in [name for name in schedule.nests.by_name if name in sorting]:
        schedule = _with_default_loops(schedule, name)
    return schedule


def _with_default_loops(schedule: Schedule, name: str) -> Schedule:
    """Tile a stage unless it has its loops, and again if it then combines the partial states of blocks."""
    nest = schedule.nests[name]
    if nest.place or nest.is_shaped:
        return schedule
    schedule = next(filter(None, (rule(schedule, name, _answer) for rule in RULES)))
    return schedule if schedule.stage(name) is nest.stage else _with_default_loops(schedule, name)


def _answer(name: str, choices: Iterable[C], default: C) -> C:
    offered = list(choices)
    wanted = [choice for each in _WANTED.get(name, ()) for choice in offered if choice == each]
    return wanted[0] if wanted else default_among(name, offered, default)

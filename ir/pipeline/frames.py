"""Frames: how the axes of a consumer line up with those of the stage whose loops it shares."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Final

from loopwright.ir.algebra.expr import Expr, Load, walk
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.sizes import typical
from loopwright.ir.pipeline.stage import Stage
from loopwright.support.errors import ScheduleError

_MAX_MATCHES_TRIED: Final = 720
"""Every order of six axes that are alike."""


@functools.lru_cache(maxsize=1024)
def same_elements(ours: Expr, theirs: Expr) -> Mapping[Var, Var] | None:
    """If two values differ only in the names of their axes, return the axis of `theirs` for each axis of `ours`."""
    if isinstance(ours, Load) and not (isinstance(theirs, Load) and ours.tensor == theirs.tensor):
        return None
    own, others = _alike_axes(ours), _alike_axes(theirs)
    if own.keys() != others.keys() or any(len(own[use]) != len(others[use]) for use in own):
        return None
    orders = [itertools.islice(itertools.permutations(others[use]), _MAX_MATCHES_TRIED) for use in own]
    for order in itertools.islice(itertools.product(*orders), _MAX_MATCHES_TRIED):
        names = dict(zip(itertools.chain(*own.values()), itertools.chain(*order), strict=True))
        if ours.substitute({var: other.index for var, other in names.items()}) is theirs:
            return names
    return None


def _alike_axes(value: Expr) -> dict[tuple[int | None, ...], list[Var]]:
    """Group a value's axes by their extent and their stride in each index. Only those of one group can match."""
    groups: dict[tuple[int | None, ...], list[Var]] = {}
    indices = [index for node in walk([value]) for index in node.indices]
    for var in sorted(value.variables, key=lambda var: (typical(var.extent), var.name)):
        groups.setdefault((var.extent, *(index.stride(var) for index in indices)), []).append(var)
    return groups


def find_frame(consumer: Stage, members: Sequence[tuple[Stage, Mapping[str, str]]]) -> dict[str, str]:
    """Map each axis of the parent to the axis of `consumer` that runs along it.

    `members` are the parent, then the consumers that already share its loops, each with its own frame. Every read of
    a member must be at the parent's current point, since that is all that exists there. A stage that reads no member
    is a sibling, which lines up so that it reads the same elements as the parent. A stage that reads only reductions
    over some of the parent's axes lacks those axes, and so does its frame.
    """
    parent = members[0][0]
    if not any(member.name in consumer.sources for member, _ in members):
        return _sibling_frame(consumer, parent)
    frame: dict[str, str] = {}
    for member, member_frame in members:
        parent_axis_of = {own: axis for axis, own in member_frame.items()}
        for load in consumer.loads:
            if load.tensor != member.name:
                continue
            if member.sink:
                raise ScheduleError(f"it reads {member.name!r}, whose elements are complete only when its kernel ends")
            for axis, index in zip(member.axes, load.at, strict=True):
                if axis.extent == 1 or axis.name not in parent_axis_of:
                    continue
                var, along = index.as_var, parent_axis_of[axis.name]
                if var is None or var.extent != axis.extent or frame.setdefault(along, var.name) != var.name:
                    raise ScheduleError(f"it reads {load}, which is not the element that {parent.name!r} has just made")
    long_axes = {axis.name for axis in consumer.axes + consumer.reduce_axes if axis.is_long}
    lacks_an_axis = len(frame) < sum(axis.is_long for axis in parent.axes)
    if len(set(frame.values())) < len(frame) or (lacks_an_axis and long_axes != set(frame.values())):
        raise ScheduleError(f"it has no axis of its own along each axis of {parent.name!r}")
    return frame


def _sibling_frame(sibling: Stage, parent: Stage) -> dict[str, str]:
    axes = [axis for axis in parent.axes if axis.is_long]
    for ours, theirs in itertools.product(sorted(parent.loads, key=lambda load: -len(load.variables)), sibling.loads):
        names = same_elements(ours, theirs)
        if names and all(axis in names for axis in axes):
            return {axis.name: names[axis].name for axis in axes}
    raise ScheduleError(
        f"it reads neither {parent.name!r}, nor a consumer placed there, nor what {parent.name!r} reads"
    )

"""Frames: how the axes of a consumer line up with those of the stage whose loops it shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from loopwright.ir.errors import ScheduleError
from loopwright.ir.stage import Stage


def find_frame(consumer: Stage, members: Sequence[tuple[Stage, Mapping[str, str]]]) -> dict[str, str]:
    """Map each axis of the host to the axis of `consumer` that runs along it.

    `members` are the host, then the consumers that already share its loops, each with its own frame. Every read of
    a member must be at the host's current point, since that is all that exists there.
    """
    host = members[0][0]
    frame: dict[str, str] = {}
    for member, member_frame in members:
        host_axis_of = {own: axis for axis, own in member_frame.items()}
        for load in consumer.loads:
            if load.tensor != member.name:
                continue
            for axis, index in zip(member.axes, load.at, strict=True):
                if axis.extent == 1 or axis.name not in host_axis_of:
                    continue
                var, along = index.as_var, host_axis_of[axis.name]
                if var is None or var.extent != axis.extent or frame.setdefault(along, var.name) != var.name:
                    raise ScheduleError(f"it reads {load}, which is not the element that {host.name!r} has just made")
    if not any(member.name in consumer.sources for member, _ in members):
        raise ScheduleError(f"it reads neither {host.name!r} nor a consumer placed there")
    if len(set(frame.values())) != sum(axis.extent > 1 for axis in host.axes):
        raise ScheduleError(f"it has no axis of its own along each axis of {host.name!r}")
    return frame

"""Schedules as JSON. `docs/formats.md` describes the result."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any, Final, Literal, get_type_hints

import msgspec

from loopwright.ir.algebra.sizes import Size
from loopwright.ir.hardware.target import ShaderTarget, SmallClusterTarget, Target
from loopwright.ir.loops.steps import STEPS, Step
from loopwright.ir.pipeline.pipeline import Pipeline, decode_pipeline
from loopwright.ir.pipeline.serialization import StoredSize, encode_pipeline, encode_size
from loopwright.support import limits
from loopwright.support.errors import FormatError, unknown
from loopwright.support.formats import check_version, header
from loopwright.support.schemas import Mismatch, converted, struct_of

SCHEDULE_FORMAT: Final = "loopwright.schedule"
SCHEDULE_VERSION: Final = 2
_WITH_FIXED_SHAPES: Final = 1
"""A schedule with no run-time sizes is written as this version, which every release reads."""
_POSITIVE: Final = Annotated[int, msgspec.Meta(ge=1)]
_TARGET_FIELD_TYPES: Final = {"language": Literal["wgsl", "hlsl"], "subgroup_lanes": Annotated[int, msgspec.Meta(ge=0)]}
"""The fields of a target that have rules of their own. Every other integer is a count, and must be positive."""


class StoredKernel(msgspec.Struct):
    sizes: list[StoredSize]
    """The ranges for which it is compiled."""
    steps: list[Any]


class StoredCase(msgspec.Struct):
    sizes: list[StoredSize]
    kernel: Annotated[int, msgspec.Meta(ge=0)]


class StoredSchedule(msgspec.Struct):
    pipeline: dict[str, Any]
    target: dict[str, Any]
    steps: list[Any]
    kernels: tuple[StoredKernel, ...] = ()
    cases: tuple[StoredCase, ...] = ()


def _lines(items: Iterable[str], indent: str = "  ") -> str:
    return "[" + ",".join(f"\n{indent}  {item}" for item in items) + f"\n{indent}]"


def schedule_to_json(
    pipeline: Pipeline,
    target: Target,
    steps: Sequence[Step],
    kernels: Sequence[tuple[Sequence[Size], Sequence[Step]]] = (),
    cases: Sequence[tuple[Sequence[Size], int]] = (),
) -> str:
    """Write a schedule with one step on each line, so that two schedules diff well and a person can edit one."""

    def listed(own: Sequence[Step], indent: str) -> str:
        return _lines((json.dumps(step.as_dict()) for step in own), indent)

    def ranges(sizes: Sequence[Size]) -> str:
        return json.dumps(list(map(encode_size, sizes)))

    head = header(SCHEDULE_FORMAT, SCHEDULE_VERSION if pipeline.is_ranged else _WITH_FIXED_SHAPES)
    entries = {key: json.dumps(value) for key, value in {**head, "target": asdict(target)}.items()}
    entries["steps"] = listed(steps, "  ")
    if cases:
        entries["cases"] = _lines(f'{{"sizes": {ranges(sizes)}, "kernel": {number}}}' for sizes, number in cases)
        entries["kernels"] = _lines(f'{{"sizes": {ranges(x)}, "steps": {listed(own, "    ")}}}' for x, own in kernels)
    entries["pipeline"] = json.dumps(encode_pipeline(pipeline))
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in entries.items()) + "\n}\n"


def parse_schedule(text: str | bytes) -> tuple[Pipeline, StoredSchedule]:
    """Return the pipeline, and all else as it is stored."""
    if not isinstance(text, str | bytes):
        raise FormatError(f"expected the text of a schedule, not {type(text).__name__}")
    limits.SCHEDULE_BYTES.check("the schedule", len(text))
    if not text.strip():
        raise FormatError("the schedule is empty")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the schedule is not valid JSON, and may be cut short: {error}") from None
    if not isinstance(data, dict) or data.get("format") != SCHEDULE_FORMAT:
        raise FormatError(f'this is not a schedule: it lacks "format": "{SCHEDULE_FORMAT}"')
    if data.get("version") != _WITH_FIXED_SHAPES:
        check_version(data.get("version"), SCHEDULE_VERSION, "the schedule")
    try:
        stored = converted(data, StoredSchedule)
    except Mismatch as error:
        raise FormatError(f"the schedule is damaged: its {error}") from None
    return decode_pipeline(stored.pipeline), stored


def decode_step(entry: Any) -> Step:
    if not isinstance(entry, dict) or not isinstance(kind := entry.get("step"), str):
        raise FormatError(f'a step is an object with a "step" key, not {entry!r}')
    if kind not in STEPS:
        raise FormatError(unknown("step", kind, STEPS))
    return STEPS[kind].from_arguments({key: value for key, value in entry.items() if key != "step"})


def decode_target(data: Mapping[str, Any]) -> Target:
    """Return a stored target. Its class is not stored, and is recognised by the fields that only that class has."""
    kind = ShaderTarget if "language" in data else SmallClusterTarget if "most_cluster_blocks" in data else Target
    try:
        return kind(**msgspec.structs.asdict(converted(data, _target_schema(kind))))
    except Mismatch as error:
        raise FormatError(f"the schedule is damaged: its target's {error}") from None


@functools.cache
def _target_schema(kind: type[Target]) -> type[msgspec.Struct]:
    types = {name: _POSITIVE if hint is int else hint for name, hint in get_type_hints(kind).items()}
    return struct_of(kind, types | _TARGET_FIELD_TYPES)

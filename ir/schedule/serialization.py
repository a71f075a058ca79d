"""Schedules as JSON. `docs/formats.md` describes the result."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Final

from loopwright.ir.hardware.target import ShaderTarget, SmallClusterTarget, Target
from loopwright.ir.loops.steps import STEPS, Step
from loopwright.ir.pipeline.pipeline import Pipeline, decode_pipeline
from loopwright.ir.pipeline.serialization import encode_pipeline
from loopwright.support import limits
from loopwright.support.errors import FormatError, unknown
from loopwright.support.version import VERSION

SCHEDULE_FORMAT: Final = "loopwright.schedule"
SCHEDULE_VERSION: Final = 1


def schedule_to_json(pipeline: Pipeline, target: Target, steps: Sequence[Step]) -> str:
    """One step a line, so that two schedules compare well and a person can edit one."""
    head = {"format": SCHEDULE_FORMAT, "version": SCHEDULE_VERSION, "loopwright": VERSION}
    entries = {key: json.dumps(value) for key, value in {**head, "target": asdict(target)}.items()}
    entries["steps"] = "[" + ",".join(f"\n    {json.dumps(step.as_dict())}" for step in steps) + "\n  ]"
    entries["pipeline"] = json.dumps(encode_pipeline(pipeline))
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in entries.items()) + "\n}\n"


def parse_schedule(text: str | bytes) -> tuple[Pipeline, Mapping[str, Any], Sequence[Any]]:
    """Return the pipeline, and the target and the steps as they are stored."""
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
    version = data.get("version")
    if version != SCHEDULE_VERSION:
        newer = isinstance(version, int) and version > SCHEDULE_VERSION
        raise FormatError(
            f"the schedule has format version {version!r}, and this release reads version {SCHEDULE_VERSION}"
            + ("; it comes from a newer Loopwright, so upgrade" if newer else "")
        )
    for key, kind in (("pipeline", dict), ("target", dict), ("steps", list)):
        if not isinstance(data.get(key), kind):
            raise FormatError(f"the schedule is damaged: its {key!r} is missing or malformed")
    return decode_pipeline(data["pipeline"]), data["target"], data["steps"]


def decode_step(entry: Any) -> Step:
    if not isinstance(entry, dict) or not isinstance(kind := entry.get("step"), str):
        raise FormatError(f'a step is an object with a "step" key, not {entry!r}')
    if kind not in STEPS:
        raise FormatError(unknown("step", kind, STEPS))
    return STEPS[kind].from_arguments({key: value for key, value in entry.items() if key != "step"})


def decode_target(data: Mapping[str, Any]) -> Target:
    kind = ShaderTarget if "language" in data else SmallClusterTarget if "most_cluster_blocks" in data else Target
    for key in kind.__match_args__:
        if not _suits_target(key, value := data.get(key)):
            raise FormatError(f"the schedule is damaged: its target's {key!r} is {value!r}")
    return kind(**{key: data[key] for key in kind.__match_args__})


def _suits_target(key: str, value: Any) -> bool:
    match key:
        case "name":
            return isinstance(value, str)
        case "language":
            return value in ("wgsl", "hlsl")
        case "has_f16":
            return isinstance(value, bool)
    return type(value) is int and value >= (0 if key == "subgroup_lanes" else 1)

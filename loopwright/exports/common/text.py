"""Text that all formats share: templates, harmless comments, and what a kernel needs of its arrays."""

from __future__ import annotations

import functools
import re
from typing import Any

import jinja2

from loopwright.ir.algebra.index import row_major_strides
from loopwright.ir.pipeline.stage import Spec
from loopwright.ir.schedule.schedule import Schedule

# Letters and tame punctuation. No quote, backslash, "$", "%", "@", "<", "[[" or "??", and no half of "/*" or "*/".
_UNSAFE = re.compile(r"[^A-Za-z0-9 _.,:;=+()\[\]/*-]|(?<=\*)/|(?<=/)\*|(?<=\[)\[|(?<=\])\]|(?<=coding)[:=]")


def comment(text: object) -> str:
    """Return any text as one line of ASCII that cannot end a comment or a string, in C, Python, CMake or JavaScript."""
    return _UNSAFE.sub(lambda found: "" if found[0] in "'\"" else f"(U+{ord(found[0]):04X})", str(text))


def needs(schedule: Schedule) -> list[str]:
    """Return a line for each array that gives its type, shape and strides, and then one for each run-time size.

    Each is safe in a comment.
    """
    pipeline = schedule.pipeline
    inputs = [
        f"input {comment(name)}: {_layout(spec)}" + (", changed in place" if name in pipeline.updates else "")
        for name, spec in pipeline.inputs.items()
    ]
    outputs = [f"output {number}: {_layout(spec)}" for number, spec in enumerate(pipeline.returned_specs)]
    return [*inputs, *outputs, *(f"size {size.name}: {size.words}" for size in pipeline.sizes.values())]


def _layout(spec: Spec) -> str:
    strides = spec.strides or tuple(row_major_strides(spec.shape))
    start = f", with its first element {spec.offset} elements after its lowest" if spec.offset else ""
    return f"{spec.dtype}, shape {spec.shape}, strides {strides}{start}"


def render(template: str, /, **values: Any) -> str:
    """Fill a template, named by its path under `exports/`.

    Only names that end in `.html.jinja` are escaped. `comment` is available as a filter.
    """
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loopwright", "exports"),
        autoescape=jinja2.select_autoescape(["html.jinja"], default_for_string=False),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = comment
    return environment

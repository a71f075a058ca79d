"""Calling a loaded kernel on a library's arrays.

Python's loops and calls would take longer than the launch itself, so each kernel gets straight-line code of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from loopwright.ir.algebra.dtypes import BOOL
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec
from loopwright.jitted.launchers import Loaded, load
from loopwright.jitted.options import Options
from loopwright.jitted.places import Place, place_of
from loopwright.jitted.signature import hidden_from_dynamo


class Runner:
    """Runs one kernel. `run` does not check its arrays, which must match the first ones in shape, type and place."""

    def __init__(self, pipeline: Pipeline, options: Options, arrays: Sequence[Any]) -> None:
        place = place_of(dict(zip(pipeline.inputs, arrays, strict=True)))
        loaded: Loaded = hidden_from_dynamo(load)(pipeline, options, place)
        offsets, total = loaded.interface.joined_workspace
        names: dict[str, Any] = {
            "place": place,
            "launch": loaded.launch,
            "allocate_workspace": place.allocator(Spec((total,), BOOL)),
            **{f"allocate{n}": place.allocator(spec) for n, spec in enumerate(pipeline.output_specs)},
        }
        body = _statements(place, loaded.interface.alignments[: len(arrays)], len(pipeline.outputs), offsets)
        exec(compile("\n    ".join(["def run(arrays):", *body]), "<jitted call>", "exec"), names)
        self.loaded = loaded
        self.run: Callable[[Sequence[Any]], tuple[Any, ...]] = names["run"]


def _statements(place: Place, alignments: Sequence[int], count: int, workspace_offsets: Sequence[int]) -> Iterator[str]:
    """Yield the lines of a kernel's `run`. They contain only numbers, and never any of the user's text.

    Copies and the workspace are freed when the call returns. That is safe, since the libraries' allocators reuse them
    only later on the same stream. CuPy's pool would also reuse what a captured graph still needs, so its place keeps
    those arrays alive.
    """
    inputs, outputs = [f"input{n}" for n in range(len(alignments))], [f"output{n}" for n in range(count)]
    address = place.ADDRESS.format
    if place.gpu is not None:
        yield f"if place.current_gpu() != {place.gpu}:"
        yield "    with place.made_current(): return run(arrays)"
    yield f"{', '.join(inputs)}, = arrays"
    for name, alignment in zip(inputs, alignments, strict=True):
        yield f"at_{name} = {address(name)} if {place.IS_DENSE.format(name)} else 0"
        yield f"if not at_{name} or at_{name} % {alignment}:"  # a lazy tensor of zeros has no address
        yield f"    {name} = place.copy({name}); at_{name} = {address(name)}"
    yield from (f"{name} = allocate{n}()" for n, name in enumerate(outputs))
    if workspace_offsets:
        yield f"workspace = allocate_workspace(); start = {address('workspace')}"
    addresses = [*(f"at_{x}" for x in inputs), *map(address, outputs), *(f"start + {n}" for n in workspace_offsets)]
    yield f"launch(({', '.join(addresses)}), stream := place.stream())"
    if hasattr(place, "keep_if_captured"):
        used = [*inputs, *outputs, "workspace"] if workspace_offsets else [*inputs, *outputs]
        yield f"if stream: place.keep_if_captured(stream, ({', '.join(used)}))"
    yield f"return {', '.join(outputs)},"

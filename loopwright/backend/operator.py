"""The one operator that stands for every region that is taken.

Its *recipe* holds the region's whole pipeline. So a graph that Inductor has cached runs in a later process with no
pass, and still does if our own cache was cleared, when its first call tunes it again.
"""

from __future__ import annotations

import base64
import functools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from loopwright.aten.sizes import torch_type
from loopwright.ir.pipeline.pipeline import Pipeline, decode_pipeline
from loopwright.ir.pipeline.serialization import compact_json, encode_pipeline
from loopwright.jitted.operators import LIBRARY, TAGS
from loopwright.jitted.options import Options
from loopwright.jitted.runner import Runner
from loopwright.jitted.symbolic import SymbolicShapes
from loopwright.jitted.windows import Windows

_runs: Final[dict[tuple[str, int], Callable[[Sequence[Any]], Any]]] = {}
"""By recipe and GPU."""


def recipe_of(pipeline: Pipeline, options: dict[str, Any]) -> str:
    """Return a pipeline and the options of `jit` with which it is tuned, as a short text."""
    packed = zlib.compress(compact_json([encode_pipeline(pipeline), options]).encode())
    return f"{pipeline.name}:{base64.b64encode(packed).decode()}"


@functools.lru_cache(maxsize=256)
def _read(recipe: str) -> tuple[Pipeline, Options]:
    pipeline, options = json.loads(zlib.decompress(base64.b64decode(recipe.partition(":")[2])))
    return decode_pipeline(pipeline), Options.of(options)


def run(recipe: str, tensors: Sequence[Any]) -> Any:
    """Launch a region's kernels. Inductor gives it the same strides at every call."""
    if (known := _runs.get(key := (recipe, tensors[0].get_device()))) is None:
        pipeline, options = _read(recipe)
        runner = Windows(pipeline, options) if pipeline.is_ranged else Runner(pipeline, options, tensors)
        known = _runs[key] = runner.run
    return known(tensors)


def _fake(recipe: str, tensors: Sequence[Any]) -> list[Any]:
    pipeline, _ = _read(recipe)
    shapes = SymbolicShapes(pipeline)
    results = zip(shapes.results(*shapes.sizes(tensors)), pipeline.returned_specs, strict=True)
    return [tensors[0].new_empty(shape, dtype=torch_type(spec.dtype)) for shape, spec in results]


LIBRARY.define("region(str recipe, Tensor[] inputs) -> Tensor[]", tags=TAGS)
LIBRARY.impl("region", run, "CompositeExplicitAutograd")
REGION: Final = torch.ops.loopwright.region.default
torch.library.register_fake(REGION, _fake, lib=LIBRARY)

"""The names by which tables and splits know a recorded pipeline. They are all derived from the pipeline itself."""

from __future__ import annotations

import functools
from typing import Final, NamedTuple

from loopwright.ir.pipeline.pipeline import Pipeline, pipeline_from_json
from loopwright.ir.pipeline.products import product_axes
from loopwright.ir.pipeline.reference import stored_stages

FAMILIES: Final = ("reduction", "fused", "scan", "product")


class Labels(NamedTuple):
    workload: str
    kind: str
    family: str


@functools.lru_cache(maxsize=8192)
def labels(pipeline_json: str) -> Labels:
    pipeline = pipeline_from_json(pipeline_json)
    specs = list(pipeline.inputs.values())
    shapes = dict.fromkeys("x".join(map(str, spec.shape)) or "scalar" for spec in specs)
    name = "_".join([pipeline.name, *(spec.dtype.name for spec in specs[:1]), *shapes])
    return Labels(name, pipeline.name, family(pipeline))


def family(pipeline: Pipeline) -> str:
    """Return which of `FAMILIES` a pipeline belongs to.

    One with no scan and no product is a "reduction" if it writes under a quarter as many elements as it is given, and
    is otherwise "fused".
    """
    if any(stage.scan_axis for stage in pipeline.stages):
        return "scan"
    if any(map(product_axes, stored_stages(pipeline))):
        return "product"
    given, written = (sum(spec.size for spec in specs) for specs in (pipeline.inputs.values(), pipeline.output_specs))
    return "reduction" if 4 * written < given else "fused"

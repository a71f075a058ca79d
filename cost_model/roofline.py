"""The time that no schedule of a pipeline beats."""

from __future__ import annotations

import functools

from loopwright.ir.expr import Op, walk
from loopwright.ir.pipeline import Pipeline
from loopwright.ir.products import tensor_factors
from loopwright.ir.target import Target


def roofline_us(pipeline: Pipeline, target: Target) -> float:
    return max(bounds_us(pipeline, target))


@functools.lru_cache(maxsize=64)
def bounds_us(pipeline: Pipeline, target: Target) -> tuple[float, float]:
    """What no schedule beats: inputs and outputs moved once at peak bandwidth, and one instruction an operation."""
    read = {source for stage in pipeline.stages for source in stage.sources}
    moved = sum(s.bytes for name, s in pipeline.inputs.items() if name in read) + sum(
        s.bytes for s in pipeline.output_specs
    )
    instructions = 0.0
    for stage in pipeline.stages:
        everywhere = {axis for axis in stage.axes + stage.reduce_axes if axis.extent > 1}
        names = [
            n.name for n in walk(stage.body) if isinstance(n, Op) and n.name != "convert" and n.variables == everywhere
        ]
        names += ["add" if stage.reducer.kind == "sum" else "fold"] if stage.reducer else []
        fused = min(names.count("multiply"), names.count("add") + names.count("subtract"))
        factors = tensor_factors(stage, pipeline.allow)
        cost = target.float32_lanes * factors[0].dtype.bytes / 2 / target.tensor_lanes if factors else 1
        instructions += stage.points * (len(names) - fused) * min(1, cost)
    lanes_a_us = target.sms * target.float32_lanes * target.clock_mhz
    return moved / (target.bandwidth_gbs * 1e3), instructions / lanes_a_us

"""Checking a pipeline's gather indices on the host, for a kernel that cannot report a bad one itself."""

from __future__ import annotations

import functools
from dataclasses import replace

from loopwright.ir.algebra import reducers
from loopwright.ir.algebra.dtypes import BOOL
from loopwright.ir.algebra.expr import is_bounds_check, walk
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Output, Stage


@functools.lru_cache(maxsize=64)
def index_checks(pipeline: Pipeline) -> Pipeline | None:
    """Return the part of a pipeline that computes and tests its indices, if any. Its reference raises at a bad one."""
    checks: list[Stage] = []
    for stage in pipeline.stages:
        for check in filter(is_bounds_check, walk(stage.body)):
            axes = tuple(axis for axis in stage.axes + stage.reduce_axes if axis in check.variables)
            checks.append(Stage(f"\0{len(checks)}", (), (check,), axes, reducers.simple("and", BOOL)))
    needed = {source for check in checks for source in check.sources}
    for stage in reversed(pipeline.stages):
        needed.update(stage.sources if stage.name in needed else ())
    stages = (*(stage for stage in pipeline.stages if stage.name in needed), *checks)
    outputs = tuple(Output(check.name, 0, ()) for check in checks)
    return replace(pipeline, stages=stages, outputs=outputs) if checks else None

"""The spaces that the shipped dataset holds whole. Pins leave each with 500 to 2,000 schedules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from loopwright.datasets.records.record import Choice
from loopwright.datasets.workloads import layers
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import spec
from loopwright.ir.tracing import trace


def replay_spaces() -> list[tuple[Pipeline, Mapping[str, Choice]]]:
    """Return each pipeline, named after its kind, with its pins."""

    def traced(kind: str, function: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> Pipeline:
        return replace(trace(function, *(spec(shape, dtype) for shape in shapes)), name=kind)

    def of(stage: str, **pins: Choice) -> dict[str, Choice]:
        return {f"{stage}.{name}": value for name, value in pins.items()}

    return [
        (
            traced("row_sum", lambda x: x.sum(axis=1), "f32", (4096, 12288)),
            of("sum", streaming="loads", split=1, cluster=1, rows=1, row_warps=1, loads="staged"),
        ),
        (
            traced("column_sum", lambda x: x.sum(axis=0), "f32", (16384, 3072)),
            of("sum", streaming="loads", vector=4, cluster=1, rows=1, row_warps=1, loads="staged")
            | of("sum.combine", vector=4, reduce_warps=4),
        ),
        (
            traced("row_argmax", lambda x: x.argmax(axis=1), "bf16", (2048, 32001)),
            of("argmax", streaming="loads", split=1, cluster=1, rows=1, row_warps=1, lanes=32),
        ),
        (
            traced("softmax", layers.softmax, "f32", (8192, 3072)),
            of("exp", inline=True)
            | of("sum", one_pass=False)
            | of("max", fuse=True, streaming="none", cluster=1, rows=1, row_warps=1, lanes=32),
        ),
        (
            traced("layernorm", layers.layernorm, "bf16", (8192, 5120), (5120,), (5120,)),
            of("subtract", inline=True)
            | of("sqrt", inline=True)
            | of("var", one_pass=False)
            | of("mean", fuse=True, streaming="none", cluster=1, rows=1, row_warps=1, lanes=32, occupancy=0),
        ),
        (
            traced("full_cumsum", lambda x: x.cumsum(), "f32", (3 << 23,)),
            of("cumsum", streaming="none", vector=4),
        ),
        (
            traced("float32_matmul", lambda a, b: a @ b, "f32", (2048, 1024), (1024, 2048)),
            of(
                "matmul", split=1, streamed="none", order="rows", prefix="cutlass", lanes=8, group=1, occupancy=1, BK=16
            ),
        ),
        (
            traced("half_matmul", lambda a, b: a @ b, "bf16", (3072, 2048), (2048, 4096)),
            of("matmul", instruction="wgmma", swap=False, split=1, group=8, prefix="none", BK=64, occupancy=1, slots=4),
        ),
    ]

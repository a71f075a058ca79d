"""The single kernels whose spaces the shipped dataset holds whole, each with the decisions that are pinned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from loopwright.datasets.records.record import Choice
from loopwright.datasets.workloads import attention, layers, stencils
from loopwright.datasets.workloads.applications import filters
from loopwright.datasets.workloads.contractions import Convolution
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import spec
from loopwright.ir.tracing import trace

Pinned = tuple[Pipeline, Mapping[str, Choice]]


def _traced(kind: str, function: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> Pipeline:
    return replace(trace(function, *(spec(shape, dtype) for shape in shapes)), name=kind)


def _of(stage: str, **pins: Choice) -> dict[str, Choice]:
    return {f"{stage}.{name}": value for name, value in pins.items()}


def _each(decision: str, value: Choice, *stages: str) -> dict[str, Choice]:
    return {f"{stage}.{decision}": value for stage in stages}


def small_spaces() -> list[Pinned]:
    """Return the spaces of 500 to 2,000 schedules. Each pipeline is named after its kind."""
    return [
        (
            _traced("row_sum", lambda x: x.sum(axis=1), "f32", (4096, 12288)),
            _of("sum", streaming="loads", split=1, cluster=1, rows=1, row_warps=1, loads="staged"),
        ),
        (
            _traced("column_sum", lambda x: x.sum(axis=0), "f32", (16384, 3072)),
            _of("sum", streaming="loads", vector=4, cluster=1, rows=1, row_warps=1, loads="staged")
            | _of("sum.combine", vector=4, reduce_warps=4),
        ),
        (
            _traced("row_argmax", lambda x: x.argmax(axis=1), "bf16", (2048, 32001)),
            _of("argmax", streaming="loads", split=1, cluster=1, rows=1, row_warps=1, lanes=32),
        ),
        (
            _traced("softmax", layers.softmax, "f32", (8192, 3072)),
            _of("exp", inline=True)
            | _of("sum", one_pass=False)
            | _of("max", fuse=True, streaming="none", cluster=1, rows=1, row_warps=1, lanes=32),
        ),
        (
            _traced("layernorm", layers.layernorm, "bf16", (8192, 5120), (5120,), (5120,)),
            _of("subtract", inline=True)
            | _of("sqrt", inline=True)
            | _of("var", one_pass=False)
            | _of("mean", fuse=True, streaming="none", cluster=1, rows=1, row_warps=1, lanes=32, occupancy=0),
        ),
        (
            _traced("full_cumsum", lambda x: x.cumsum(), "f32", (3 << 23,)),
            _of("cumsum", streaming="none", vector=4),
        ),
        (
            _traced("float32_matmul", lambda a, b: a @ b, "f32", (2048, 1024), (1024, 2048)),
            _of(
                "matmul", split=1, streamed="none", order="rows", prefix="cutlass", lanes=8, group=1, occupancy=1, BK=16
            ),
        ),
        (
            _traced("half_matmul", lambda a, b: a @ b, "bf16", (3072, 2048), (2048, 4096)),
            _of(
                "matmul",
                instruction="wgmma",
                swap=False,
                split=1,
                group=8,
                prefix="none",
                BK=64,
                occupancy=1,
                slots=4,
                wide_panels=False,
            ),
        ),
    ]


def large_spaces() -> list[Pinned]:
    """Return the spaces of 5,000 schedules or more.

    The pins keep each pipeline in one kernel, and hold the decisions that usually matter least.
    """
    convolution, one_launch = Convolution().with_bias_and_relu, dict[str, Choice](split=1, prefix="none")
    by_wgmma = dict[str, Choice](instruction="wgmma", fuse=True, group=1, BK=64, store="tiles") | one_launch
    products = ("multiply", "multiply_2", "multiply_3")
    return [
        (
            _traced("causal_attention", attention.causal_attention, "bf16", *[(2, 12, 1024, 64)] * 3),
            _each("inline", True, "max", "sum")
            | _of("matmul_2", chain=True, instruction="wgmma", skip=True, abreast=24, store="tiles", **one_launch),
        ),
        (
            _traced("convolution_2d", convolution, "f16", (24, 28, 28, 128), (192, 3, 3, 128), (192,)),
            _of("pad", inline=True) | _of("einsum", **by_wgmma),
        ),
        (
            _traced("linear_gelu", layers.linear_gelu, "bf16", (1000, 1536), (2304, 1536), (2304,)),
            _of("matmul", **by_wgmma),
        ),
        (
            _traced("float32_matmul", lambda a, b: a @ b, "f32", (768, 1280), (1280, 1536)),
            _of("matmul", group=1, streamed="none", order="rows", lanes=8, slots=2, **one_launch),
        ),
        (
            _traced("harris", stencils.harris, "f32", (2000, 3000)),
            _each("inline", True, "subtract", "subtract_2")
            | _each("inline", False, *products)
            | _each("in_reader", True, *products)
            | _of("multiply", streaming="none"),
        ),
        (
            _traced("unsharp_mask", filters.unsharp, "f32", (3, 1500, 2000)),
            _of("pad", inline=True)
            | _of("add", memory="shared")
            | _each("inline", False, "add_2", "divide")
            | _each("in_reader", True, "add", "add_2", "divide"),
        ),
    ]

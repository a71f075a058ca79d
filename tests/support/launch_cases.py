"""Schedules that between them need everything that a launch can: for the exports that launch our own CUDA."""

from dataclasses import replace

import numpy as np

import loopwright as lw
from loopwright.datasets.workloads.attention import capped_attention
from loopwright.ir.algebra.expr import Load, rewrite
from loopwright.ir.hardware.target import TARGETS
from support.consumers import AWKWARD_NAMES
from support.contraction_cases import CONTRACTIONS
from support.fused_cases import CASES
from support.product_cases import PRODUCTS
from support.running import quietly_traced


def _default(function, *specs, pin=None):
    return lambda: lw.Space(quietly_traced(function, *specs), "h100", pin=pin).default.schedule


def _every_type(x, at, flags):
    picked = np.where(flags, x[at], -np.inf) * np.arange(7.0)  # with a table; and 0 times infinity is NaN
    narrow = (picked.astype(dtype) for dtype in ("float16", "bfloat16", "float8_e5m2"))
    return picked, *narrow, (200 * x).astype("float8_e4m3fn"), at * 3, x > 0, at.sum()


def _in_place(keys, values, row, counts):
    keys[2] = row[::-1]
    values += row
    counts[1:] += counts[:-1]  # which must wait for its reads
    return keys.sum(axis=0, dtype=np.uint64) - np.uint64(1 << 20), values.astype(np.int8)


def _scatter_and_selection(image, table, at, rows):
    np.add.at(table, at, rows)
    return np.bincount(image.ravel(), minlength=256), np.sort(rows, axis=0)[-3:]


_HALF_OF_A_CACHE = lw.spec((5, 16), "uint16", (32, 1))
LAUNCH_CASES = {
    "strides and writes": _default(
        _in_place, _HALF_OF_A_CACHE, _HALF_OF_A_CACHE, lw.spec(16, "uint8", [3]), lw.spec((9, 4), "int16", (1, 9))
    ),
    "scatter and selection": _default(
        _scatter_and_selection,
        lw.spec((9, 50), "uint8"),
        lw.spec((7, 8), "i32"),
        lw.spec(40, "i32"),
        lw.spec((40, 8), "i32"),
    ),
    "split reduction": _default(lambda x: x.sum(axis=1), lw.spec((3, 20011)), pin={"sum.split": 4}),
    "cluster softmax": lambda: CASES["row across a cluster"].space().default.schedule,
    "scan": lambda: CASES["scan across blocks"].space().default.schedule,
    "wgmma and TMA": lambda: PRODUCTS["a slice of each"].space().default.schedule,
    "maps of the workspace": lambda: PRODUCTS["wgmma: tf32, packed"].space().default.schedule,
    "im2col maps": CONTRACTIONS["stride"].schedule,
    "fused attention": _default(
        capped_attention, *[lw.spec((1, 2, 40, 24), "bf16")] * 3, pin={"matmul_2.chain": True, "matmul_2.BK": 16}
    ),
    "every type": _default(_every_type, lw.spec((9, 7), "f64"), lw.spec(33, "i32"), lw.spec((33, 1), "bool")),
    "empty arrays": _default(lambda x, unused: (x.sum(axis=1), x * 2), lw.spec((5, 0)), lw.spec(3)),
    "nothing to launch": _default(lambda x: x + 1, lw.spec((0, 4))),
}


def awkwardly_named():
    """Its pipeline, arguments, stages and target."""
    pipeline = lw.trace(lambda x, y, z: ((x * y).sum(axis=1), np.exp(z)), *[lw.spec((3, 5))] * 3)
    names = dict(zip([*pipeline.inputs, *(s.name for s in pipeline.stages)], AWKWARD_NAMES[::-1], strict=False))

    def renamed(node):
        return Load(node.dtype, names[node.tensor], node.field, node.at) if isinstance(node, Load) else node

    pipeline = replace(
        pipeline,
        name="".join(AWKWARD_NAMES),
        inputs={names[name]: spec for name, spec in pipeline.inputs.items()},
        stages=tuple(replace(s, name=names[s.name], body=rewrite(s.body, renamed)) for s in pipeline.stages),
        outputs=tuple(replace(output, stage=names[output.stage]) for output in pipeline.outputs),
    )
    return lw.Space(pipeline, replace(TARGETS["h100"], name=pipeline.name)).default.schedule


def through_the_tma(target, rows=64):
    """Adds 1 to a slice of a bfloat16 array with 128 columns, so the tensor that the TMA reads is not dense."""
    schedule = lw.Schedule(lw.trace(lambda x: x[:, :64] + 1, lw.spec((rows, 128), "bf16")), target)
    schedule = schedule.split("add", "i", 8, "row").split("add", "j", 32, "lane").bind("add", "lane", "lane")
    return schedule.cache("add", "x", "i", swizzle=128).prefetch("x_shared", 2, "tma")

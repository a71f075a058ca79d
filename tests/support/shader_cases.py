"""Pipelines for the exports of shaders, between them with every kind of buffer."""

import numpy as np

import loopwright as lw
from loopwright.ir.pipeline.stage import spec
from support.fused_cases import softmax

WEIGHTS = np.linspace(-1, 1, 53, dtype=np.float32)


CASES = {
    "softmax": lw.trace(softmax, spec((37, 301))),
    "product": lw.trace(lambda a, b: a @ b, spec((67, 45)), spec((45, 39))),
    "total": lw.trace(np.sum, spec((100_003,))),
    "table": lw.trace(lambda x: np.cumsum(x * WEIGHTS, axis=1), spec((7, 53))),
    "integers": lw.trace(lambda x, n: (x.argmax(axis=1), x > 0, n.sum(), n * 3), spec((9, 35)), spec((11,), "int32")),
    "narrow": lw.trace(lambda x, y: (x.sum(axis=0), y * y), spec((33, 7), "float16"), spec((5, 3), "bfloat16")),
    "fp8": lw.trace(lambda x, y: (x.max(axis=1), y.min(axis=0)), spec((5, 9), "e4m3"), spec((9, 5), "e5m2")),
    "not finite": lw.trace(lambda x: (np.log(x), 1 / np.maximum(x, 0), x[:0]), spec((21,))),
}

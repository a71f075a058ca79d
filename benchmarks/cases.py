"""Every case that the benchmarks know: the catalogue's, those that no rule was designed for, and sweeps of sizes."""

from __future__ import annotations

import random
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
from attention_variants import VARIANTS, in_numpy

import loopwright as lw
from loopwright.datasets.workloads.catalogue import CATALOGUE, LAYERS, PROGRAMS, YARDSTICK
from loopwright.datasets.workloads.contractions import Convolution
from loopwright.datasets.workloads.layers import log_softmax
from loopwright.datasets.workloads.workload import Workload
from loopwright.ir.pipeline.products import product_axes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.random_pipelines import random_function
from support.running import quietly_traced

SWEEPS = {"sum_sweep": "row_sum", "softmax_sweep": "softmax_f32"}
"""Each group of the sweep, and the case whose function it runs."""
SWEEP_ELEMENTS = 1 << 26
SWEEP_WIDTHS = [8, 32, 128, 512, 2048, 8192, 1 << 15, 1 << 17, 1 << 19, 1 << 22]
RANDOM_EXTENTS = (3, 8, 31, 64, 100, 257, 1000, 1024, 4096, 5003, 50257, 1 << 17)
RANDOM_SIZES = range(1 << 25, 1 << 26)


def _group_norm_silu(x, weight, bias):
    groups = x.reshape(x.shape[0], 32, -1)
    normed = (groups - groups.mean(axis=2, keepdims=True)) / np.sqrt(groups.var(axis=2, keepdims=True) + 1e-5)
    y = normed.reshape(x.shape) * weight[:, None] + bias[:, None]
    return y / (1 + np.exp(-y))


def _distillation_loss(teacher, student):
    target = log_softmax(teacher)
    return (np.exp(target) * (target - log_softmax(student))).sum(axis=1)


def _block_quantise(x):
    blocks = x.reshape(x.shape[0], -1, 128).astype(np.float32)
    scale = np.maximum(abs(blocks).max(axis=2), 1e-6) / 448
    return (blocks / scale[..., None]).astype(ml_dtypes.float8_e4m3fn).reshape(x.shape), scale


def _volume_rendering(density, step, colour):
    thickness = abs(density * step) * 0.05
    weights = np.exp(thickness - thickness.cumsum(axis=1)) * (1 - np.exp(-thickness))
    return (weights[..., None] * colour).sum(axis=1)


def _relu_max_pool(x):
    windows = np.lib.stride_tricks.sliding_window_view(np.maximum(x, 0), (3, 3), axis=(2, 3))
    return windows[:, :, ::2, ::2].max(axis=(4, 5))


def _embedding_bag(table, indices, weights):
    return (table[indices] * weights[..., None]).sum(axis=1)


def _unseen(function, *inputs):
    return Workload("unseen", function, tuple(lw.spec(*each) for each in inputs))


UNSEEN = {
    "group_norm_silu": _unseen(_group_norm_silu, ((32, 320, 4096), "f16"), (320, "f16"), (320, "f16")),
    "distillation_loss": _unseen(_distillation_loss, ((2048, 32000), "f32"), ((2048, 32000), "f32")),
    "block_quantise": _unseen(_block_quantise, ((16384, 7168), "bf16")),
    "volume_rendering": _unseen(
        _volume_rendering, ((65536, 192), "f32"), ((65536, 192), "f32"), ((65536, 192, 3), "f32")
    ),
    "relu_max_pool": _unseen(_relu_max_pool, ((64, 64, 113, 113), "f32")),
    "embedding_bag": _unseen(_embedding_bag, ((1 << 20, 128), "f32"), ((16384, 32), "int64"), ((16384, 32), "f32")),
}


def _drawn(count: int) -> dict[str, Workload]:
    """Return the first random pipelines that are memory-bound: they take floats, have no product, and read a whole
    input.
    """
    found, seed = {}, -1
    while len(found) < count:
        function, specs = random_function(seed := seed + 1, RANDOM_EXTENTS, RANDOM_SIZES)
        stages = quietly_traced(function, *specs).stages
        points = max(stage.points for stage in stages)
        if specs[0].dtype.is_float and points >= specs[0].size and not any(map(product_axes, stages)):
            found[f"random_{seed}"] = Workload("random", function, tuple(specs))
    return found


def _sweep() -> dict[str, Workload]:
    return {
        group.replace("sweep", f"width_{width}"): Workload(
            group, CATALOGUE[name].function, (lw.spec((SWEEP_ELEMENTS // width, width)),)
        )
        for group, name in SWEEPS.items()
        for even in SWEEP_WIDTHS
        for width in (even, even + 1)
    }


def _shapes(count: int, seed: int = 0) -> dict[str, Workload]:
    """Return products of random shapes.

    A side's logarithm is uniform; one in four is odd, and the rest multiples of 8.
    """
    generator, found = random.Random(seed), {}
    for _ in range(count):
        sides = (round(2 ** generator.uniform(6, 14)) for _ in range(3))
        m, n, k = (side | 1 if generator.random() < 0.25 else side // 8 * 8 for side in sides)
        dtype, is_linear = generator.choice(["bf16", "f16", "f32"]), generator.random() < 0.5
        specs = lw.spec((m, k), dtype), lw.spec((n, k) if is_linear else (k, n), dtype)
        function = CATALOGUE["bf16_decode" if is_linear else "bf16_4096"].function
        found[f"{dtype}_{m}x{n}x{k}{'_linear' if is_linear else ''}"] = Workload("shapes", function, specs)
    return found


def _convolutions(count: int, seed: int = 0) -> dict[str, Workload]:
    """Return convolutions of random shapes, each with a bias and a ReLU, and with about 2³³ terms.

    The logarithms of the sides and the channels are uniform. One count of channels in four is odd, and the rest are
    multiples of 8.
    """
    generator, found = random.Random(seed), {}
    for _ in range(count):
        height, width = (round(2 ** generator.uniform(3, 6.5)) for _ in range(2))
        counts = (round(2 ** generator.uniform(4, 9)) for _ in range(2))
        channels, filters = (n | 1 if generator.random() < 0.25 else n // 8 * 8 for n in counts)
        window, dtype = generator.choice([1, 3, 3, 3, 5]), generator.choice(["bf16", "f16"])
        stride, dilation = generator.choice([(1, 1)] * 4 + [(2, 1)] * 2 + [(1, 2)])
        terms = height * width * channels * filters * window**2 // stride**2
        batch = max(1, min(2**33 // terms, 2**25 // (height * width * max(channels, filters))))
        shapes = (batch, height, width, channels), (filters, window, window, channels), (filters,)
        name = f"{dtype}_{'x'.join(map(str, shapes[0]))}_k{filters}_w{window}_s{stride}_d{dilation}"
        function = Convolution(stride, dilation).with_bias_and_relu
        found[name] = Workload("convolutions", function, tuple(lw.spec(shape, dtype) for shape in shapes))
    return found


CONVOLUTION_GRADIENTS = {"conv_14_image_gradient": "x", "conv_14_filter_gradient": "filters"}
"""The gradients of conv_14 with no bias or ReLU, each with the argument that it is for."""
PINNED = {
    "sgemm_4096_plain": ("sgemm_4096", {"matmul.prefix": "none"}),
    "sgemm_4092_plain": ("sgemm_4092", {"matmul.prefix": "none"}),
    "bf16_4096_mma": ("bf16_4096", {"matmul.instruction": "mma"}),
}
"""Catalogue cases with pins that restrict their spaces."""
CASES = {
    **CATALOGUE,
    **{name: replace(CATALOGUE[whole], group="pinned") for name, (whole, _) in PINNED.items()},
    **UNSEEN,
    **{
        name: replace(CATALOGUE["causal_attention"], group="attention_variants", function=in_numpy(*functions))
        for name, functions in VARIANTS.items()
    },
    **_drawn(6),
    **_shapes(12),
    **_convolutions(10),
    **dict.fromkeys(CONVOLUTION_GRADIENTS, Workload("convolutions", Convolution().plain, LAYERS["conv_14"].inputs[:2])),
    **_sweep(),
}
SETS = {"yardstick": YARDSTICK, "layers": LAYERS, "programs": PROGRAMS}
"""The catalogue's three sets of cases, which a command line can name like groups."""
SKEWED = {"histogram": "histogram_all_equal", "embedding_backward": "embedding_backward_frequent"}
"""For a scatter, the name of its second row of results: the same kernel, with most terms going to one destination."""
MEMORY_BOUND_GROUPS = ("reduction", "fused", "scan", "stencil", "norm")


def cases_named(word: str) -> list[str]:
    """Return the cases that a word stands for: a set, a group, or one case."""
    if word in SETS:
        return list(SETS[word])
    return [name for name, case in CASES.items() if word in (name, case.group)]


def pipeline_of(name: str) -> lw.Pipeline:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*computes in float64")
        pipeline = CASES[name].traced()
    if name in CONVOLUTION_GRADIENTS:
        pipeline = lw.vjp(pipeline, wrt=[CONVOLUTION_GRADIENTS[name]])
    return replace(pipeline, name=name)

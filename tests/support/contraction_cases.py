"""Small products that between them read an operand through every kind of window, conversion and gather."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright.datasets.workloads import layers
from loopwright.datasets.workloads.contractions import (
    Convolution,
    dequantised_linear,
    int4_halves_linear,
    int4_linear,
    int8_linear,
    integer_linear,
)
from support.product_cases import Product, linear, matmul


def _padded(x):
    return np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


def by_tensordot(x, w):
    return np.tensordot(sliding_window_view(_padded(x), (3, 3), axis=(1, 2)), w, axes=([4, 5, 3], [1, 2, 3]))


def by_loop(x, w):
    padded, (height, width) = _padded(x), x.shape[1:3]
    return sum(padded[:, r : r + height, s : s + width] @ w[:, r, s].T for r in range(3) for s in range(3))


def by_patch_matrix(x, w):
    patches = sliding_window_view(_padded(x), (3, 3), axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
    return (patches.reshape(-1, w[0].size) @ w.reshape(len(w), -1).T).reshape(*x.shape[:3], -1)


def with_zero_points(x, w, zeros, scales):
    groups = w.astype(x.dtype).reshape(*scales.shape, -1)
    return x @ ((groups - zeros[..., None]) * scales[..., None]).reshape(w.shape).T


def by_strided_writes(x, packed):
    weight = np.empty((len(packed), x.shape[1]), x.dtype)
    weight[:, 0::2], weight[:, 1::2] = packed & 15, packed >> 4
    return x @ (weight - 8).T


def in_quarters(x, packed):
    return x @ np.concatenate([packed >> shift & 3 for shift in range(0, 8, 2)], axis=1).astype(x.dtype).T


def scaling_the_sums(x, w, x_scales, w_scales):
    x, w = (a.astype(np.float32).reshape(len(a), x_scales.shape[1], -1) for a in (x, w))
    return (np.einsum("mbk,nbk->mnb", x, w) * x_scales[:, None] * w_scales).sum(axis=-1)


def picked_rows(x, w, rows):
    return x[rows] @ w.T


def paged(x, pages, table):
    return x @ pages[table].reshape(len(x), -1, pages.shape[-1]).mT


class Contraction(Product):
    """Its pins have no stage's name, and hold for every stage."""

    def schedule(self, target="h100"):
        def answer(name, choices, default):
            wanted = self.pin.get(name.rpartition(".")[2], default)
            return wanted if wanted in choices else default

        return self._replace(pin={}).space(target).walk(answer).schedule


class Gradient(Contraction):
    def space(self, target="h100"):
        return lw.Space(lw.vjp(super().space(target).pipeline), target)


WGMMA, MMA = ({"instruction": unit} for unit in ("wgmma", "mma"))
COPIED = {"pack0": True, "pack1": True}
_IMAGES, _PLAIN, _WALKS = "2x7x9x32:bf16 24x3x3x32", Convolution().plain, "lw_load_pixels"
_INT4, _FP8 = "9x256:{0} 70x128:uint8 70x{1}:{0}", "70x256:e4m3 128x256 70x2:f32"
CONTRACTIONS = {
    "im2col": Contraction(Convolution().with_bias_and_relu, f"{_IMAGES} 24", WGMMA, _WALKS),
    "im2col in a cluster": Contraction(
        _PLAIN, "3x7x9x32:f16 72x3x3x32", WGMMA | {"BN": 48, "cluster": "columns"}, _WALKS
    ),
    "stride": Contraction(Convolution(stride=2).plain, "2x11x8x40:f16 24x3x3x40", WGMMA, _WALKS),
    "dilation": Contraction(Convolution(dilation=2).plain, _IMAGES, WGMMA | {"split": 3}, _WALKS),
    "one dimension": Contraction(_PLAIN, "3x37x32:bf16 24x5x32", WGMMA, _WALKS),
    "three dimensions": Contraction(_PLAIN, "2x3x4x5x32:bf16 16x3x3x3x32", WGMMA, _WALKS),
    "groups": Contraction(_PLAIN, "2x6x7x64:bf16 48x3x3x32", WGMMA | COPIED, "lw_wgmma"),
    "channels first": Contraction(
        Convolution(channels_first=True).plain, "2x20x6x7 24x20x3x3", WGMMA | COPIED, _WALKS, ("tf32",)
    ),
    "three colours": Contraction(Convolution(stride=2).plain, "2x14x12x3:bf16 16x7x7x3", WGMMA | COPIED, _WALKS),
    "windows by cp.async": Contraction(_PLAIN, _IMAGES, MMA, "lw_copy_async"),
    "tensordot": Contraction(by_tensordot, _IMAGES, WGMMA, _WALKS),
    "a loop over the window": Contraction(by_loop, _IMAGES, WGMMA, _WALKS),
    "a patch matrix": Contraction(by_patch_matrix, _IMAGES, WGMMA, _WALKS),
    "gradients": Gradient(_PLAIN, "2x6x5x32:bf16 32x3x3x32", WGMMA, _WALKS),
    "gradients with a stride": Gradient(Convolution(stride=2).plain, "2x6x7x32:bf16 32x3x3x32", WGMMA, _WALKS),
    "depthwise": Contraction(_PLAIN, "4x24x17x6:bf16 6x5x5x1", {"transpose_filters": True}, "filters_transposed"),
    "int8 weights": Contraction(int8_linear, "9x256:bf16 70x256:int8 70:bf16", WGMMA, "lw_mask_and_flip"),
    "int8 weights in pairs": Contraction(int8_linear, "9x208:f16 70x208:int8 70:f16", MMA, "lw_mask_and_flip"),
    "int4 weights": Contraction(int4_linear, _INT4.format("bf16", 2), WGMMA, "lw_fma_bfloat16"),
    "int4 weights by mma": Contraction(int4_linear, _INT4.format("f16", 8), MMA, "lw_fma_float16"),
    "int4 halves": Contraction(int4_halves_linear, _INT4.format("bf16", 8), WGMMA, "lw_wgmma"),
    "int4 halves by mma": Contraction(int4_halves_linear, _INT4.format("f16", 1), MMA, "lw_mma"),
    "int4 by strided writes": Contraction(by_strided_writes, "9x256:f16 70x128:uint8", WGMMA, "lw_fma_float16"),
    "int2 quarters": Contraction(in_quarters, "9x512:bf16 70x128:uint8", WGMMA, "lw_wgmma"),
    "int8 beside tf32": Contraction(int8_linear, "9x208 70x208:int8 70:f32", WGMMA, "lw_mask_and_flip", ("tf32",)),
    "int4 beside tf32": Contraction(int4_linear, _INT4.format("f32", 2), MMA, "lw_mask_and_flip", ("tf32",)),
    "int4 beside float32": Contraction(int4_linear, _INT4.format("f32", 2), {}, "fmaf"),
    "scaled integers": Contraction(dequantised_linear, "70x208:int8 40x208 70:f32 40", WGMMA, "lw_s8, lw_s8"),
    "zero points": Contraction(with_zero_points, "9x256:f16 70x256:uint8 70x4:f16 70x4", WGMMA, "lw_wgmma"),
    "int8 by int8": Contraction(integer_linear, "70x208:int8 40x208", WGMMA, "lw_s8, lw_s8"),
    "int8 by uint8": Contraction(integer_linear, "70x208:int8 40x208:uint8", MMA, "lw_s8, lw_u8"),
    "scaled factors": Contraction(layers.fp8_blocks, f"{_FP8} 1x2", WGMMA, "lw_e4m3"),
    "scaled sums": Contraction(scaling_the_sums, f"{_FP8} 128x2", MMA, "lw_e4m3"),
    "experts": Contraction(layers.expert_product, "5x40x72:bf16 3x56x72 5:int64", WGMMA, "map_weights"),
    "picked rows": Contraction(picked_rows, "50x72:bf16 56x72 37:int32", MMA, "lw_copy_async"),
    "pages": Contraction(paged, "2x40x64:f16 7x16x64 2x5:int32", WGMMA, "map_pages"),
    "wide panels": Contraction(
        matmul, "70x136:f16 136x200", WGMMA | {"BN": 80, "swap": False}, "lw_descriptor<128, 64>"
    ),
    "fragments ahead": Contraction(
        matmul, "70x264:f16 264x56", MMA | {"prefetch_fragments": True}, "lw_await_copies<0>"
    ),
    "fragments ahead, in two slots": Contraction(
        linear,
        "70x200 56x200",
        MMA | {"prefetch_fragments": True, "slots": 2, "split": 2, "BK": 16},
        "lw_mma",
        ("tf32",),
    ),
}
"""Here `shows` is what the CUDA must have in it."""


def schedules(draws):
    """Yield each case's own schedule, and so many more from its space."""
    for case in CONTRACTIONS.values():
        yield case.schedule()
        yield from map(case._replace(pin={}).space().sample, range(draws))

"""Small products, at sizes that divide by nothing, that between them take every path of the rules for products."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import loopwright as lw
from loopwright.datasets.workloads.catalogue import CATALOGUE
from support.running import quietly_traced

F32, BF16 = np.float32, ml_dtypes.bfloat16
WGMMA, MMA = {"matmul.instruction": "wgmma"}, {"matmul.instruction": "mma"}


class Product(NamedTuple):
    function: object
    inputs: str
    """Shapes, each with its type where that differs from the one before."""
    pin: dict
    shows: str
    """What the default schedule's text must have in it."""
    allow: tuple = ()

    def space(self, target="h100"):
        specs, dtype = [], "f32"
        for text in self.inputs.split():
            shape, _, given = text.partition(":")
            dtype = given or dtype
            specs.append(lw.spec(tuple(int(n) for n in shape.split("x") if n), dtype))
        return lw.Space(quietly_traced(self.function, *specs, allow=self.allow), target, pin=self.pin)


def matmul(a, b):
    return a @ b


def linear(x, w):
    return x @ w.T


def scaled_rows(x, w, x_scale, w_scale):
    return ((x.astype(F32) * x_scale[:, None]) @ (w.astype(F32) * w_scale[:, None]).T).astype(BF16)


def residual_block(x, w, bias, residual):
    return np.maximum(x @ w + bias, 0) + residual


def _of(name):
    return CATALOGUE[name].function


_LAYOUTS = {
    "a @ b": (matmul, "136x88:{} 88x104"),
    "a @ b.T": (linear, "131x88:{} 75x88"),
    "a.T @ b": (lambda a, b: a.T @ b, "83x136:{} 83x72"),
    "a.T @ b.T": (lambda a, b: a.T @ b.T, "88x136:{} 75x88"),
}
_UNSCALED, _PACKED = {"matmul_unscaled.instruction": "wgmma"}, {"matmul.pack0": True, "matmul.pack1": True}
_RING = WGMMA | {"matmul.slots": 2, "matmul.split": 1}
PRODUCTS = {
    **{
        f"{unit}: {layout}": Product(function, inputs.format(dtype), {"matmul.instruction": unit}, f"by {unit}")
        for unit, dtype in (("wgmma", "bf16"), ("mma", "f16"))
        for layout, (function, inputs) in _LAYOUTS.items()
    },
    "wgmma: tf32": Product(linear, "70x44 52x44", WGMMA, "by wgmma", ("tf32",)),
    "wgmma: tf32, packed": Product(matmul, "70x44 44x52", WGMMA, "kernel b_packed", ("tf32",)),
    "mma: tf32": Product(lambda a, b: a.T @ b, "43x70 43x52", MMA, "by mma", ("tf32",)),
    "wgmma: fp8": Product(linear, "70x304:e4m3 52x304:e5m2", WGMMA, "promote to float32"),
    "wgmma: fast fp8": Product(linear, "70x304:e5m2 52x304", WGMMA, "ahead at k", ("fast_fp8",)),
    "mma: fp8": Product(matmul, "40x150:e4m3 150x52", MMA, "promote to float32"),
    "scales by row": Product(scaled_rows, "70x144:e4m3 56x144 70:f32 56", _UNSCALED, "by wgmma"),
    "widened operands": Product(lambda a, b: a.astype(F32) @ b.astype(F32), "70x72:f16 72x56", WGMMA, "by wgmma"),
    "odd sizes, packed": Product(matmul, "67x75:bf16 75x53", WGMMA | _PACKED, "by wgmma"),
    "odd sizes, in place": Product(matmul, "67x75:bf16 75x53", MMA, "by mma"),
    "a slice of each": Product(lambda a, b: a[3:, 8:77] @ b[2:71, :50], "70x88:bf16 80x56", WGMMA, "by wgmma"),
    "computed operands": Product(lambda a, b: np.exp(a / 4) @ (b + 1), "70x72:f16 72x56", WGMMA, "by wgmma"),
    "FP8 weights": Product(lambda x, w: x @ w.astype(BF16).T, "70x72:bf16 56x72:e4m3", WGMMA, "kernel matmul_packed"),
    "overlapping windows": Product(
        lambda x, w: np.lib.stride_tricks.sliding_window_view(x, 72)[::8] @ w, "640:bf16 72x56", WGMMA, "by TMA"
    ),
    "batches": Product(matmul, "3x1x70x40:bf16 2x40x56", WGMMA, "by wgmma"),
    "two summed axes": Product(
        lambda a, b: np.einsum("hmk,nhk->mn", a, b), "3x70x40:bf16 56x3x40", {"einsum.instruction": "wgmma"}, "by wgmma"
    ),
    "few rows": Product(linear, "5x200:bf16 150x200", WGMMA | {"matmul.swap": True}, "by wgmma"),
    "multicast": Product(matmul, "136x72:bf16 72x136", WGMMA | {"matmul.cluster": "rows"}, "for the whole cluster"),
    "a ring of two": Product(matmul, "60x328:f16 328x192", _RING | {"matmul.BN": 192}, "ahead at k"),
    "an epilogue": Product(residual_block, "136x72:bf16 72x104 104 136x104", WGMMA, "store by TMA"),
    "an epilogue after a split": Product(
        residual_block, "70x520:f16 520x40 40 70x40", WGMMA | {"matmul.split": 2}, "kernel matmul_partial"
    ),
    "two products": Product(_of("swiglu"), "70x72:bf16 56x72 56x72", WGMMA | {"matmul_2.merge": True}, "by wgmma"),
    "nearest centroid": Product(
        _of("nearest_centroid"), "140x72:bf16 150x72", WGMMA | {"matmul.sweep": True}, "argmin: combine across lanes"
    ),
    "a column maximum": Product(lambda a, b: (a @ b).max(axis=0), "140x40:f16 40x72", MMA, "max"),
    "attention": Product(
        _of("capped_causal_attention"),
        "2x72x40:bf16 2x72x40 2x72x40",
        WGMMA | {"matmul_2.instruction": "wgmma"},
        "matmul_2: multiply by wgmma",
    ),
    "float32: cp.async": Product(matmul, "70x75 75x52", {"matmul.prefetch": "async"}, "asynchronous"),
    "float32: one operand streamed": Product(matmul, "70x76 76x52", {"matmul.streamed": "rows"}, "a_register"),
    "float32: snake": Product(matmul, "70x75 75x52", {"matmul.order": "snake", "matmul.prefix": "cutlass"}, "cutlass"),
    "float32: producers": Product(
        lambda a, b: np.exp(a) @ (b + 1), "70x75 75x52", {"exp.inline": True}, "_shared[i, k] = exp("
    ),
    "float32: two products": Product(_of("swiglu"), "70x35 52x35 52x35", {"matmul_2.merge": True}, "up_shared"),
    "float32: nearest centroid": Product(_of("nearest_centroid"), "140x19 150x19", {}, "argmin"),
    "min-plus": Product(_of("min_plus"), "70x75 75x52", {"min.prefetch": "async"}, "tail masked"),
}

"""Small pipelines, each with the pinned decisions that make its rule take one particular path."""

from typing import NamedTuple

import numpy as np

import loopwright as lw


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def cross_entropy(x, labels):
    top = x.max(axis=1)
    return top + np.log(np.exp(x - top[:, None]).sum(axis=1)) - np.take_along_axis(x, labels[:, None], axis=1)[:, 0]


def add_rmsnorm(x, residual):
    total = x + residual
    return total, total / np.sqrt((total * total).mean(axis=1, keepdims=True) + 1e-6)


def layernorm_gradients(x, dy, weight):
    deviation = np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    normed, scaled = (x - x.mean(axis=1, keepdims=True)) / deviation, dy * weight
    dx = scaled - scaled.mean(axis=1, keepdims=True) - normed * (scaled * normed).mean(axis=1, keepdims=True)
    return dx / deviation, (dy * normed).sum(axis=0), dy.sum(axis=0)


def blurred_exponential(x):
    e = np.exp(x)
    return e[:-2, 1:-1] + e[2:, 1:-1] + e[1:-1, :-2] + e[1:-1, 2:]


def causal_row_sum(x):
    return np.where(lw.arange(x.shape[0])[:, None] >= lw.arange(x.shape[1]), x, 0).sum(axis=1)


def both_sums(x):
    return x.sum(axis=1), x.sum(axis=0)


class Case(NamedTuple):
    function: object
    inputs: str
    pin: dict
    shows: str
    """Text that the printed schedule must have."""

    def space(self, target="h100"):
        from loopwright.cli.parsing import parse_input

        return lw.Space(lw.trace(self.function, *map(parse_input, self.inputs.split())), target, pin=self.pin)


_FUSED = {"max.fuse": True, "exp.inline": True}
CASES = {
    "row in registers": Case(softmax, "9x1000", {**_FUSED, "max.hold": "register"}, "to registers"),
    "row parked": Case(softmax, "9x1000:bf16", {**_FUSED, "max.hold": "parked"}, "to shared in stores of"),
    "row read again": Case(softmax, "9x1000", {**_FUSED, "max.hold": "again"}, "divide"),
    "row across a cluster": Case(softmax, "3x5000:bf16", {**_FUSED, "max.cluster": 4}, "in clusters of 4"),
    "columns held": Case(lambda x: softmax(x, 0), "300x40", {**_FUSED, "max.hold": "register"}, "to registers"),
    "odd rows held": Case(softmax, "9x1001:bf16", {**_FUSED, "max.peel": 8, "max.vector": 8}, "stores of 8"),
    "online and peeled": Case(
        cross_entropy,
        "9x5027:bf16 9:i64",
        {"sum.one_pass": True, "max.peel": 64, "max.vector": 8, "max.split": 1, "max.fuse": True},
        "loads of 8",
    ),
    "peeled argmax": Case(lambda x: x.argmax(1), "7x3333:f16", {"argmax.peel": 8, "argmax.vector": 8}, "loads of 8"),
    "short odd rows": Case(lambda x: x.max(-1) * 2, "2x302x9", {"max.packed": True}, "loads of 2"),
    "short odd rows, twice": Case(softmax, "1001x33:f16", {"max.packed": True}, "to output in stores of 8"),
    "short odd rows, shared by lanes": Case(
        lambda x, y: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) + y,
        "2x300x67 2x300x67",
        {"mean.packed": True, "mean.lanes": 4},
        "x_shared[i, j, k]",
    ),
    "rolled up": Case(lambda x: (x.mean(1), x.mean((0, 1))), "5x60x33:f16", {"mean_2.roll_up": True}, "mean_2"),
    "welford": Case(lambda x: (x.var((0, 2)), x.mean((0, 2))), "5x6x201", {"var.one_pass": True}, "moments"),
    "siblings": Case(lambda x: (x.min(1), x.argmax(1)), "9x999", {"argmax.merge": True}, "min,argmax"),
    "two outputs": Case(add_rmsnorm, "9x512:bf16 9x512:bf16", {"add.inline": True, "mean.fuse": True}, "add["),
    "rows and columns": Case(both_sums, "1301x72", {"sum.fuse": True}, "sum_2_partial"),
    "rows and columns across a cluster": Case(both_sums, "90x1100", {"sum.fuse": True, "sum.cluster": 2}, "clusters"),
    "mask from indices": Case(causal_row_sum, "50x300", {}, "where"),
    "gathered rows": Case(lambda table, at: table[at].sum(1), "50x64 30x20:i32", {}, "table["),
    "transpose": Case(lambda x: x.T * 2, "70x45:f16", {"multiply.tiled": True}, "to shared"),
    "crosswise reduction": Case(lambda x: (x * x.T).sum(1), "70x70", {"sum.tiled": True}, "to shared"),
    "stencil's producer": Case(
        blurred_exponential, "40x70", {"exp.in_reader": True, "exp.memory": "shared"}, "to shared"
    ),
    "scan in a block": Case(
        lambda x: np.sqrt((x * x).cumsum(1)), "5x3001", {"cumsum.across": "loop", "cumsum.fuse": True}, "sqrt"
    ),
    "scan across blocks": Case(lambda x: x.cumsum() / 2, "50001:f64", {"cumsum.across": "blocks"}, "look back"),
    "scan parked": Case(lambda x: x.cumsum(), "30000", {"cumsum.parked": 2}, "asynchronous"),
    "scan parked at once": Case(
        lambda x: x.cumsum(),
        "70001",
        {"cumsum.parked": 2, "cumsum.loads": "staged", "cumsum.occupancy": 3},
        "to shared",
    ),
    "scan down columns": Case(
        lambda x: np.logaddexp.accumulate(x), "900x24", {"cumlogaddexp.across": "blocks"}, "look back"
    ),
    "scan, then a reduction": Case(
        lambda x: (np.maximum.accumulate(x, 1) - x).max(1),
        "5x3000",
        {"cummax.across": "loop", "cummax.unroll": 2, "cummax.scan_warps": 2, "cummax.fuse": True},
        "running max",
    ),
    "scan across blocks, then a reduction": Case(
        lambda x: x.cumsum().argmax(), "30000", {"cumsum.across": "blocks", "cumsum.fuse": True}, "argmax_partial"
    ),
    "scan after softmax": Case(lambda x: softmax(x).cumsum(1), "7x900", _FUSED, "running sum"),
}

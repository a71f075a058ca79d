"""Deep pipelines, over which worst-case error bounds blow up: four by name, and a seeded generator of more."""

import random

import numpy as np

import loopwright as lw
from loopwright.datasets.workloads import layers
from support.running import quietly_traced


def norm(x):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def transformer_block(x, query, key, value, up, down):
    h = norm(x)
    x = x + layers.attention(h @ query, h @ key, h @ value)
    return x + np.maximum(norm(x) @ up, 0) @ down


def normed_layers(x, *weights):
    for weight in weights:
        x = norm(np.maximum(x @ weight, 0))
    return x


def sigmoid_layers(x, *weights):
    for weight in weights:
        x = sigmoid(x @ weight)
    return x


def stack(function, count, rows, width, dtype):
    return lw.trace(function, lw.spec((rows, width), dtype), *[lw.spec((width, width), dtype)] * count)


def transformer(rows=64, width=128, dtype="f32"):
    shapes = [(rows, width), *[(width, width)] * 3, (width, 4 * width), (4 * width, width)]
    return lw.trace(transformer_block, *(lw.spec(shape, dtype) for shape in shapes))


NAMED = {
    "transformer block": transformer,
    "bfloat16 normed layers": lambda: stack(normed_layers, 3, 64, 256, "bf16"),
    "float16 normed layers": lambda: stack(normed_layers, 3, 64, 256, "f16"),
    "bfloat16 sigmoid layers": lambda: stack(sigmoid_layers, 4, 32, 512, "bf16"),
}


def _blur(x):
    return (x + np.flip(x, 0) + np.flip(x, 1)) / 3 + 0.25 * x * np.tanh(x)


_LAYERS = [
    (1, lambda x, w: np.maximum(x @ w, 0)),
    (1, lambda x, w: norm(np.maximum(x @ w, 0))),
    (1, lambda x, w: sigmoid(x @ w)),
    (1, lambda x, w: np.tanh(x @ w.T)),
    (1, lambda x, w: x + layers.linear_gelu(x, w, 0.5)),
    (1, lambda x, w: (x @ w).astype("bfloat16").astype(x.dtype)),
    (1, lambda x, w: np.where((y := x @ w) > 0, y, 0.1 * y)),
    (2, lambda x, a, b: layers.swiglu(norm(x), a, b)),
    (2, lambda x, a, b: x + layers.attention(x @ a, x @ b, x)),
    (0, norm),
    (0, lambda x: x / np.sqrt((x * x).mean(axis=0) + 1e-6)),
    (0, lambda x: layers.softmax(x) * x.shape[1] - 1),
    (0, lambda x: x.cumsum(axis=1) * x.shape[1] ** -0.5),
    (0, lambda x: x - x.max(axis=0) / 2),
    (0, _blur),
]
_ENDS = [
    *[lambda x: x] * 6,
    layers.softmax,
    layers.log_softmax,
    lambda x: x.argmax(axis=1),
    lambda x: (x * x).mean(),
    lambda x: x.sum(axis=0),
    lambda x: x > 0.25,
    lambda x: (x, x.var(axis=1)),
]


def deep_pipeline(seed):
    """Two to eight layers, and perhaps a loss or a decision, in one type."""
    rng = random.Random(seed)
    dtype, allow = rng.choice([("f32", ()), ("f32", ("tf32",)), ("bf16", ()), ("bf16", ()), ("f16", ()), ("f64", ())])
    rows, width = rng.choice([5, 16, 33, 64]), rng.choice([16, 32, 48, 72])
    chosen, end = rng.choices(_LAYERS, k=rng.randint(2, 8)), rng.choice(_ENDS)

    def deep(x, *weights):
        remaining = iter(weights)
        for count, layer in chosen:
            x = layer(x, *(next(remaining) for _ in range(count)))
        return end(x)

    weights = [lw.spec((width, width), dtype)] * sum(count for count, _ in chosen)
    return quietly_traced(deep, lw.spec((rows, width), dtype), *weights, allow=allow)

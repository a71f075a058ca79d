"""A seeded generator of NumPy functions, at sizes that divide by nothing."""

import functools
import math
import random

import ml_dtypes
import numpy as np

import loopwright as lw
from support.running import quietly_traced

EXTENTS = (1, 2, 3, 5, 7, 8, 11, 12, 16, 20, 33, 37, 48, 67, 100, 131, 260)
SIZES = range(1, 12_000)
"""The elements of the first input."""
DTYPES = [np.float32] * 5 + [np.float64, np.float16, ml_dtypes.bfloat16, np.int32]

_UNARY = [np.abs, np.negative, np.square, lambda x: x * 3 - 1, lambda x: np.maximum(x, 0), lambda x: np.clip(x, -1, 1)]
_FLOAT_UNARY = [np.tanh, lambda x: np.exp(-abs(x)), lambda x: np.sqrt(x * x + 1), lambda x: 1 / (1 + x * x)]
_BINARY = [np.add, np.subtract, np.multiply, np.maximum, np.minimum, lambda a, b: np.where(a > 0.25, a, b)]


class _Random(random.Random):
    def __init__(self, seed, extents, sizes):
        super().__init__(seed)
        self.extents, self.sizes = extents, sizes


def random_function(seed, extents=EXTENTS, sizes=SIZES):
    """Return a function and the specs of its inputs. It runs on NumPy arrays as well as traced ones."""
    rng = _Random(seed, extents, sizes)
    dtype = rng.choice(DTYPES)
    shapes, program = [], []
    values = []

    def new_input(shape):
        number = len(shapes)
        program.append(lambda inputs, values: inputs[number])
        shapes.append(shape)
        values.append(_hollow(shape, np.int64 if dtype is np.int32 else np.float64))
        return len(values) - 1

    def emit(function, *operands):
        (result,) = quietly_traced(function, *(values[n] for n in operands)).output_specs
        program.append(lambda inputs, values: function(*(values[n] for n in operands)))
        values.append(_hollow(result.shape, result.dtype.numpy))
        return len(values) - 1

    current = new_input(_shape(rng))
    for _ in range(rng.randint(1, 5)):
        current = rng.choice(_MOVES)(rng, current, values, emit, new_input)
    if rng.random() < 0.15 and values[current].ndim:
        axis, name = rng.randrange(values[current].ndim), rng.choice(["argmax", "argmin"])
        current = emit(lambda x: getattr(x, name)(axis), current)
    returned = [current] + [rng.randrange(len(values))] * (rng.random() < 0.25)
    if rng.random() < 0.3:  # a sibling: another reduction of something on the way
        returned.append(_reduce(rng, rng.randrange(len(values)), values, emit, new_input))

    def function(*inputs):
        results = []
        for step in program:
            results.append(step(inputs, results))
        return tuple(results[n] for n in returned)

    return function, [lw.spec(shape, dtype) for shape in shapes]


def random_pipeline(seed):
    function, specs = random_function(seed)
    return quietly_traced(function, *specs)


def _hollow(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


def _shape(rng):
    while True:
        shape = tuple(rng.choice(rng.extents) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4])))
        shape = (shape[0] * rng.choice([1, 41]),) if len(shape) == 1 else shape
        if math.prod(shape) in rng.sizes:
            return shape


def _axes(rng, x):
    return (
        tuple(rng.sample(range(x.ndim), rng.randint(min(1, x.ndim), x.ndim))) if rng.random() < 0.4 else _axis(rng, x)
    )


def _axis(rng, x):
    return rng.randrange(-x.ndim, x.ndim) if x.ndim else None


def _map(rng, current, values, emit, new_input):
    return emit(rng.choice(_UNARY + _FLOAT_UNARY * (values[current].dtype.kind == "f")), current)


def _combine(rng, current, values, emit, new_input):
    shape = values[current].shape
    earlier = [n for n, value in enumerate(values) if value.shape == shape]
    broadcast = tuple(extent if rng.random() < 0.6 else 1 for extent in shape)[rng.randint(0, len(shape)) // 2 :]
    return emit(rng.choice(_BINARY), current, rng.choice(earlier) if rng.random() < 0.4 else new_input(broadcast))


def _reduce(rng, current, values, emit, new_input):
    axis, keepdims = _axes(rng, values[current]), rng.random() < 0.3
    name = rng.choice(["sum", "sum", "max", "min", "mean", "var"])
    return emit(lambda x: getattr(np, name)(x, axis=axis, keepdims=keepdims), current)


def _normalise(rng, current, values, emit, new_input):
    axis, name = _axes(rng, values[current]), rng.choice(["max", "mean", "sum"])
    return emit(lambda x: x - getattr(np, name)(x, axis=axis, keepdims=True), current)


def _scan(rng, current, values, emit, new_input):
    axis = _axis(rng, values[current])
    scans = [np.cumsum, np.cumsum, np.maximum.accumulate, np.minimum.accumulate]
    if axis is None or rng.random() < 0.15:
        return emit(lambda x: np.cumsum(x), current)
    return emit(functools.partial(rng.choice(scans), axis=axis), current)


def _softmax(rng, current, values, emit, new_input):
    if values[current].dtype.kind != "f":
        return _normalise(rng, current, values, emit, new_input)
    over = {"axis": _axes(rng, values[current]), "keepdims": True}
    exponentials = emit(lambda x: np.exp(x - np.max(x, **over)), current)
    return emit(rng.choice([lambda e: e / np.sum(e, **over), lambda e: np.log(np.sum(e, **over))]), exponentials)


def _view(rng, current, values, emit, new_input):
    x = values[current]
    if not x.ndim:
        return emit(lambda x: x[None], current)
    order, axis = rng.sample(range(x.ndim), x.ndim), rng.randrange(x.ndim)
    cut = slice(rng.randrange(x.shape[axis]) // 3, None, rng.choice([1, 2, 3]))
    factor = rng.choice([n for n in range(1, 40) if x.size % n == 0])
    window = min(3, x.shape[axis])
    views = [
        lambda x: x.transpose(order),
        lambda x: x[(slice(None),) * axis + (cut,)],
        lambda x: np.flip(x, axis),
        lambda x: x.reshape(factor, -1),
        lambda x: x.reshape(-1, factor),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, window, axis).sum(-1),
        lambda x: np.tril(x) if x.ndim > 1 else x,
        lambda x: np.take(x, (lw.arange(5) * 7 + 3) % x.shape[axis] - 1, axis),
    ]
    return emit(rng.choice(views), current)


def _product(rng, current, values, emit, new_input):
    x = values[current]
    columns = rng.choice(EXTENTS[:-3])
    if x.ndim < 2 or x.size // x.shape[-1] * columns > rng.sizes.stop:
        return _reduce(rng, current, values, emit, new_input)
    transposed = rng.random() < 0.4
    other = new_input((columns, x.shape[-1]) if transposed else (x.shape[-1], columns))
    product = rng.choice([
        lambda a, b: a @ b,
        lambda a, b: np.einsum("...ik,kj->...ji", a, b),
        lambda a, b: (a[..., None] + b).min(-2),
        lambda a, b: abs(a[..., None] - b).sum(-2),
    ])  # fmt: skip
    return emit(lambda a, b: product(a, b.T if transposed else b), current, other)


_MOVES = [_map, _combine, _reduce, _reduce, _normalise, _softmax, _scan, _view, _view, _product, _product]

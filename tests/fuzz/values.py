"""The inputs of a case: the tuner's own, and the same with special values strewn in."""

import functools

import numpy as np

from loopwright.ir.algebra.dtypes import extremes
from loopwright.measure.check.arrays import raw_type
from loopwright.measure.check.input_sets import expectations

SPECIAL_SETS = 3


def special_values(dtype):
    if not dtype.is_float:
        low, high = extremes(dtype)
        return [[low, high, 0], [0, 1, -1] if low < 0 else [0, 1], [high]]
    info = dtype.limits
    tiny, subnormal = float(info.tiny), float(info.smallest_subnormal)
    largest = min(float(info.max), float(np.finfo(np.float32).max))  # or the reference itself would overflow
    return [
        [np.nan], [-np.inf], [np.inf, -np.inf], [0.0, -0.0], [subnormal, -subnormal, tiny], [largest, -largest],
        [0.5, -1.5, 2.5, 1], [100, -100],
    ]  # fmt: skip


def _strewn(raw, dtype, random):
    groups, values = special_values(dtype), raw.view(dtype.numpy).copy()
    for _ in range(random.choice([0, 1, 1, 1, 2, 2])):
        group = np.array(groups[random.integers(len(groups))], float if dtype.is_float else dtype.numpy).astype(
            dtype.numpy
        )
        if values.size and random.random() < 0.3:  # a run, which may fill a thread's or a block's whole share
            where = slice(start := random.integers(values.size), start + random.integers(1, 2 + values.size // 3))
        else:
            where = random.random(values.size) < random.choice([2 / max(values.size, 2), 0.01, 0.3])
        values[where] = random.choice(group, values[where].size)
    return values.view(raw_type(dtype))


@functools.lru_cache(maxsize=8)
def input_sets(pipeline, seed, kind):
    random = np.random.default_rng(seed)
    found = dict(
        zip(["dense", "second", "third", "fourth"], expectations(pipeline, seed=seed, kind=kind), strict=False)
    )
    for number in range(1, 1 + SPECIAL_SETS):
        pairs = zip(found["dense"].inputs, pipeline.inputs.values(), strict=True)
        inputs = [_strewn(raw, spec.dtype, random) for raw, spec in pairs]
        found[f"special {number}"] = kind(np, pipeline, inputs)
    return found

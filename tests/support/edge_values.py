"""Float32 values at the edges of rounding, and random expressions whose every bit NumPy defines."""

import operator
import random

import numpy as np

from support.scalar_cases import all_pairs

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
SPECIAL = [0.0, -0.0, 1, -1, 0.1, 0.5, -1.5, 2.5, 3, 1e-30, 2**24, 2e19, HUGE, -HUGE, np.inf, -np.inf, np.nan]
ROUNDER = 12582912
"""1.5 * 2**23. Adding it to a small float32 leaves no bits for a fraction."""


def edge_pairs(seed, count=512):
    """Two arrays: special values, exact multiples, ties, equal squares, neighbours, and products that overflow."""
    rng = np.random.default_rng(seed)
    plain, whole = rng.standard_normal(count).astype(np.float32), rng.integers(-500, 500, count).astype(np.float32)
    pairs = [
        all_pairs(SPECIAL, np.float32),
        (plain * whole, plain),
        (whole / 10, np.full(count, 0.1)),
        (whole + 0.5, rng.choice([0.5, 1, 2, 3], count)),
        (plain, plain * rng.choice([-1, 1], count)),
        (plain, np.nextafter(plain, np.float32(np.inf))),
        (plain * 2e19, rng.permutation(plain) * 2e19),
        (plain * 2.0 ** rng.integers(0, 30, count), rng.permutation(plain)),
    ]
    return [np.concatenate(side).astype(np.float32) for side in zip(*pairs, strict=True)]


def any_bits(seed, count):
    """Floats of every size and sign, subnormals and NaNs among them."""
    return np.random.default_rng(seed).integers(0, 2**32, count, dtype=np.uint32).view(np.float32)


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < TINY)


class RandomArithmetic:
    """A function of two arrays that returns some chains of operations, each with a step function of its result."""

    CHAINS, STEPS = 3, 5
    BINARY = (operator.add, operator.sub, operator.mul, operator.truediv)
    UNARY = (np.sqrt, np.square, np.negative, np.abs, np.rint)
    CONSTANTS = (0, 1, -1, 2, 3, 0.1, 1 / 3, ROUNDER)
    JUMPS = (np.floor, np.ceil, np.rint, np.trunc, np.isinf, lambda x: x > 0, lambda x: ~(x < 1), lambda x: x == 1)

    def __init__(self, seed):
        self._seed = seed

    def __call__(self, x, y):
        return self._evaluate(x, y)[0]

    def has_no_subnormal(self, x, y):
        """Where no step makes one, which a driver may flush to zero."""
        return ~np.any([is_subnormal(value) for value in self._evaluate(x, y)[1]], axis=0)

    def _evaluate(self, x, y):
        rng, results, values = random.Random(self._seed), [], [x, y]
        for _ in range(self.CHAINS):
            chain = [x, y] if rng.random() < 0.5 else [y, x]
            for _ in range(self.STEPS):
                chain.append(self._step(rng, chain))
            results += [chain[-1], rng.choice(self.JUMPS)(chain[-1])]
            values += chain
        return tuple(results), values

    def _step(self, rng, chain):
        if rng.random() < 0.2:
            return rng.choice(self.UNARY)(chain[-1])
        operands = [chain[-1], rng.choice(self.CONSTANTS if rng.random() < 0.4 else chain)]
        rng.shuffle(operands)
        return rng.choice(self.BINARY)(*operands)

import itertools
import random

import pytest

from loopwright.ir.algebra.index import ZERO, Var, below, flatten, unflatten

VARIABLES = Var("a", 3), Var("b", 4), Var("c", 8)


def random_index(rng, depth):
    """An index, and a plain function of (a, b, c) with the same values."""
    if not depth:
        n = rng.randrange(3)
        return VARIABLES[n].index, lambda *values: values[n]
    (x, f), (y, g), k = random_index(rng, depth - 1), random_index(rng, depth - 1), rng.choice([2, 3, 4, 8, 12, 32])
    return rng.choice([
        (x * k + y, lambda *v: f(*v) * k + g(*v)),
        (x * -1 + x.high + k, lambda *v: x.high + k - f(*v)),
        (x - x % k, lambda *v: f(*v) - f(*v) % k),
        (x // k, lambda *v: f(*v) // k),
        (x % k, lambda *v: f(*v) % k),
        (x // k * k + y % k, lambda *v: f(*v) // k * k + g(*v) % k),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(20))
def test_simplifying_keeps_values_ranges_and_guards(seed):
    rng = random.Random(seed)
    for _ in range(10):
        (index, function), limit = random_index(rng, 4), rng.choice([1, 4, 6, 16, 24])
        for values in itertools.product(*(range(var.extent) for var in VARIABLES)):
            at, expected = {var: ZERO + n for var, n in zip(VARIABLES, values, strict=True)}, function(*values)
            assert index.substitute(at) == ZERO + expected
            assert expected % (index.alignment or 1) == 0
            assert index.low <= expected <= index.high
            assert all(g.value.substitute(at).constant < g.limit for g in below(index, limit)) == (expected < limit)


def test_a_reshape_and_back_leaves_no_division():
    position = Var("n", 360).index
    assert flatten(unflatten(position, (3, 4, 5, 6)), (3, 4, 5, 6)) == position

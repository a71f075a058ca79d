"""Finding the index arithmetic that gives a constant array of integers.

An array that is read at such integers is a strided access and not a gather, so tiles and gradients can follow it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.ir.algebra.index import ZERO, Index
from loopwright.ir.pipeline.stage import axes_of
from loopwright.support import limits

Integers = np.ndarray[Any, Any]


def index_formula(values: Integers) -> Index | None:
    """Return the index over the array's axes that equals it, if each axis adds a ramp, a staircase or a sawtooth."""
    if values.dtype.kind not in "iu" or values.size < 2:
        return None
    if max(-int(values.min()), int(values.max())) >= limits.ELEMENTS.most:
        return None
    values = values.astype(np.int64)
    formula, rest = ZERO + int(values.flat[0]), values - values.flat[0]
    for number, axis in enumerate(axes_of(values.shape)):
        line = rest[tuple(slice(None if n == number else 1) for n in range(values.ndim))]
        if (part := _along(axis.index, line.reshape(-1))) is None:
            return None
        formula, rest = formula + part, rest - line
    return None if rest.any() else formula


def _along(index: Index, line: Integers) -> Index | None:
    """Return the formula of a line that starts at 0: a multiple of `index`, or of its quotient or its remainder."""
    steps, places = np.diff(line), np.arange(len(line))
    if not (steps != steps[:1]).any():
        return index * int(steps[0] if len(steps) else 0)
    is_staircase = (steps == 0).any()
    jumps = np.flatnonzero(steps if is_staircase else steps != steps[0]) + 1
    if len(jumps) < 2:
        return None
    period = int(jumps[1] - jumps[0])
    phase = int(-jumps[0] % period)
    if is_staircase:
        step = int(steps[jumps[0] - 1])
        return (index + phase) // period * step if (line == (places + phase) // period * step).all() else None
    is_sawtooth = (line == ((places + phase) % period - phase) * steps[0]).all()
    return ((index + phase) % period - phase) * int(steps[0]) if is_sawtooth else None

"""An array's layout without the sizes of its gaps, which is all of it that can change what a NumPy function means.

`x[:, :64]` has one arrangement however wide `x` is. Dynamo traces `arrangement` on symbolic strides, so that function
only compares them, and a graph is not compiled again for each width.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

from loopwright.ir.algebra.index import row_major_strides
from loopwright.ir.algebra.sizes import greater
from loopwright.ir.algebra.unknowns import is_fixed
from loopwright.ir.pipeline.stage import Spec

Arrangement: TypeAlias = tuple[tuple[int, str, bool], ...]
"""For each dimension along which the address moves, from the shortest stride: its number, how it follows the
dimensions before it, and whether it runs backwards."""
_DENSE: Final = "dense"
_APART: Final = "apart"
_OVERLAPPING: Final = "overlapping"


def arrangement(shape: Sequence[int], strides: Sequence[Any]) -> Arrangement:
    order: list[int] = []
    for dimension, extent in enumerate(shape):
        if extent > 1 and strides[dimension] != 0:
            shorter = [other for other in order if abs(strides[other]) <= abs(strides[dimension])]
            order.insert(len(shorter), dimension)
    found, dense, span = [], 1, 0
    for dimension in order:
        stride = abs(strides[dimension])
        spacing = _OVERLAPPING if stride <= span else _DENSE if stride == dense else _APART
        found.append((dimension, spacing, True if strides[dimension] < 0 else False))  # noqa: SIM210, it may be symbolic
        dense, span = stride * shape[dimension], span + stride * (shape[dimension] - 1)
    return tuple(found)


def typical_strides(shape: Sequence[int], arranged: Arrangement) -> tuple[int, ...]:
    """Return strides that have this arrangement, with small gaps."""
    strides, stride, dense, span = [0] * len(shape), 1, 1, 0
    for dimension, spacing, is_reversed in arranged:
        stride = {_OVERLAPPING: stride, _DENSE: dense, _APART: greater(dense, span) + 1}[spacing]
        strides[dimension] = -stride if is_reversed else stride
        dense, span = stride * shape[dimension], span + stride * (shape[dimension] - 1)
    return tuple(strides)


def stride_formulas(
    shape: Sequence[int], strides: Sequence[int], extents: Sequence[int], *, has_fixed_gaps: bool
) -> tuple[int, ...]:
    """Return the strides that an array would have with other extents, which may be formulas.

    Where a gap follows rows whose length changes, either the gap stays as it is, or the stride does.
    """
    if all(n == 1 or ours == usual for n, ours, usual in zip(shape, strides, row_major_strides(shape), strict=True)):
        return tuple(row_major_strides(extents))
    found, dense, formula = [0] * len(shape), 1, 1
    for d in sorted(range(len(shape)), key=lambda d: (abs(strides[d]), shape[d] > 1, -d)):
        if (stride := abs(strides[d])) and (shape[d] > 1 or not is_fixed(extents[d]) or extents[d] > 1):
            own = formula + stride - dense if stride == dense or (has_fixed_gaps and stride > dense) else stride
            found[d], dense, formula = own if strides[d] > 0 else -own, stride * shape[d], own * extents[d]
    return tuple(found)


def has_gaps(spec: Spec) -> bool:
    """Return whether the memory that an array spans holds more than its elements, as that of most slices does."""
    moving = (extent for extent, stride in zip(spec.shape, spec.strides or (), strict=False) if stride)
    return spec.strides is not None and spec.storage.size > math.prod(moving)

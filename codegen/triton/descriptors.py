"""Tensor descriptors, through which Triton has the TMA move tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwright.ir.algebra.index import Guard, Index, Var, below
from loopwright.ir.algebra.unknowns import largest
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.plan.map_dimensions import MAX_RANK
from loopwright.ir.plan.nodes import Buffer
from loopwright.ir.plan.tensor_maps import MAX_BOX_EXTENT, obstacle


class Descriptor(NamedTuple):
    """A view of a buffer, in elements, and the box that moves at once. Outside the view, reads give 0."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


class Box(NamedTuple):
    descriptor: Descriptor
    corner: tuple[Index, ...]
    dims: tuple[Var, ...]
    """The tile's dimensions, in the order in which they lie in memory."""


def as_box(
    buffer: Buffer, address: Index, point: Mapping[Var, Index], dims: Sequence[Var], guards: Sequence[Guard]
) -> Box | None:
    """Return the tile at `address` as a box for the TMA, or None if it cannot be one.

    `address` is in terms of the axes of `point`. The edges of the descriptor's view must be able to stand for `guards`.
    """
    axes = sorted((axis for axis in point if axis.is_long), key=lambda axis: -largest(address.stride(axis) or 0))
    if not 2 <= len(axes) <= MAX_RANK or obstacle(address, axes, buffer.dtype.bytes):
        return None
    along = {axis: dim for axis in axes for dim in dims if dim in point[axis].variables}
    if sorted(along.values()) != sorted(dims) or any(point[axis].stride(dim) != 1 for axis, dim in along.items()):
        return None
    corner = tuple(point[axis] - (along[axis].index if axis in along else 0) for axis in axes)
    box = tuple(along[axis].extent if axis in along else 1 for axis in axes)
    is_aligned = all(n * buffer.dtype.bytes % VECTOR_BYTES == 0 for n in (box[-1], corner[-1].alignment))
    edges = {guard for axis in axes for guard in below(point[axis], axis.extent)}
    if not (is_aligned and edges.issuperset(guards)) or max(box) > MAX_BOX_EXTENT:
        return None
    shape, strides = tuple(axis.extent for axis in axes), tuple(address.terms[axis] for axis in axes)
    return Box(Descriptor(buffer, address.constant, shape, strides, box), corner, tuple(along.values()))

"""The parts of a pipeline: arrays that it is given, and stages that it computes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra.dtypes import DType, as_input_dtype
from loopwright.ir.algebra.expr import (
    Const,
    Expr,
    Load,
    Op,
    constant,
    index_operations,
    loads,
    rewrite,
    substitute,
    walk,
)
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.reducers import Monoid
from loopwright.support import limits
from loopwright.support.errors import ArgumentError

MOST_FOLDED_OPERATIONS: Final = 16
"""A value with more divisions and gathers in an index becomes a stage, because another view would multiply them."""
MOST_PERIODIC_CALLS: Final = 64
"""A value with more sines, cosines and tangents becomes a stage too.

Each has a slow path, and NVRTC's time grows with the square of their number.
"""
_MOST_COMPOSED_OPERATIONS: Final = 64
"""Inlining multiplies the index operations of a stage by those of its reader. This limits the product."""
_MOST_REPEATED_NODES: Final = 4096
"""The most nodes that inlining may make in all by copying a stage that is read several times."""


@dataclass(frozen=True)
class Spec:
    """The shape and element type of a row-major array."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    extents = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(e, int | np.integer) and not isinstance(e, bool) and e >= 0 for e in extents):
        raise ArgumentError(f"a shape is a tuple of whole numbers, none negative, not {shape!r}")
    return tuple(int(str(extent)) for extent in extents)


def spec(shape: int | Sequence[int], dtype: Any = "float32") -> Spec:
    """Describe an input by its shape and element type."""
    described = Spec(as_shape(shape), as_input_dtype(dtype))
    limits.RANK.check("the array", len(described.shape))
    limits.ELEMENTS.check("the array", described.size)
    return described


@dataclass(frozen=True)
class Table:
    """A constant array, compiled into the kernel."""

    spec: Spec
    data: bytes

    def array(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.data, self.spec.dtype.numpy).reshape(self.spec.shape)


@dataclass(frozen=True)
class Stage:
    """An array that holds `body` at every point of `axes`. A reducer folds it over `reduce_axes` in row-major order.

    A scan has no `reduce_axes`. Each of its elements folds the terms along `scan_axis`, one of `axes`, up to its own.
    """

    name: str
    axes: tuple[Var, ...]
    body: tuple[Expr, ...]
    reduce_axes: tuple[Var, ...] = ()
    reducer: Monoid | None = None
    scan_axis: Var | None = None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def depth(self) -> int:
        """How many points of the body there are for each element."""
        return math.prod(axis.extent for axis in self.reduce_axes)

    @property
    def points(self) -> int:
        """How often the body is evaluated."""
        return self.size * self.depth

    @property
    def folded_axes(self) -> tuple[Var, ...]:
        """The axes along which terms combine."""
        return (self.scan_axis,) if self.scan_axis else self.reduce_axes

    @property
    def terms(self) -> int:
        """The most terms that make one element."""
        return math.prod(axis.extent for axis in self.folded_axes)

    @property
    def first_state(self) -> tuple[Const, ...]:
        """The state of its reducer before any term.

        NumPy's `sum` starts at +0, but its `cumsum` starts at the first term, which only -0 leaves as it is.
        """
        assert self.reducer is not None
        (first, *_) = identity = self.reducer.identity
        is_cumsum = self.scan_axis is not None and self.reducer.kind == "sum" and first.dtype.is_float
        return (constant(-0.0, first.dtype),) if is_cumsum else identity

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The type of each field of the result."""
        return tuple(value.dtype for value in (self.reducer.finish if self.reducer else self.body))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(loads(self.body))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The names of the tensors that it reads."""
        return tuple(dict.fromkeys(load.tensor for load in self.loads))

    @cached_property
    def nodes(self) -> int:
        return len(walk(self.body))

    @cached_property
    def periodic_calls(self) -> int:
        return sum(isinstance(node, Op) and node.name in ("sin", "cos", "tan") for node in walk(self.body))

    @cached_property
    def index_operations(self) -> int:
        return index_operations(self.body)

    def inlines_in_proportion(self, readers: Sequence[Stage]) -> bool:
        """Whether inlining this stage keeps its readers small enough to compile, even if they are inlined in turn."""
        reads = sum(load.tensor == self.name for reader in readers for load in reader.loads)
        if self.periodic_calls > MOST_PERIODIC_CALLS or (reads > 1 and reads * self.nodes > _MOST_REPEATED_NODES):
            return False
        own = self.index_operations
        theirs = max((reader.index_operations for reader in readers), default=0) if own else 0
        return not theirs or (own + 1) * (theirs + 1) <= _MOST_COMPOSED_OPERATIONS

    def check_size(self) -> None:
        subject = f"stage {self.name!r}"
        limits.RANK.check(subject, len(self.axes + self.reduce_axes))
        limits.POINTS.check(subject, self.points)

    def inlining(self, producers: Mapping[str, Stage]) -> Stage:
        """Return this stage with the expressions of elementwise `producers` in the place of their loads."""

        def expand(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.tensor not in producers:
                return node
            producer = producers[node.tensor]
            return substitute([producer.body[node.field]], dict(zip(producer.axes, node.at, strict=True)))[0]

        return replace(self, body=rewrite(self.body, expand)) if producers.keys() & self.sources else self


@dataclass(frozen=True)
class Output:
    """One field of a stage, returned with `shape`, which holds the same elements in the same order."""

    stage: str
    field: int
    shape: tuple[int, ...]
    unrounded: bool = False
    """Whether a narrow float is returned as the float32 that was computed, which is how kernels hand one on."""

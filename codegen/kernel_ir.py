"""The kernel IR: typed statements, for one or more launches. Printers turn it into a language."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final, NamedTuple, TypeAlias

from loopwright.ir.algebra.dtypes import DType
from loopwright.ir.algebra.expr import Expr
from loopwright.ir.algebra.index import Guard, Index, Var
from loopwright.ir.algebra.sizes import at
from loopwright.ir.hardware.instructions import Instruction
from loopwright.ir.hardware.target import Target
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.plan.nodes import BarrierKind, Buffer, Memory, Mode, TensorMap
from loopwright.support.integers import round_up

WORKSPACE_ALIGNMENT: Final = 256
"""What `cudaMalloc` and PyTorch give. Each part of a joined workspace starts at a multiple of it, as if alone."""


@dataclass(frozen=True, eq=False, repr=False)
class Local(Expr):
    """A value that a `Let` has named."""

    number: int


@dataclass(frozen=True)
class Let:
    """Name a value: one operation on locals, constants and registers, or one `Access` with no lookup in it.

    An integer `Access` to a buffer of narrow floats gives their bits, which a `Store` writes as they are.
    """

    local: Local
    value: Expr


@dataclass(frozen=True)
class LetIndex:
    var: Var
    value: Index


@dataclass(frozen=True)
class LetLookup:
    """Make an index of a value: wrap it if negative, and clamp it into the variable's range."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Declare:
    """An array in registers."""

    buffer: Buffer
    zeroed: bool = False


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Index
    value: Expr
    mode: Mode = Mode.PLAIN


@dataclass(frozen=True)
class Copy:
    """Move `width` elements, unconverted, between registers and other memory. More than one is one aligned access."""

    target: Buffer
    target_address: Index
    source: Buffer
    source_address: Index
    width: int
    mode: Mode


@dataclass(frozen=True)
class Round:
    """Fill one array of registers with the float32 values of another, rounded two at a time."""

    target: Buffer
    source: Buffer


@dataclass(frozen=True)
class For:
    var: Var
    unrolled: bool
    body: tuple[Statement, ...]
    guards: tuple[Guard, ...] = ()
    """The loop ends at the first iteration in which one fails."""


@dataclass(frozen=True)
class If:
    guards: tuple[Guard, ...]
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Sync:
    kind: BarrierKind
    threads: int | None = None
    """If set, only the block's first threads take part."""


@dataclass(frozen=True)
class Issue:
    """Issue an instruction. An access among the operands stands for its address, and for whether its guards hold."""

    instruction: Instruction
    operands: tuple[Expr, ...]


Statement: TypeAlias = Let | LetIndex | LetLookup | Declare | Store | Copy | Round | For | If | Sync | Issue


def nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Yield each statement, followed by all those inside it."""
    for statement in statements:
        yield statement
        if isinstance(statement, For | If):
            yield from nested(statement.body + (statement.otherwise if isinstance(statement, If) else ()))


@dataclass(frozen=True)
class Function:
    """One launch, on a one-dimensional grid."""

    name: str
    blocks: int
    threads: int
    min_blocks: int | None
    parameters: tuple[Buffer, ...]
    maps: tuple[TensorMap, ...]
    """Tensor maps, which are passed after the other parameters."""
    written: frozenset[Buffer]
    shared_offsets: Mapping[Buffer, int]
    """Buffers at one offset have one type, and are in use at different times. The first of them is the largest."""
    shared_bytes: int
    body: tuple[Statement, ...]
    cluster_blocks: int
    tickets: Buffer | None
    overlaps: bool
    """Whether it may start while the launch before it ends. It then waits for that one before it touches memory."""


class Scalar(NamedTuple):
    """A size, or a float that the host computes from sizes and float arguments. Every launch takes it by value."""

    dtype: DType
    value: Any


def values_in(function: Function) -> list[Expr]:
    statements = list(nested(function.body))
    operands = [operand for x in statements if isinstance(x, Issue) for operand in x.operands]
    return [*operands, *(x.value for x in statements if isinstance(x, Let | LetLookup | Store))]


class JoinedWorkspace(NamedTuple):
    """Where each buffer of a workspace lies in a single allocation."""

    offsets: list[int]
    bytes: int


@dataclass(frozen=True)
class Interface:
    """What to allocate and launch: plain data, which the runtime and the emulator both read."""

    @dataclass(frozen=True)
    class Call:
        name: str
        blocks: int
        threads: int
        shared_bytes: int
        arguments: tuple[int, ...]
        """Positions in `buffers`."""
        cluster_blocks: int
        overlaps: bool
        maps: tuple[TensorMap, ...]

    buffers: tuple[Buffer, ...]
    """The inputs, then the outputs that are returned, then the workspace. An input may be written in place."""
    alignments: tuple[int, ...]
    """The bytes to which each buffer must be aligned."""
    calls: tuple[Call, ...]
    scalars: tuple[Scalar, ...] = ()
    """They are passed last. The sizes of buffers, grids and tensor maps may be formulas of the same sizes."""

    def at(self, values: Mapping[str, Any]) -> Interface:
        """Return the interface of the call that has these sizes and floats."""

        def sized(buffer: Buffer) -> Buffer:
            return buffer._replace(size=at(buffer.size, values))

        def mapped(x: TensorMap) -> TensorMap:
            extents, strides = (tuple(at(number, values) for number in each) for each in (x.extents, x.strides))
            return TensorMap(x.dtype, sized(x.buffer), at(x.offset, values), extents, strides, x.box, x.rounds, x.walk)

        calls = (replace(x, blocks=at(x.blocks, values), maps=tuple(map(mapped, x.maps))) for x in self.calls)
        scalars = (Scalar(x.dtype, at(x.value, values)) for x in self.scalars)
        return Interface(tuple(map(sized, self.buffers)), self.alignments, tuple(calls), tuple(scalars))

    @cached_property
    def workspace(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.memory is Memory.WORKSPACE)

    @property
    def joined_workspace(self) -> JoinedWorkspace:
        sizes = (round_up(buffer.bytes, WORKSPACE_ALIGNMENT) for buffer in self.workspace)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        return JoinedWorkspace(offsets, total)


@dataclass(frozen=True)
class Program:
    functions: tuple[Function, ...]
    tables: Mapping[Buffer, bytes]
    interface: Interface
    target: Target
    pipeline: Pipeline

"""Keeping a shader compiler from applying algebra to floats.

WGSL and HLSL let a compiler reassociate, fuse, and assume that there is no NaN, and WGSL has no way to forbid it. So
`(x + c) - c` may become `x`, and `x * 0` may become 0. Each such rewrite needs to know where an operand came from. This
pass makes operands opaque: their bits go through an integer operation with a zero that is known only at run time.

    t1 = t0 + 12582912.0f          t1 = t0 + lw_opaque(12582912.0f)
    t2 = t1 - 12582912.0f    ->    t2 = lw_opaque(t1) - lw_distinct(12582912.0f)

A value that was loaded is opaque already, and a reduction may accumulate in any order. So `sum = fma(a, b, sum)`, the
inner loop of a product, stays as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from loopwright.codegen.kernel_ir import Copy, For, If, Let, Local, Statement, Store, nested
from loopwright.codegen.shaders.unrolling import values
from loopwright.ir.algebra.expr import Expr, Op
from loopwright.ir.algebra.ops import DIVIDE_BY_INVARIANT, QUICK_DIVIDE, ROUNDED, SHUFFLE, TIMES_RECIPROCAL
from loopwright.ir.plan.nodes import Access, Buffer, Memory

OPAQUE: Final = "opaque"
"""The operation that returns its operand in a way that the compiler cannot see through."""
DISTINCT: Final = "distinct"
"""Like `OPAQUE`, but by another integer operation, so that the compiler cannot tell that the two are equal."""

_DIVISIONS: Final = ("divide", DIVIDE_BY_INVARIANT, QUICK_DIVIDE, TIMES_RECIPROCAL)
_CORRECTLY_ROUNDED: Final = {**dict.fromkeys(_DIVISIONS, "nearest_quotient"), "sqrt": "nearest_root"}
"""The slower functions of the library for where the last bit matters."""
_MAKING_WHOLE: Final = ("rint", "floor", "ceil", "trunc")
_CANCELLING: Final = frozenset({"subtract", *_DIVISIONS})
"""Operations that a compiler makes a constant of, if it sees that both operands are the same."""
_MOVING: Final = frozenset({"where", "negative", "absolute", SHUFFLE})
"""Operations that only move bits, and so need no opaque operands."""


def with_opaque_operands(statements: Sequence[Statement]) -> tuple[Statement, ...]:
    """Return unrolled statements whose float operations a compiler can only carry out as they are written."""
    return _Rewriter(statements).body(statements)


def _is_identity(value: Op) -> bool:
    return value.name == "convert" and value.operands[0].dtype.held is value.dtype.held


class _Rewriter:
    def __init__(self, statements: Sequence[Statement]) -> None:
        everything = list(nested(statements))
        self._definitions: dict[Expr, Expr] = {x.local: x.value for x in everything if isinstance(x, Let)}
        parts = [part for statement in everything for part in values(statement)]
        self._uses = Counter(parts)
        self._rounded = {self._source(x.operands[0]) for x in parts if isinstance(x, Op) and x.name == ROUNDED}
        self._read_again = {x.buffer for x in parts if isinstance(x, Access)}
        self._read_again |= {x.source for x in everything if isinstance(x, Copy) and not x.target.memory.is_global}
        self._accumulated: dict[Expr, Expr] = {}
        """For each operation that updates a register in place, the operand that reads that register."""
        self._accumulators: set[Buffer] = set()
        for statement in everything:
            if isinstance(statement, Store) and statement.buffer.memory is Memory.REGISTER:
                self._note_accumulation(statement)

    def _source(self, value: Expr) -> Expr:
        """Return the read, constant or operation that a value is only another name for."""
        while True:
            if isinstance(value, Local):
                value = self._definitions[value]
            elif isinstance(value, Op) and _is_identity(value):
                value = value.operands[0]
            else:
                return value

    def _note_accumulation(self, store: Store) -> None:
        update = self._source(store.value)
        if not isinstance(update, Op) or (isinstance(store.value, Local) and self._uses[store.value] > 1):
            return
        for operand in update.operands:
            read = self._source(operand)
            if isinstance(read, Access) and (read.buffer, read.address) == (store.buffer, store.address):
                self._accumulated[update] = operand
                self._accumulators.add(store.buffer)

    def body(self, statements: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(map(self._statement, statements))

    def _statement(self, statement: Statement) -> Statement:
        match statement:
            case Let(local, value):
                return Let(local, self._operation(value))
            case Store(buffer, _, value):
                # A compiler follows a value through registers and workgroup memory, whose reads count as opaque.
                # And a store to a narrow type is itself an operation, which tests for NaN.
                is_operand = buffer.dtype.is_narrow or (not buffer.memory.is_global and buffer in self._read_again)
                is_safe = not is_operand or self._source(value) in self._accumulated or self._is_opaque(value)
                stored = self._operation(value)
                return replace(statement, value=stored if is_safe else Op(value.dtype, OPAQUE, (stored,)))
            case For():
                return replace(statement, body=self.body(statement.body))
            case If(guards, body, otherwise):
                return If(guards, self.body(body), self.body(otherwise))
        return statement

    def _is_opaque(self, value: Expr) -> bool:
        if not value.dtype.is_float:
            return True
        source = self._source(value)
        if isinstance(source, Access):
            return source.buffer not in self._accumulators
        return isinstance(source, Op) and source.name == ROUNDED

    def _operation(self, value: Expr) -> Expr:
        if not isinstance(value, Op) or value.name in _MOVING or _is_identity(value):
            return value
        operands = [
            x if self._is_opaque(x) or x is self._accumulated.get(value) else Op(x.dtype, OPAQUE, (x,))
            for x in value.operands
        ]
        if value.name in _CANCELLING and value.dtype.is_float:
            operands[1] = Op(operands[1].dtype, DISTINCT, (value.operands[1],))
        name = _CORRECTLY_ROUNDED.get(value.name, value.name) if self._needs_last_bit(value) else value.name
        return Op(value.dtype, name, tuple(operands))

    def _needs_last_bit(self, value: Op) -> bool:
        """Return whether an operation must be correctly rounded.

        It must under `rounded`, and in the division that ends `np.round(x, 2)`, which should give exactly 0.27.
        """
        first = self._source(value.operands[0])
        return value in self._rounded or (isinstance(first, Op) and first.name in _MAKING_WHOLE)

"""Moving values out of the loops that do not change them.

NVRTC does this for plain C++, but moves nothing that depends on inline PTX, such as a scale made from a maximum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from loopwright.codegen.kernel_ir import (
    Copy,
    Declare,
    For,
    If,
    Issue,
    Let,
    LetIndex,
    LetLookup,
    Local,
    Round,
    Statement,
    Store,
    Sync,
    nested,
)
from loopwright.ir.algebra.expr import Expr, Op
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.ops import IN_BOUNDS, SHUFFLE
from loopwright.ir.plan.nodes import Access, Buffer, Memory, Mode


def hoisted(statements: Sequence[Statement]) -> tuple[Statement, ...]:
    """Return the statements with each loop's invariant values computed before it."""
    result: list[Statement] = []
    for statement in statements:
        match statement:
            case If(guards, body, otherwise):
                result.append(If(guards, hoisted(body), hoisted(otherwise)))
            case For():
                result += _Hoister(replace(statement, body=hoisted(statement.body))).statements()
            case _:
                result.append(statement)
    return tuple(result)


class _Hoister:
    def __init__(self, loop: For) -> None:
        self._loop, self._has_barrier = loop, False
        self._changing: set[Var | Buffer | Local] = {loop.var}
        self._before: dict[Local, Let] = {}
        self._names: dict[Expr, Local] = {}
        self._same_as: dict[Expr, Expr] = {}
        for statement in nested(loop.body):
            match statement:
                case Store(buffer) | Copy(buffer) | Round(buffer) | Declare(buffer):
                    self._changing.add(buffer)
                case LetIndex(var) | LetLookup(var):
                    self._changing.add(var)
                case Issue(_, operands):
                    self._changing.update(operand.buffer for operand in operands if isinstance(operand, Access))
                    self._has_barrier = True
                case Sync():
                    self._has_barrier = True

    def statements(self) -> list[Statement]:
        body = self._kept(self._loop.body, is_guarded=False)
        return [*self._before.values(), replace(self._loop, body=body)]

    def _kept(self, statements: Sequence[Statement], *, is_guarded: bool) -> tuple[Statement, ...]:
        kept: list[Statement] = []
        for statement in statements:
            match statement:
                case Let(local, value) if self._is_fixed(value, is_guarded=is_guarded):
                    self._hoist(local, value)
                case Let(local):
                    self._changing.add(local)
                    kept.append(statement)
                case If(guards, body, otherwise):
                    kept.append(If(guards, self._kept(body, is_guarded=True), self._kept(otherwise, is_guarded=True)))
                case _:
                    kept.append(statement)
        return tuple(kept)

    def _is_fixed(self, value: Expr, *, is_guarded: bool) -> bool:
        if isinstance(value, Op):
            must_stay = value.name == SHUFFLE or (value.name == IN_BOUNDS and is_guarded)
            return not must_stay and all(self._is_fixed(x, is_guarded=is_guarded) for x in value.operands)
        if isinstance(value, Access):
            is_safe = not (is_guarded or self._has_barrier) and value.mode in (Mode.PLAIN, Mode.STREAMING)
            if value.buffer in self._changing or not (is_safe or value.buffer.memory is Memory.REGISTER):
                return False
        return value not in self._changing and self._changing.isdisjoint(value.variables)

    def _hoist(self, local: Local, value: Expr) -> None:
        """Move a value out of the loop. If two versions of the body both name it, it is computed once."""
        value = value.with_children({child: self._same_as.get(child, child) for child in value.children})
        first = self._same_as[local] = self._names.setdefault(value, local)
        self._before[local] = Let(local, value if first is local else first)

"""Reads of an array through a border of zeros, and reads through windows that overlap."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Load, Op, constant, loads
from loopwright.ir.algebra.index import Div, Guard, Index, Var
from loopwright.ir.algebra.sizes import as_whole


class PaddedLoad(NamedTuple):
    """The value of `load` where all `guards` hold, and 0 elsewhere. A plain load has no guards."""

    load: Load
    guards: tuple[Guard, ...] = ()
    """They stand as they were written, so that both borders of an axis are about the same index."""

    @property
    def guarded_axes(self) -> frozenset[Var]:
        return frozenset[Var]().union(*(guard.value.variables for guard in self.guards))

    def guards_at(self, point: Mapping[Var, Index]) -> list[Guard]:
        return [Guard(guard.value.substitute(point), guard.limit) for guard in self.guards]


@functools.lru_cache(maxsize=1024)
def as_padded_load(value: Expr) -> PaddedLoad | None:
    """Describe a value that is a load, under any number of `where`s that test indices and otherwise give 0."""
    guards = list[Guard]()
    while isinstance(value, Op) and value.name == "where" and value.operands[2] is constant(0, value.dtype):
        if (found := _as_guards(value.operands[0])) is None:
            return None
        guards, value = guards + found, value.operands[1]
    return PaddedLoad(value, tuple(dict.fromkeys(guards))) if isinstance(value, Load) else None


def _as_guards(condition: Expr) -> list[Guard] | None:
    match condition:
        case Op(name="bitwise_and", operands=(left, right)):
            first, second = _as_guards(left), _as_guards(right)
            return None if first is None or second is None else first + second
        case Op(name="less" | "greater_equal" as name, operands=(IndexValue(index=index), Const(value=limit))) if (
            not index.lookups
        ):
            return [Guard(index, as_whole(limit)) if name == "less" else Guard(index * -1, 1 - as_whole(limit))]
    return None


@functools.lru_cache(maxsize=1024)
def overlapping_axes(value: Expr) -> frozenset[Var]:
    """Return the axes along which a value's windows overlap, as `h` and `r` do in `x[h + r]`."""
    found, indices = set[Var](), [index for load in loads([value]) for index in load.at]
    # An image that is upsampled as it is read has its windows inside a quotient.
    for index in [*indices, *(atom.operand for x in indices for atom in x.terms if isinstance(atom, Div))]:
        reach, shorter = 0, set[Var]()
        for atom, step in sorted(index.terms.items(), key=lambda term: abs(term[1])):
            if abs(step) <= reach and atom.variables != shorter:
                found |= shorter | atom.variables
            elif reach:
                shorter = set()
            reach += abs(step) * (atom.span[1] - atom.span[0])
            shorter |= atom.variables
    return frozenset(found)

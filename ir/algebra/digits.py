"""An axis as the digits into which indices divide it, as `p // 14` and `p % 14` divide a flattened image."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from loopwright.ir.algebra.expr import Expr, walk
from loopwright.ir.algebra.index import Div, Index, Mod, Var, axes_at, position_of
from loopwright.ir.algebra.unknowns import largest


class Digits(NamedTuple):
    axis: Var
    parts: tuple[Var, ...]
    """The outermost comes first."""

    @staticmethod
    def of(axis: Var, indices: Iterable[Index]) -> Digits | None:
        """Cut an axis wherever the indices divide it. Return None unless each divisor divides the next."""
        found = {1, axis.extent, *(cut for index in indices for cut in _cuts(axis, index))}
        cuts = sorted(found, key=largest, reverse=True)
        if cuts[0] != axis.extent or any(high % low for high, low in itertools.pairwise(cuts)):
            return None
        extents = (high // low for high, low in itertools.pairwise(cuts))
        return Digits(axis, tuple(Var(f"{axis.name}{n}", extent, "\0digits") for n, extent in enumerate(extents)))

    @staticmethod
    def in_value(axis: Var, value: Expr) -> Digits | None:
        return Digits.of(axis, (index for node in walk([value]) for index in node.indices))

    @property
    def position(self) -> dict[Var, Index]:
        """The axis in terms of its digits."""
        return {self.axis: position_of(self.parts)}

    def apart(self, index: Index) -> Index:
        return index.substitute(self.position)

    def together(self, index: Index) -> Index:
        return index.substitute(axes_at(self.parts, self.axis.index))


def _cuts(axis: Var, index: Index) -> set[int]:
    """Return the divisors by which an index takes the quotients and remainders of an axis."""
    found = set[int]()
    for atom in (atom for atom in index.terms if isinstance(atom, Div | Mod)):
        inner = _cuts(axis, atom.operand)
        is_of_the_axis = atom.operand.variables == {axis} and len(atom.operand.terms) == 1
        is_of_a_quotient = all(isinstance(each, Div) for each in atom.operand.terms)
        unit = min(inner, default=1) if is_of_a_quotient else 1
        found |= inner | ({atom.divisor * unit} if is_of_the_axis else set())
    return found

"""Reading an array once for all the pieces of a join that unpack it.

    where(k < 64, p[k] & 15, p[k - 64] >> 4)    becomes    where(k < 64, p[k % 64] & 15, p[k % 64] >> 4)

The result is then a function of one element of `p`, so a product can keep `p` in a tile and unpack it in registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Op, loads
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.sizes import as_whole
from loopwright.ir.algebra.unknowns import is_fixed


def with_one_unpacked_load(node: Expr) -> Expr:
    """Return a join of pieces of one length so that they share their loads, if all read the same integers."""
    axis = _joined_axis(node)
    if axis is None or not is_fixed(axis.extent):
        return node
    pieces = list(_pieces(node, axis, 0))
    length, rest = divmod(axis.extent, len(pieces))
    if rest or any(start != number * length for number, (start, _) in enumerate(pieces)):
        return node
    within = [piece.substitute({axis: axis.index % length + start}) for start, piece in pieces]
    shared = set.intersection(*(set(loads([piece])) for piece in within))
    unpacks = any(load.dtype.kind == "int" and axis in load.variables for load in shared)
    return _with_pieces(node, axis, iter(within)) if unpacks else node


def _joined_axis(node: Expr) -> Var | None:
    """Return the axis along which a `where` chooses between an earlier piece and a later one."""
    match node:
        case Op(name="where", operands=(Op(name="less", operands=(IndexValue(index=index), Const())), _, _)):
            return index.as_var
    return None


def _pieces(node: Expr, axis: Var, start: int) -> Iterator[tuple[int, Expr]]:
    """Yield each piece of a join, in order, with the position at which it starts."""
    if _joined_axis(node) != axis:
        yield start, node
        return
    test, earlier, later = node.children
    middle = test.children[1]
    assert isinstance(middle, Const)
    yield from _pieces(earlier, axis, start)
    yield from _pieces(later, axis, as_whole(middle.value))


def _with_pieces(node: Expr, axis: Var, pieces: Iterator[Expr]) -> Expr:
    if _joined_axis(node) != axis:
        return next(pieces)
    test, earlier, later = node.children
    return Op(node.dtype, "where", (test, _with_pieces(earlier, axis, pieces), _with_pieces(later, axis, pieces)))

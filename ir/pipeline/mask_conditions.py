"""The conditions of masks, spelt out in terms of a stage's own axes, its inputs and its tables."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Mapping
from typing import Any, Final

import numpy as np

from loopwright.ir.algebra import formulas as f
from loopwright.ir.algebra.dtypes import BOOL, INT64
from loopwright.ir.algebra.expr import (
    TRUE,
    Const,
    Expr,
    IndexValue,
    Load,
    Op,
    constant,
    convert,
    index_value,
    is_bounds_check,
    loads,
    rewrite,
    run_time_numbers,
    select,
    walk,
)
from loopwright.ir.algebra.index import Div, Index, Lookup, Var, flatten, unflatten
from loopwright.ir.algebra.ops import ORDERINGS
from loopwright.ir.pipeline.stage import Stage, Table

MOST_MASK_NODES: Final = 128
"""A longer map is not written out in the conditions that read it."""
_LARGEST_WHOLE_ENTRY: Final = 1 << 31
"""A table with larger entries is not taken for an `arange`."""


def is_map(stage: Stage) -> bool:
    return stage.reducer is None and stage.sink is None


def spelt_out(value: Expr, stages: Mapping[str, Stage], tables: Mapping[str, Table], depth: int = 8) -> Expr:
    """Return `value` with the short maps that it reads written out, `depth` deep, and regular tables as indices."""

    @functools.cache  # a chain of stencils reaches a stage by exponentially many paths
    def spelt(expression: Expr, depth: int) -> Expr:
        return rewrite([expression], lambda node: replace(node, depth))[0]

    def replace(node: Expr, depth: int) -> Expr:
        node = _with_plain_indices(node) if node.indices and node.children else node
        if isinstance(node, Op):
            return _folded(node)
        if not isinstance(node, Load):
            return node
        if node.tensor in tables:
            return _as_formula(node, tables[node.tensor]) or node
        stage = stages.get(node.tensor)
        if stage is None or not is_map(stage) or not depth or stage.nodes > MOST_MASK_NODES:
            return node
        body = spelt(stage.body[node.field], depth - 1)
        is_short = len(walk([body])) <= MOST_MASK_NODES
        return body.substitute(dict(zip(stage.axes, node.at, strict=True))) if is_short else node

    return spelt(value, depth)


def is_positional(condition: Expr, tables: Container[str]) -> bool:
    """Return whether a condition may follow positions, as a mask does, and not just values, as `x > 0` does."""
    for node in walk([condition]):
        if isinstance(node, IndexValue):
            return True
        if isinstance(node, Load) and (_is_coarse(node) or node.tensor in tables or not node.dtype.is_float):
            return True
    return False


def has_values(condition: Expr, tables: Container[str]) -> bool:
    """Return whether a condition reads floats that differ from one position to the next."""
    return any(
        load.dtype.is_float and load.tensor not in tables and not _is_coarse(load) for load in loads([condition])
    )


def _is_coarse(load: Load) -> bool:
    """Return whether whole runs of positions read one element, as they do of a block mask."""
    return any(isinstance(atom, Div) for index in load.at for atom in index.terms)


def has_shared_data(condition: Expr, tables: Container[str]) -> bool:
    """Return whether a condition reads a length or a block mask, which decide many positions at once."""
    data = (load for load in loads([condition]) if load.tensor not in tables)
    return any(map(_is_coarse, data)) or any(bounded_axes(condition, tables))


def bounded_axes(condition: Expr, tables: Container[str]) -> Iterator[Var]:
    """Yield the axes whose positions a condition compares with integers from data that do not move along them."""
    for node in walk([condition]):
        if isinstance(node, Op) and node.name in ORDERINGS:
            data = [load for load in loads([node]) if load.tensor not in tables]
            if data and not any(load.dtype.is_float for load in data):
                positions = (x for x in walk([node]) if isinstance(x, IndexValue | Load) and x not in data)
                yield from {var for x in positions for var in x.variables}.difference(*(x.variables for x in data))


def _with_plain_indices(node: Expr) -> Expr:
    """Turn a gather at positions that are themselves an index back into an ordinary load."""

    def plain(leaf: Var | Lookup) -> Index | None:
        index = f.as_index(leaf.value) if isinstance(leaf, Lookup) else None
        return index if index is not None and index.low >= 0 and index.high < leaf.extent else None

    return node.with_indices(tuple(index.map(plain) for index in node.indices))


def _folded(node: Op) -> Expr:
    """Simplify an operation, so that a mask which was stored as numbers is a condition again."""
    if is_bounds_check(node):  # a copy of the check would report a bad index that no stage reads
        index, extent = (convert(operand, INT64) for operand in node.operands)
        return f.both(f.at_most(f.times(extent, -1), index), f.less(index, extent))
    moving = [operand for operand in node.operands if not isinstance(operand, Const)]
    if node.name == "where":
        test, chosen, otherwise = node.operands
        if node.dtype is BOOL and len(moving) == 1 and moving[0] is test and chosen is not otherwise:
            return test if chosen is TRUE else f.negated(test)
        if isinstance(test, Const):
            return select(test, chosen, otherwise)
    if len(moving) != 1 or not f.can_evaluate(node) or node.name == "where":
        return node
    match moving[0]:
        case Op(name="where", operands=(test, Const() as chosen, Const() as otherwise)):
            outcomes: tuple[Expr, Expr] = chosen, otherwise
        case Op(name="convert" | "cast", operands=(test,)) if test.dtype is BOOL:
            outcomes = constant(1, moving[0].dtype), constant(0, moving[0].dtype)
        case _:
            return node
    if run_time_numbers([*outcomes, *(x for x in node.operands if x is not moving[0])]):
        return node
    variants = (
        node.with_children({x: outcome if x is moving[0] else x for x in node.operands}) for outcome in outcomes
    )
    holding, failing = (constant(f.evaluate(variant, {}, {}).item(), node.dtype) for variant in variants)
    return holding if holding is failing else _folded(Op(node.dtype, "where", (test, holding, failing)))


def _as_formula(load: Load, table: Table) -> Expr | None:
    """Return a load from a table such as `np.arange(n)` or `np.arange(n) // 8` as arithmetic on its indices."""
    found = None if load.dtype is BOOL or load.children else _formula_of(table)
    if found is None:
        return None
    position, index = found
    return convert(index_value(index.substitute({position: flatten(load.at, table.spec.shape)})), load.dtype)


@functools.lru_cache(maxsize=256)
def _formula_of(table: Table) -> tuple[Var, Index] | None:
    """Return a table's entries in terms of their position, if they are linear in its indices, or repeat such a run."""
    entries: Any = table.array().astype(np.float64)
    if not (entries.size and np.all(np.abs(entries) < _LARGEST_WHOLE_ENTRY) and np.all(entries % 1 == 0)):
        return None
    flat, position = entries.ravel().astype(np.int64), Var("position", entries.size, "table")
    start, steps = int(flat[0]), np.diff(flat)
    strides = [int(np.diff(entries, axis=d).flat[0]) if n > 1 else 0 for d, n in enumerate(entries.shape)]
    guesses = [Index.sum(zip(unflatten(position.index, entries.shape), strides, strict=True), start)]
    if steps.any():
        run, period = int(np.flatnonzero(steps)[0]) + 1, int(np.argmax(steps != steps[0])) + 1
        guesses += [
            position.index // run * int(steps[run - 1]) + start,
            position.index % period * int(steps[0]) + start,
        ]
    values = f.grid([position])
    return next(((position, x) for x in guesses if np.all(f.evaluate(index_value(x), values, {}) == flat)), None)

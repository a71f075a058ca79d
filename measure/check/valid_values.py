"""Finding the values that an input may hold, if indices, a scatter's destinations or floats' bits come from it.

Each such use is a function of the input. Where it reads nothing else, it is tried on many candidates.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from loopwright.ir.algebra.dtypes import INT32, INT64, DType, extremes, round_to
from loopwright.ir.algebra.expr import (
    Const,
    Expr,
    IndexValue,
    Load,
    Op,
    Param,
    constant,
    is_bounds_check,
    loads,
    rewrite,
    walk,
)
from loopwright.ir.algebra.ops import BITCAST
from loopwright.ir.algebra.requirements import Requirement
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.reference import Evaluator, Value, widen
from loopwright.ir.pipeline.scatters import as_scatter
from loopwright.ir.pipeline.stage import Stage

_Array: TypeAlias = np.ndarray[Any, Any]

_CANDIDATES: Final = 1 << 16
"""How many values of an input are tried at each offset and scale."""
_LARGEST_OFFSET: Final = 2**30
_MOST_INLINED_NODES: Final = 512
"""A longer expression is not followed into its readers, or a chain of stencils would grow without bound."""
_DROPPED_SHARE: Final = 1 / 32
"""Where a scatter may drop terms, about this share is dropped, so that a kernel that keeps them fails."""
_MODERATE: Final = 2.0**6
"""An integer that is viewed as a float is drawn so that the float is within this factor of 1, or of -1."""
_OCTAVES: Final = (-20, 40)
"""Floats with exponents in this range are tried as the source of destinations."""
_ENOUGH_SHARE, _MANY_DESTINATIONS = 1 / 4, 4096
"""Normal values will do if this share of them lands, on this share of the destinations or of this many."""


class _Kind(enum.Enum):
    INDEX = enum.auto()
    """It must lie in an axis, from whose end it may count."""
    DESTINATION = enum.auto()
    """It should lie in an axis, because its term is dropped otherwise."""
    BITS = enum.auto()
    """It is a float that was made of an integer's bits, and should be of moderate size."""


class _Use(NamedTuple):
    kind: _Kind
    value: Expr
    extent: int = 0

    def accepts(self, results: _Array) -> _Array:
        if self.kind is _Kind.BITS:
            return (abs(results) > 1 / _MODERATE) & (abs(results) < _MODERATE)
        return ((-self.extent if self.kind is _Kind.INDEX else 0) <= results) & (results < self.extent)


class Landing(NamedTuple):
    """What is known of an input that a scatter's destinations come from."""

    frequent: float | None
    """A value whose term is not dropped."""
    span: tuple[float, float] | None = None
    """For floats of which normal values reach few destinations, the range that reaches them all."""


def valid_integers(pipeline: Pipeline) -> dict[str, tuple[_Array, bool]]:
    """Return, for each integer input with such uses, sorted values that suit them, and whether that is certain."""
    found = {}
    for name, uses in _uses(pipeline).items():
        if not pipeline.inputs[name].dtype.is_float and (values := _valid(pipeline, name, uses)):
            found[name] = values
    return found


@functools.lru_cache(maxsize=16)
def destination_inputs(pipeline: Pipeline) -> dict[str, Landing]:
    """Return the inputs that the destinations of scatters are computed from."""
    found = {}
    for name, uses in _uses(pipeline).items():
        if use := next((use for use in uses if use.kind is _Kind.DESTINATION), None):
            found[name] = _landing(pipeline, name, use)
    return found


@functools.lru_cache(maxsize=16)
def edge_inputs(pipeline: Pipeline) -> frozenset[str]:
    """Return the inputs that hold the edges of bins, and so must be in order."""
    checks = (node for stage in pipeline.stages for node in walk(stage.body) if is_bounds_check(node))
    tests = [x.children[0] for x in checks if x.children[1] is constant(Requirement.ORDERED_EDGES, x.children[1].dtype)]
    names = {load.tensor for load in loads(tests)}
    for stage in reversed(pipeline.stages):
        names.update(stage.sources if stage.name in names else ())
    return frozenset(names.intersection(pipeline.inputs))


def _uses(pipeline: Pipeline) -> dict[str, list[_Use]]:
    """Return the uses of each input that has any. A float input can only be used for destinations."""
    maps: dict[str, Stage] = {}
    numbers = {name: {name} for name, spec in pipeline.inputs.items() if spec.dtype.kind != "bool"}
    integers = {name: {name} for name, spec in pipeline.inputs.items() if spec.dtype.kind == "int"}
    floats, found = numbers.keys() - integers.keys(), dict[str, list[_Use]]()
    has_scatters = any(map(as_scatter, pipeline.stages))
    for original in pipeline.stages:
        stage = original.inlining(maps)
        for use in dict.fromkeys(_uses_in(stage)):
            names = _origins(use.value.children if use.kind is _Kind.BITS else [use.value], integers, only="int")
            if use.kind is _Kind.DESTINATION and not names:
                names = _origins([use.value], numbers)
                names = names & floats or names
            for name in names:
                found.setdefault(name, []).append(use)
        integers[stage.name] = _origins(stage.body, integers, only="int")
        numbers[stage.name] = set() if stage.reducer else _origins(stage.body, numbers)
        may_matter = (integers[stage.name] or has_scatters) and stage.nodes <= _MOST_INLINED_NODES
        if may_matter and not stage.reducer and not stage.sink and stage.inlines_in_proportion([stage]):
            maps[stage.name] = stage
    return {name: found[name] for name in pipeline.inputs if name in found}


def _uses_in(stage: Stage) -> Iterator[_Use]:
    for node in walk(stage.body):
        yield from (_Use(_Kind.INDEX, x.value, x.extent) for index in node.indices for x in index.lookups)
        if is_bounds_check(node) and isinstance(extent := node.children[1], Const):
            yield _Use(_Kind.INDEX, node.children[0], int(extent.value))
        if isinstance(node, Op) and node.name == BITCAST and node.dtype.is_float:
            yield _Use(_Kind.BITS, node)
    if scatter := as_scatter(stage):
        yield _Use(_Kind.DESTINATION, scatter.destination, scatter.axis.extent)


def _origins(roots: Sequence[Expr], of_tensors: dict[str, set[str]], only: str | None = None) -> set[str]:
    """Return the inputs that values come from, through values of the kind `only` if that is given.

    A gather's index is not one of them: it only picks an element.
    """
    names: dict[Expr, set[str]] = {}
    for node in walk(roots):
        below = [of_tensors.get(node.tensor)] if isinstance(node, Load) else map(names.get, node.children)
        is_followed = only in (None, node.dtype.kind) and not isinstance(node, IndexValue)
        names[node] = set().union(*filter(None, below)) if is_followed else set()
    return set().union(*(names[root] for root in roots))


def _valid(pipeline: Pipeline, name: str, uses: list[_Use]) -> tuple[_Array, bool] | None:
    """Return sorted values of an integer input that suit its uses, and whether that is certain.

    It is certain only if each use depends on this input alone. Return None if nothing is known of any use.
    """
    values = _candidates(pipeline.inputs[name].dtype, uses)
    results = [(use, _results(pipeline, name, use, values)) for use in uses]
    known = [(use.kind, use.accepts(result)) for use, result in results if result is not None]
    is_valid, lands, is_moderate = (
        np.logical_and.reduce([np.ones(values.size, bool), *(mask for own, mask in known if own is kind)])
        for kind in _Kind
    )
    if (is_valid & is_moderate).any():
        is_valid &= is_moderate
    if (is_valid & lands).any():
        # The candidates next to those that land are the likeliest to show a wrong comparison.
        dropped = np.flatnonzero(is_valid & ~lands)
        is_next = np.roll(lands, 1)[dropped] | np.roll(lands, -1)[dropped]
        count = max(2, int(_DROPPED_SHARE * (is_valid & lands).sum()))
        dropped = np.concatenate([dropped[is_next], np.random.default_rng(0).permutation(dropped[~is_next])])
        is_valid[dropped[count:]] = False
    unknown = [use for use, result in results if result is None and use.kind is not _Kind.BITS]
    if not (known or unknown):
        return None
    reach = min((use.extent for use in uses if use.extent), default=0)
    near = is_valid & (-reach <= values) & (values < reach)
    choices = [values[near], values[is_valid]] if unknown else [values[is_valid]]
    return next((each for each in choices if each.size), np.zeros(1, np.int64)), not unknown


def _candidates(dtype: DType, uses: Sequence[_Use]) -> _Array:
    """Return sorted values to try: all of a small type's, or else those near each axis, moved by the constants."""
    lowest, highest = int(extremes(dtype)[0]), min(int(extremes(dtype)[1]), int(extremes(INT64)[1]))
    if dtype.bytes < INT32.bytes:
        return np.arange(lowest, highest + 1)
    random, nodes = np.random.default_rng(0), walk(use.value for use in uses)
    groups = []
    if dtype.is_unsigned or any(use.kind is _Kind.BITS for use in uses):
        groups.append(random.integers(lowest, highest, _CANDIDATES, endpoint=True))
    if reach := min((use.extent for use in uses if use.extent), default=0):
        numbers = {int(x.value) for x in nodes if isinstance(x, Const) and x.dtype.kind == "int"}
        offsets = {0} | {sign * number for number in numbers for sign in (1, -1) if abs(number) < _LARGEST_OFFSET}
        spread = np.linspace(-reach, reach - 1, min(2 * reach, _CANDIDATES)).round().astype(np.int64)
        for scale in {1, *filter(None, map(_divisor, nodes))}:
            groups += [offset + spread * scale + random.integers(scale, size=spread.size) for offset in offsets]
    values = np.unique(np.concatenate(groups))
    return np.asarray(values[(lowest <= values) & (values <= highest)])


def _divisor(node: Expr) -> int | None:
    """Return the constant by which a node divides an integer, if it does."""
    match node:
        case Op(name="floor_divide" | "right_shift", operands=(_, Const(value=by))) if node.dtype.kind == "int":
            divisor = abs(int(by)) if node.name == "floor_divide" else 1 << min(abs(int(by)), 63)
            return divisor if divisor < _LARGEST_OFFSET else None
    return None


def _landing(pipeline: Pipeline, name: str, use: _Use) -> Landing:
    dtype = pipeline.inputs[name].dtype
    values = _float_candidates(pipeline, dtype, use) if dtype.is_float else _candidates(dtype, [use])
    results = _results(pipeline, name, use, values)
    if results is None or not (lands := use.accepts(results)).any():
        return Landing(None)
    steps = np.flatnonzero((results[1:] != results[:-1]) & (lands[1:] | lands[:-1]))
    inner = np.flatnonzero(lands[steps[0] : steps[-1] + 1]) + steps[0] if steps.size > 1 else np.flatnonzero(lands)
    frequent = values[inner[inner.size * 3 // 4]].item()
    if not dtype.is_float or steps.size < 2:
        return Landing(frequent)
    normal = _results(pipeline, name, use, round_to(np, np.random.default_rng(0).standard_normal(_CANDIDATES), dtype))
    assert normal is not None
    landed = normal[use.accepts(normal)]
    is_spread = np.unique(landed).size >= _ENOUGH_SHARE * min(use.extent, _MANY_DESTINATIONS)
    if is_spread and landed.size >= _ENOUGH_SHARE * normal.size:
        return Landing(frequent)
    low, high = float(values[steps[0]]), float(values[steps[-1] + 1])
    margin = _DROPPED_SHARE * (high - low) / 2
    return Landing(frequent, (low - margin, high + margin))


def _float_candidates(pipeline: Pipeline, dtype: DType, use: _Use) -> _Array:
    """Return sorted values to try: a geometric grid, and the constants that the use reads."""
    sizes, nodes = np.exp2(np.linspace(*_OCTAVES, _CANDIDATES // 2)), walk([use.value])
    tables = [pipeline.tables[x.tensor] for x in nodes if isinstance(x, Load) and x.tensor in pipeline.tables]
    known = [np.array([x.value for x in nodes if isinstance(x, Const)]), *(x.array().reshape(-1) for x in tables)]
    with np.errstate(all="ignore"):
        values = round_to(np, np.concatenate([sizes, -sizes, [0], *(x.astype(np.float64) for x in known)]), dtype)
    return np.unique(values[np.isfinite(values)])


class _Lenient(Evaluator):
    """An evaluator that does not raise for an index out of range."""

    def in_bounds(self, index: Any, extent: Any) -> Any:
        return (index >= -extent) & (index < extent)


def _results(pipeline: Pipeline, name: str, use: _Use, values: _Array) -> _Array | None:
    """Return what a use computes from each value of the input, or None if it reads anything else but constants."""
    dtype, own = pipeline.inputs[name].dtype, [load for load in loads([use.value]) if load.tensor == name]

    def as_parameter(node: Expr) -> Expr:
        match node:
            case Load(tensor=tensor) if tensor == name:
                return Param(node.dtype, 0)
            case Op(name="where", operands=(test, chosen, Const())) if test.variables and not loads([test]):
                return chosen  # the constant only stands in for an element outside the input
        return node

    (function,) = rewrite([use.value], as_parameter)
    if len(own) != 1 or function.variables or any(load.tensor not in pipeline.tables for load in loads([function])):
        return None
    evaluator = _Lenient(np)
    evaluator.add_tables({load.tensor: pipeline.tables[load.tensor] for load in loads([function])})
    with np.errstate(all="ignore"):
        results = evaluator.call([function], [Value(widen(values, dtype))])[0].data
    return np.broadcast_to(results, values.shape)

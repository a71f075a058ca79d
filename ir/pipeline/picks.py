"""Reads of a stage through a view or a gather, and two ways to compute what they read without storing the stage."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np

from loopwright.ir.algebra import reducers
from loopwright.ir.algebra.dtypes import BOOL, INT32, INT64, extremes
from loopwright.ir.algebra.expr import IndexValue, Load, Op, constant, convert, element_at, select, unconverted
from loopwright.ir.algebra.index import ZERO, Index, Lookup, Var, flatten
from loopwright.ir.algebra.unknowns import possibly
from loopwright.ir.pipeline.stage import Stage, Table, axes_of, reduce_axes_of
from loopwright.support.names import fresh

_MOST_MATCHES_TRIED: Final = 64
"""Every way to take three of four axes that are alike."""


def plain_indices(load: Load, tables: Mapping[str, Table]) -> tuple[Index, ...]:
    """Return the indices of a load, with arithmetic in the place of each constant array such as `np.arange(n)`."""

    def arithmetic(leaf: Var | Lookup) -> Index | None:
        read = unconverted(leaf.value) if isinstance(leaf, Lookup) else None
        if not (isinstance(read, Load) and read.tensor in tables and tables[read.tensor].spec.size > 1):
            return None
        values = tables[read.tensor].array().astype(np.int64)
        steps, first = np.diff(values.ravel()), int(values.flat[0])
        if (steps != steps[0]).any() or values.min() < 0 or values.max() >= leaf.extent:
            return None
        return flatten(read.at, values.shape) * int(steps[0]) + first

    return tuple(index.map(arithmetic) for index in load.at)


class View(NamedTuple):
    """The elements `at` of a stage, as an array with `axes`."""

    axes: tuple[Var, ...]
    at: tuple[Index, ...]

    @staticmethod
    def of(at: Sequence[Index], reader: Stage) -> View:
        used = frozenset().union(*(index.variables for index in at))
        return View(tuple(axis for axis in reader.axes + reader.reduce_axes if axis in used), tuple(at))

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def locate(self, other: View) -> tuple[Index, ...] | None:
        """Return the indices in this view of the elements of `other`, if it has them all."""
        known = {var: theirs for ours, theirs in zip(self.at, other.at, strict=True) if (var := ours.as_var)}
        choices = [
            [known[axis]] if axis in known else [x.index for x in other.axes if x.extent == axis.extent]
            for axis in self.axes
        ]
        for at in itertools.islice(itertools.product(*choices), _MOST_MATCHES_TRIED):
            places = dict(zip(self.axes, at, strict=True))
            is_inside = all(index.low >= 0 and index.high < axis.extent for axis, index in places.items())
            if is_inside and tuple(index.substitute(places) for index in self.at) == other.at:
                return at
        return None


def views_of(name: str, readers: Iterable[Stage], tables: Mapping[str, Table]) -> list[View]:
    """Return the fewest views of the stage `name`, largest first, that hold all that `readers` read of it."""
    reads = (View.of(plain_indices(x, tables), reader) for reader in readers for x in reader.loads if x.tensor == name)
    views: list[View] = []
    for read in sorted(reads, key=lambda read: -read.size):
        if all(view.locate(read) is None for view in views):
            views.append(read)
    return views


def narrowed(stage: Stage, view: View, name: str) -> Stage:
    """Return a reduction that computes only a view of `stage`."""
    axes = axes_of([axis.extent for axis in view.axes])
    taken = {axis.name for axis in axes}
    reduce_axes = []
    for axis in stage.reduce_axes:
        reduce_axes.append(Var(fresh(axis.name, taken), axis.extent))
        taken.add(reduce_axes[-1].name)
    places = {old: new.index for old, new in zip(view.axes, axes, strict=True)}
    at = [*(index.substitute(places) for index in view.at), *(axis.index for axis in reduce_axes)]
    body = tuple(element_at(term, stage.axes + stage.reduce_axes, at) for term in stage.body)
    return replace(stage, name=name, axes=axes, body=body, reduce_axes=tuple(reduce_axes))


def masked_sum(load: Load, at: Sequence[Index], shape: Sequence[int], name: str) -> tuple[Stage, Load] | None:
    """If `load` reads one element of each row of an array, at `at`, return a sum over the rows that finds them.

    Every other term is zero, so the sum has the element's very bits. The second result is the load of that sum.
    """
    rows: dict[Var, int] = {}
    for dimension, (index, extent) in enumerate(zip(at, shape, strict=True)):
        if (var := index.as_var) and var.extent == extent:
            rows.setdefault(var, dimension)
    picked = [d for d, extent in enumerate(shape) if d not in rows.values() and possibly(extent > 1)]
    if len(picked) != 1 or not at[picked[0]].variables <= rows.keys() or not load.dtype.is_float:
        return None
    axes, (along,) = axes_of([var.extent for var in rows]), reduce_axes_of([shape[picked[0]]])
    places = {var: axis.index for var, axis in zip(rows, axes, strict=True)}
    indices = {dimension: places[var] for var, dimension in rows.items()} | {picked[0]: along.index}
    element = convert(load.with_indices(tuple(indices.get(d, ZERO) for d in range(len(shape)))), load.dtype.held)
    wanted = at[picked[0]].substitute(places)
    dtype = INT32 if max(along.extent, wanted.reach) <= extremes(INT32)[1] else INT64
    is_wanted = Op(BOOL, "equal", (IndexValue(dtype, along.index), IndexValue(dtype, wanted)))
    term = select(is_wanted, element, constant(-0.0, element.dtype))
    # Only a sum that starts at -0 leaves the sign of a zero as it is.
    reducer = replace(reducers.simple("sum", load.dtype), identity=(constant(-0.0, element.dtype),))
    total = Stage(name, axes, (term,), (along,), reducer)
    return total, Load(load.dtype, name, 0, tuple(var.index for var in rows))

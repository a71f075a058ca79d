"""A kernel's stages as tile programs see them.

Block loops become program ids, and serial loops stay loops. The loops of warps, lanes and registers that lie side by
side along an axis become one dimension of a tile. A consumer works on its parent's tile, and adds its own dimensions.
A chained stage makes the tile of the root's terms, in the root's innermost loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from loopwright.codegen.triton.limits import Inexpressible
from loopwright.ir.algebra.dtypes import FLOAT32
from loopwright.ir.algebra.expr import substitute
from loopwright.ir.algebra.index import Guard, Index, Var, below, flatten
from loopwright.ir.hardware.instructions import DEPTH_BYTES
from loopwright.ir.loops.layout import Digit, Layout, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.loops.steps import Bind, ConsumeAt, Fuse, Reorder, Rfactor, Tensorize, Unroll, Vectorize
from loopwright.ir.pipeline.products import block_scales, factors, has_a_factor_for_each, product_axes, products

MAX_TILE_ELEMENTS: Final = 1 << 20
FEWEST_DOT_TERMS: Final = 16
"""Both are Triton's own limits."""


class Dot(NamedTuple):
    rows: Var
    terms: Var
    columns: Var


@dataclass(frozen=True)
class Tiled:
    """One stage of a kernel. Every index is in terms of program ids, `loops` and `dims`."""

    nest: Nest
    point: dict[Var, Index]
    loops: tuple[Var, ...]
    """The serial loops, outermost first. The first `shared` are those of the whole kernel."""
    shared: int
    dims: tuple[Var, ...]
    """The tile's dimensions. Each has a power of two for its extent."""
    folded: frozenset[Var]
    """The loops and dimensions along which terms combine."""
    term_guards: tuple[Guard, ...]
    result_guards: tuple[Guard, ...]
    dot: Dot | None = None

    @property
    def result_dims(self) -> tuple[Var, ...]:
        return tuple(dim for dim in self.dims if self.nest.stage.scan_axis or dim not in self.folded)

    @property
    def start_depth(self) -> int:
        """How many loops surround the whole fold."""
        return next((depth for depth, loop in enumerate(self.loops) if loop in self.folded), len(self.loops))

    def significance(self, var: Var) -> int | None:
        """Return how far one step of a loop or a dimension moves in the order of the terms."""
        axes = self.nest.stage.folded_axes
        return flatten([self.point[axis] for axis in axes], [axis.extent for axis in axes]).stride(var)


def tiled_root(nest: Nest) -> Tiled:
    # All terms of a tile of a product would not fit in registers, so they come one at a time.
    tiled = _with_its_instruction(_as_dot(nest) or _tiled(nest, loops_over_terms=product_axes(nest.stage) is not None))
    return _checked(replace(tiled, shared=len(tiled.loops) if nest.stage.scan_axis else tiled.start_depth))


def tiled_chain(nest: Nest, root: Tiled, at: Sequence[Index]) -> Tiled:
    """Return a chained stage, of which a term of the root reads the element `at`.

    Its results are the root's tile, so of its own loops only those over its terms count.
    """
    framed = {axis: index.substitute(root.point) for axis, index in zip(nest.stage.axes, at, strict=True)}
    used = _variables(framed.values())
    dims = tuple(dim for dim in root.dims if dim in used)
    own = _tiled(_own_part(nest, framed), fewest_terms=_fewest_terms(nest) if len(dims) == 2 else 1)
    tiled = replace(
        own,
        nest=nest,
        point={**own.point, **framed},
        loops=root.loops + own.loops,
        shared=len(root.loops),
        dims=dims + own.dims,
        result_guards=tuple(x for x in root.result_guards + root.term_guards if x.value.variables <= used),
    )
    if (len(dims), len(own.dims)) == (2, 1) and _is_float32_product(nest):
        pairs = (substitute(pair, tiled.point) for pair in products(nest.stage))
        apart = {frozenset([dim]) for dim in dims}
        if all({factor.variables.intersection(dims) for factor in pair} == apart for pair in pairs):
            dot = Dot(dims[0], own.dims[0], dims[1])
            tiled = replace(tiled, dims=tuple(dot), dot=dot)
    return _checked(_with_its_instruction(tiled))


def _with_its_instruction(tiled: Tiled) -> Tiled:
    if tiled.nest.matrix and not tiled.dot:
        reason = "tl.dot takes one unbroken tile each of rows, columns and terms"
        raise Inexpressible(tiled.nest.name, reason, Tensorize)
    return tiled


def tiled_consumer(nest: Nest, parent: Tiled, spare: Sequence[Var]) -> Tiled:
    """Return a consumer that works on its parent's tile.

    It takes its own dimensions from `spare` where they fit, so that what other stages have loaded serves it too.
    """
    assert nest.place is not None and nest.place.frame is not None
    stage, frame = nest.stage, nest.place.frame
    axes = {axis.name: axis for axis in stage.axes + stage.reduce_axes}
    framed = {axes[frame[axis.name]]: value for axis, value in parent.point.items() if axis.name in frame}
    crossed = _variables(value for axis, value in framed.items() if axis in stage.reduce_axes)
    # A loop over the runs of a partitioned reduction moves its terms too, but gives each run its own result.
    crossed -= _variables(nest.coordinates[axis] for axis in stage.axes if axis not in framed)
    kept = _variables(value for axis, value in framed.items() if axis in stage.axes)
    guards = parent.result_guards
    if crossed & kept or any(guard.value.variables & crossed and guard.value.variables & kept for guard in guards):
        raise Inexpressible(nest.name, "it reduces over a part of one dimension of its parent's tile", ConsumeAt)
    outer = parent.loops[: parent.shared]
    own = _tiled(_own_part(nest, framed), is_held=not crossed.isdisjoint(outer))
    own = _renamed(own, spare)
    return _checked(
        replace(
            own,
            nest=nest,
            point={**own.point, **framed},
            loops=outer + own.loops,
            shared=len(outer),
            dims=parent.result_dims + own.dims,
            folded=own.folded | crossed,
            term_guards=own.term_guards + tuple(guard for guard in guards if guard.value.variables & crossed),
            result_guards=own.result_guards + tuple(g for g in guards if not g.value.variables & crossed),
        )
    )


def _variables(indices: Iterable[Index]) -> frozenset[Var]:
    return frozenset().union(*(index.variables for index in indices))


def _own_part(nest: Nest, framed: Iterable[Var]) -> Nest:
    """Return a consumer's nest without the loops that it took over from its parent."""
    coordinates = {axis: value for axis, value in nest.coordinates.items() if axis not in framed}
    inherited = _variables(nest.coordinates[axis] for axis in framed)
    own = _variables(coordinates.values()).intersection(nest.layout.axes)
    limits = tuple(limit for limit in nest.limits if limit.value.variables & own)
    if own & inherited or not _variables(limit.value for limit in limits) <= own:
        raise Inexpressible(nest.name, "one loop runs both along its parent's tile and along an axis of its own", Fuse)
    axes = tuple(axis for axis in nest.layout.axes if axis in own)
    digits = tuple(loop for loop in nest.loops if any(loop.axis == axis.name for axis in axes))
    return replace(nest, layout=Layout(axes, digits), coordinates=coordinates, limits=limits)


def _renamed(tiled: Tiled, spare: Sequence[Var]) -> Tiled:
    names: dict[Var, Var] = {}
    for dim in tiled.dims:
        names[dim] = next((var for var in spare if var.extent == dim.extent and var not in names.values()), dim)
    values = {old: new.index for old, new in names.items()}

    def moved(guards: Sequence[Guard]) -> tuple[Guard, ...]:
        return tuple(Guard(guard.value.substitute(values), guard.limit) for guard in guards)

    return replace(
        tiled,
        point={axis: value.substitute(values) for axis, value in tiled.point.items()},
        dims=tuple(names.values()),
        folded=frozenset(names.get(var, var) for var in tiled.folded),
        term_guards=moved(tiled.term_guards),
        result_guards=moved(tiled.result_guards),
    )


def _tiled(nest: Nest, *, is_held: bool = False, loops_over_terms: bool = False, fewest_terms: int = 1) -> Tiled:
    """Sort a nest's loops into blocks, loops and dimensions.

    `is_held` says that the whole nest lies inside a loop that it folds.
    """
    blocks, loops, in_tile = list[Digit](), list[Digit](), list[Digit]()
    for digit in (digit for digit in nest.loops if digit.is_long and digit.stride):
        is_term = nest.folds(digit)
        if digit.owner is Owner.BLOCK:
            blocks.append(digit)
        elif digit.owner is Owner.SERIAL and (is_term or not is_held):
            loops.append(digit)
            is_held = is_held or is_term  # the results of loops inside this one are all kept at once
        elif loops_over_terms and is_term and digit.owner is Owner.REGISTER and digit.name not in nest.factored:
            loops.append(digit)
        else:
            in_tile.append(digit)
    runs = _runs(in_tile)
    dims = [
        run._replace(extent=max(1 << (run.extent - 1).bit_length(), fewest_terms if nest.folds(run) else 1))
        for run in runs
    ]
    whole = replace(nest, layout=Layout(nest.layout.axes, (*blocks, *loops, *dims)))
    term_guards, result_guards = list(whole.guards(reduces=True)), list(whole.guards(reduces=False))
    for run, dim in zip(runs, dims, strict=True):
        (term_guards if nest.folds(dim) else result_guards).extend(below(nest.var(dim).index, run.extent))
    return Tiled(
        nest,
        whole.point,
        loops=tuple(map(nest.var, loops)),
        shared=0,
        dims=tuple(map(nest.var, dims)),
        folded=frozenset(nest.var(digit) for digit in (*loops, *dims) if nest.folds(digit)),
        term_guards=tuple(term_guards),
        result_guards=tuple(result_guards + term_guards if nest.stage.scan_axis else result_guards),
    )


def _runs(digits: Sequence[Digit]) -> list[Digit]:
    """Join the digits that count on from each other. Each run keeps the name and the place of its lowest."""
    runs: list[Digit] = []
    for digit in sorted(digits, key=lambda digit: (digit.axis, digit.stride)):
        if runs and runs[-1].axis == digit.axis and runs[-1].stride * runs[-1].extent == digit.stride:
            runs[-1] = runs[-1]._replace(extent=runs[-1].extent * digit.extent)
        else:
            runs.append(digit)
    names = [digit.name for digit in digits]
    return sorted(runs, key=lambda run: names.index(run.name))


def _as_dot(nest: Nest) -> Tiled | None:
    """Return the nest as a `tl.dot`, if it is a float32 sum of products whose tile has only a product's dimensions."""
    axes = (nest.matrix.rows, nest.matrix.columns) if nest.matrix else product_axes(nest.stage)
    if not (_is_float32_product(nest) and axes and has_a_factor_for_each(nest.stage, *axes)):
        return None
    tiled = _tiled(nest, fewest_terms=_fewest_terms(nest))
    moved = {dim: {axis for axis, value in tiled.point.items() if dim in value.variables} for dim in tiled.dims}
    rows, columns = ([dim for dim in tiled.result_dims if moved[dim] == {axis}] for axis in axes)
    terms = [dim for dim in tiled.dims if dim in tiled.folded]
    if (len(tiled.dims), len(rows), len(terms), len(columns)) != (3, 1, 1, 1):
        return None
    dot = Dot(rows[0], terms[0], columns[0])
    return replace(tiled, dims=tuple(dot), dot=dot)


def _is_float32_product(nest: Nest) -> bool:
    is_plain = bool(factors(nest.stage)) and not any(block_scales(nest.stage))
    return is_plain and all(term.dtype is FLOAT32 for term in nest.stage.body)


def _fewest_terms(nest: Nest) -> int:
    return max(FEWEST_DOT_TERMS, DEPTH_BYTES // factors(nest.stage)[0].dtype.bytes if nest.matrix else 1)


def _checked(tiled: Tiled) -> Tiled:
    name, extents = tiled.nest.name, [dim.extent for dim in tiled.dims]
    if not tiled.folded.issuperset(tiled.loops[tiled.start_depth :]):
        raise Inexpressible(name, "a loop over its results lies inside one over its terms", ConsumeAt, Reorder)
    size = math.prod(extents) // (min(extents) if tiled.dot else 1)
    if size > MAX_TILE_ELEMENTS:
        reason = f"a tile would have {size} elements, over {MAX_TILE_ELEMENTS}"
        raise Inexpressible(name, reason, Unroll, Vectorize, Bind, Rfactor, Reorder, ConsumeAt)
    return tiled

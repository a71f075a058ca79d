"""The reference: a pipeline evaluated in float64 with NumPy or CuPy, a chunk at a time.

No chunk is larger than a fixed number of elements, and sums of products go to `matmul`, so the M×N×K terms of a
product are never in memory together. Nor is a stage that dwarfs the inputs and outputs: see `deferred_stages`.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

import numpy as np

from loopwright.ir.algebra.bits import from_bits, to_bits
from loopwright.ir.algebra.dtypes import BOOL, INT64, UINT32, UINT64, DType, round_to
from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Load, Op, Param, convert, walk
from loopwright.ir.algebra.index import ZERO, Div, Index, Lookup, Var, flatten, row_major_strides
from loopwright.ir.algebra.ops import BITCAST, IN_BOUNDS, ROUNDED
from loopwright.ir.algebra.reducers import ARG_KINDS, CUSTOM, OPERATION_OF, Monoid
from loopwright.ir.algebra.selection import SELECTION_KINDS, Selection
from loopwright.ir.pipeline.chunks import Assembly, Box, chunk_steps, chunks, whole_box
from loopwright.ir.pipeline.deferred_stages import Deferred, DeferredStages, Key, large_stages
from loopwright.ir.pipeline.products import contracted_operands
from loopwright.ir.pipeline.scattered_values import Terms, Totals, Update
from loopwright.ir.pipeline.scatters import Scatter, as_scatter
from loopwright.ir.pipeline.stage import Sink, Stage, Table
from loopwright.ir.pipeline.stage_graph import StageGraph
from loopwright.ir.pipeline.values import Value, wide_type, widen
from loopwright.support.errors import BadIndexError

__all__ = ["HOST_CHUNK_ELEMENTS", "Evaluator", "Read", "Value", "stored_stages", "wide_type", "widen"]

HOST_CHUNK_ELEMENTS: Final = 1 << 21
DEVICE_CHUNK_ELEMENTS: Final = 1 << 25
HOST_PIECE_ELEMENTS: Final = 1 << 18
DEVICE_PIECE_ELEMENTS: Final = 1 << 24
"""The size of a piece of a large stage. On a GPU, a pass over a smaller one would take less time than its launch."""
_FEWEST_PIECES: Final = 4
"""A stage that would have no more pieces than this is simply held whole."""
_PIECES_IN_AN_ARRAY: Final = 8
"""Pieces grow, up to a chunk, until the largest input or output is this many. Each may read all of an input."""

Item = TypeVar("Item")
Result = TypeVar("Result")
Read = Callable[[Mapping[Expr, Value]], Value]
"""Evaluates an access, given the values of its indices that come from data."""


class Evaluator:
    """Evaluates stages on the array module `xp`."""

    unknown = math.inf
    """The radius of a value that may be anything."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.tensors: dict[str, list[Value]] = {}
        self.may_change: dict[str, Any] = {}
        """For each stage that writes into an input, a flat mask of the elements that a right kernel may write."""
        self._deferred = DeferredStages(xp)

    def run(self, pipeline: StageGraph, inputs: Sequence[Value]) -> list[Value]:
        self.tensors = {name: [value] for name, value in zip(pipeline.inputs, inputs, strict=True)}
        self.add_tables(pipeline.tables)
        stages = stored_stages(pipeline)
        last_reader = {source: number for number, stage in enumerate(stages) for source in stage.sources}
        # The check looks again at what an index result was picked from.
        picking = [stage for stage in stages if stage.reducer and stage.reducer.kind in ARG_KINDS + SELECTION_KINDS]
        kept = {name for stage in picking for name in (stage.name, *stage.sources)}
        kept.update(output.stage for output in pipeline.outputs)
        kept.update(stage.sink.into for stage in stages if stage.sink and stage.sink.into)
        large = large_stages(pipeline, (x for x in stages if x not in picking), smallest_large_stage(self.xp))
        grown = min(self._chunk_elements, pipeline.largest_array // _PIECES_IN_AN_ARRAY)
        deferred = DeferredStages(self.xp, large, max(_piece_elements(self.xp), grown))
        self._deferred, ahead = deferred, set(last_reader)
        with np.errstate(all="ignore"):
            for number, stage in enumerate(stages):
                if deferred.is_too_deep(stage):
                    self._sweep()
                if not deferred.defer(stage):
                    self.tensors[stage.name] = self._stage(stage)
                ahead.difference_update(name for name in stage.sources if last_reader[name] == number)
                if not deferred.has_large_among(ahead):
                    self._sweep()
                self._drop_all_but(deferred.with_sources(ahead | kept))
        results = [self.tensors[output.stage][output.field] for output in pipeline.outputs]
        return [_reshaped(value, output.shape) for value, output in zip(results, pipeline.outputs, strict=True)]

    def last_stage(self, stages: Sequence[Stage], tables: Mapping[str, Table]) -> Any:
        """Evaluate stages that read no input, and return the values of the last."""
        self.add_tables(tables)
        with np.errstate(all="ignore"):
            for stage in stages:
                self.tensors[stage.name] = self._stage(stage)
        return self.tensors[stages[-1].name][0].data

    def add_tables(self, tables: Mapping[str, Table]) -> None:
        for name, table in tables.items():
            self.tensors[name] = [Value(self.xp.asarray(widen(table.array(), table.spec.dtype)))]

    def _sweep(self) -> None:
        """Complete the deferred stages that are kept whole."""

        def advance(evaluator: Evaluator, pieces: Sequence[tuple[Deferred, Key]]) -> None:
            for deferred, key in pieces:
                if deferred.whole is None:
                    deferred.piece(key, evaluator._piece)
                else:
                    deferred.fill(key, evaluator._piece)

        list(self.each_chunk(advance, self._deferred.sweep()))
        self.tensors |= self._deferred.take_complete()

    def _drop_all_but(self, needed: Container[str]) -> None:
        for name in [name for name in self._deferred if name not in needed]:
            del self._deferred[name]
        names = [name for name in self.tensors if name not in needed]
        sizes = [self.tensors.pop(name)[0].data.size for name in names]
        if self.xp is not np and max(sizes, default=0) > 8 * DEVICE_CHUNK_ELEMENTS:
            self.xp.get_default_memory_pool().free_all_blocks()  # or small arrays would split the blocks, and pin them

    def _stage(self, stage: Stage) -> list[Value]:
        if stage.sink:
            return [self._updated(stage, stage.sink)]
        if scatter := as_scatter(stage):
            return self._scattered(stage, scatter)
        whole = Assembly(self.xp, stage)
        factors, steps = self._chunking(stage, self._deferred.aligned_steps(stage), self._chunk_elements)
        boxes = list(chunks(whole_box(stage.axes), steps))
        results = self.each_chunk(lambda evaluator, outer: evaluator._chunk(stage, factors, steps, outer), boxes)
        for outer, values in zip(boxes, results, strict=True):
            whole.put(outer, values)
        return whole.values

    def _piece(self, stage: Stage, box: Box, most: Mapping[Var, int]) -> list[Value]:
        """Evaluate a box of a deferred stage. It is part of another chunk's work, so it stays in this thread."""
        piece, (factors, steps) = (
            Assembly(self.xp, stage, box),
            self._chunking(stage, most, self._deferred.piece_elements),
        )
        for outer in chunks(box, steps):
            piece.put(outer, self._chunk(stage, factors, steps, outer))
        return piece.values

    def _chunking(
        self, stage: Stage, most: Mapping[Var, int], terms: int
    ) -> tuple[Sequence[Expr] | None, dict[Var, int]]:
        """Return any factors that go to `matmul`, and a chunk's extents. Without factors it has at most `terms`."""
        if (factors := contracted_operands(stage)) and has_matmul(self.xp):
            footprints = [frozenset(stage.axes), *(factor.variables for factor in factors)]
            return factors, chunk_steps(most, footprints, self._chunk_elements)
        return None, chunk_steps(most, [frozenset(most)], terms, stage.scan_axis)

    @property
    def _chunk_elements(self) -> int:
        return HOST_CHUNK_ELEMENTS if self.xp is np else DEVICE_CHUNK_ELEMENTS

    def _flat_chunks(self, stage: Stage, roots: Sequence[Expr], axes: Sequence[Var]) -> Iterator[list[Value]]:
        """Yield the values of expressions at all points of `axes`, a chunk at a time, each as a flat array."""
        aligned = self._deferred.aligned_steps(stage)
        most = {axis: aligned.get(axis, max(axis.extent, 1)) for axis in axes}
        for box in chunks(whole_box(axes), chunk_steps(most, [frozenset(axes)], self._chunk_elements)):
            shape = tuple(map(len, box.values()))
            yield [_reshaped(self._spread(value, shape), (-1,)) for value in self.evaluate(roots, box)]

    def _updated(self, stage: Stage, sink: Sink) -> Value:
        """Return a copy of the input that a stage changes in place, with the changes."""
        assert sink.into is not None
        update = Update(self.xp, self.tensors[sink.into][0].data)
        for value, condition, *coordinates in self._flat_chunks(stage, stage.body, stage.axes):
            update.write(value, condition, coordinates)
        self.may_change[stage.name] = update.may_change
        return update.result(self.unknown)

    def _scattered(self, stage: Stage, scatter: Scatter) -> list[Value]:
        """Evaluate a scatter with one visit to each term."""
        assert stage.reducer is not None
        place = IndexValue(INT64, flatten([ZERO if a == scatter.axis else a.index for a in stage.axes], stage.shape))
        stride = row_major_strides(stage.shape)[stage.axes.index(scatter.axis)]
        roots = [scatter.value, convert(scatter.destination, INT64), place]
        terms = (
            Terms(value, destination, first.data, stride, scatter.axis.extent)
            for value, destination, first in self._flat_chunks(stage, roots, scatter.domain)
        )
        state = _reshaped(self.scatter(stage, terms), stage.shape)
        return [value.map(self.xp.asarray) for value in self.call(stage.reducer.finish, [state])]

    def scatter(self, stage: Stage, parts: Iterable[Terms]) -> Value:
        """Return the flat state of a scatter, given all its terms in some number of parts."""
        totals = Totals.of(self.xp, stage)
        for terms in map(Terms.landing, parts):
            totals.combine(terms.positions, terms.value.data)
        return Value(totals.array)

    def each_chunk(self, work: Callable[[Evaluator, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Apply `work` to each item, and yield the results in order. A subclass may run them in parallel."""
        return (work(self, item) for item in items)

    def _chunk(self, stage: Stage, factors: Sequence[Expr] | None, steps: Mapping[Var, int], outer: Box) -> list[Value]:
        state: list[Value] = []
        for inner in chunks(whole_box(stage.reduce_axes), steps):
            box = {**outer, **inner}
            values = self.evaluate(factors or stage.body, box)
            if stage.reducer:
                shape = tuple(map(len, box.values()))
                if stage.scan_axis:
                    values = self.scan(stage, values, shape)
                elif factors:
                    values = [self.contract(stage, values[0], values[1], len(stage.axes))]
                else:
                    values = self.fold(stage, values, shape)
                values = self.combine(stage.reducer, state + values) if state else values
            state = values
        return self.call(stage.reducer.finish, state) if stage.reducer else state

    def call(self, roots: Sequence[Expr], arguments: Sequence[Value]) -> list[Value]:
        return self.evaluate(roots, {}, arguments)

    def combine(self, reducer: Monoid, states: Sequence[Value]) -> list[Value]:
        return self.call(reducer.combine, states)

    def evaluate(self, roots: Sequence[Expr], box: Mapping[Var, Any], arguments: Sequence[Value] = ()) -> list[Value]:
        """Evaluate expressions over a box. Each variable is a range along its own dimension, or holds positions."""
        nodes = walk(roots)
        uses = Counter([*roots, *(child for node in nodes for child in node.children)])
        values: dict[Expr, Value] = {}
        for node in nodes:
            match node:
                case Const():
                    values[node] = self.constant(node)
                case Param():
                    values[node] = arguments[node.position]
                case Op():
                    values[node] = self.operate(node, [values[operand] for operand in node.operands])
                case IndexValue() | Load():
                    read = functools.partial(self._gathered, node, box)
                    values[node] = self.looked_up(read, {child: values[child] for child in node.children})
            for child in node.children:
                uses[child] -= 1
                if not uses[child]:
                    del values[child]
        return [values[root] for root in roots]

    def _gathered(self, node: IndexValue | Load, box: Mapping[Var, Any], values: Mapping[Expr, Value]) -> Value:
        if isinstance(node, Load):
            return self._load(node, box, values)
        return Value(self._positions(node.index, box, values).astype(node.dtype.numpy))

    def _positions(self, index: Index, box: Mapping[Var, Any], values: Mapping[Expr, Value]) -> Any:
        total = self.xp.asarray(index.constant, dtype=np.int64)
        for atom, coefficient in index.terms.items():
            if isinstance(atom, Var):
                term = box[atom]
                if isinstance(term, range):
                    term = self.xp.arange(term.start, term.stop).reshape([-1 if var == atom else 1 for var in box])
            elif isinstance(atom, Lookup):
                term = values[atom.value].data.astype(np.int64)
                term = self.xp.clip(self.xp.where(term < 0, term + atom.extent, term), 0, atom.extent - 1)
            else:
                operand = self._positions(atom.operand, box, values)
                term = operand // atom.divisor if isinstance(atom, Div) else operand % atom.divisor
            total = total + term * coefficient
        return self.xp.asarray(total)

    def _load(self, load: Load, box: Mapping[Var, Any], values: Mapping[Expr, Value]) -> Value:
        deferred = self._deferred.get(load.tensor)
        if deferred is None:
            return self._read(self.tensors[load.tensor][load.field], load.at, box, values)
        keys = deferred.keys_under(load.at, box)
        if deferred.whole is not None:
            for key in keys:
                deferred.fill(key, self._piece)
            return self._read(deferred.whole.values[load.field], load.at, box, values)
        if len(keys) > 1:
            return deferred.gather(keys, load.field, [self._positions(at, box, values) for at in load.at], self._piece)
        at = [index - start for index, start in zip(load.at, keys[0], strict=True)]
        return self._read(deferred.piece(keys[0], self._piece)[load.field], at, box, values)

    def _read(self, source: Value, at: Sequence[Index], box: Mapping[Var, Any], values: Mapping[Expr, Value]) -> Value:
        address = flatten(at, source.data.shape)
        strides = [address.terms.get(var, 0) for var in box]
        if all(isinstance(part, range) for part in box.values()) and all(
            isinstance(atom, Var) and stride > 0 for atom, stride in address.terms.items()
        ):
            start = address.constant + sum(s * part.start for s, part in zip(strides, box.values(), strict=True))
            shape = [len(part) if stride else 1 for stride, part in zip(strides, box.values(), strict=True)]
            view = self.xp.lib.stride_tricks.as_strided
            if 0 <= start < source.data.size - sum(s * (n - 1) for s, n in zip(strides, shape, strict=True)):
                return source.map(lambda a: view(a.reshape(-1)[start:], shape, [s * a.itemsize for s in strides]))
        positions = self._positions(address, box, values)
        if address.low < 0 or address.high >= source.data.size:  # what is read out there is discarded
            positions = self.xp.clip(positions, 0, source.data.size - 1)
        return source.map(lambda array: self.xp.asarray(array.reshape(-1)[positions]))

    def constant(self, node: Const) -> Value:
        return Value(self.xp.asarray(node.value, dtype=wide_type(node.dtype)))

    def looked_up(self, read: Read, positions: Mapping[Expr, Value]) -> Value:
        """Return the value that a gather reads at `positions`. A subclass allows for their uncertainty."""
        return read(positions)

    def operate(self, node: Op, operands: Sequence[Value]) -> Value:
        return Value(self.compute(node, [operand.data for operand in operands]))

    def compute(self, node: Op, operands: Sequence[Any]) -> Any:
        xp = self.xp
        if node.name == "cast" and node.operands[0].dtype.is_float and node.dtype.kind == "int":
            result = _truncated(xp, operands[0], node.dtype)
        elif node.name == BITCAST:
            source = node.operands[0].dtype
            result = to_bits(operands[0], source) if source.is_float else from_bits(xp, operands[0], node.dtype)
        elif node.name in ("convert", "cast"):
            result = operands[0].astype(wide_type(node.dtype), copy=False)
            result = round_to(xp, result, node.dtype) if node.name == "cast" and node.dtype.is_float else result
        elif node.name == ROUNDED:
            result = operands[0].astype(node.dtype.held.numpy, copy=False)
        elif node.name == IN_BOUNDS:
            result = self.in_bounds(*operands)
        elif node.name == "erf":
            if xp is np:
                from scipy.special import erf
            else:
                from cupyx.scipy.special import erf
            result = erf(*operands)
        elif node.name == "power" and not node.dtype.is_float:
            # NumPy raises for a negative exponent. A kernel cannot, and truncates the true power.
            base, exponent = operands
            result = xp.where((exponent < 0) & (xp.abs(base) != 1), 0, xp.power(base, xp.abs(exponent)))
        else:
            result = getattr(xp, node.name)(*operands)
        return xp.asarray(result).astype(wide_type(node.dtype), copy=False)

    def in_bounds(self, index: Any, extent: Any) -> Any:
        """Return which indices fit an axis of this extent. Like NumPy, raise unless all of them do."""
        is_inside = (index >= -extent) & (index < extent)
        if not is_inside.all():
            first = index.reshape(-1)[is_inside.reshape(-1).argmin()]
            raise BadIndexError(f"index {int(first)} is out of bounds for an axis of size {int(extent)}")
        return is_inside

    def fold(self, stage: Stage, terms: Sequence[Value], shape: tuple[int, ...]) -> list[Value]:
        """Reduce a chunk of `shape` to one state for each of its output points."""
        assert stage.reducer is not None
        rows = (*shape[: len(stage.axes)], -1)
        if selection := Selection.of(stage.reducer):
            entry = terms[:: selection.count]  # a term's other entries lose to everything
            best = self.select(selection, [_reshaped(self._spread(field, shape), rows) for field in entry])
            return [
                _columns(field, rank) if rank < field.data.shape[-1] else self.constant(worst)
                for field, worst in zip(best, selection.worst, strict=True)
                for rank in range(selection.count)
            ]
        flat = [term.map(lambda array: self.xp.broadcast_to(array, shape).reshape(rows)) for term in terms]
        return self.fold_rows(stage, stage.reducer, flat)

    def select(self, selection: Selection, entry: Sequence[Value]) -> list[Value]:
        """Return the best values along the last dimension of `entry`, best first, and their positions if it has any."""
        order = self.xp.argsort(entry[0].data, axis=-1, kind="stable")
        best = (order[..., ::-1] if selection.kind == "largest" else order)[..., : selection.count]
        return [Value(self.xp.take_along_axis(field.data, best, -1)) for field in entry]

    def fold_rows(self, stage: Stage, reducer: Monoid, terms: Sequence[Value]) -> list[Value]:
        """Reduce along the last dimension."""
        xp, first = self.xp, terms[0].data
        if reducer.kind in ARG_KINDS:
            best, is_nan = getattr(xp, reducer.kind)(first, axis=-1), first != first
            best = xp.where(is_nan.any(axis=-1), is_nan.argmax(axis=-1), best)  # CuPy takes any NaN, not the first
            return [Value(xp.take_along_axis(term.data, best[..., None], -1)[..., 0]) for term in terms]
        if reducer.kind in ("sum", "prod") and reducer.identity[0].dtype is not BOOL:
            total = xp.asarray(getattr(first, reducer.kind)(axis=-1)).astype(first.dtype, copy=False)
            return [Value(total), *(Value(xp.asarray(sizes.data.max(axis=-1))) for sizes in terms[1:])]
        if reducer.kind in ("max", "min"):
            return [Value(xp.asarray(getattr(first, reducer.kind)(axis=-1)))]
        assert reducer.kind == CUSTOM or reducer.kind in OPERATION_OF
        return self.fold_pairwise(reducer, terms)

    def fold_pairwise(self, reducer: Monoid, terms: Sequence[Value]) -> list[Value]:
        """Combine neighbours until one is left, which keeps the order of a reducer that does not commute."""
        leftovers = []
        while (length := terms[0].data.shape[-1]) > 1:
            if length % 2:
                leftovers.append([_columns(term, -1) for term in terms])
            pairs = [_columns(term, slice(start, length // 2 * 2, 2)) for start in (0, 1) for term in terms]
            shape = pairs[0].data.shape
            terms = [self._spread(value, shape) for value in self.combine(reducer, pairs)]
        state = [_columns(term, 0) for term in terms]
        for later in reversed(leftovers):
            state = self.combine(reducer, state + later)
        return state

    def scan(self, stage: Stage, terms: Sequence[Value], shape: tuple[int, ...]) -> list[Value]:
        """Return the state after each term of a chunk of `shape`, which holds the whole scan axis."""
        assert stage.reducer is not None and stage.scan_axis is not None
        xp, along = self.xp, stage.axes.index(stage.scan_axis)
        rows = [self._spread(term, shape).map(lambda array: xp.moveaxis(array, along, -1)) for term in terms]
        return [v.map(lambda array: xp.moveaxis(array, -1, along)) for v in self.scan_rows(stage, stage.reducer, rows)]

    def scan_rows(self, stage: Stage, reducer: Monoid, terms: Sequence[Value]) -> list[Value]:
        """Scan along the last dimension."""
        first = terms[0].data
        if reducer.kind in ("sum", "prod") and reducer.identity[0].dtype is not BOOL:
            return [Value(getattr(first, f"cum{reducer.kind}")(axis=-1).astype(first.dtype, copy=False))]
        return self.scan_pairwise(reducer, terms)

    def scan_pairwise(self, reducer: Monoid, terms: Sequence[Value]) -> list[Value]:
        """Scan recursively: the totals of pairs give the odd positions, and one more term gives the even ones."""
        xp, shape = self.xp, terms[0].data.shape
        if shape[-1] < 2:
            return list(terms)

        def combined(earlier: Sequence[Value], left: slice, right: slice) -> list[Value]:
            operands = [*(_columns(v, left) for v in earlier), *(_columns(v, right) for v in terms)]
            return [self._spread(v, operands[-1].data.shape) for v in self.combine(reducer, operands)]

        odd = self.scan_pairwise(reducer, combined(terms, slice(0, -1, 2), slice(1, None, 2)))
        even = combined(odd, slice((shape[-1] - 1) // 2), slice(2, None, 2))

        def woven(dtype: Any, *parts: Any) -> Any:
            whole = xp.zeros(shape, dtype)
            for place, part in zip((slice(1), slice(1, None, 2), slice(2, None, 2)), parts, strict=True):
                whole[..., place] = 0 if part is None else part
            return whole

        results = []
        for parts in zip((_columns(term, slice(1)) for term in terms), odd, even, strict=True):
            data, radii = zip(*parts, strict=True)
            is_exact = all(radius is None for radius in radii)
            results.append(Value(woven(data[0].dtype, *data), None if is_exact else woven(np.float64, *radii)))
        return results

    def _spread(self, value: Value, shape: tuple[int, ...]) -> Value:
        return value.map(lambda array: self.xp.broadcast_to(array, shape))

    def contract(self, stage: Stage, left: Value, right: Value, rank: int) -> Value:
        """Sum `left * right` over every dimension from `rank` on."""
        return Value(self.sum_of_products(left.data, right.data, rank))

    def sum_of_products(self, left: Any, right: Any, rank: int) -> Any:
        shape = np.broadcast_shapes(left.shape, right.shape)
        summed = list(range(rank, len(shape)))
        left, right = (self.xp.broadcast_to(a, a.shape[:rank] + shape[rank:]) for a in (left, right))
        rows = [d for d in range(rank) if right.shape[d] == 1]
        columns = [d for d in range(rank) if left.shape[d] == 1 and d not in rows]
        batch = [d for d in range(rank) if d not in rows + columns]
        b, m, n = (math.prod(shape[d] for d in group) for group in (batch, rows, columns))
        product = self.xp.matmul(
            left.transpose(batch + rows + columns + summed).reshape(b, m, -1),
            right.transpose(batch + summed + rows + columns).reshape(b, -1, n),
        )
        order = batch + rows + columns
        return product.reshape([shape[d] for d in order]).transpose([order.index(d) for d in range(rank)])


def _piece_elements(xp: Any) -> int:
    return HOST_PIECE_ELEMENTS if xp is np else DEVICE_PIECE_ELEMENTS


def smallest_large_stage(xp: Any) -> int:
    """Return the number of elements up to which any stage is held whole."""
    return _FEWEST_PIECES * _piece_elements(xp)


@functools.cache
def has_matmul(xp: Any) -> bool:
    """Whether `matmul` works. CuPy's needs cuBLAS, which is a large download that we do not require."""
    try:
        xp.matmul(xp.ones((2, 2)), xp.ones((2, 2)))
    except (ImportError, RuntimeError, OSError):
        return False
    return True


def stored_stages(pipeline: StageGraph) -> list[Stage]:
    """Return the stages, with those that are too large to keep inlined into their readers."""
    stored, inlined = [], dict[str, Stage]()
    for stage in pipeline.stages:
        whole, is_large = stage.inlining(inlined), stage.size > HOST_CHUNK_ELEMENTS and pipeline.is_oversized(stage)
        if is_large and whole.inlines_in_proportion([s for s in pipeline.stages if stage.name in s.sources]):
            inlined[stage.name] = whole
        else:
            stored.append(whole)
    return stored


def _truncated(xp: Any, values: Any, dtype: DType) -> Any:
    """Return floats as integers. For a small or unsigned type they wrap, as they do in NumPy on most processors."""
    if dtype is UINT64:
        return xp.where(values < 0, values.astype(np.int64).astype(np.uint64), values.astype(np.uint64))
    return values.astype(np.int64 if dtype.bytes == 8 or dtype is UINT32 else np.int32)


def _reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    return value.map(lambda array: array.reshape(shape))


def _columns(value: Value, which: int | slice) -> Value:
    return value.map(lambda array: array[..., which])

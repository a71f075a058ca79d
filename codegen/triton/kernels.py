"""The Triton kernels of a schedule, one for each of its launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from loopwright.codegen.common import negations
from loopwright.codegen.passes.arithmetic import as_stored
from loopwright.codegen.triton.body import Body, Tile, rounded
from loopwright.codegen.triton.descriptors import Descriptor, as_box
from loopwright.codegen.triton.folds import Combiners, Fold, Product, Scan
from loopwright.codegen.triton.limits import Inexpressible, require_steps
from loopwright.codegen.triton.tiles import Tiled, tiled_consumer, tiled_root
from loopwright.ir.algebra.dtypes import INT32
from loopwright.ir.algebra.expr import Expr, Load, Op, rewrite, substitute
from loopwright.ir.algebra.index import Var, flatten, within
from loopwright.ir.algebra.ops import QUICK_DIVIDE, ROUNDED, TIMES_RECIPROCAL
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.loops.steps import ConsumeAt
from loopwright.ir.pipeline.products import factors, product_axes
from loopwright.ir.plan.nodes import Access, Buffer, Launch
from loopwright.ir.plan.storage import GlobalBuffers, access_mode
from loopwright.ir.schedule.schedule import Schedule


class Kernel(NamedTuple):
    stage: str
    parameters: dict[Buffer | Descriptor, str]
    lines: list[str]
    blocks: int
    warps: int
    stages: int


def kernels(schedule: Schedule) -> tuple[list[Kernel], Combiners]:
    require_steps(schedule)
    buffers, combiners = GlobalBuffers(schedule.nests), Combiners(negations.is_at_risk(schedule.pipeline))
    try:
        return [_Writer(schedule, launch, buffers, combiners).kernel() for launch in schedule.plan.launches], combiners
    except Inexpressible as error:
        raise error.blamed(schedule) from None


class _Writer:
    """Writes one kernel. Caches and placed elementwise stages get no loops: they are inlined where they are read."""

    def __init__(self, schedule: Schedule, launch: Launch, buffers: GlobalBuffers, combiners: Combiners) -> None:
        self._nests, self._launch, self._buffers = schedule.nests, launch, buffers
        self._members = {nest.name: nest for nest in self._nests if self._nests.root(nest).name == launch.stage}
        self._root = root = tiled_root(self._nests[launch.stage])
        self._stages, self._dims = [root], list(root.dims)
        for consumer in self._nests.consumers(launch.stage):
            spare = [dim for dim in self._dims if dim not in root.result_dims]
            self._stages.append(tiled_consumer(consumer, root, spare))
            self._dims += [dim for dim in self._stages[-1].dims if dim not in self._dims]
        position = list(self._members).index
        self._stages.sort(key=lambda tiled: position(tiled.nest.name))
        self._body = Body(self._dims, combiners.shields_negations)
        self._folds = {x.nest.name: self._fold(x, combiners) for x in self._stages if x.nest.stage.reducer}
        self._spare_bytes = schedule.target.block_shared_bytes - launch.shared_bytes
        self._slots: dict[Var, int] = {}
        """For each loop that has a ring buffer, its number of slots."""
        for nest in self._members.values():
            if nest.ring and nest.place:
                loop = self._nests.around(nest.place.parent, nest.place.depth)[-1][0]
                self._slots[loop] = max(nest.ring.slots, self._slots.get(loop, 1))

    def _fold(self, tiled: Tiled, combiners: Combiners) -> Fold:
        if tiled.dot:
            return Product(self._body, tiled, combiners, self._nests.pipeline.allow)
        return (Scan if tiled.nest.stage.scan_axis else Fold)(self._body, tiled, combiners)

    def kernel(self) -> Kernel:
        body, launch = self._body, self._launch
        self._number_blocks()
        for dim in self._dims:
            axis = self._nests[dim.scope].loop(dim.name).axis
            body.named(Tile(INT32, f"tl.arange(0, {dim.extent})", (dim,)), f"{axis}_tile", dim)
        self._shared_loops(0)
        stages = max(self._slots.values(), default=1)
        return Kernel(launch.stage, body.parameters, body.lines, launch.blocks, launch.warps, stages)

    def _number_blocks(self) -> None:
        body, nest = self._body, self._root.nest
        loops = [nest.var(loop) for loop in nest.loops if loop.owner is Owner.BLOCK and loop.extent > 1]
        for loop in loops:
            value = self._launch.thread_loops[loop]
            (block,) = value.variables
            if not body.known(block):
                body.named(Tile(INT32, "tl.program_id(0)", ()), "block" if len(loops) > 1 else loop.name, block)
            body.named(body.index(value), loop.name, loop)

    def _loop(self, tiled: Tiled, depth: int) -> AbstractContextManager[None]:
        """Open a loop. The launch's `num_stages` reaches only loops that feed `tl.dot`, so others get their own."""
        var = tiled.loops[depth]
        if var in map(self._root.nest.var, self._root.nest.persistent) and self._root.dot:
            return self._body.loop(var, f"tl.range({var.extent}, flatten=True)")
        if var in self._slots and not product_axes(self._root.nest.stage):
            return self._body.loop(var, f"tl.range({var.extent}, num_stages={self._slots[var]})")
        return self._body.loop(var, f"range({var.extent})")

    def _shared_loops(self, depth: int) -> None:
        if depth == self._root.shared:
            for tiled in self._stages:
                self._own_loops(tiled, depth)
            return
        spanning = [tiled for tiled in self._stages if tiled.start_depth == depth]
        for tiled in spanning:
            self._folds[tiled.nest.name].start()
        with self._loop(self._root, depth):
            self._shared_loops(depth + 1)
        for tiled in spanning:
            self._deliver(tiled, self._folds[tiled.nest.name].finish())

    def _own_loops(self, tiled: Tiled, depth: int) -> None:
        fold = self._folds.get(tiled.nest.name)
        if fold is None and not self._buffers.written(tiled.nest):
            return
        if fold and depth == tiled.start_depth:
            fold.start()
        if depth < len(tiled.loops):
            with self._loop(tiled, depth):
                self._own_loops(tiled, depth + 1)
        else:
            terms = self._terms(tiled)
            self._deliver(tiled, fold.take(terms) if fold else terms)
        if fold and depth == tiled.start_depth:
            self._deliver(tiled, fold.finish())

    def _terms(self, tiled: Tiled) -> Sequence[Expr]:
        nest = tiled.nest
        if not tiled.dot:
            return self._resolved(nest, substitute(self._with_quick_divisions(nest), tiled.point))
        placed = substitute(factors(nest.stage), tiled.point)
        found = {x: self._by_tma(tiled, x) or self._resolved(nest, [x])[0] for x in dict.fromkeys(placed)}
        return [found[factor] for factor in placed]

    def _with_quick_divisions(self, nest: Nest) -> Sequence[Expr]:
        """Return the stage's body, with fast narrow divisions if the plan finds that their last bits are lost."""
        nodes = (node for each in self._launch.statements if each.stage == nest.name for node in each.nodes)
        if not any(isinstance(node, Op) and node.name in (QUICK_DIVIDE, TIMES_RECIPROCAL) for node in nodes):
            return nest.stage.body

        def quick(node: Expr) -> Expr:
            match node:
                case Op(name="divide") if node.dtype.is_narrow:
                    return Op(node.dtype, QUICK_DIVIDE, node.operands)
                case Op(operands=(Op() as quotient,)) if (node.name, quotient.name) == (ROUNDED, QUICK_DIVIDE):
                    return Op(node.dtype, ROUNDED, (Op(quotient.dtype, "divide", quotient.operands),))
            return node

        return rewrite(nest.stage.body, quick)

    def _by_tma(self, tiled: Tiled, factor: Expr) -> Tile | None:
        """Load a factor by the TMA. Return None if the schedule does not ask for that, or the tile needs a mask."""
        copy = self._members.get(factor.tensor) if isinstance(factor, Load) else None
        if not (isinstance(factor, Load) and copy and copy.comes_by_tma and tiled.nest.matrix):
            return None
        source = copy.stage.body[0]
        assert isinstance(source, Load)
        buffer = self._buffers.read[source.tensor, source.field]
        address = flatten(source.at, self._nests.shape(source.tensor))
        dims = [dim for dim in tiled.dims if dim in factor.variables]
        box = as_box(buffer, address, dict(zip(copy.stage.axes, factor.at, strict=True)), dims, tiled.term_guards)
        return box and self._body.named(self._body.load_box(box), buffer.label)

    def _resolved(self, nest: Nest, roots: Sequence[Expr]) -> tuple[Expr, ...]:
        """Replace each load by an access to memory, a reduction's result in this kernel, or an inlined expression."""

        def resolve(node: Expr) -> Expr:
            if not isinstance(node, Load):
                return node
            made = self._members.get(node.tensor)
            if made is None:
                extents, buffer = self._nests.shape(node.tensor), self._buffers.read[node.tensor, node.field]
                guards = (guard for pair in zip(node.at, extents, strict=True) for guard in within(*pair))
                return Access(
                    node.dtype, buffer, flatten(node.at, extents), tuple(guards), 1, access_mode(nest, buffer)
                )
            if made.stage.reducer is None:
                at = dict(zip(made.stage.axes, node.at, strict=True))
                return rounded(self._resolved(made, substitute([made.stage.body[node.field]], at))[0])
            if found := self._body.known((node.tensor, node.field, node.at)):
                return Tile(node.dtype, found.text, found.dims)
            reason = f"it reads elements of {node.tensor!r} other than those that the tile has just made"
            raise Inexpressible(nest.name, reason, ConsumeAt)

        return rewrite(roots, resolve)

    def _deliver(self, tiled: Tiled, results: Sequence[Expr] | None) -> None:
        """Name a fold's results for the stages that follow, and store what leaves the kernel."""
        if results is None:
            return
        body, nest, stage = self._body, tiled.nest, tiled.nest.stage
        at, fields = tuple(tiled.point[axis] for axis in stage.axes), list(results)
        loads = (load for reader in self._members.values() for load in reader.stage.loads)
        for field in sorted({load.field for load in loads if load.tensor == nest.name and stage.reducer}):
            fields[field] = body.named(body.values([fields[field]])[0], nest.name, (nest.name, field, at))
        for buffer in self._buffers.written(nest):
            value = fields[buffer.field]
            (stored,) = body.values([value if isinstance(value, Access) else as_stored(value, buffer.dtype)])
            self._store(tiled, buffer, stored)

    def _store(self, tiled: Tiled, buffer: Buffer, value: Tile) -> None:
        nest, guards, dims = tiled.nest, tiled.result_guards, tiled.result_dims
        point = {axis: tiled.point[axis] for axis in nest.stage.axes}
        address = flatten([axis.index for axis in point], nest.stage.shape)
        # Triton stages the whole tile in shared memory, and does not always reuse the ring's for that.
        staged = buffer.dtype.bytes * math.prod(dim.extent for dim in dims)
        box = nest.stores_tiles and len(dims) == 2 and as_box(buffer, address, point, dims, guards)
        if box and staged <= self._spare_bytes:
            self._spare_bytes -= staged
            self._body.store_box(box, value)
        else:
            self._body.store(
                Access(buffer.dtype, buffer, address.substitute(point), guards, 1, access_mode(nest, buffer)), value
            )

"""The statements of a tensorized sum of products. Only its terms differ from those of any other reduction."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwright.ir.algebra.dtypes import INT32, DType
from loopwright.ir.algebra.expr import Expr, Load
from loopwright.ir.algebra.index import ZERO, Index, Var, flatten
from loopwright.ir.hardware.instructions import (
    COLUMN_GROUP,
    OPERAND_TYPES,
    PROMOTED_TERMS,
    WARP_ROWS,
    Primitive,
    needs_promotion,
)
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import SWIZZLE_ROWS, Digit, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.products import products
from loopwright.ir.plan.nodes import Access, Buffer, Memory, Node
from loopwright.ir.plan.reduction import Reduction
from loopwright.ir.plan.statements import issue, looped
from loopwright.ir.plan.storage import SharedTile, Storage, ThreadTile, access
from loopwright.ir.plan.threads import ThreadMap
from loopwright.support.errors import ScheduleError


class _Operand(NamedTuple):
    load: Load
    tile: SharedTile
    side: Var
    """The axis of the stage that it has and the other factor lacks."""
    is_transposed: bool
    """Whether its rows in shared memory run along that axis, and not along the terms."""


class MatrixProduct(Reduction):
    def __init__(self, nests: LoopForest, nest: Nest, threads: ThreadMap, storage: Storage) -> None:
        super().__init__(nests, nest, threads, storage)
        assert nest.matrix is not None
        self._matrix, self._unit = nest.matrix, nest.matrix.unit
        self._outer = nest.loops[: -len(self._matrix.loops)]
        if nest.loops[len(self._outer) :] != self._matrix.loops or nest.snake:
            raise ScheduleError(f"the loops that tensorize made in {nest.name!r} must stay innermost, as they are")
        if any(loop.owner is Owner.SERIAL and loop.extent > 1 for loop in self._held):
            raise ScheduleError(
                f"the results of {nest.name!r} stay in registers, so unroll the output loops in its sum"
            )
        if nest.guards(reduces=True) and nest.name not in storage.unmasked:
            raise ScheduleError(f"the tail of {nest.name!r} must lie beyond its summed axes, and its factors in tiles")
        self._first = {nest.var(loop): ZERO for loop in self._matrix.loops}
        self._columns = self._matrix.loops[-3].extent * COLUMN_GROUP
        self._pairs = [
            [self._operand(x) for x in sorted(pair, key=lambda x: self._matrix.columns in x.variables)]
            for pair in products(nest.stage)
        ]
        self._dtype: DType = self._pairs[0][0].load.dtype
        self._promotes = needs_promotion(self._dtype, nests.pipeline.allow)

    @property
    def is_in_flight(self) -> bool:
        return self._unit.is_asynchronous and not self._promotes

    def _operand(self, factor: Expr) -> _Operand:
        matrix, name = self._matrix, self._unit.primitive
        tile = self.storage.on_chip.get(factor.tensor) if isinstance(factor, Load) else None
        if not isinstance(factor, Load) or not isinstance(tile, SharedTile) or not tile.region.memory.swizzle:
            raise ScheduleError(f"{name} reads swizzled tiles in shared memory, and {factor} is none; cache it so")
        if self._unit.is_asynchronous and not tile.nest.comes_by_tma:
            raise ScheduleError(f"{name} reads tiles that the TMA brings; prefetch {factor.tensor!r} with it")
        if tile.element(self.nest.at(factor))[1]:
            raise ScheduleError(f"{name} would read beyond the tile {factor.tensor!r}; split first, then cache")
        side = matrix.rows if matrix.rows in factor.variables else matrix.columns
        own = {axis.name: index.as_var for axis, index in zip(tile.nest.stage.axes, factor.at, strict=True)}
        lying = [own[digit.axis] for digit in tile.region.memory.digits[-2:]]
        is_transposed = lying == [matrix.terms, side]
        if lying != [side, matrix.terms] and not (is_transposed and factor.dtype.bytes == 2):
            wanted = f"{side} and {matrix.terms}" + ", in either order" * (factor.dtype.bytes == 2)
            raise ScheduleError(f"the last two axes of tile {factor.tensor!r} must be {wanted}")
        return _Operand(factor, tile, side, is_transposed)

    def _address(self, operand: _Operand, shifts: Mapping[Var, Index]) -> Access:
        """The element that lies `shifts` from the first that the instruction reads."""
        point = {axis: value.substitute(self._first) + shifts.get(axis, 0) for axis, value in self.nest.point.items()}
        address, guards = operand.tile.element([index.substitute(point) for index in operand.load.at])
        if guards or address.alignment * self._dtype.bytes % VECTOR_BYTES:
            raise ScheduleError(f"the instructions of {self.nest.name!r} do not line up with {operand.load.tensor!r}")
        return access(operand.tile.buffers[0], address)

    def start(self) -> tuple[Node, ...]:
        """An asynchronous instruction is told to overwrite its result the first time, which costs nothing.

        But the assembler then takes the last tile's results to be live, and a reduction over them would spill.
        """
        is_reduced = any(consumer.stage.reducer for consumer in self.nests.consumers(self.nest.name))
        return () if self.is_in_flight and not is_reduced else super().start()

    def core(self, deepest_child: int) -> tuple[int, tuple[Node, ...]]:
        nest, outer = self.nest, self._outer
        if deepest_child > len(outer):
            raise ScheduleError(f"no stage can be placed inside the instruction's loops in {nest.name!r}")
        depth = len(outer)
        while depth > max(deepest_child, self.start_depth) and outer[depth - 1].owner is not Owner.SERIAL:
            depth -= 1
        if not self._promotes:
            summing = [loop for loop in outer if nest.reduces(loop) and loop.name not in nest.factored]
            return depth, self._chain(outer[depth:], self._partial, summing)

        summing = [loop for loop in outer[depth:] if nest.reduces(loop) and loop.name not in nest.factored]
        if math.prod(loop.extent for loop in summing) * self._matrix.depth > PROMOTED_TERMS:
            raise ScheduleError(
                f"FP8 sums move to float32 every {PROMOTED_TERMS} terms, so no more can be unrolled around the "
                'instruction, except with allow={"fast_fp8"}'
            )
        inner = outer.index(summing[0]) if summing else len(outer)
        chunk = self.states([loop for loop in self._partial.loops if loop not in outer[:inner]], "chunk")
        add = self.set(self._partial, self.combined(self._partial.current, chunk.current), "promote to float32")
        nodes = self._chain(outer[inner:], chunk, summing)
        nodes = (*nodes, *self._completion(chunk)) if self._unit.is_asynchronous else (*self.reset(chunk), *nodes)
        return depth, looped(nest, outer[depth:inner], *nodes, *looped(nest, chunk.loops, add))

    def drain(self) -> tuple[Node, ...]:
        return self._completion(self._partial) if self.is_in_flight else ()

    def finish(self) -> tuple[Node, ...]:
        """The assembler lifts a lone conversion above the wait, and must then serialise. Adding -0 first stops it."""
        kernel = (self.nest, *self.nests.consumers(self.nest.name))
        whole = [nest for nest in kernel if not (nest.place and nest.stage.reducer)]
        if len(whole) < len(kernel):
            may_convert_singly = any(self.storage.is_stored(nest) and not nest.stores_tiles for nest in whole)
        else:
            may_convert_singly = not any(nest.stores_tiles for nest in kernel)
        waits = self._completion(self._partial, firmly=may_convert_singly) if self.is_in_flight else ()
        return (*waits, *super().finish())

    def _completion(self, results: ThreadTile, *, firmly: bool = False) -> tuple[Node, ...]:
        name, wait = self.nest.name, "wait for the tensor cores"
        pins = (
            issue(name, Primitive.PIN_REGISTERS, access(buffer, ZERO), constants=(buffer.size, int(firmly)))
            for buffer in results.buffers
        )
        return issue(name, Primitive.AWAIT_WGMMA, constants=(0,), note=wait), *pins

    def _chain(self, loops: Sequence[Digit], results: ThreadTile, summing: Sequence[Digit]) -> tuple[Node, ...]:
        """The instructions of `loops`. Terms have been added before, unless all of `summing` are at their start."""
        nest, firsts = self.nest, results.at(results.slot.substitute(self._first))
        warps = self._matrix.thread_loops
        if not self._unit.is_asynchronous:
            steps = max((n + 1 for n, x in enumerate(loops) if nest.reduces(x) or x.owner.is_parallel), default=0)
            return looped(nest, [*loops[:steps], *warps], *self._from_fragments(loops[steps:], firsts))
        earlier = flatten([nest.var(loop).index for loop in summing], [loop.extent for loop in summing])
        products = (
            issue(
                nest.name,
                Primitive.WGMMA,
                result,
                *map(self._described, pair),
                earlier,
                constants=(*self._shape(pair), *(int(operand.is_transposed) for operand in pair)),
                note="multiply by wgmma",
            )
            for result, pair in zip(firsts, self._pairs, strict=True)
        )
        begin, commit = issue(nest.name, Primitive.BEGIN_WGMMA), issue(nest.name, Primitive.COMMIT_WGMMA)
        return begin, *looped(nest, [*loops, *warps], *products), commit

    def _shape(self, pair: Sequence[_Operand]) -> tuple[int | str, ...]:
        return self._columns, *(OPERAND_TYPES[operand.load.dtype] for operand in pair)

    def _described(self, operand: _Operand) -> Access:
        """A descriptor names the start of eight rows, or a place along the first of them if they run along terms."""
        first, columns = self._address(operand, {}), operand.tile.region.memory.digits[-1]
        rest = first.address % (SWIZZLE_ROWS * columns.extent)
        if rest.high >= (1 if operand.is_transposed else columns.extent):
            raise ScheduleError(f"each instruction must start at a panel of {operand.load.tensor!r}; swizzle narrower")
        return first

    def _from_fragments(self, loops: Sequence[Digit], results: Sequence[Access]) -> tuple[Node, ...]:
        """Load each fragment once, and then multiply all that meet in `loops`."""
        nest, nodes, fragments = self.nest, list[Node](), dict[Load, Access]()
        lane, half = self.threads.hardware[Owner.LANE].index, VECTOR_BYTES // self._dtype.bytes
        for operand in {operand.load: operand for pair in self._pairs for operand in pair}.values():
            # Each eight lanes give the rows of one 8 × 16-byte matrix, in the order of the instruction's registers.
            is_left = operand.side == self._matrix.rows
            words = (WARP_ROWS if is_left else self._columns) // 4
            low, high = lane // 8 % 2, lane // 16 * (words // 4)
            side, terms = (low * 8, high * half) if is_left else (high * 8, low * half)
            side, terms = (side, terms + lane % 8) if operand.is_transposed else (side + lane % 8, terms)
            source = self._address(operand, {operand.side: side, self._matrix.terms: terms})
            own = [loop for loop in loops if nest.var(loop) in source.address.variables]
            slots = ThreadTile.of(nest, own, [INT32])
            held = Buffer(operand.load.tensor, Memory.REGISTER, INT32, slots.buffers[0].size * words, role="fragment")
            fragments[operand.load] = target = access(held, slots.slot * words)
            constants = words, int(operand.is_transposed)
            load = issue(nest.name, Primitive.LOAD_MATRICES, target, source, constants=constants, note="load fragments")
            nodes += looped(nest, own, load)
        products = (
            issue(
                nest.name,
                Primitive.MMA,
                result,
                *(fragments[operand.load] for operand in pair),
                constants=self._shape(pair),
                note="multiply by mma",
            )
            for result, pair in zip(results, self._pairs, strict=True)
        )
        return (*nodes, *looped(nest, loops, *products))

"""The statements of a tensorized sum of products.

It starts, combines and finishes like any other reduction. Only the statement that adds its terms is replaced, by a
matrix instruction whose layouts come from its row in `ir.hardware.instructions`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Final, NamedTuple

from loopwright.ir.algebra.dtypes import FLOAT32, INT32
from loopwright.ir.algebra.expr import Expr, Load, Op, convert, rewrite, unconverted, walk
from loopwright.ir.algebra.index import ZERO, Index, Var, position_of
from loopwright.ir.hardware.fragments import Fragment, MatrixAxis
from loopwright.ir.hardware.instructions import INTEGER_TYPES, OPERAND_TYPES, MatrixInstruction, Operand, Primitive
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import SWIZZLE_ROWS, Digit, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.products import block_scales, factors, products
from loopwright.ir.plan.accesses import access
from loopwright.ir.plan.guards import substituted, zero_where_any_fails
from loopwright.ir.plan.nodes import Access, Action, Assign, Buffer, Memory, Node
from loopwright.ir.plan.on_chip import SharedTile, ThreadTile
from loopwright.ir.plan.reduction import Reduction
from loopwright.ir.plan.register_factors import fragment_nest
from loopwright.ir.plan.statements import Statements, issue, looped
from loopwright.ir.plan.storage import Storage
from loopwright.ir.plan.threads import ThreadMap
from loopwright.ir.plan.widening import packed_word, quickly_packed
from loopwright.support.errors import ScheduleError

LDMATRIX_ROWS: Final = 8
"""The rows of each matrix that `ldmatrix` loads."""


def form_of(nest: Nest, *, from_registers: bool = False) -> MatrixInstruction:
    """Return the row of the table of instructions by which a tensorized nest multiplies."""
    assert nest.matrix is not None
    dtypes = [factor.dtype for factor in factors(nest.stage)]
    form = nest.matrix.unit.form(dtypes, from_registers=from_registers) if dtypes else None
    if form is None:
        raise ScheduleError(f"{nest.name!r} was tensorized, but is no longer a sum of products")
    return form


def instruction_columns(nest: Nest) -> int:
    """Return how many columns each instruction of a tensorized nest has."""
    assert nest.matrix is not None
    moving = nest.point[nest.matrix.columns].variables
    return math.prod(loop.extent for loop in nest.matrix.loops if nest.var(loop) in moving)


def _before_rounding(factor: Expr) -> Expr:
    """Return a factor without its last cast, since packing it into a fragment rounds it anyway."""
    if isinstance(factor, Op) and factor.name == "cast" and factor.operands[0].dtype.held is FLOAT32:
        return convert(factor.operands[0], factor.dtype)
    return factor


def _unguarded(node: Expr) -> Expr:
    """Replace a scale's guarded load by one whose address is taken modulo the array's size.

    The compiler would repeat a guarded load for each weight that uses it. Any scale will do where a guard fails, since
    that row's results are dropped, or that term is set to 0.
    """
    if not (isinstance(node, Access) and node.guards and node.buffer.memory.is_global):
        return node
    is_plain = not node.children and node.address.low >= 0 and node.dtype is node.buffer.dtype
    return access(node.buffer, node.address % node.buffer.size) if is_plain else node


class _Factor(NamedTuple):
    """One factor of a product, with the tile in shared memory that holds it."""

    load: Load
    operand: Operand
    tile: SharedTile
    side: Var
    """The axis of the stage that it has and the other factor lacks."""
    is_transposed: bool
    """Whether its rows in shared memory run along that axis, and not along the terms."""


class MatrixProduct(Reduction):
    def __init__(self, nests: LoopForest, nest: Nest, threads: ThreadMap, storage: Storage) -> None:
        super().__init__(nests, nest, threads, storage)
        assert nest.matrix is not None
        self._fragments = fragment_nest(nests, nest)
        self._matrix, self._unit = nest.matrix, nest.matrix.unit
        self._form = form_of(nest, from_registers=self._fragments is not None)
        self._outer = nest.loops[: -len(self._matrix.loops)]
        if nest.loops[len(self._outer) :] != self._matrix.loops or nest.snake:
            raise ScheduleError(f"the loops that tensorize made in {nest.name!r} must stay innermost, as they are")
        if factored := [x.name for x in self._matrix.loops if x.name in nest.factored]:
            raise ScheduleError(f"one instruction sums all of loop {factored[0]!r}, so it can have no partial states")
        if any(loop.owner is Owner.SERIAL and loop.is_long for loop in self._held):
            raise ScheduleError(
                f"the results of {nest.name!r} stay in registers, so unroll the output loops in its sum"
            )
        if nest.guards(reduces=True) and nest.name not in storage.unmasked:
            raise ScheduleError(f"the tail of {nest.name!r} must lie beyond its summed axes, and its factors in tiles")
        self._first = {nest.var(loop): ZERO for loop in self._matrix.loops}
        self._columns = instruction_columns(nest)
        self._pairs = [sorted(pair, key=lambda x: self._matrix.columns in x.variables) for pair in products(nest.stage)]
        computed = self._fragments.stage.body if self._fragments else ()
        self._tiles = {x: self._factor(x) for pair in self._pairs for x in pair if x not in computed}
        self._scales = block_scales(nest.stage)
        self._promotes = self._form.promotes(nests.pipeline.allow) or any(self._scales)

    @property
    def is_in_flight(self) -> bool:
        return self._unit.is_asynchronous and not self._promotes and not self._fragments

    def _factor(self, factor: Expr) -> _Factor:
        """Find a factor's tile, and check that the instruction can read it."""
        matrix, name = self._matrix, self._unit.primitive
        tile = self.storage.on_chip.get(factor.tensor) if isinstance(factor, Load) else None
        if not isinstance(factor, Load) or not isinstance(tile, SharedTile) or not tile.region.memory.swizzle:
            raise ScheduleError(f"{name} reads swizzled tiles in shared memory, and {factor} is none; cache it so")
        if self._unit.is_asynchronous and not tile.nest.comes_by_tma:
            raise ScheduleError(f"{name} reads tiles that the TMA brings; prefetch {factor.tensor!r} with it")
        if tile.element(self.nest.at(factor))[1]:
            raise ScheduleError(f"{name} would read beyond the tile {factor.tensor!r}; split first, then cache")
        is_left = matrix.rows in factor.variables
        side, operand = (matrix.rows, self._form.left) if is_left else (matrix.columns, self._form.right)
        own = {axis.name: index.as_var for axis, index in zip(tile.nest.stage.axes, factor.at, strict=True)}
        lying = [own[digit.axis] for digit in tile.region.memory.digits[-2:]]
        is_transposed = lying == [matrix.terms, side]
        if lying != [side, matrix.terms] and not (is_transposed and operand.may_transpose):
            wanted = f"{side} and {matrix.terms}" + (", in either order" if operand.may_transpose else "")
            raise ScheduleError(f"the last two axes of tile {factor.tensor!r} must be {wanted}")
        return _Factor(factor, operand, tile, side, is_transposed)

    def _address(self, factor: _Factor, shifts: Mapping[Var, Index]) -> Access:
        """Return the element of a factor's tile that lies `shifts` from the first that the instruction reads."""
        point = {axis: value.substitute(self._first) + shifts.get(axis, 0) for axis, value in self.nest.point.items()}
        address, guards = factor.tile.element([index.substitute(point) for index in factor.load.at])
        if guards or address.alignment * factor.load.dtype.bytes % VECTOR_BYTES:
            raise ScheduleError(f"the instructions of {self.nest.name!r} do not line up with {factor.load.tensor!r}")
        return access(factor.tile.buffers[0], address)

    def start(self) -> tuple[Node, ...]:
        """Zero the accumulators, unless `wgmma` can be told to overwrite them the first time, which costs nothing.

        They are zeroed all the same if the first iteration may be skipped, or if a consumer reduces them. In that case
        the assembler would take the previous tile's results to be live, and the reduction would spill. Integer zeros
        are pinned, or the assembler may move them in among the instructions and then serialise those.
        """
        is_reduced = any(consumer.stage.reducer for consumer in self.nests.consumers(self.nest.name))
        is_reduced = is_reduced and not self.nests.host(self.nest)
        if not self.is_in_flight:
            return super().start()
        if not is_reduced and not self.nest.skipping:
            return ()
        return *super().start(), *(() if self._partial.buffers[0].dtype.is_float else self._pins(self._partial))

    def core(self, deepest_child: int) -> tuple[int, tuple[Node, ...]]:
        nest, outer = self.nest, self._outer
        if deepest_child > len(outer):
            raise ScheduleError(f"no stage can be placed inside the instruction's loops in {nest.name!r}")
        depth = len(outer)
        while depth > max(deepest_child, self.start_depth) and outer[depth - 1].owner is not Owner.SERIAL:
            depth -= 1
        if self._promotes and self._form.promoted_terms:
            return depth, self._promoted(depth, self._form.promoted_terms)
        if self._fragments:
            return depth, self._chain_from_registers(self._fragments, outer[depth:])
        return depth, self._chain(outer[depth:], self._partial, self._summing(outer))

    def _summing(self, loops: Sequence[Digit]) -> list[Digit]:
        """Return those of `loops` whose iterations add to the same accumulators."""
        return [loop for loop in loops if self.nest.reduces(loop) and loop.name not in self.nest.factored]

    def _promoted(self, depth: int, most_terms: int) -> tuple[Node, ...]:
        """Sum a chunk of terms on the tensor cores, and then add it, with any scales, to the float32 accumulators."""
        nest, outer = self.nest, self._outer
        summing = self._summing(outer[depth:])
        if math.prod(loop.extent for loop in summing) * self._matrix.depth > most_terms:
            raise ScheduleError(
                f"FP8 sums move to float32 every {most_terms} terms, so no more can be unrolled around the "
                'instruction, except with allow={"fast_fp8"}'
            )
        inner = outer.index(summing[0]) if summing else len(outer)
        chunk = self.states([loop for loop in self._partial.loops if loop not in outer[:inner]], "chunk")
        finding, sums = self._scaled(chunk, outer[depth:], summing)
        add = self.set(self._partial, self.combined(self._partial.current, sums), "promote to float32")
        nodes = self._chain(outer[inner:], chunk, summing)
        nodes = (*nodes, *self._completion(chunk)) if self._unit.is_asynchronous else (*self.reset(chunk), *nodes)
        return *finding, *looped(nest, outer[depth:inner], *nodes, *looped(nest, chunk.loops, add))

    def _scaled(
        self, chunk: ThreadTile, loops: Sequence[Digit], summing: Sequence[Digit]
    ) -> tuple[tuple[Node, ...], list[Expr]]:
        """Return the statements that find a chunk's scales before it is multiplied, and its sums times those."""
        nest, nodes, sums = self.nest, list[Node](), list[Expr](chunk.current)
        first_term = {nest.var(loop): ZERO for loop in (*summing, *self._matrix.loops) if nest.reduces(loop)}
        for field, scale in ((n, scale) for n, scale in enumerate(self._scales) if scale):
            alone = replace(nest, stage=replace(nest.stage, body=(scale,)), vector=None)
            if not (moving := scale.substitute(nest.point).variables).isdisjoint(first_term):
                raise ScheduleError(f"the terms that {nest.name!r} unrolls around its instruction must share a scale")
            (value,) = Statements(self.nests, alone, self.threads, self.storage).terms()
            tail = substituted(nest.guards(reduces=True), first_term)
            own = [x for x in (*loops, *self._matrix.loops) if x.owner.is_parallel or nest.var(x) in moving]
            held = ThreadTile.of(nest, [x for x in own if not x.owner.is_parallel], [FLOAT32], f"scale{field}")
            value = zero_where_any_fails(tail, value.substitute(first_term))
            nodes += looped(alone, own, Assign(nest.name, Action.MAP, held.current, (value,), note="find the scale"))
            sums[field] = Op(FLOAT32, "multiply", (sums[field], held.current[0]))
        return tuple(nodes), sums

    def in_parts(self, depth: int) -> tuple[Digit, tuple[Node, ...], tuple[Node, ...]]:
        """Return the unrolled loop over the parts of a step, and the loads and the products of one part."""
        nest, loops = self.nest, self._outer[depth:]
        summing = [loop for loop in loops if nest.reduces(loop)]
        if self._promotes or self._fragments or self.nests.host(nest) or self.nests.chained(nest.name):
            raise ScheduleError(f"to prefetch its fragments, {nest.name!r} must be a plain product of two tiles")
        if len(summing) != 1 or summing[0].extent % 2 or summing[0].owner is not Owner.REGISTER or nest.factored:
            raise ScheduleError(f"each step of {nest.name!r} must unroll one even loop over the instructions' terms")
        warps = [*(loop for loop in loops if loop.owner.is_parallel), *self._matrix.thread_loops]
        repeats = [loop for loop in loops if loop not in (*warps, *summing)]
        firsts = self._partial.at(self._partial.slot.substitute(self._first))
        loads, products = self._from_fragments(repeats, firsts, {}, nest.var(summing[0]).index % 2)
        return summing[0], looped(nest, warps, *loads), looped(nest, warps, *products)

    def drain(self) -> tuple[Node, ...]:
        return self._completion(self._partial) if self.is_in_flight else ()

    def finish(self) -> tuple[Node, ...]:
        """Wait for the tensor cores, and then finish as any reduction does.

        The assembler can lift a lone conversion of a result above the wait, and must then serialise the instructions.
        Where that may happen, the results are pinned by adding -0 to them.
        """
        kernel = (self.nest, *self.nests.consumers(self.nest.name))
        whole = [nest for nest in kernel if not (nest.place and nest.stage.reducer)]
        if self.nests.host(self.nest):
            may_convert_singly = False
        elif any(map(self._rounds_singly, kernel[1:])):
            may_convert_singly = True
        elif len(whole) < len(kernel):
            may_convert_singly = any(self.storage.stored(nest) and not nest.stores_tiles for nest in whole)
        else:
            may_convert_singly = not any(nest.stores_tiles for nest in kernel)
        waits = self._completion(self._partial, firmly=may_convert_singly) if self.is_in_flight else ()
        return (*waits, *super().finish())

    def _rounds_singly(self, consumer: Nest) -> bool:
        """Return whether a consumer rounds the results one by one, as it must before it compares or keeps them."""
        casts = (x for x in walk(consumer.stage.body) if isinstance(x, Op) and x.name == "cast" and x.dtype.is_narrow)
        is_kept = consumer.name in self.storage.on_chip
        rounded = (unconverted(cast.operands[0]) for cast in casts if is_kept or cast not in consumer.stage.body)
        return any(isinstance(value, Load) and value.tensor == self.nest.name for value in rounded)

    def _completion(self, results: ThreadTile, *, firmly: bool = False) -> tuple[Node, ...]:
        """Wait for all `wgmma`s in flight, and keep the compiler from moving a use of `results` above the wait."""
        wait = issue(self.nest.name, Primitive.AWAIT_WGMMA, constants=(0,), note="wait for the tensor cores")
        return wait, *self._pins(results, firmly=firmly)

    def _pins(self, results: ThreadTile, *, firmly: bool = False) -> list[Node]:
        return [
            issue(self.nest.name, Primitive.PIN_REGISTERS, access(buffer, ZERO), constants=(buffer.size, int(firmly)))
            if buffer.dtype.is_float
            else issue(self.nest.name, Primitive.PIN_WORDS, access(buffer, ZERO), constants=(buffer.size,))
            for buffer in results.buffers
        ]

    def _chain_from_registers(self, nest: Nest, loops: Sequence[Digit]) -> tuple[Node, ...]:
        """Compute the left factors, in the loops of their `nest`, and then issue the instructions of `loops`."""
        *layout, packed = nest.loops[len(self._outer) :]
        moving = nest.point[self._matrix.rows].variables | nest.point[self._matrix.terms].variables
        own = [x for x in (*loops, *layout) if x.owner.is_parallel or nest.var(x) in moving]
        words = ThreadTile.of(nest, [x for x in own if not x.owner.is_parallel], [INT32] * len(nest.stage.body), "left")
        tail, places = nest.guards(reduces=True), [{nest.var(packed): ZERO + n} for n in range(packed.extent)]
        unrounded = replace(nest, stage=replace(nest.stage, body=tuple(map(_before_rounding, nest.stage.body))))
        terms = Statements(self.nests, unrounded, self.threads, self.storage).terms()
        is_quantised = not self.nests.chained(nest.name)
        as_word = quickly_packed if is_quantised else packed_word
        if is_quantised:
            terms = rewrite(terms, _unguarded)
        masked = [zero_where_any_fails(tail, term) for term in terms]
        values = tuple(
            as_word([term.substitute(place) for place in places], factor.dtype)
            for factor, term in zip(nest.stage.body, masked, strict=True)
        )
        note = "round the left factor, in pairs" if packed.is_long else "compute the left factor"
        fill = Assign(nest.name, Action.MAP, words.current, values, note=note)
        firsts = words.at(words.slot.substitute({nest.var(loop): ZERO for loop in layout}))
        chain = self._chain(loops, self._partial, None, dict(zip(nest.stage.body, firsts, strict=True)))
        if not self._unit.is_asynchronous:
            return *looped(nest, own, fill), *chain
        pins = (issue(nest.name, Primitive.PIN_WORDS, access(x, ZERO), constants=(x.size,)) for x in words.buffers)
        return *looped(nest, own, fill), *pins, *self._pins(self._partial), *chain, *self._completion(self._partial)

    def _chain(
        self,
        loops: Sequence[Digit],
        results: ThreadTile,
        summing: Sequence[Digit] | None,
        computed: Mapping[Expr, Access] = MappingProxyType({}),
    ) -> tuple[Node, ...]:
        """Return `loops` around the instructions that add to `results`. `computed` has the fragments that are ready.

        `wgmma` overwrites the results where all the loops `summing` are in their first iteration. With None, it always
        adds to them.
        """
        nest, firsts = self.nest, results.at(results.slot.substitute(self._first))
        warps = self._matrix.thread_loops
        if not self._unit.is_asynchronous:
            steps = max((n + 1 for n, x in enumerate(loops) if nest.reduces(x) or x.owner.is_parallel), default=0)
            loads, multiplying = self._from_fragments(loops[steps:], firsts, computed)
            return looped(nest, [*loops[:steps], *warps], *loads, *multiplying)
        earlier = ZERO + 1 if summing is None else position_of([nest.var(loop) for loop in summing])
        operands = {**computed, **{value: self._described(factor) for value, factor in self._tiles.items()}}
        products = (
            self._multiply(pair, result, *(operands[value] for value in pair), earlier)
            for result, pair in zip(firsts, self._pairs, strict=True)
        )
        begin, commit = issue(nest.name, Primitive.BEGIN_WGMMA), issue(nest.name, Primitive.COMMIT_WGMMA)
        return begin, *looped(nest, [*loops, *warps], *products), commit

    def _multiply(self, pair: Sequence[Expr], result: Access, *operands: Expr | Index) -> Node:
        """Return the statement that issues the matrix instruction on `operands`."""
        types = ((OPERAND_TYPES | INTEGER_TYPES)[value.dtype] for value in pair)
        tiles = (self._tiles[value] for value in pair if value in self._tiles)
        transposes = (int(factor.is_transposed) for factor in tiles if not factor.operand.is_in_registers)
        constants: tuple[int | str, ...] = (self._columns, *types, *transposes)
        primitive, note = self._unit.primitive, f"multiply by {self._unit.primitive}"
        return issue(self.nest.name, primitive, result, *operands, constants=constants, note=note, form=self._form)

    def _described(self, factor: _Factor) -> Access:
        """Return the address from which `wgmma`'s descriptor of a factor is made.

        It must be at the start of eight rows. Only if the rows run along the terms may it lie further along the first.
        """
        first, columns = self._address(factor, {}), factor.tile.region.memory.digits[-1]
        rest = first.address % (SWIZZLE_ROWS * columns.extent)
        if rest.high >= (1 if factor.is_transposed else columns.extent):
            raise ScheduleError(f"each instruction must start at a panel of {factor.load.tensor!r}; swizzle narrower")
        return first

    def _from_fragments(
        self, loops: Sequence[Digit], results: Sequence[Access], computed: Mapping[Expr, Access], turn: Index = ZERO
    ) -> tuple[list[Node], tuple[Node, ...]]:
        """Return an `ldmatrix` for each fragment that is not `computed`, and all the instructions of `loops`.

        They use the set of registers that has the number `turn`.
        """
        nest, nodes, fragments = self.nest, list[Node](), dict(computed)
        for factor in self._tiles.values():
            assert factor.operand.fragment is not None
            fragment = factor.operand.fragment(self._columns)
            source, words = self._matrix_row(factor, fragment), fragment.registers
            own = [loop for loop in loops if nest.var(loop) in source.address.variables]
            slots = ThreadTile.of(nest, own, [INT32])
            role = "fragment" if self.nests.readers(factor.load.tensor) == [nest] else f"fragment_of_{nest.name}"
            count = slots.buffers[0].size
            held = Buffer(factor.load.tensor, Memory.REGISTER, INT32, (turn.high + 1) * count * words, role=role)
            fragments[factor.load] = target = access(held, (turn * count + slots.slot) * words)
            constants = words, int(factor.is_transposed)
            load = issue(nest.name, Primitive.LOAD_MATRICES, target, source, constants=constants, note="load fragments")
            nodes += looped(nest, own, load)
        products = (
            self._multiply(pair, result, *(fragments[value] for value in pair))
            for result, pair in zip(results, self._pairs, strict=True)
        )
        return nodes, looped(nest, loops, *products)

    def _matrix_row(self, factor: _Factor, fragment: Fragment) -> Access:
        """Return the address that this lane gives `ldmatrix`.

        Each register of a fragment is one matrix of 8 rows of 16 bytes. The nth eight lanes give the nth one's rows.
        """
        matrix, lane = self._matrix, self.threads.hardware[Owner.LANE].index
        corner = fragment.position("register", lane // LDMATRIX_ROWS % fragment.registers)
        axes = {MatrixAxis.ROWS: matrix.rows, MatrixAxis.COLUMNS: matrix.columns, MatrixAxis.TERMS: matrix.terms}
        shifts = {axes[axis]: shift for axis, shift in corner.items()}
        shifts[matrix.terms if factor.is_transposed else factor.side] += lane % LDMATRIX_ROWS
        return self._address(factor, shifts)

"""The statements of one nest: its map, or the start, terms, combining and finish of its reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.ir.dtypes import BOOL, INT32
from loopwright.ir.expr import Expr, IndexValue, Load, Op, apply, constant, rewrite, substitute
from loopwright.ir.index import Guard, Index, flatten
from loopwright.ir.layout import Digit, Owner
from loopwright.ir.names import fresh
from loopwright.ir.nest import Nest
from loopwright.ir.plan import SHUFFLE, Action, Assign, Buffer, Loop, Memory, Node
from loopwright.ir.planning.storage import Storage, Tile, access, held_loops
from loopwright.ir.planning.threads import ThreadMap
from loopwright.ir.reducers import Monoid


def looped(nest: Nest, loops: Sequence[Digit], *body: Node) -> tuple[Node, ...]:
    for loop in reversed(loops):
        vector = loop.name == nest.vector and len(body) == 1 and isinstance(body[0], Assign)
        body = (Loop(nest.var(loop), loop.owner, body, vector),)
    return body


class Statements:
    def __init__(self, nest: Nest, threads: ThreadMap, storage: Storage) -> None:
        self._nest, self._threads, self._storage = nest, threads, storage
        self._vector = nest.var(nest.loop(nest.vector)) if nest.vector else None

    def terms(self) -> tuple[Expr, ...]:
        """The stage's body at the current iteration."""

        def resolve(node: Expr) -> Expr:
            return self._storage.read(self._nest, node, self._vector) if isinstance(node, Load) else node

        return rewrite(substitute(self._nest.stage.body, self._nest.point), resolve)

    def store(self, action: Action, values: Sequence[Expr], note: str = "", *, ordered: bool = False) -> Assign:
        targets = self._storage.writes(self._nest, self._vector)
        chosen = tuple(values[target.buffer.field] for target in targets)
        return Assign(self._nest.name, action, tuple(targets), chosen, note=note, ordered=ordered)


class Reduction(Statements):
    def __init__(self, nest: Nest, reducer: Monoid, threads: ThreadMap, storage: Storage) -> None:
        super().__init__(nest, threads, storage)
        self._reducer = reducer
        self._held = held_loops(nest, nest.reduction_depth)
        self._total = self._partial = Tile.of(nest, self._held, "acc", states=True)
        if spread := self._factored(Owner.REGISTER):
            loops = [loop for loop in nest.loops if loop in self._held or loop in spread]
            self._partial = Tile.of(nest, loops, "partial", states=True)

    def _factored(self, owner: Owner) -> list[Digit]:
        nest = self._nest
        return [loop for loop in nest.loops if loop.name in nest.factored and loop.owner is owner and loop.extent > 1]

    def _start(self, tile: Tile) -> tuple[Node, ...]:
        start = Assign(self._nest.name, Action.START, tile.current, self._reducer.identity, note="start")
        return looped(self._nest, tile.loops, start)

    def _fold(self, later: Sequence[Expr], note: str, mask: tuple[Guard, ...] = ()) -> Assign:
        total = self._total.current
        return Assign(
            self._nest.name, Action.COMBINE, total, apply(self._reducer.combine, (*total, *later)), mask, note
        )

    def start(self) -> tuple[Node, ...]:
        return self._start(self._partial)

    def accumulate(self) -> Assign:
        state = self._partial.current
        combined = apply(self._reducer.combine, (*state, *self.terms()))
        return Assign(self._nest.name, Action.REDUCE, state, combined, self._nest.guards(reduces=True))

    def finish(self) -> tuple[Node, ...]:
        """Combine the partial states from the nearest to the furthest, which keeps their order, and store."""
        result = self.store(Action.FINISH, apply(self._reducer.finish, self._total.current), "finish")
        combining = (*self._across_registers(), *self._across_lanes(), *self._across_warps())
        return (*combining, *looped(self._nest, self._held, result))

    def _across_registers(self) -> tuple[Node, ...]:
        if self._partial is self._total:
            return ()
        fold = self._fold(self._partial.current, "combine across registers")
        return (*self._start(self._total), *looped(self._nest, self._partial.loops, fold))

    def _across_lanes(self) -> tuple[Node, ...]:
        total, rounds = self._total.current, []
        for loop in reversed(self._factored(Owner.LANE)):
            for bit in range(loop.extent.bit_length() - 1):
                distance = self._threads.strides[self._nest.var(loop)] << bit
                mine: Sequence[Expr] = total
                other: Sequence[Expr] = [Op(f.dtype, SHUFFLE, (f, constant(distance, INT32))) for f in total]
                if not self._reducer.commutative:
                    side = IndexValue(INT32, self._threads.hardware[Owner.LANE].index // distance % 2)
                    is_earlier = Op(BOOL, "equal", (side, constant(0, INT32)))
                    mine, other = _picked(is_earlier, mine, other), _picked(is_earlier, other, mine)
                values = apply(self._reducer.combine, (*mine, *other))
                rounds.append(Assign(self._nest.name, Action.COMBINE, total, values, note="combine across lanes"))
        return looped(self._nest, self._held, *rounds) if rounds else ()

    def _across_warps(self) -> tuple[Node, ...]:
        nest, threads, spread = self._nest, self._threads, self._factored(Owner.WARP)
        if not spread:
            return ()
        lanes = threads.distinct(nest, Owner.LANE)
        shape = [self._total.buffers[0].size, threads.warps, *(lane.extent for lane in lanes)]
        scratch = [
            Buffer(b.tensor, Memory.SHARED, b.dtype, math.prod(shape), b.field, "warps") for b in self._total.buffers
        ]

        def address(warp: Index) -> Index:
            return flatten([self._total.slot, warp, *(lane.index for lane in lanes)], shape)

        own = threads.hardware[Owner.WARP].index
        writer = threads.one_writer(nest, [Owner.LANE])
        posted = tuple(access(buffer, address(own), writer) for buffer in scratch)
        post = Assign(nest.name, Action.COMBINE, posted, self._total.current, note="post each warp's state")

        taken = {loop.name for loop in nest.loops}
        each = [Digit(fresh(f"each_{loop.name}", taken), "", loop.extent, owner=Owner.REGISTER) for loop in spread]
        moves = [
            (nest.var(visit).index - nest.var(loop).index, threads.strides[nest.var(loop)])
            for visit, loop in zip(each, spread, strict=True)
        ]
        states = [access(buffer, address(own + Index.sum(moves))) for buffer in scratch]
        # Where the result goes only to memory, only the thread that writes it needs it.
        mask = () if isinstance(self._storage.on_chip.get(nest.name), Tile) else threads.one_writer(nest)
        gather = self._fold(states, "combine across warps", mask)
        return (*looped(nest, self._held, post), *self._start(self._total), *looped(nest, [*self._held, *each], gather))


def _picked(condition: Expr, chosen: Sequence[Expr], otherwise: Sequence[Expr]) -> list[Expr]:
    return [Op(a.dtype, "where", (condition, a, b)) for a, b in zip(chosen, otherwise, strict=True)]

"""The loop that the step `skip` names: its bounds, its test of each iteration, and its count of visits.

    first, stop = ...                  # from the tile's position and from data
    for k in first..stop:
        if the iteration is live:      # only where the bounds cannot say, as with a block mask
            body, in the ring buffers' slot `visit`
            visit += 1

The producer warp runs the same loop, with a count of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from loopwright.ir.algebra import formulas as f
from loopwright.ir.algebra.dtypes import BOOL, INT32
from loopwright.ir.algebra.expr import TRUE, Expr, IndexValue, Load, constant, convert, rewrite
from loopwright.ir.algebra.index import ZERO, Guard, Index, Lookup, Var, below
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.loops.visits import Visits
from loopwright.ir.plan.full_tiles import full_tiles
from loopwright.ir.plan.nodes import Access, Action, Ahead, Assign, Buffer, Loop, Memory, Node, When
from loopwright.ir.plan.storage import Storage, access, visit_number
from loopwright.support.errors import ScheduleError


class Previous(NamedTuple):
    """The iteration of a loop that ran last, if any has."""

    finding: tuple[Node, ...]
    """The statements that define the variables of the other fields."""
    visits: Index
    """It is 0 if no iteration has run yet."""
    iteration: Mapping[Var, Index]

    @staticmethod
    def of_every(var: Var) -> tuple[Previous, Previous]:
        """Return it for a loop that skips nothing: as its body sees it, and as the statements after it do."""
        return Previous((), var.index, {var: var.index - 1}), Previous((), ZERO + 1, {var: ZERO + (var.extent - 1)})

    def run(self, body: Sequence[Node]) -> tuple[Node, ...]:
        return *self.finding, Ahead(self.iteration, below(self.visits * -1, 0), tuple(body))


class Definitions:
    """Makes index variables of values that a kernel computes from its loops and from global memory."""

    def __init__(self, nest: Nest, storage: Storage) -> None:
        self._nest, self._storage, self._numbers = nest, storage, itertools.count(1)

    def index(self, name: str, value: Expr, extent: int, note: str = "") -> tuple[tuple[Node, ...], Index]:
        """Return the statements that find a value in `0..extent`, and the value as an index."""
        if isinstance(value, IndexValue) and not value.index.lookups:
            return (), value.index
        if not value.children and not value.indices:
            return (), f.as_index(value) or ZERO
        var = Var(f"{name}{next(self._numbers)}", extent, f"{self._nest.name}\0")
        return (self.statement(var, value, note),), var.index

    def without_lookups(self, indices: Sequence[Index]) -> tuple[tuple[Node, ...], list[Index]]:
        """Return the statements that read the gathered parts of some indices, and the indices in terms of those."""
        nodes, values = list[Node](), dict[Var | Lookup, Index]()
        for lookup in dict.fromkeys(lookup for index in indices for lookup in index.lookups):
            var = Var(f"at{next(self._numbers)}", lookup.extent, f"{self._nest.name}\0")
            nodes.append(self.statement(var, lookup.value, "read a gathered index"))
            values[lookup] = var.index
        return tuple(nodes), [index.map(values.get) for index in indices]

    def statement(self, var: Var, value: Expr, note: str = "") -> Assign:
        def resolve(node: Expr) -> Expr:
            return (
                self._storage.read(replace(self._nest, streamed=frozenset()), node, None)
                if isinstance(node, Load)
                else node
            )

        resolved = rewrite([convert(value, INT32) if value.dtype is BOOL else value], resolve)
        return Assign(self._nest.name, Action.COMBINE, (), resolved, note=note, defines=var)

    def test(self, name: str, condition: Expr) -> tuple[tuple[Node, ...], tuple[Guard, ...]]:
        """Return the statements that evaluate a condition, and guards that say that it holds."""
        if (guards := _as_guards(condition)) is not None:
            return (), guards
        nodes, value = self.index(name, condition, 2, f"test whether the tile is {name}")
        return nodes, below(value * -1, 0)

    def when(self, name: str, condition: Expr, body: Sequence[Node], share: float = 1.0) -> tuple[Node, ...]:
        """Return `body` under a condition. `share` is as in `When`."""
        nodes, guards = self.test(name, condition)
        return (*nodes, When(guards, tuple(body), share)) if guards else tuple(body)


def _as_guards(condition: Expr) -> tuple[Guard, ...] | None:
    """Return a conjunction of comparisons of indices as guards."""
    guards: list[Guard] = []
    for part in () if condition is TRUE else f.parts(condition, f.AND):
        name, sides = getattr(part, "name", None), [f.as_index(side) for side in part.children]
        if name not in ("less", "greater_equal") or sides[0] is None or sides[1] is None:
            return None
        gap = sides[0] - sides[1]
        if gap.lookups:
            return None
        guards += below(gap, 0) if name == "less" else below(gap * -1, 1)
    return tuple(dict.fromkeys(guards))


class SkippingLoop:
    """Builds the loop of a kernel's root that visits only the iterations with a live term."""

    def __init__(self, nests: LoopForest, root: Nest, storage: Storage) -> None:
        loop = next((loop for loop in root.loops if loop.name == root.skipping), None)
        if loop is None or loop.owner is not Owner.SERIAL or not root.reduces(loop) or root.early_end:
            raise ScheduleError(f"loop {root.skipping!r} of {root.name!r} is no longer one that can skip")
        self._nests, self._name, self._define = nests, root.name, Definitions(root, storage)
        self._visits = visits = Visits(nests, root, loop.name)
        self.depth, self.var = visits.depth, visits.var
        self._visit = visit_number(nests, root)
        first, stop, is_exact = visits.range
        self.has_gaps = not is_exact
        """Whether some iterations between the first and the last may be left out."""
        finding_first, self.first = self._define.index("first", first, loop.extent + 1, "find the first live tile")
        finding_stop, self._stop = self._define.index("stop", stop, loop.extent + 1, "find the last live tile")
        self._bounds = (*finding_first, *finding_stop)
        self._is_tracked = False

    def _register(self, role: str) -> Access:
        return access(Buffer(self._name, Memory.REGISTER, INT32, 1, role=role), ZERO)

    def _set(self, role: str, value: Index, note: str) -> Assign:
        stored = IndexValue(INT32, value) if value.terms else constant(value.constant, INT32)
        return Assign(self._name, Action.COMBINE, (self._register(role),), (stored,), note=note)

    def at_start(self) -> tuple[Node, ...]:
        """Return the statements that come first in the kernel."""
        return (self._set("visits", ZERO, "start counting visits"),) if self._visit else ()

    def exists(self, iteration: Index) -> tuple[Guard, ...]:
        """Return the condition that an iteration, which is not before the first, comes before the loop's end."""
        return below(iteration - self._stop, 0)

    def if_live(self, body: Sequence[Node]) -> tuple[Node, ...]:
        """Return `body` under the test that an iteration within the loop's bounds is visited."""
        return self._define.when("live", self._visits.condition, body) if self.has_gaps and body else tuple(body)

    def visited(self, body: Sequence[Node]) -> tuple[Node, ...]:
        """Return the loop's body as it runs in the iterations that are visited."""
        if visit := self._visit:
            count = self._set("visits", (visit.index + 1) % visit.extent, "count the visit")
            body = (self._define.statement(visit, self._register("visits"), "find the slot"), *body, count)
        return self.if_live(body)

    def previous_visits(self) -> tuple[Previous, Previous]:
        """Return the tile's previous visit as the loop's body sees it, and as the statements after the loop do."""
        assert self._visit is not None
        visit, self._is_tracked = self._visit, True

        def before(finding: Sequence[Node], count: Index, then: Sequence[Node]) -> Previous:
            nodes, has_one = self._define.index("started", self._register("started"), 2, "see if a tile was visited")
            return Previous((*finding, *nodes, *then), has_one, {visit: count + (visit.extent - 1)})

        last = self._define.index("visits", self._register("visits"), visit.extent, "find the slot")
        return before((), visit.index, [self._set("started", ZERO + 1, "note the visit")]), before(*last, ())

    def bounded(self, nodes: Sequence[Node], *, computes: bool) -> tuple[Node, ...]:
        """Give the loop its bounds. It is the last of `nodes`, after any prologue. The producer does not compute."""
        *prologue, loop = nodes
        assert isinstance(loop, Loop)
        # A loop that starts late needs its test even if it runs to the end.
        guards = (Guard(self.var.index - self._stop, 0),) if self.first != ZERO else self.exists(self.var.index)
        loop = replace(loop, first=self.first, guards=guards, visits=self._visits)
        if computes:
            loop = full_tiles(self._nests, self._visits, loop, self._define.test)
        unstarted = [self._set("started", ZERO, "no tile is visited yet")] if computes and self._is_tracked else []
        return *self._bounds, *unstarted, *prologue, loop

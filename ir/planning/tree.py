"""The tree of loops of one kernel, with each placed stage at its loop and prefetching stages an iteration ahead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright.ir.errors import ScheduleError
from loopwright.ir.index import ZERO, Guard, Var
from loopwright.ir.nest import Nest
from loopwright.ir.nests import Nests
from loopwright.ir.plan import Action, Ahead, Assign, Barrier, Node
from loopwright.ir.planning.reduction import Reduction
from loopwright.ir.planning.scan import Scan
from loopwright.ir.planning.statements import Statements, looped
from loopwright.ir.planning.storage import SharedTile, Storage, Tile, exact_types, held_loops
from loopwright.ir.planning.threads import ThreadMap


class _Prefetch(NamedTuple):
    """Stages that run ahead, cut in two: `fetch` computes into spare registers, and `commit` hands the values over."""

    fetch: tuple[Node, ...]
    first_commit: tuple[Node, ...]
    commit_shared: tuple[Node, ...]
    """Ends with its own barrier. The ring's other slot is free, so none is needed before it."""
    commit_registers: tuple[Node, ...]


class TreeBuilder:
    def __init__(self, nests: Nests, threads: ThreadMap, storage: Storage) -> None:
        self._nests, self._threads, self._storage = nests, threads, storage
        self._position = {name: position for position, name in enumerate(nests.by_name)}

    def build(self, nest: Nest) -> tuple[Node, ...]:
        guests, statements = self._guests_by_depth(nest), self._statements(nest)
        innermost, body = statements.core(max(guests, default=0))
        ahead = {
            d: self._prefetch(nest, d, early) for d, at in guests.items() if (early := [g for g in at if g.pipelined])
        }
        chained = self._chains(nest, guests)
        last = self._position[nest.name]
        for depth in range(innermost, -1, -1):
            if depth == statements.start_depth and not nest.is_spanning:
                body = (*statements.start(), *body, *statements.finish())
            in_step = [guest for guest in guests.get(depth, ()) if not guest.pipelined]
            before = [node for g in in_step if self._position[g.name] < last for node in self.build(g)]
            after = [node for g in in_step if self._position[g.name] > last for node in self.build(g)]
            body = (*before, *body, *after)
            last = max([last, *(self._position[guest.name] for guest in in_step)])
            for guest in self._nests.guests(nest.name):
                if guest.place and guest.place.starts_at == depth:
                    body = (*self._statements(guest).start(), *body, *self._statements(guest).finish())
            if depth in ahead:
                body = self._ahead_loop(nest, depth, body, ahead, chained)
            elif depth:
                body = looped(nest, [nest.loops[depth - 1]], *body)
        return body

    def _statements(self, nest: Nest) -> Statements:
        kind = Scan if nest.stage.scan_axis else Reduction if nest.stage.reducer else Statements
        return kind(self._nests, nest, self._threads, self._storage)

    def _guests_by_depth(self, nest: Nest) -> dict[int, list[Nest]]:
        guests: dict[int, list[Nest]] = {}
        for guest in self._nests.guests(nest.name):
            assert guest.place is not None
            guests.setdefault(guest.place.depth, []).append(guest)
        return guests

    def _prefetch(self, host: Nest, depth: int, stages: Sequence[Nest]) -> _Prefetch:
        loop = host.loops[depth - 1]
        parts: tuple[list[Node], ...] = [], [], [], []
        fetch, first_commit, commit_shared, commit_registers = parts
        for nest in stages:
            if loop.owner.is_parallel:
                raise ScheduleError(
                    f"{nest.name!r} cannot run ahead in loop {loop.name!r}, which is bound to {loop.owner}s"
                )
            for source in nest.stage.sources:
                made = self._nests.by_name.get(source)
                if made and self._nests.is_inside(made, host.name, depth):
                    raise ScheduleError(f"{nest.name!r} cannot run ahead of {source!r}, which is made in the same loop")
            statements = self._statements(nest)
            spare = Tile.of(nest, held_loops(nest, 0), exact_types(self._nests, nest), "next").current
            fetch += looped(nest, nest.loops, Assign(nest.name, Action.MAP, spare, statements.terms()))
            first_commit += looped(nest, nest.loops, statements.store(Action.COMMIT, spare, "commit"))
            commits = commit_shared if isinstance(self._storage.on_chip[nest.name], SharedTile) else commit_registers
            commits += looped(nest, nest.loops, statements.store(Action.COMMIT, spare, "commit", ordered=True))
        if commit_shared:
            commit_shared.append(Barrier())
        return _Prefetch(*map(tuple, parts))

    def _chains(self, nest: Nest, guests: dict[int, list[Nest]]) -> dict[int, int]:
        """Pair each depth of prefetched registers with the depth of the shared rings that they alone read.

        The inner stages then run on across the outer loop's iterations, and never wait at the start of one.
        """
        chains = {}
        for outer, rings in guests.items():
            inner = next((d for d, loop in enumerate(nest.loops, 1) if d > outer and not loop.owner.is_parallel), 0)
            readers = {guest.name for guest in guests.get(inner, ()) if guest.pipelined}
            if (
                inner
                and readers
                and not any(outer < depth < inner for depth in guests)
                and all(isinstance(self._storage.on_chip[name], Tile) for name in readers)
                and all(ring.pipelined and isinstance(self._storage.on_chip[ring.name], SharedTile) for ring in rings)
                and all(reader.name in readers for ring in rings for reader in self._nests.readers(ring.name))
            ):
                chains[inner] = outer
        return chains

    def _ahead_loop(
        self, nest: Nest, depth: int, body: tuple[Node, ...], ahead: dict[int, _Prefetch], chained: dict[int, int]
    ) -> tuple[Node, ...]:
        own, loop = ahead[depth], nest.loops[depth - 1]
        var = nest.var(loop)
        head: list[Node] = [_next(var, own.fetch)]
        tail: list[Node] = list(own.commit_registers)
        prologue: list[Node] = [Ahead({var: ZERO}, (), own.fetch + own.first_commit)]
        inner = next((inner for inner, outer in chained.items() if outer == depth), None)
        if inner is not None:
            first = {var: ZERO, nest.var(nest.loops[inner - 1]): ZERO}
            prologue.append(Ahead(first, (), ahead[inner].fetch + ahead[inner].first_commit))
        elif own.commit_shared:
            tail.append(_next(var, own.commit_shared))
        if depth in chained:
            outer = nest.var(nest.loops[chained[depth] - 1])
            is_last = Guard(var.index * -1, 2 - var.extent)
            wrapped = ahead[chained[depth]].commit_shared + own.fetch
            head.append(Ahead({outer: outer.index + 1, var: ZERO}, (is_last, _has_next(outer)), wrapped))
            prologue = []
        return (*prologue, *looped(nest, [loop], *head, *body, *tail))


def _has_next(var: Var) -> Guard:
    return Guard(var.index, var.extent - 1)


def _next(var: Var, body: tuple[Node, ...]) -> Ahead:
    return Ahead({var: var.index + 1}, (_has_next(var),), body)

"""Placing the fewest barriers that order each write to shared memory with the reads before and after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from loopwright.ir.plan import Ahead, Assign, Barrier, Buffer, Loop, Memory, Node, assigns


class _Effects(NamedTuple):
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def conflicts(self, later: _Effects) -> bool:
        return bool(self.writes & later.reads or self.reads & later.writes)

    def then(self, later: _Effects) -> _Effects:
        return _Effects(self.reads | later.reads, self.writes | later.writes)


def _effects(node: Node) -> _Effects:
    found = list(assigns([node]))
    reads = (read.buffer for assign in found for read in assign.reads)
    writes = (target.buffer for assign in found if not assign.ordered for target in assign.targets)
    return _Effects(*(frozenset(b for b in buffers if b.memory is Memory.SHARED) for buffers in (reads, writes)))


def with_barriers(nodes: Sequence[Node]) -> tuple[Node, ...]:
    return _order(nodes)[0]


def _order(nodes: Sequence[Node]) -> tuple[tuple[Node, ...], _Effects]:
    """Return the nodes with barriers among them, and the accesses since the last barrier."""
    ordered: list[Node] = []
    pending = _Effects()
    for node in nodes:
        effects = _effects(node)
        if pending.conflicts(effects):
            ordered.append(Barrier())
            pending = _Effects()
        if isinstance(node, Barrier):
            pending = _Effects()
        elif not isinstance(node, Assign) and effects.conflicts(effects):
            body, left = _order(node.body)
            repeats = isinstance(node, Loop) and not node.owner.is_parallel and node.var.extent > 1
            if repeats and left.conflicts(effects):
                body, left = (*body, Barrier()), _Effects()
            # The body reads what it writes, so it holds a barrier; but one under a guard may not be reached.
            pending = pending.then(left) if isinstance(node, Ahead) and node.guards else left
            node = replace(node, body=body)
        else:
            pending = pending.then(effects)
        ordered.append(node)
    return tuple(ordered), pending

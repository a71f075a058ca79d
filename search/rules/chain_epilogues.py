"""Placing the maps that follow a chain of products, such as the division by a softmax's sum."""

from __future__ import annotations

from collections.abc import Collection

from loopwright.ir.algebra.expr import Expr, Load, Op, loads, unconverted, walk
from loopwright.ir.algebra.index import Div, Index, Mod, Var
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.steps.reshaping import Unflatten
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.fusion import Consumer
from loopwright.search.rules.grid import Loops, possible_consumers


def with_epilogue(schedule: Schedule, columns: Var, loops: Loops) -> Schedule:
    """Place every map that can run after the root's tile."""
    while step := _unflattening(schedule.nests, loops.stage):
        schedule = schedule.then(step)
    for consumer in _epilogue(schedule.nests, loops.stage):
        schedule = _after_the_tile(schedule, consumer, columns, loops)
    return schedule


def _unflattening(nests: LoopForest, root: str) -> Unflatten | None:
    """Return the next step that undoes a reshape of the root's results, as when a layer puts its heads side by side."""
    inside = {root, *(consumer.stage.name for consumer in _epilogue(nests, root))}
    for nest in (reader for name in nests.by_name if name in inside for reader in nests.readers(name)):
        stage, touched = nest.stage, (x.place or x.is_shaped for x in (nest, *nests.readers(nest.name)))
        if stage.reducer or stage.sink or stage.size != nests[root].stage.size or any(touched):
            continue
        for atom in (x for load in stage.loads if load.tensor in inside for index in load.at for x in index.terms):
            axis = atom.operand.as_var if isinstance(atom, Div | Mod) else None
            if axis and isinstance(atom, Div | Mod) and axis.extent % atom.divisor == 0:
                return Unflatten(nest.name, axis.name, atom.divisor)
    return None


def _epilogue(nests: LoopForest, root: str) -> list[Consumer]:
    """Return the maps that can follow the root. They may read the kernel's reductions only for their own rows."""
    inside, found, lost = nests.kernel(nests[root]), [], set[str]()
    for consumer in possible_consumers(nests, nests[root].stage):
        stage, frame = consumer.stage, consumer.frame
        own = {axis.name: axis.index for axis in stage.axes}
        rows = {own[frame[axis.name]] for axis in nests[root].stage.axes if frame.get(axis.name) in own}
        statistics = (load for load in stage.loads if load.tensor in inside and load.tensor != root)
        if stage.reducer or not lost.isdisjoint(stage.sources) or not all(_is_at(x, rows) for x in statistics):
            lost.add(stage.name)
        else:
            found.append(consumer)
    return found


def _after_the_tile(schedule: Schedule, consumer: Consumer, columns: Var, loops: Loops) -> Schedule:
    """Place a map after the root. What it makes of the rows' reductions, such as 1 / sum, is found once a row."""
    name, inside, parts = consumer.stage.name, schedule.nests.kernel(schedule.nests[loops.stage]), list[str]()

    def is_for_a_row(node: Expr) -> bool:
        is_fixed = all(var.name != consumer.frame[columns.name] for var in node.variables)
        reads = {load.tensor for load in loads([node])}
        return is_fixed and isinstance(unconverted(node), Op) and bool(reads & inside) and reads.isdisjoint(parts)

    while not consumer.stage.sink and (found := [*filter(is_for_a_row, nodes := walk(schedule.stage(name).body))]):
        parts.append(schedule.nests.new_name(None, f"{name}_part"))
        schedule = schedule.outline(name, nodes.index(found[-1]))
    schedule = schedule.consume_at(name, loops.stage, loops.tile)
    for part in parts:
        schedule = schedule.compute_at(part, name, None, "register")
    return schedule


def _is_at(load: Load, rows: Collection[Index]) -> bool:
    return all(index in rows for index in load.at if index.terms)

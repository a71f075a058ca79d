"""Which later stages can run in a stage's kernel, straight after it or beside it."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.expr import Load
from loopwright.ir.algebra.index import Var
from loopwright.ir.hardware.target import Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.frames import find_frame, same_elements
from loopwright.ir.pipeline.products import product_axes
from loopwright.ir.pipeline.stage import Stage
from loopwright.search.rules.bindings import can_bind
from loopwright.search.rules.structure import is_long, is_read_once
from loopwright.support.errors import ScheduleError

MAX_CONSUMERS: Final = 16


class Consumer(NamedTuple):
    stage: Stage
    frame: Mapping[str, str]
    own_axes: tuple[Var, ...]
    """The axes that its parent lacks: none for an epilogue, the row for softmax's later passes."""
    reduces_across: bool
    """Whether it reduces over its parent's results, like a column sum beside a row sum, or a maximum after a scan."""

    def reading(self, load: Load) -> tuple[Load, Mapping[Var, Var]] | None:
        """Return its read of the row that the parent reads at `load`, and its axis for each of the parent's."""
        for own in self.stage.loads:
            names = same_elements(load, own)
            if names and all(self._lines_up(*pair) for pair in names.items()):
                return own, names
        return None

    def _lines_up(self, parent_axis: Var, own_axis: Var) -> bool:
        return (
            self.frame[parent_axis.name] == own_axis.name
            if parent_axis.name in self.frame
            else own_axis in self.own_axes
        )


def fusable_consumers(
    nests: LoopForest,
    parent: Stage,
    widest: int,
    *,
    crossing: bool = False,
    whole: Var | None = None,
    target: Target | None = None,
    keeps_rows: bool = False,
    made_first: Container[str] = (),
) -> list[Consumer]:
    """Return the stages that need only the parent's results, each other's, and what earlier kernels made.

    Each may reduce or write up to `widest` elements for one result of the parent. A `target` limits their buffers.
    If one tile spans the parent's axis `whole`, reductions over that axis alone are fused, and so are their readers.
    With `keeps_rows`, the readers of a map that writes a whole row are fused too, and read that row from registers.
    The stages in `made_first` have no kernel yet, but will get one before the parent does.
    """
    members: list[tuple[Stage, Mapping[str, str]]] = [(parent, {axis.name: axis.name for axis in parent.axes})]
    found: list[Consumer] = []
    held, roots = {parent.name}, [parent.name]  # every member is one of the roots, or reads from one
    streamed = [load for load in parent.loads if is_read_once(parent, load)]
    near = {reader.name for tensor in (parent.name, *(x.tensor for x in streamed)) for reader in nests.readers(tensor)}
    for nest in (nest for name, nest in nests.by_name.items() if name in near):
        stage = nest.stage
        if len(found) == MAX_CONSUMERS:
            break
        if nest.place or nest.is_shaped or stage is parent or not stage.size or is_long(stage) or is_long(parent):
            continue
        if not all(source in held or _is_made_earlier(nests, source, roots, made_first) for source in stage.sources):
            continue
        is_sibling = held.isdisjoint(stage.sources)
        if (stage.reducer and product_axes(stage)) or (is_sibling and nests.reads_from(parent.name, stage.name)):
            continue
        try:
            frame = find_frame(stage, members)
        except ScheduleError:
            continue
        own = tuple(a for a in stage.axes + stage.reduce_axes if a.extent > 1 and a.name not in frame.values())
        folded = tuple(axis for axis in stage.folded_axes if axis.extent > 1)
        consumer = Consumer(stage, frame, own, reduces_across=bool(stage.reducer) and own != folded)
        if is_sibling and not any(map(consumer.reading, streamed)):
            continue
        folds_whole = whole is not None and [axis.name for axis in folded] == [frame.get(whole.name)]
        if math.prod(axis.extent for axis in own) > widest or (
            consumer.reduces_across and not ((crossing or folds_whole) and _can_reduce_across(consumer, parent))
        ):
            continue
        if target and not can_bind(nests, target, [parent, *(other.stage for other in found), stage]):
            continue
        found.append(consumer)
        roots += [stage.name] if is_sibling else []
        is_complete = folds_whole or not consumer.reduces_across
        if is_complete and (not own or stage.reduce_axes or (keeps_rows and not stage.reducer)):
            held.add(stage.name)
            members.append((stage, frame))
            near.update(reader.name for reader in nests.readers(stage.name))
    return found


def _can_reduce_across(consumer: Consumer, parent: Stage) -> bool:
    """Return whether a consumer that reduces over its parent's results can do so in the parent's kernel.

    Beside a reduction, it must fold all rows and keep each term, as a column sum beside a row sum does. After a scan,
    it must fold the scan's axis, or all axes. After a product, it may fold any.
    """
    stage = consumer.stage
    if stage.scan_axis or not (stage.reducer and stage.reducer.commutative):
        return False
    if product_axes(parent):
        return not consumer.own_axes
    folded = {axis.name for axis in stage.reduce_axes if axis.extent > 1}
    folds_all = folded == set(consumer.frame.values())
    if parent.scan_axis:
        return folds_all or folded == {consumer.frame[parent.scan_axis.name]}
    return folds_all and stage.size == parent.depth and parent.size > 1


def _is_made_earlier(nests: LoopForest, tensor: str, roots: Sequence[str], made_first: Container[str]) -> bool:
    if (nest := nests.by_name.get(tensor)) is None:
        return True
    comes_first = nest.place is not None or nest.is_shaped or tensor in made_first
    return comes_first and not any(nests.reads_from(tensor, root) for root in roots)

"""The group phase: which producers are computed in the tiles of their readers, and where their values are kept.

Every stage that is not an output has one of four homes. It is inlined. Or each thread of its reader computes the box
that it needs, in registers. Or each block does, in shared memory. Or it is stored, by a kernel of its own. Boxes
overlap where the reader is a stencil, so the homes trade repeated work against traffic, and the defaults weigh that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, TypeAlias

from loopwright.ir.algebra.index import Var
from loopwright.ir.hardware.target import WARP_LANES, WORD_BYTES, Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.padded_loads import as_padded_load
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.bindings import can_bind
from loopwright.search.rules.inlining import MAX_INLINED_NODES
from loopwright.search.rules.rewriting import filter_merging_rule
from loopwright.search.rules.structure import is_long, state_bytes
from loopwright.search.rules.windows import Box, Needs, TileAxes, is_local, sharing_axes, sliding_axes
from loopwright.search.tree.decisions import Choose, Chooser, default_among

Memory: TypeAlias = Literal["register", "shared"]

USUAL_BLOCK_TILE: Final = (4, 64, 128)
USUAL_THREAD_TILE: Final = (2, 8, 4)
SMALLEST_BLOCK_TILE: Final = (1, 8, 32)
"""Tiles, as layers, rows and columns, by which groups are judged before the real tile is chosen.

The smallest covers every tile of one warp whose threads each have one result.
"""
MOST_REDUNDANCY: Final = 32
"""Redundancy is how many times, on average, overlapping boxes compute each element. Above this, none is offered."""
USUAL_REDUNDANCY: Final = 2.0
"""Up to this redundancy among blocks, a producer joins its readers' group by default."""
USUAL_THREAD_REDUNDANCY: Final = 2.3
"""Up to this redundancy among threads, it stays in registers by default. Beyond it, shared memory costs less."""
MAX_UNROLLED_NODES: Final = 24_000
"""The most operations of a thread, over all stages of a kernel. With more, compiling takes many seconds."""
USUAL_UNROLLED_NODES: Final = 10_000
"""The most by default. Longer code outgrows the instruction cache."""
MOST_TILE_SHRINKING: Final = 4
"""A producer does not join by default if its box would fit in shared memory only in a tile this many times smaller."""
LEAST_SAVING: Final = 1.3
"""A producer is kept from being inlined by default if inlining would be this many times as much work as a tile."""
MAX_PRODUCERS: Final = 32
MAX_POINT_WORDS: Final = 512
MAX_POINT_NODES: Final = 8192
"""The most registers and operations that the threads' boxes may take for a single result, over a whole kernel."""


class Producer(NamedTuple):
    name: str
    memory: Memory
    reader: str
    """The stage in whose loops it runs: the anchor or, if it is in registers, perhaps a producer in shared memory."""


class Group(NamedTuple):
    """The stages of one kernel. The anchor's loops are the kernel's, and the producers stand after their readers."""

    anchor: str
    producers: tuple[Producer, ...] = ()


def choose_groups(
    nests: LoopForest, target: Target, chooser: Chooser, may_share: Callable[[Stage], bool] = lambda _: True
) -> dict[str, Group]:
    """Decide which stages are computed in others' tiles. Return the group of every stage that is in one."""
    stages = [nest.stage for nest in nests]
    if not any(is_local(stage) and _reads_windows_of_stages(nests, stage) for stage in stages):
        return {}
    growing: dict[str, _GrowingGroup] = {}
    for stage in filter(is_local, reversed(stages)):
        homes = [growing.get(reader.name) for reader in nests.readers(stage.name)]
        home = homes[0] if homes and all(other is homes[0] for other in homes) else None
        if home and not (stage.sink or nests.is_output(stage.name)) and home.offer(stage, chooser(f"{stage.name}.")):
            growing[stage.name] = home
        else:
            growing[stage.name] = _GrowingGroup(nests, target, stage, may_share)
    return {name: Group(g.anchor.name, tuple(g.producers)) for name, g in growing.items() if g.producers}


def _reads_windows_of_stages(nests: LoopForest, stage: Stage) -> bool:
    return not nests.by_name.keys().isdisjoint(sliding_axes(stage))


@functools.lru_cache(maxsize=64)
def better_in_tiles(pipeline: Pipeline, target: Target) -> frozenset[str]:
    """Return the stages that should not be inlined by default, since a tile of them would be much less work.

    A short chain that ends in another kind of kernel, such as a sum, is left out: inlined, it needs no kernel at all.
    """
    nests = filter_merging_rule(Schedule(pipeline, target), lambda _: default_among).nests
    groups = choose_groups(nests, target, lambda _: default_among)
    names = {nest.name for nest in nests if _is_totalled_filter(nests, nest.stage)}
    for group in set(groups.values()):
        anchor = nests[group.anchor].stage
        needs = Needs(anchor, tile_axes(nests, group).tile(*USUAL_THREAD_TILE))
        copies, worthwhile, nodes = {anchor.name: 1}, set[str](), anchor.nodes * anchor.depth
        for stage in (nests[producer.name].stage for producer in group.producers):
            readers = [reader.stage for reader in nests.readers(stage.name)]
            reads = {r.name: r.depth * sum(load.tensor == stage.name for load in r.loads) for r in readers}
            before = max(needs.points_of(reader.name) for reader in readers)
            needs.add(stage, box := needs.box(stage.name, stage.shape))
            if max(reads.values()) * before > LEAST_SAVING * box.points:
                worthwhile.add(stage.name)
            copies[stage.name] = sum(copies[name] * count for name, count in reads.items())
            nodes += copies[stage.name] * stage.nodes * stage.depth
        if nests.is_output(anchor.name) and worthwhile:
            names |= {anchor.name, *worthwhile}  # the anchor's readers would otherwise need its producers too
        elif nodes > MAX_INLINED_NODES:
            names |= worthwhile
    return frozenset(names)


def _is_totalled_filter(nests: LoopForest, stage: Stage) -> bool:
    """Whether an output is a stencil that only reductions of all its elements read. They can run in its tiles."""
    readers = [reader.stage for reader in nests.readers(stage.name)]
    are_totals = all(reader.size == 1 and reader.points == stage.size for reader in readers)
    return nests.is_output(stage.name) and are_totals and is_local(stage) and bool(sliding_axes(stage))


def tile_axes(nests: LoopForest, group: Group) -> TileAxes:
    """Return the axes that the anchor's tile cuts, given the reads of all stages in its kernel."""
    return _tile_axes(nests[group.anchor].stage, _members(nests, group))


def group_sliding_axes(nests: LoopForest, group: Group) -> list[Var]:
    """Return the anchor's axes along which the windows of some stage in its kernel overlap."""
    return _axes_of_all(nests[group.anchor].stage, _members(nests, group), _all_sliding_axes)


def _members(nests: LoopForest, group: Group) -> list[Stage]:
    return [nests[name].stage for name in (group.anchor, *(producer.name for producer in group.producers))]


def _tile_axes(anchor: Stage, members: Sequence[Stage]) -> TileAxes:
    return TileAxes.of(anchor, *(_axes_of_all(anchor, members, kind) for kind in (_all_sliding_axes, sharing_axes)))


def _all_sliding_axes(stage: Stage) -> list[Var]:
    return [axis for axes in sliding_axes(stage).values() for axis in axes]


def _axes_of_all(stage: Stage, members: Iterable[Stage], axes_of: Callable[[Stage], list[Var]]) -> list[Var]:
    """Axes of other stages are matched with those of `stage` by their position, without any of length 1 if need be."""
    own, found = [axis for axis in stage.axes if axis.extent > 1], list[Var]()
    for member in members:
        theirs = [axis for axis in member.axes if axis.extent > 1]
        pairs = (member.axes, stage.axes) if len(member.axes) == len(stage.axes) else (theirs, own)
        same = dict(zip(*pairs, strict=True)) if len(pairs[0]) == len(pairs[1]) else {}
        found += (same[axis] for axis in axes_of(member) if axis in same)
    return found


class _ThreadNeeds(NamedTuple):
    """What a thread of one stage needs of its producers in registers, for one result and for a usual tile."""

    point: Needs
    tile: Needs


class _InRegisters(NamedTuple):
    """What a producer takes if the threads of `reader` compute it. The counts include the group's earlier producers."""

    reader: str
    boxes: tuple[Box, Box]
    point_words: int
    point_nodes: int
    is_cheap: bool


@dataclass
class _GrowingGroup:
    """A group that is offered its producers one by one, readers first, with what they have taken so far."""

    nests: LoopForest
    target: Target
    anchor: Stage
    may_share: Callable[[Stage], bool]
    """Whether a stage may be kept in shared memory."""
    producers: list[Producer] = field(default_factory=list)
    _threads: dict[str, _ThreadNeeds] = field(default_factory=dict)
    """For the anchor and each producer in shared memory."""
    _shared_bytes: int = 0
    _point_words: int = 0
    _point_nodes: int = 0

    @functools.cached_property
    def _axes(self) -> TileAxes:
        upstream = (self.nests.by_name.get(name) for name in self.nests.upstream([self.anchor.name]))
        members = [self.anchor, *(nest.stage for nest in upstream if nest)]
        return _tile_axes(self.anchor, members)

    @functools.cached_property
    def _blocks(self) -> tuple[Needs, Needs]:
        """What a block needs, for a usual tile and for the smallest."""
        usual, smallest = (self._axes.tile(*tile) for tile in (USUAL_BLOCK_TILE, SMALLEST_BLOCK_TILE))
        if self._axes.rows is None:
            usual[self._axes.columns] = min(self._axes.columns.extent, USUAL_BLOCK_TILE[-1] * 8)
        return Needs(self.anchor, usual), Needs(self.anchor, smallest)

    def offer(self, stage: Stage, choose: Choose) -> bool:
        """Pose the decisions for a stage whose readers are all in the group. Return whether it joins."""
        if not self._may_join(stage):
            return False
        usual, smallest = boxes = [needs.box(stage.name, stage.shape) for needs in self._blocks]
        redundancy = self._blocks[0].redundancy(usual, stage.size)
        if usual.is_gathered or redundancy > MOST_REDUNDANCY:
            return False
        held, shared_bytes = self._in_registers(stage), self._shared_bytes + smallest.points * state_bytes(stage)
        memories: list[Memory] = ["register"] if held else []
        # Half of the room is left for what the threads' tiles add to each box.
        if 2 * shared_bytes <= self.target.shared_room(WARP_LANES) and self.may_share(stage):
            memories.append("shared")
        is_only_read = as_padded_load(stage.body[0]) is not None and not stage.reducer  # so there is no work to repeat
        is_cheap = bool(held and held.is_cheap)
        has_room = usual.points * state_bytes(stage) <= MOST_TILE_SHRINKING * self.target.shared_room(WARP_LANES)
        members = [self.anchor, stage, *(self.nests[producer.name].stage for producer in self.producers)]
        is_short = math.prod(USUAL_THREAD_TILE[1:]) * sum(x.depth * x.nodes for x in members) <= USUAL_UNROLLED_NODES
        pays = is_only_read or (redundancy <= USUAL_REDUNDANCY and is_short and (is_cheap or has_room))
        if not memories or not choose("in_reader", [True, False], pays):
            return False
        memory = choose("memory", memories, "register" if held and (is_only_read or held.is_cheap) else "shared")
        for needs, box in zip(self._blocks, boxes, strict=True):
            needs.add(stage, box)
        if held and memory == "register":
            for needs, box in zip(self._thread_needs(held.reader), held.boxes, strict=True):
                needs.add(stage, box)
            self._point_words, self._point_nodes = held.point_words, held.point_nodes
            self.producers.append(Producer(stage.name, "register", held.reader))
        else:
            self._shared_bytes = shared_bytes
            self.producers.append(Producer(stage.name, "shared", self.anchor.name))
        return True

    def _may_join(self, stage: Stage) -> bool:
        """Return whether the stage is part of a chain of stencils, and the kernel can take one more."""
        joined = [self.nests[producer.name].stage for producer in self.producers]
        readers = [reader.stage for reader in self.nests.readers(stage.name)]
        has_halo = any(reader is not self.anchor or stage.name in sliding_axes(reader) for reader in readers)
        # A window's reduction that is read at one place still joins, or the chain would break at it.
        return (
            (has_halo or _reads_windows_of_stages(self.nests, stage))
            and len(joined) < MAX_PRODUCERS
            and not (is_long(stage) or is_long(self.anchor))
            and can_bind(self.nests, self.target, [stage, self.anchor, *joined])
        )

    def _in_registers(self, stage: Stage) -> _InRegisters | None:
        """Return what the stage would take in registers, or None if its readers' threads differ or it does not fit."""
        parents = {p.name: p.reader for p in self.producers if p.memory == "register"}
        reader, *others = {parents.get(r.name, r.name) for r in self.nests.readers(stage.name)}
        if others:
            return None
        needs = self._thread_needs(reader)
        point, tile = (each.box(stage.name, stage.shape) for each in needs)
        words = self._point_words + point.points * state_bytes(stage) // WORD_BYTES
        nodes = self._point_nodes + point.points * stage.depth * stage.nodes
        if words > MAX_POINT_WORDS or nodes > MAX_POINT_NODES:
            return None
        fits = tile.points * stage.depth * stage.nodes <= MAX_UNROLLED_NODES
        is_cheap = fits and needs.tile.redundancy(tile, stage.size) <= USUAL_THREAD_REDUNDANCY
        return _InRegisters(reader, (point, tile), words, nodes, is_cheap)

    def _thread_needs(self, name: str) -> _ThreadNeeds:
        if name not in self._threads:
            stage = self.nests[name].stage
            axes = self._axes if stage is self.anchor else TileAxes.of(stage, self._matching(stage))
            self._threads[name] = _ThreadNeeds(*(Needs(stage, axes.tile(*t)) for t in ((1, 1, 1), USUAL_THREAD_TILE)))
        return self._threads[name]

    def _matching(self, stage: Stage) -> list[Var]:
        """The axes of a producer at the positions of the anchor's layers and rows."""
        pairs = zip(stage.axes, self.anchor.axes, strict=False)
        return [own for own, anchors in pairs if anchors in (self._axes.layers, self._axes.rows)]

"""Where each stage's values are kept, and the address of every read and write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright.ir.errors import ScheduleError
from loopwright.ir.expr import Load
from loopwright.ir.frames import find_frame
from loopwright.ir.index import ZERO, Guard, Index, Var, flatten, within
from loopwright.ir.layout import Digit, Layout, Owner
from loopwright.ir.nest import Nest, Nests, Region, bounding_box
from loopwright.ir.plan import HARDWARE, Access, Buffer, Memory
from loopwright.ir.planning.threads import ThreadMap
from loopwright.ir.target import VECTOR_BYTES

RING_SLOTS: Final = 2
"""A prefetched tile is written to one slot while its readers use the other."""


def global_buffers(nests: Nests) -> dict[tuple[str, int], Buffer]:
    """A buffer for every array, output, and field that one kernel writes and another reads."""
    pipeline = nests.pipeline
    buffers = {
        (name, 0): Buffer(name, Memory.INPUT if name in pipeline.inputs else Memory.TABLE, spec.dtype, spec.size)
        for name, spec in pipeline.arrays.items()
    }
    for output, spec in zip(pipeline.outputs, pipeline.output_specs, strict=True):
        buffers[output.stage, output.field] = Buffer(output.stage, Memory.OUTPUT, spec.dtype, spec.size, output.field)
    for reader in nests:
        for load in reader.stage.loads:
            if (load.tensor, load.field) not in buffers and nests.root(nests[load.tensor]) is not nests.root(reader):
                size = nests[load.tensor].stage.size
                buffer = Buffer(load.tensor, Memory.WORKSPACE, load.dtype.held, size, load.field)
                buffers[load.tensor, load.field] = buffer
    return buffers


def access(buffer: Buffer, address: Index, guards: Sequence[Guard] = (), vector: Var | None = None) -> Access:
    """An access that is as wide along `vector` as contiguity and alignment prove safe."""
    width = 1
    if vector and buffer.memory is not Memory.REGISTER and address.stride(vector) == 1:
        others = (coefficient for atom, coefficient in address.terms.items() if atom != vector)
        if all(guard.value.stride(vector) is not None for guard in guards):
            width = math.gcd(VECTOR_BYTES // buffer.dtype.bytes, vector.extent, address.constant, *others)
    return Access(buffer.dtype, buffer, address, tuple(dict.fromkeys(guards)), width)


@dataclass(frozen=True)
class Tile:
    """Values in each thread's registers: one for each iteration of `loops`, which are loops of `nest`."""

    nest: Nest
    loops: tuple[Digit, ...]
    buffers: tuple[Buffer, ...]

    @staticmethod
    def of(nest: Nest, loops: Sequence[Digit], role: str = "", *, states: bool = False) -> Tile:
        reducer, size = nest.stage.reducer, math.prod(loop.extent for loop in loops)
        dtypes = [field.dtype for field in reducer.identity] if states and reducer else nest.stage.dtypes
        buffers = (Buffer(nest.name, Memory.REGISTER, t.held, size, field, role) for field, t in enumerate(dtypes))
        return Tile(nest, tuple(loops), tuple(buffers))

    @property
    def slot(self) -> Index:
        """The slot of the current iteration."""
        return flatten([self.nest.var(loop).index for loop in self.loops], [loop.extent for loop in self.loops])

    @property
    def current(self) -> tuple[Access, ...]:
        slot = self.slot
        return tuple(access(buffer, slot) for buffer in self.buffers)


@dataclass(frozen=True)
class SharedTile:
    """A region in shared memory, once for each value of `copies`: the ring slot and the threads around it."""

    nest: Nest
    region: Region
    copies: Index
    buffers: tuple[Buffer, ...]

    def element(self, at: Sequence[Index]) -> tuple[Index, tuple[Guard, ...]]:
        base, memory = self.region
        local = {axis.name: index - base[axis.name] for axis, index in zip(self.nest.stage.axes, at, strict=True)}
        guards = tuple(guard for axis in memory.axes for guard in within(local[axis.name], axis.extent))
        return self.copies * memory.size + memory.offset(local), guards


def held_loops(nest: Nest, depth: int) -> list[Digit]:
    """The loops from `depth` inwards over which one thread makes different results."""
    return [loop for loop in nest.loops[depth:] if not loop.owner.is_parallel and not nest.reduces(loop)]


class Storage:
    """The memory of one kernel's stages."""

    def __init__(
        self, nests: Nests, members: Sequence[Nest], threads: ThreadMap, buffers: dict[tuple[str, int], Buffer]
    ) -> None:
        self._nests, self._threads, self._global = nests, threads, buffers
        self._slots: dict[tuple[str, str, tuple[Index, ...]], Index] = {}
        self.on_chip: dict[str, Tile | SharedTile] = {}
        for nest in members:
            reads = [(reader, load) for reader in members for load in reader.stage.loads if load.tensor == nest.name]
            if reads:
                self.on_chip[nest.name] = self._choose(nest, reads)

    def _choose(self, nest: Nest, reads: Sequence[tuple[Nest, Load]]) -> Tile | SharedTile:
        """Registers where every thread reads only what it made itself; otherwise a trip through shared memory."""
        place = nest.place or next((consumer.place for consumer in self._nests.consumers(nest.name)), None)
        for reader, _ in reads:
            if place is None or not self._nests.is_inside(reader, place.host, place.depth):
                raise ScheduleError(f"{reader.name!r} reads {nest.name!r} from outside the loop in which it exists")
        assert place is not None
        if place.memory != "shared":
            tile = Tile.of(nest, held_loops(nest, 0 if nest.place else place.depth))
            slots = {(nest.name, r.name, r.at(load)): self._locate(tile, r, r.at(load)) for r, load in reads}
            if stray := [reader for (_, reader, _), slot in slots.items() if slot is None]:
                if place.memory == "register":
                    raise ScheduleError(
                        f"{nest.name!r} cannot stay in registers: threads of {stray[0]!r} read elements that they "
                        "do not hold; give both the same loops, or use shared memory"
                    )
            else:
                self._slots.update((key, slot) for key, slot in slots.items() if slot is not None)
                return tile
        around = self._nests.around(place.host, place.depth)
        region = place.region or self._consumer_region(nest, [r for r, _ in reads], frozenset(v for v, _ in around))
        copies = [(var.index, var.extent) for var, owner in around if owner in (Owner.WARP, Owner.LANE)]
        if nest.pipelined:
            copies.insert(0, (around[-1][0].index % RING_SLOTS, RING_SLOTS))
        size = region.memory.size * math.prod(count for _, count in copies)
        buffers = (Buffer(nest.name, Memory.SHARED, t.held, size, field) for field, t in enumerate(nest.stage.dtypes))
        copy = flatten([index for index, _ in copies], [count for _, count in copies])
        return SharedTile(nest, region, copy, tuple(buffers))

    def _consumer_region(self, nest: Nest, readers: Sequence[Nest], fixed: frozenset[Var]) -> Region:
        """The box that a host or consumer makes. Only readers that line up with it are sure to stay inside."""
        members = self._nests.frames(self._nests.root(nest))
        for reader in readers:
            if not (reader.place and reader.place.frame == find_frame(reader.stage, members)):
                raise ScheduleError(f"{reader.name!r} reads elements of {nest.name!r} that its threads do not hold")
        base, box = bounding_box(nest.stage.axes, [[nest.point[axis] for axis in nest.stage.axes]], fixed)
        return Region(base, Layout.row_major(box))

    def _locate(self, tile: Tile, reader: Nest, at: Sequence[Index]) -> Index | None:
        """The slot in which the reading thread holds the element `at`, if it provably does.

        The slot is guessed, from the loops' names or else from their strides, and the guess is then verified.
        """
        holder, hardware = tile.nest, self._threads.values
        held = [holder.point[axis] for axis in holder.stage.axes]
        own = [holder.var(loop) for loop in tile.loops]

        def verified(guess: dict[Var, Index]) -> Index | None:
            for var, value in guess.items():
                if value.low < 0 or value.high >= var.extent or value.lookups:
                    return None
                if any(leaf.scope == HARDWARE for leaf in value.variables):
                    return None
            for made, wanted in zip(held, at, strict=True):
                made = made.substitute(guess)
                if made != wanted and made.substitute(hardware) != wanted.substitute(hardware):
                    return None
            return tile.slot.substitute(guess)

        namesakes = {loop.name: reader.var(loop).index for loop in reader.loops if not loop.owner.is_parallel}
        slot = verified({var: namesakes.get(var.name, ZERO) for var in own})
        if slot is not None:
            return slot
        origin, guess = dict.fromkeys(own, ZERO), dict.fromkeys(own, ZERO)
        for made, wanted in zip(held, at, strict=True):
            digits = [Digit(v.name, "", v.extent, made.terms[v]) for v in own if made.terms.get(v, 0) > 0]
            offset = wanted.substitute(hardware) - made.substitute(origin).substitute(hardware)
            values = Layout((), tuple(digits)).decompose({"": offset})
            guess.update({var: values[var.name] for var in own if var.name in values})
        return verified(guess)

    def read(self, reader: Nest, load: Load, vector: Var | None) -> Access:
        """`load` with its indices already in terms of loops, and any gathers in them already resolved."""
        tile = self.on_chip.get(load.tensor)
        if isinstance(tile, Tile):
            return access(tile.buffers[load.field], self._slots[load.tensor, reader.name, load.at])
        if isinstance(tile, SharedTile):
            return access(tile.buffers[load.field], *tile.element(load.at), vector)
        shape = self._nests.shape(load.tensor)
        guards = [guard for index, extent in zip(load.at, shape, strict=True) for guard in within(index, extent)]
        return access(self._global[load.tensor, load.field], flatten(load.at, shape), guards, vector)

    def writes(self, nest: Nest, vector: Var | None) -> list[Access]:
        """Every place that the current result of `nest` goes to. The buffer says which field."""
        tile, stage = self.on_chip.get(nest.name), nest.stage
        targets = list(tile.current) if isinstance(tile, Tile) else []
        stored = [self._global[nest.name, f] for f in range(len(stage.dtypes)) if (nest.name, f) in self._global]
        if stored or isinstance(tile, SharedTile):
            at = [nest.point[axis] for axis in stage.axes]
            guards = self._threads.one_writer(nest) + nest.guards(reduces=False)
            targets += [access(buffer, flatten(at, stage.shape), guards, vector) for buffer in stored]
            if isinstance(tile, SharedTile):
                address, inside = tile.element(at)
                targets += [access(buffer, address, guards + inside, vector) for buffer in tile.buffers]
        return targets

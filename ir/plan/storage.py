"""Where each stage's values are kept, and the address of every read and write."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

from loopwright.ir.algebra.dtypes import DType
from loopwright.ir.algebra.expr import Expr, Load, Op, unchecked
from loopwright.ir.algebra.index import ZERO, Guard, Index, Mod, Var, flatten, position_of, within
from loopwright.ir.algebra.sizes import alignment
from loopwright.ir.algebra.unknowns import is_fixed, largest, possibly, surely
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Layout, Owner
from loopwright.ir.loops.nest import Nest, Placement, Region, bounding_box
from loopwright.ir.pipeline.frames import find_frame
from loopwright.ir.pipeline.padded_loads import as_padded_load
from loopwright.ir.plan.chains import first_computation
from loopwright.ir.plan.nodes import HARDWARE, Access, Buffer, Memory, Mode
from loopwright.ir.plan.register_factors import fragment_nest
from loopwright.ir.plan.threads import ThreadMap
from loopwright.ir.plan.zero_fill import bounds, tiles_to_zero
from loopwright.support.errors import ScheduleError

LONGEST_TRIED: Final = 32
"""The longest loop whose values are tried one by one to prove that two indices are equal."""


class GlobalBuffers:
    """A buffer for every array, output, and field that one kernel writes and another reads."""

    def __init__(self, nests: LoopForest) -> None:
        pipeline = nests.pipeline
        self.read = {
            (name, 0): Buffer(name, Memory.INPUT if name in pipeline.inputs else Memory.TABLE, spec.dtype, spec.size)
            for name, spec in pipeline.arrays.items()
        }
        self.outputs = tuple(
            Buffer(output.stage, Memory.OUTPUT, spec.dtype, spec.size, output.field)
            for output, spec in zip(nests.outputs, pipeline.returned_specs, strict=False)
        )
        for reader in nests:
            for key, load in reader.stage.fields_read.items():
                made = nests.by_name.get(load.tensor)
                if made and nests.root(made) is not nests.root(reader):
                    if made.place and made.place.frame is None:
                        raise ScheduleError(
                            f"{reader.name!r} reads {made.name!r} from outside the kernel that holds it"
                        )
                    # Read back from a narrow output, a value would differ from the same one computed again.
                    dtype = exact_types(nests, made)[load.field]
                    kept = Buffer(load.tensor, Memory.OUTPUT, dtype, math.prod(made.stage.array_shape), load.field)
                    self.read[key] = kept if kept in self.outputs else kept._replace(memory=Memory.WORKSPACE)

    def written(self, nest: Nest) -> list[Buffer]:
        """Return the global buffers to which a stage writes."""
        if nest.stage.sink and nest.stage.sink.into:
            return [self.read[nest.stage.sink.into, 0]]
        fields = range(len(nest.stage.dtypes))
        outputs = sorted((buffer for buffer in self.outputs if buffer.tensor == nest.name), key=lambda x: x.field)
        return list(
            dict.fromkeys([*outputs, *(self.read[nest.name, n] for n in fields if (nest.name, n) in self.read)])
        )


def exact_types(nests: LoopForest, nest: Nest) -> list[DType]:
    """Return the narrowest type that holds each field of a stage with no rounding."""

    def of(value: Expr) -> DType:
        value = unchecked(value)
        value = read.load if nest.is_swizzled and (read := as_padded_load(value)) else value
        if value.dtype.is_narrow and isinstance(value, Load):
            source = nests.by_name.get(value.tensor)
            return exact_types(nests, source)[value.field] if source else nests.pipeline.arrays[value.tensor].dtype
        return value.dtype if isinstance(value, Op) and value.name == "cast" else value.dtype.held

    stage = nest.stage
    return [dtype.held for dtype in stage.dtypes] if stage.reducer or stage.sink else list(map(of, stage.body))


def access(
    buffer: Buffer, address: Index, guards: Sequence[Guard] = (), vector: Var | None = None, mode: Mode = Mode.PLAIN
) -> Access:
    """Return an access that is as wide along `vector` as contiguity and alignment prove safe."""
    width = 1
    is_contiguous = vector and buffer.memory is not Memory.REGISTER and address.stride(vector) == 1
    if vector and is_contiguous and all(guard.value.stride(vector) is not None for guard in guards):
        width = math.gcd(VECTOR_BYTES // buffer.dtype.bytes, vector.extent, (address - vector.index).alignment)
    return Access(buffer.dtype, buffer, address, tuple(dict.fromkeys(guards)), width, mode)


@dataclass(frozen=True)
class ThreadTile:
    """Each thread's own values: one for each iteration of `loops`, which are loops of `nest`."""

    nest: Nest
    loops: tuple[Digit, ...]
    buffers: tuple[Buffer, ...]
    parked_by: Index | None = None
    """The thread's number, if the values are parked in shared memory and not in registers."""

    @staticmethod
    def of(nest: Nest, loops: Sequence[Digit], dtypes: Iterable[DType], role: str = "") -> ThreadTile:
        size = int(math.prod(loop.extent for loop in loops))
        buffers = (Buffer(nest.name, Memory.REGISTER, dtype, size, field, role) for field, dtype in enumerate(dtypes))
        return ThreadTile(nest, tuple(loops), tuple(buffers))

    def parked(self, thread: Index) -> ThreadTile:
        """Return the tile as it is in shared memory, with a private part for each thread."""
        threads = thread.high + 1
        buffers = (b._replace(memory=Memory.SHARED, size=b.size * threads, is_private=True) for b in self.buffers)
        return replace(self, buffers=tuple(buffers), parked_by=thread)

    @property
    def slot(self) -> Index:
        """The slot of the current iteration."""
        return flatten([self.nest.var(loop).index for loop in self.loops], [loop.extent for loop in self.loops])

    def at(self, slot: Index, vector: Var | None = None) -> tuple[Access, ...]:
        if self.parked_by is not None:
            # Threads interleave by vectors, so that a warp's accesses meet no bank conflict.
            run = self.loops[-1].extent if self.loops and self.loops[-1].name == self.nest.vector else 1
            slot = (slot // run * (self.parked_by.high + 1) + self.parked_by) * run + slot % run
        return tuple(access(buffer, slot, (), vector) for buffer in self.buffers)

    @cached_property
    def current(self) -> tuple[Access, ...]:
        return self.at(self.slot)


@dataclass(frozen=True)
class SharedTile:
    """A region in shared memory. There is a copy for each ring slot, and for each warp or lane around it.

    `copies` is the number of the current one.
    """

    nest: Nest
    region: Region
    copies: Index
    buffers: tuple[Buffer, ...]

    def element(self, at: Sequence[Index]) -> tuple[Index, tuple[Guard, ...]]:
        """Return the address of the stage's element `at`, and the conditions that it lies in the region."""
        offset, guards = self.region.locate(self.nest.stage.axes, at)
        return self.copies * self.region.memory.size + offset, guards


def iteration_number(around: Sequence[tuple[Var, Owner]]) -> Index:
    """Return how many iterations of the sequential loops in `around` have come before the current one."""
    sequential = [var for var, owner in around if not owner.is_parallel]
    return flatten([var.index for var in sequential], [var.extent for var in sequential])


def visit_number(nests: LoopForest, root: Nest) -> Var | None:
    """Return the variable that counts a skipping loop's visits, if the TMA fills ring buffers within that loop.

    It runs on from one persistent tile to the next, and wraps when every ring is back at its first slot and phase.
    """
    depth = next((n for n, loop in enumerate(root.loops, 1) if loop.name == root.skipping), math.inf)
    tiles = [x for x in nests.children(root.name) if x.comes_by_tma and x.place and x.place.depth >= depth]
    return Var("visit", math.lcm(*(2 * x.ring.slots for x in tiles if x.ring)), f"{root.name}\0") if tiles else None


def ring_iteration(nests: LoopForest, place: Placement) -> Index:
    """Return the number from which the slot and the phase of a TMA ring buffer at `place` follow."""
    root, around = nests[place.parent], nests.around(place.parent, place.depth)
    skipping = next((n for n, (var, _) in enumerate(around) if var.name == root.skipping), None)
    if skipping is not None and (visit := visit_number(nests, root)):
        around[: skipping + 1] = [(visit, Owner.SERIAL)]
    return iteration_number(around)


def narrowed(read: Access, vector: Var | None, guards: Sequence[Guard] = ()) -> Access:
    """Return the read with more guards, narrowed so that no guard cuts through a vector."""
    guards, width = tuple(dict.fromkeys((*read.guards, *guards))), read.width
    for value, limit in guards:
        if vector and vector in value.variables:
            if value.stride(vector) == -1:  # a lower bound, whose negation changes at the same element
                value, limit = value * -1, 1 - limit
            width = (
                math.gcd(width, alignment(limit), (value - vector.index).alignment) if value.stride(vector) == 1 else 1
            )
    return Access(read.dtype, read.buffer, read.address, guards, width, read.mode)


def held_loops(nest: Nest, depth: int) -> list[Digit]:
    """Return the loops from `depth` inwards over which one thread makes different results."""
    return [loop for loop in nest.loops[depth:] if not loop.owner.is_parallel and not nest.reduces(loop)]


def _reads(nests: LoopForest, nest: Nest) -> list[tuple[Nest, Load]]:
    """Return what a nest reads, each load with the loops in which it does."""
    fragments, correction = fragment_nest(nests, nest), nests.running_correction(nest)
    own = [(fragments if fragments and load in fragments.stage.loads else nest, load) for load in nest.stage.loads]
    return [*own, (nest, correction.extreme)] if correction else own


def _scope(nests: LoopForest, nest: Nest, place: Placement) -> tuple[str, int] | None:
    """Return the stage, and the depth in its loops, within which the results of `nest` can be read."""
    host = nests.host(nest)
    if host is None:
        return None if nest.is_spanning else (place.parent, place.depth)
    loops, depth = nests[host.parent].loops, host.depth if place.starts_at is None else place.starts_at
    while depth and loops[depth - 1].extent == 1 and not loops[depth - 1].owner.is_parallel:
        depth -= 1
    return host.parent, depth


class OnChipTiles:
    """The registers or shared memory that hold each stage that is read inside its own kernel."""

    def __init__(self, nests: LoopForest, members: Sequence[Nest], threads: ThreadMap) -> None:
        self._nests, self._threads = nests, threads
        self.slots: dict[tuple[str, str, tuple[Index, ...]], Index] = {}
        """The slot of each read of a `ThreadTile`, by the stage that is read, the reader and the indices."""
        self.by_stage: dict[str, ThreadTile | SharedTile] = {}
        reads: dict[str, list[tuple[Nest, Load]]] = {}
        for member in members:
            for reader, load in _reads(nests, member):
                reads.setdefault(load.tensor, []).append((reader, load))
        for nest in members:
            if nest.name in reads:
                if nest.stage.sink:
                    raise ScheduleError(f"{nest.name!r} is complete only when its kernel ends, but is read within it")
                self.by_stage[nest.name] = self._choose(nest, reads[nest.name])

    def _choose(self, nest: Nest, reads: Sequence[tuple[Nest, Load]]) -> ThreadTile | SharedTile:
        """Choose registers if every thread reads only what it made itself, and otherwise shared memory."""
        place = nest.place or next((consumer.place for consumer in self._nests.consumers(nest.name)), None)
        scope = _scope(self._nests, nest, place) if place else None
        for reader, _ in reads:
            if scope is None or not self._nests.is_inside(reader, *scope):
                raise ScheduleError(f"{reader.name!r} reads {nest.name!r} from outside the loop in which it exists")
        assert place is not None
        dtypes = exact_types(self._nests, nest)
        if place.memory != "shared":
            tile = ThreadTile.of(nest, held_loops(nest, 0 if nest.place else place.depth), dtypes)
            places = ((reader, reader.at(load)) for reader, load in reads)
            slots = {(nest.name, r.name, at): self._locate(tile, r, at) for r, at in places}
            if stray := [reader for (_, reader, _), slot in slots.items() if slot is None]:
                if place.memory or (place.frame is not None and self._nests.host(nest)):
                    raise ScheduleError(
                        f"{nest.name!r} cannot stay with its own thread: threads of {stray[0]!r} read elements "
                        "that they do not hold; give both the same loops, or use shared memory"
                    )
            else:
                self.slots.update((key, slot) for key, slot in slots.items() if slot is not None)
                return tile.parked(self._threads.thread) if place.memory == "parked" else tile
        inner = nest.loops if nest.place else nest.loops[place.depth :]
        if any(loop.owner is Owner.CLUSTER and loop.stride and not nest.reduces(loop) for loop in inner):
            raise ScheduleError(f"{nest.name!r} is spread over a cluster, and {reads[0][0].name!r} reads across it")
        around = self._nests.around(place.parent, place.depth)
        region = place.region or self._consumer_region(nest, [r for r, _ in reads], frozenset(v for v, _ in around))
        copies = [(var.index, var.extent) for var, owner in around if owner in (Owner.WARP, Owner.LANE)]
        if nest.ring:
            number = ring_iteration(self._nests, place) if nest.comes_by_tma else iteration_number(around[-1:])
            copies.insert(0, (number % nest.ring.slots, nest.ring.slots))
        size, swizzle = region.memory.size * math.prod(count for _, count in copies), region.memory.swizzle
        if swizzle and dtypes[0] is not nest.stage.dtypes[0]:
            raise ScheduleError(
                f"{nest.name!r} is held wider than its type, so it cannot be swizzled; pack it, rounded"
            )
        buffers = (Buffer(nest.name, Memory.SHARED, x, size, field, swizzle=swizzle) for field, x in enumerate(dtypes))
        copy = flatten([index for index, _ in copies], [count for _, count in copies])
        return SharedTile(nest, region, copy, tuple(buffers))

    def _consumer_region(self, nest: Nest, readers: Sequence[Nest], fixed: frozenset[Var]) -> Region:
        """Return the box that a parent or consumer makes while the loops `fixed` stand still.

        Only readers whose frames line up with it are sure to stay inside, so others are refused.
        """
        members = self._nests.frames(self._nests.root(nest))
        for reader in readers:
            if not (reader.place and reader.place.frame == find_frame(reader.stage, members)):
                raise ScheduleError(f"{reader.name!r} reads elements of {nest.name!r} that its threads do not hold")
        base, box = bounding_box(nest.stage.axes, [[nest.point[axis] for axis in nest.stage.axes]], fixed)
        return Region.dense(base, box)

    def _locate(self, tile: ThreadTile, reader: Nest, at: Sequence[Index]) -> Index | None:
        """Return the slot in which the reading thread holds the element `at`, or None if that cannot be proved."""
        holder = tile.nest
        own = tuple(holder.var(loop) for loop in tile.loops)
        namesakes = {loop.name: reader.var(loop).index for loop in reader.loops if not loop.owner.is_parallel}
        return _slot(
            tuple((holder.point[axis], index) for axis, index in zip(holder.stage.axes, at, strict=True)),
            tuple((var, namesakes.get(var.name, ZERO)) for var in own),
            tuple(self._threads.values.items()),
            must_stay=bool(holder.place and holder.place.memory),
        )


@functools.lru_cache(maxsize=1 << 14)
def _slot(
    indices: tuple[tuple[Index, Index], ...],
    namesakes: tuple[tuple[Var, Index], ...],
    threads: tuple[tuple[Var, Index], ...],
    *,
    must_stay: bool,
) -> Index | None:
    """Return the iteration of a thread's loops in which each index that it made equals the one that is wanted.

    That is guessed, from the reader's loops of the same names or else from strides, and the guess is then verified.
    It is cached because the tiles that a search tries have most of these questions in common.
    """
    hardware, own = dict(threads), [var for var, _ in namesakes]
    # Loops of several stages that the same threads take get one name.
    first = {value: var for var, value in reversed(threads)}
    alike = {var: first[value].index for var, value in threads if first[value].extent == var.extent}

    def verified(guess: dict[Var, Index]) -> Index | None:
        for var, value in guess.items():
            if possibly(value.low < 0) or possibly(value.high >= var.extent) or value.lookups:
                return None
            if any(leaf.scope == HARDWARE for leaf in value.variables):
                return None
        for made, wanted in indices:
            made = made.substitute(guess)
            is_same = made == wanted or made.substitute(hardware) == wanted.substitute(hardware)
            if not (is_same or (must_stay and _is_always_zero((made - wanted).substitute(alike)))):
                return None
        return position_of(own).substitute(guess)

    slot = verified(dict(namesakes))
    if slot is not None:
        return slot
    origin, guess = dict.fromkeys(own, ZERO), dict.fromkeys(own, ZERO)
    for made, wanted in indices:
        digits = [Digit(v.name, "", v.extent, made.terms[v]) for v in own if surely(made.terms.get(v, 0) > 0)]
        offset = wanted.substitute(hardware) - made.substitute(origin).substitute(hardware)
        values = Layout((), tuple(digits)).decompose({"": offset})
        guess.update({var: values[var.name] for var in own if var.name in values})
    return verified(guess)


class Storage:
    """The memory of one kernel's stages, and the accesses that read and write it."""

    def __init__(
        self, nests: LoopForest, members: Sequence[Nest], threads: ThreadMap, buffers: GlobalBuffers, in_rounds: bool
    ) -> None:
        self._nests, self._threads, self._global = nests, threads, buffers
        self.exchanges_in_rounds = in_rounds
        """Whether shared memory is so short that warps exchange their states in two rounds."""
        tiles = OnChipTiles(nests, members, threads)
        self.on_chip, self._slots = tiles.by_stage, tiles.slots
        self.unmasked: set[str] = set()
        """The sums whose tails need no mask, because they read zeros."""
        self.zeroed: dict[str, tuple[Guard, ...]] = {}
        """The tiles that hold those zeros, each with the conditions under which it holds real values."""
        for nest in members:
            for tile, axes in tiles_to_zero(nests, nest):
                self.unmasked.add(nest.name)
                self.zeroed[tile.name] = tuple(dict.fromkeys(self.zeroed.get(tile.name, ()) + bounds(tile, axes)))

    def read(self, reader: Nest, load: Load, vector: Var | None) -> Access:
        """Return the access for `load`, whose indices must be in terms of loops and whose gathers must be resolved."""
        tile = self.on_chip.get(load.tensor)
        if isinstance(tile, ThreadTile):
            return tile.at(self._slots[load.tensor, reader.name, load.at], vector)[load.field]
        if isinstance(tile, SharedTile):
            return access(tile.buffers[load.field], *tile.element(load.at), vector)
        shape = self._nests.shape(load.tensor)
        guards = [guard for index, extent in zip(load.at, shape, strict=True) for guard in within(index, extent)]
        if reader.place and reader.place.region and load.tensor in reader.streamed:
            # What lies past a tile is another block's, and must not be evicted. A loop's tail may still lie within it.
            guards += reader.place.region.locate(reader.stage.axes, [reader.point[a] for a in reader.stage.axes])[1]
        buffer = self.in_memory(load)
        # A streaming load goes through the read-only cache, which is not for memory that the kernel may write.
        mode = Mode.PLAIN if load.tensor in self._nests.pipeline.updates else access_mode(reader, buffer)
        return access(buffer, flatten(load.at, shape), guards, vector, mode)

    def in_memory(self, load: Load) -> Buffer:
        return self._global.read[load.tensor, load.field]

    def stored(self, nest: Nest) -> list[Buffer]:
        """Return the global buffers that the results of `nest` go to."""
        return self._global.written(nest)

    def is_stored(self, nest: Nest) -> bool:
        """Whether any result of `nest` goes to global memory."""
        return bool(self._global.written(nest))

    def writes(self, nest: Nest, vector: Var | None) -> list[Access]:
        """Return every place that the current result of `nest` goes to. Each buffer says which field it takes."""
        tile, stage, stored = self.on_chip.get(nest.name), nest.stage, self._global.written(nest)
        targets = list(tile.at(tile.slot, vector)) if isinstance(tile, ThreadTile) else []
        if stored or isinstance(tile, SharedTile):
            at = [nest.point[axis] for axis in stage.axes]
            exists = nest.guards(reduces=False) + (nest.guards(reduces=True) if stage.scan_axis else ())
            guards = self._threads.one_writer(nest) + exists + first_computation(self._nests, nest)
            targets += [access(b, flatten(at, stage.shape), guards, vector, access_mode(nest, b)) for b in stored]
            if isinstance(tile, SharedTile):
                address, inside = tile.element(at)
                guards = self._threads.one_writer(nest, (Owner.WARP, Owner.LANE)) + exists + inside
                targets += [access(buffer, address, guards, vector) for buffer in tile.buffers]
        return targets


def _is_always_zero(index: Index) -> bool:
    """Return whether an index is 0 for all values of its variables, by trying a short loop's, or one period's.

    Equal remainders can simplify to different forms, so their difference need not simplify to 0.
    """
    short = min(index.variables, key=lambda var: (largest(var.extent), var.name, var.scope), default=None)
    if short is None or index.lookups:
        return index == ZERO
    count = min(largest(short.extent), _period(index) + 1)
    if count > LONGEST_TRIED:
        return index == ZERO
    return all(_is_always_zero(index.substitute({short: ZERO + value})) for value in range(int(count)))


def _period(index: Index) -> float:
    """Return a step of any variable by which an index always changes alike, or infinity if none is known."""
    remainders = [atom for atom in index.terms if not isinstance(atom, Var)]
    if all(isinstance(x, Mod) and is_fixed(x.divisor) and x.operand.operations == 0 for x in remainders):
        return math.lcm(*(x.divisor for x in remainders if isinstance(x, Mod)))
    return math.inf


def access_mode(nest: Nest, buffer: Buffer) -> Mode:
    """Return whether `nest` streams a buffer. A workspace is about to be read again, so it is never streamed."""
    is_streamed = buffer.tensor in nest.streamed and buffer.memory is not Memory.WORKSPACE
    return Mode.STREAMING if is_streamed else Mode.PLAIN

"""Planning a whole schedule: its kernels, their order, and the checks that need every step to be known."""

from __future__ import annotations

import functools
import graphlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from loopwright.ir.hardware.target import VECTOR_BYTES, ShaderTarget, Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.nest import Engine, Nest
from loopwright.ir.pipeline.products import factors
from loopwright.ir.plan.barriers import with_barriers
from loopwright.ir.plan.chains import check_chains
from loopwright.ir.plan.in_place import Hazard, changed_input, check_kernel, overlapping_readers, with_deferred_write
from loopwright.ir.plan.lengths import with_dead_operands_zeroed
from loopwright.ir.plan.look_back import clearing, mailbox_of
from loopwright.ir.plan.matrix import instruction_columns
from loopwright.ir.plan.nodes import Launch, Memory, Plan
from loopwright.ir.plan.overlap import check_overlap
from loopwright.ir.plan.reduction import EXCHANGE_ROLE
from loopwright.ir.plan.running import check_running
from loopwright.ir.plan.shared_space import assign_aliases, lifetimes, may_share_space
from loopwright.ir.plan.sinks import SinkStatements, filling
from loopwright.ir.plan.storage import GlobalBuffers, SharedTile, Storage
from loopwright.ir.plan.threads import ThreadMap
from loopwright.ir.plan.tile_stores import last_stores
from loopwright.ir.plan.tree import TreeBuilder
from loopwright.ir.plan.variances import with_corrected_variances
from loopwright.ir.plan.warp_roles import REGISTERS_BESIDE_WGMMA, register_shares, with_producer
from loopwright.ir.plan.workgroups import check_workgroup
from loopwright.support import limits
from loopwright.support.errors import ScheduleError
from loopwright.support.memo import Memo

_STAGES, _LAUNCHES = Memo[object](64), Memo[Launch](2048)
"""A token for each set of stages, and the launches planned under it.

A search plans many schedules that share most of their kernels. The plan of a plain kernel reads the stages of the
others and the buffers that it shares with them, but not their loops or places.
"""


def make_plan(nests: LoopForest, target: Target) -> Plan:
    """Plan each kernel of a schedule, or raise a `ScheduleError` that says why it is not legal.

    Two-pass variances are corrected for the rounding of their means. That needs room for one more field, so it is left
    out of a schedule that has none to spare.
    """
    nests = with_dead_operands_zeroed(nests)
    if (corrected := with_corrected_variances(nests)) is not nests:
        with suppress(ScheduleError):
            return _plan(corrected, target)
    return _plan(nests, target)


def _plan(nests: LoopForest, target: Target) -> Plan:
    """Plan the schedule, and defer each in-place write that would not be safe where it is."""
    while True:
        try:
            return _plan_as_it_is(nests, target)
        except Hazard as hazard:
            nests = with_deferred_write(nests, hazard.stage)


def _plan_as_it_is(nests: LoopForest, target: Target) -> Plan:
    buffers = GlobalBuffers(nests)
    kernels: dict[str, list[Nest]] = {}
    for nest in nests:
        kernels.setdefault(nests.root(nest).name, []).append(nest)
    launches, stages = [], None
    if len(kernels) > 1:  # a search seldom plans a lone kernel twice
        stages = _STAGES.get((nests.pipeline, nests.outputs, target, *(x.stage for x in nests)), object)
    for name in _launch_order(nests, kernels):
        try:
            if nests[name].stage.size:
                make = functools.partial(_launch, nests, nests[name], kernels[name], buffers, target)
                if stages and all(map(_is_plain, kernels[name])):
                    launch = _LAUNCHES.get((stages, _boundary(kernels[name], buffers), tuple(kernels[name])), make)
                else:
                    launch = make()
                launches += [fill for nest in kernels[name] for fill in _fills(nest, buffers)]
                launches += [clearing(launch.tickets), launch] if launch.tickets else [launch]
        except ScheduleError as error:
            raise ScheduleError(f"the kernel of stage {name!r} is not legal: {error}") from None
    pipeline = nests.pipeline
    inputs = tuple(buffers.read[name, 0] for name in pipeline.inputs)
    return Plan(pipeline, target, inputs, buffers.outputs, tuple(launches))


def _is_plain(nest: Nest) -> bool:
    """Whether a nest has only loops and a place. A mask that skips tiles, say, asks where other stages are kept."""
    bare = Nest(nest.stage, nest.layout, nest.coordinates, nest.reduced, nest.limits, nest.place, nest.factored)
    hinted = replace(bare, vector=nest.vector, min_blocks=nest.min_blocks, streamed=nest.streamed)
    return nest == hinted and not nest.stage.sink and not (nest.place and nest.place.is_chained)


def _boundary(members: Sequence[Nest], buffers: GlobalBuffers) -> Hashable:
    """Return the buffers that a kernel reads and writes."""
    read = (buffers.read.get(key) for nest in members for key in nest.stage.fields_read)
    return tuple(read), tuple(buffer for nest in members for buffer in buffers.written(nest))


def _fills(nest: Nest, buffers: GlobalBuffers) -> Iterator[Launch]:
    """Yield the launches that give a sink's elements their first value."""
    if nest.stage.sink and (value := nest.stage.sink.fill):
        for buffer in buffers.written(nest):
            yield filling(
                buffer, value, f"{buffer.label} {buffer.memory} fill", "fill", VECTOR_BYTES // buffer.dtype.bytes
            )


def _launch_order(nests: LoopForest, kernels: dict[str, list[Nest]]) -> list[str]:
    """Return the kernels' names, each after the kernels whose results it reads, or whose inputs it changes."""
    kernel_of = {nest.name: name for name, members in kernels.items() for nest in members}
    needs = {
        name: [kernel_of[s] for nest in members for s in nest.stage.sources if kernel_of.get(s, name) != name]
        for name, members in kernels.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ScheduleError(f"each of these kernels needs the one before it to have ended: {cycle}") from None
    for writer in filter(changed_input, nests):
        own = kernel_of[writer.name]
        needs[own] += [kernel_of[x.name] for x in overlapping_readers(nests, writer) if kernel_of[x.name] != own]
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError:
            raise Hazard(writer.name) from None
    return order


def _launch(nests: LoopForest, root: Nest, members: Sequence[Nest], buffers: GlobalBuffers, target: Target) -> Launch:
    """Plan one kernel, and check it against the target's limits."""
    for nest in members:
        limits.PLACES.check(f"stage {nest.name!r}", len(nests.places(nest)), ScheduleError)
    for nest in members:
        _check_loops(nests, nest)
        _check_order(nest)
        _check_hardware(nest, target)
    check_chains(nests, root)
    check_running(nests, members)
    if root.overlap:
        check_overlap(nests, root)
    launch = _built(nests, root, members, buffers, target, in_rounds=False)
    if launch.shared_bytes > target.block_shared_bytes:
        launch = _built(nests, root, members, buffers, target, in_rounds=True)
    if launch.cluster_blocks > target.cluster_blocks:
        most = f"at most {target.cluster_blocks} blocks" if target.cluster_blocks > 1 else "no clusters"
        raise ScheduleError(f"a cluster would have {launch.cluster_blocks} blocks, and {target.name} allows {most}")
    if isinstance(target, ShaderTarget):
        check_workgroup(launch, target)
    if launch.tickets and launch.cluster_blocks > 1:
        raise ScheduleError("a scan across blocks cannot also use clusters")
    if launch.shared_bytes > target.block_shared_bytes:
        sizes = ", ".join(f"{b.label} {b.bytes}" for b in launch.allocated if b.memory is Memory.SHARED)
        raise ScheduleError(
            f"it needs {launch.shared_bytes} bytes of shared memory ({sizes}), "
            f"and a block on {target.name} may have {target.block_shared_bytes}; use smaller tiles"
        )
    held = sum(buffer.bytes for buffer in launch.buffers if buffer.memory is Memory.REGISTER)
    limits.THREAD_BYTES.check("each thread", held, ScheduleError)
    # The room in which warps exchange their states is the compiler's choice, so a schedule need not foresee it.
    asked_for = launch.shared_bytes - sum(b.aligned_bytes for b in launch.buffers if b.role == EXCHANGE_ROLE)
    if root.min_blocks and root.min_blocks > target.resident_blocks(launch.threads, asked_for, 1):
        raise ScheduleError(f"{root.min_blocks} such blocks do not fit on one SM of {target.name}")
    _check_instruction_registers(launch, members)
    for writer in filter(changed_input, members):
        check_kernel(nests, writer, launch)
    return launch


def _check_instruction_registers(launch: Launch, members: Sequence[Nest]) -> None:
    """Check that one `wgmma`'s results fit in the registers that a thread starts with, as the assembler requires."""
    for nest in (nest for nest in members if nest.matrix and nest.matrix.unit.is_asynchronous):
        start, _, _ = register_shares(launch.warps, launch.min_blocks or 1)
        if (needed := instruction_columns(nest) // 2 + REGISTERS_BESIDE_WGMMA) > start:
            raise ScheduleError(
                f"an instruction of {nest.name!r} needs {needed} registers, and a thread starts with {start}; "
                "give it fewer columns, or have fewer blocks occupy an SM"
            )


def _built(
    nests: LoopForest, root: Nest, members: Sequence[Nest], buffers: GlobalBuffers, target: Target, *, in_rounds: bool
) -> Launch:
    """Build a kernel's statements. With `in_rounds`, warps exchange their states in two rounds and half the space."""
    threads = ThreadMap(nests, root)
    storage = Storage(nests, members, threads, buffers, in_rounds)
    builder = TreeBuilder(nests, threads, storage)
    body = (*builder.build(root), *(last_stores(nest, threads) for nest in members if nest.stores_tiles))
    for private in (SinkStatements(nests, nest, threads, storage) for nest in members if nest.private_copies):
        body = (*private.before_the_kernel(), *body, *private.after_the_kernel())
    tiles = [tile for tile in storage.on_chip.values() if isinstance(tile, SharedTile) and may_share_space(tile.nest)]
    aliases = assign_aliases(lifetimes(body, {buffer for tile in tiles for buffer in tile.buffers}))
    launch = Launch(
        root.name, threads.blocks, threads.warps, root.min_blocks, threads.values, with_barriers(body, aliases),
        threads.cluster_blocks, mailbox_of(body), prefix=root.prefix,
        rounds=root.persistent[1].extent if root.persistent else 1, aliases=aliases,
    )  # fmt: skip
    if builder.rings:
        rings = [ring for here in builder.rings.values() for ring in here]
        turns = [builder.turns.setup()] if builder.turns else []
        launch = with_producer(launch, rings, turns, builder.producer(root), target)
    return launch


def _check_hardware(nest: Nest, target: Target) -> None:
    if (nest.stores_tiles or nest.comes_by_tma) and not target.has_tma:
        raise ScheduleError(f"{nest.name!r} needs the TMA, which {target.name} lacks")
    if nest.ring and nest.ring.engine is Engine.ASYNC and not target.copies_asynchronously:
        raise ScheduleError(f"{nest.name!r} needs asynchronous copies, which {target.name} lacks")
    if nest.stage.sink and not target.is_cuda:
        raise ScheduleError(f"{nest.name!r} writes in place, atomically or in sorted order, which needs CUDA")
    if nest.stage.sink and (nest.ring or nest.stores_tiles):
        raise ScheduleError(f"{nest.name!r} computes where each of its values goes, so it has no tiles to move")
    if nest.skipping and not target.is_cuda:
        raise ScheduleError(f"{nest.name!r} skips tiles, which needs CUDA")
    if nest.matrix is None:
        return
    dtypes = [factor.dtype for factor in factors(nest.stage)]
    if not dtypes:
        raise ScheduleError(f"{nest.name!r} was tensorized, but is no longer a sum of products")
    if not nest.matrix.unit.runs_on(target, dtypes):
        raise ScheduleError(f"{target.name} has no {nest.matrix.unit.primitive} for {dtypes[0]}")


def _check_loops(nests: LoopForest, nest: Nest) -> None:
    if nest.loops[: len(nest.persistent)] != nest.persistent:
        raise ScheduleError(f"the loops that persist made in {nest.name!r} must stay outermost, as they are")
    if nest.vector and nest.vector != nest.loops[-1].name:
        raise ScheduleError(f"vector loop {nest.vector!r} of {nest.name!r} is no longer its innermost")
    copies = nest.layout.count(Owner.REGISTER) // (nest.matrix.depth if nest.matrix else 1)
    if nest.place:
        parent = nests[nest.place.parent]
        for loop in parent.loops[nest.place.depth :]:
            if loop.owner is Owner.BLOCK:
                raise ScheduleError(
                    f"{nest.name!r} is placed outside block loop {loop.name!r}, and blocks share nothing"
                )
        if parent.vector and nest.place.depth == len(parent.loops):
            raise ScheduleError(f"{nest.name!r} is placed inside vector loop {parent.vector!r}")
        around = nests.around(nest.place.parent, nest.place.depth)
        copies *= math.prod(var.extent for var, owner in around if owner is Owner.REGISTER)
        limits.LOOPS.check(f"stage {nest.name!r}", len(around) + len(nest.loops), ScheduleError)
    limits.UNROLLED_COPIES.check(f"stage {nest.name!r}", copies, ScheduleError)


def _check_order(nest: Nest) -> None:
    """Check that the loops of a reducer that does not commute combine its terms in order.

    Partial states combine within a thread first, then across registers, lanes, warps and the cluster. So the loops'
    strides must grow in that same order.
    """
    if nest.stage.reducer is None or nest.stage.reducer.commutative or nest.stage.scan_axis:
        return
    ranks = {Owner.CLUSTER: 0, Owner.WARP: 1, Owner.LANE: 2, Owner.REGISTER: 3}
    loops = [loop for loop in nest.loops if nest.reduces(loop) and loop.is_long]
    loops.sort(key=lambda loop: ranks[loop.owner] if loop.name in nest.factored else len(ranks))
    position = nest.term_position()
    strides = [position.stride(nest.var(loop)) or 0 for loop in loops]
    if any(outer <= inner for outer, inner in itertools.pairwise([*strides, 0])):
        raise ScheduleError(
            f"the reducer of {nest.name!r} does not commute, and its loops would combine terms out of order: from "
            "the largest stride to the smallest, they must belong to a cluster, warps, lanes, registers, serial loops"
        )

"""The checks of a kernel that no single step can make, because they need all its steps to be known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from loopwright.ir.hardware.target import ShaderTarget, Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.nest import Engine, Nest
from loopwright.ir.pipeline.products import factors
from loopwright.ir.plan.chains import check_chains
from loopwright.ir.plan.matrix import instruction_columns
from loopwright.ir.plan.nodes import Launch, Memory
from loopwright.ir.plan.overlap import check_overlap
from loopwright.ir.plan.reduction import EXCHANGE_ROLE
from loopwright.ir.plan.running import check_running
from loopwright.ir.plan.warp_roles import REGISTERS_BESIDE_WGMMA, register_shares
from loopwright.ir.plan.workgroups import check_workgroup
from loopwright.support import limits
from loopwright.support.errors import ScheduleError


def check_nests(nests: LoopForest, root: Nest, members: Sequence[Nest], target: Target) -> None:
    """Refuse a kernel for what its nests show, before its statements are built."""
    for nest in members:
        limits.PLACES.check(f"stage {nest.name!r}", len(nests.places(nest)), ScheduleError)
    for nest in members:
        _check_loops(nests, nest)
        _check_sources(nests, nest, members)
        _check_order(nest)
        _check_hardware(nest, target)
    check_chains(nests, root)
    check_running(nests, members)
    if root.overlap:
        check_overlap(nests, root)


def check_launch(launch: Launch, root: Nest, members: Sequence[Nest], target: Target) -> None:
    """Refuse a kernel that exceeds the target's limits."""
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


def _check_sources(nests: LoopForest, nest: Nest, members: Sequence[Nest]) -> None:
    """Check that a producer reads nothing that is computed further inside a stage around it, and so only after it."""
    sources = [member for member in members if member.name in nest.stage.sources]
    for place, source in itertools.product(nests.places(nest), sources):
        if place.frame is None and nests.is_inside(source, place.parent, place.depth + 1):
            raise ScheduleError(
                f"{nest.name!r} would read {source.name!r} before that is computed, in an inner loop of "
                f"{place.parent!r}; place it in that loop too"
            )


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


def _check_instruction_registers(launch: Launch, members: Sequence[Nest]) -> None:
    """Check that one `wgmma`'s results fit in the registers that a thread starts with, as the assembler requires."""
    for nest in (nest for nest in members if nest.matrix and nest.matrix.unit.is_asynchronous):
        start = register_shares(launch.warps, launch.min_blocks or 1).start
        if (needed := instruction_columns(nest) // 2 + REGISTERS_BESIDE_WGMMA) > start:
            raise ScheduleError(
                f"an instruction of {nest.name!r} needs {needed} registers, and a thread starts with {start}; "
                "give it fewer columns, or have fewer blocks occupy an SM"
            )

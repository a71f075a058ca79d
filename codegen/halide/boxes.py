"""Whether the box that Halide infers for a placed stage is the one that the schedule gives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from loopwright.ir.algebra.index import Index
from loopwright.ir.loops import steps
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.nest import Nest
from loopwright.ir.schedule.schedule import Schedule


def uneven(schedule: Schedule) -> set[str]:
    """Return the placed or cached tensors for which Halide cannot bound how far a tile's loops reach.

    That is so if the reads do not simply move along with the box, or if loops over the box are fused.
    """
    nests, traced, found = schedule.nests, {stage.name for stage in schedule.pipeline.stages}, set[str]()
    fusions = [step for step in schedule.steps if isinstance(step, steps.Fuse)]
    for nest in (nest for nest in nests if nest.place):
        terms = {axis.name for axis in nest.stage.reduce_axes}
        is_fused = any(step.stage == nest.name and not terms.issuperset(step.loops) for step in fusions)
        divides = any(index.operations for at in _reads(nests, nest) for index in at)
        if is_fused or divides or not _reads_move_with_the_box(nests, nest):
            found.update([nest.name] if nest.name in traced else nest.stage.sources)
    return found


def has_exact_box(nests: LoopForest, nest: Nest) -> bool:
    """Whether Halide is sure to need no more of a stage than its region, which lies in a thread.

    Halide follows the indices as they were traced, so none on the way to the parent may divide or gather.
    """
    assert nest.place is not None
    parent, reached = nest.place.parent, {nest.name}
    for stage in nests.pipeline.stages:
        loads = [load for load in stage.loads if load.tensor in reached]
        if any(index.operations or index.lookups for load in loads for index in load.at):
            return False
        reached |= {stage.name} if loads and stage.name not in nests.by_name else set()
    others = [reader for reader in nests.readers(nest.name) if reader.name != parent]
    return (
        _reads_move_with_the_box(nests, nest)
        and not any(index.operations or index.lookups for index in _offsets(nests, nest))
        and all(other.place and other.place.region and has_exact_box(nests, other) for other in others)
    )


def _reads(nests: LoopForest, source: Nest) -> Iterator[Sequence[Index]]:
    return (x.at(load) for x in nests.readers(source.name) for load in x.stage.loads if load.tensor == source.name)


def _offsets(nests: LoopForest, source: Nest) -> list[Index]:
    """Return each index at which a stage is read, from the start of its region."""
    if not (region := source.place and source.place.region):
        return []
    pairs = (pair for at in _reads(nests, source) for pair in zip(source.stage.axes, at, strict=True))
    return [index - region.base[axis.name] for axis, index in pairs]


def _reads_move_with_the_box(nests: LoopForest, source: Nest) -> bool:
    assert source.place is not None
    around = {var for var, _ in nests.around(source.place.parent, source.place.depth)}
    return all(around.isdisjoint(index.variables) for index in _offsets(nests, source))

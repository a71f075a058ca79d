"""The first decision about a producer: whether to inline it."""

from __future__ import annotations

from typing import Final

from loopwright.ir.algebra.expr import Load
from loopwright.ir.loops.steps.placement import MAX_INLINED_TERMS
from loopwright.ir.pipeline.products import product_axes, products, without_scales
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.bindings import can_bind
from loopwright.search.rules.structure import is_along_rows
from loopwright.search.tree.decisions import Choose

MAX_INLINED_NODES: Final = 400
"""The most operations that inlining may add to a reader. A chain of stencils doubles with each inlined stage."""
MAX_SHARED_NODES: Final = 64
"""The same for a stage with several readers. In a chain of norms, each would compute all those before it again."""


def inlining_rule(schedule: Schedule, name: str, choose: Choose, *, is_better_in_tiles: bool = False) -> Schedule:
    """Decide whether a map or a short reduction is computed again wherever it is read."""
    nests = schedule.nests
    stage, readers = nests[name].stage, [reader.stage for reader in nests.readers(name)]
    if not readers or not stage.size or stage.scan_axis or stage.depth > MAX_INLINED_TERMS:
        return schedule
    if stage.reducer and (nests.is_output(name) or any(r.points > 4 * stage.size for r in readers)):
        return schedule
    if not _can_bind_inlined(schedule, stage, readers):
        return schedule
    copies = max(sum(load.tensor == name for load in reader.loads) for reader in readers)
    most = MAX_INLINED_NODES if len(readers) == 1 else MAX_SHARED_NODES
    if not stage.inlines_in_proportion(readers):
        choices = [False]
    elif schedule.pipeline.is_oversized(stage):
        choices = [True]
    else:
        choices = [True, False] if copies * stage.depth * stage.nodes <= most else [False]
    # A product would evaluate it again for every tile.
    default = not is_better_in_tiles and all(
        not product_axes(reader) or _only_scales(stage, reader) for reader in readers
    )
    if stage.reducer and is_along_rows(nests, stage):  # lanes that share a row read it better than one thread does
        default = default and stage.size > max((spec.size for spec in schedule.pipeline.arrays.values()), default=0)
    return schedule.inline(name) if choose("inline", choices, default) else schedule


def _can_bind_inlined(schedule: Schedule, stage: Stage, readers: list[Stage]) -> bool:
    """Return whether a shader could still bind each reader's arrays.

    A stage that is too large to store is inlined even if not, and its readers are then cut up in other places.
    """
    if schedule.target.is_cuda or schedule.pipeline.is_oversized(stage):
        return True
    after = schedule.inline(stage.name).nests
    return all(can_bind(after, schedule.target, [after[reader.name].stage]) for reader in readers)


def _only_scales(stage: Stage, product: Stage) -> bool:
    """Whether a map only widens or scales a narrow array, which the tensor cores could take as it is."""
    if stage.reducer or not products(product):
        return False
    before, after = (
        without_scales(x.body[0], frozenset(x.reduce_axes))[0] for x in (product, product.inlining({stage.name: stage}))
    )
    new = [factor for factor in after if factor not in before]
    return len(before) == len(after) and all(isinstance(x, Load) and x.dtype.is_narrow for x in new)

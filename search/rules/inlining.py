"""Whether an elementwise stage with several readers is stored or computed again."""

from __future__ import annotations

from typing import Final

from loopwright.ir.expr import walk
from loopwright.ir.schedule import Schedule
from loopwright.search.decisions import Choose
from loopwright.search.rules.structure import product_axes

MAX_INLINED_NODES: Final = 400
"""A chain of stencils doubles in size with each stage that is inlined."""


def inlining_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    nests = schedule.nests
    stage, readers = nests[name].stage, [reader.stage for reader in nests.readers(name)]
    if stage.reducer or nests.is_output(name):
        return schedule
    copies = max(sum(load.tensor == name for load in reader.loads) for reader in readers)
    if schedule.pipeline.is_oversized(stage):
        choices = [True]
    else:
        choices = [True, False] if copies * len(walk(stage.body)) <= MAX_INLINED_NODES else [False]
    # A product would evaluate it again for every tile.
    default = not any(product_axes(reader) for reader in readers)
    return schedule.inline(name) if choose("inline", choices, default) else schedule

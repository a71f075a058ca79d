"""The rules that derive a space from a pipeline's structure and a target's limits.

`rewriting` and `operands` run first, and inline, merge and add stages. Then each stage goes to the first rule that
takes it: `scan`; `tensor` or `product` where two operands are each reused; `tile` for transposes and stencils; `packed`
for short odd rows; and `stream` for all else. Each lets `fusion` bring later stages into its kernel.

For a shader target, a stage that reads too many arrays is first cut up, and so is a long scan.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.bindings import outlining_rule
from loopwright.search.rules.operands import packing_rule, unscaling_rule
from loopwright.search.rules.packed import packed_rule
from loopwright.search.rules.product import product_rule
from loopwright.search.rules.rewriting import inlining_rule, merging_rule, rolling_rule
from loopwright.search.rules.scan import chunking_rule, scan_rule
from loopwright.search.rules.stream import stream_rule
from loopwright.search.rules.structure import is_along_rows, is_long
from loopwright.search.rules.tensor import tensor_rule
from loopwright.search.rules.tile import producer_tile_rule, transpose_rule
from loopwright.search.tree.decisions import C, Choose, Chooser, Rule

RULES: Final[tuple[Rule, ...]] = (
    scan_rule, tensor_rule, product_rule, producer_tile_rule, transpose_rule, packed_rule, stream_rule,
)  # fmt: skip
_UNROLLING: Final = ("vector", "unroll", "rows")
"""The decisions that copy a stage's expression. Each lists its choices from the fewest copies up."""


def derive(schedule: Schedule, chooser: Chooser, own: Sequence[Rule] = ()) -> Schedule:
    """Loopwright's own space: fusion, vectors, cross-thread reductions, shared tiles and tensor cores."""
    for stage in schedule.pipeline.stages:
        schedule = inlining_rule(schedule, stage.name, chooser(f"{stage.name}."))
    for name in list(schedule.nests.by_name):
        schedule = unscaling_rule(schedule, name, chooser(f"{name}."))
    schedule = rolling_rule(merging_rule(schedule, chooser), chooser)
    for name in [nest.name for nest in schedule.nests if nest.stage.reduce_axes]:
        schedule = packing_rule(schedule, name, chooser(f"{name}."))
    for name in list(schedule.nests.by_name):
        schedule = chunking_rule(outlining_rule(schedule, name), name, chooser)
    # A stage that was spread over blocks comes back, with another body, to combine their partial states.
    visited: dict[str, Stage] = {}
    while nest := _next_nest(schedule, visited):
        choose = chooser(f"{nest.name}.combine." if nest.name in visited else f"{nest.name}.")
        visited[nest.name] = nest.stage
        ours = _least_unrolled(choose) if is_long(nest.stage) else choose
        tried = (*((rule, choose) for rule in own), *((rule, ours) for rule in RULES))
        schedule = next(filter(None, (rule(schedule, nest.name, chosen) for rule, chosen in tried)))
    return schedule


def _least_unrolled(choose: Choose) -> Choose:
    def chosen(name: str, choices: Iterable[C], default: C) -> C:
        return choose(name, list(choices)[:1] if name in _UNROLLING else choices, default)

    return chosen


def _next_nest(schedule: Schedule, visited: Mapping[str, Stage]) -> Nest | None:
    """Of the stages whose producers are scheduled, the lightest, so that consumers can follow the heavy ones.

    Among equals, reductions along contiguous rows come first and maps last: each can take the others into its kernel.
    """
    nests = schedule.nests
    waiting = {
        nest.name: nest
        for nest in nests
        if not (nest.place or nest.is_shaped or visited.get(nest.name) is nest.stage) and nest.stage.size
    }

    def urgency(nest: Nest) -> tuple[int, bool, bool]:
        stage = nest.stage
        return stage.points, stage.reducer is None, stage.size == 1 or not is_along_rows(nests, stage)

    ready = [nest for nest in waiting.values() if waiting.keys().isdisjoint(nest.stage.sources)]
    return min(ready, key=urgency) if len(ready) > 1 else next(iter(ready), None)

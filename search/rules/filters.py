"""The rule that lays out the weights of a stencil, such as a depthwise convolution, as its lanes read them."""

from __future__ import annotations

from typing import Final

from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.windows import TileAxes, is_local, sliding_axes
from loopwright.search.tree.decisions import Choose

FEWEST_WEIGHTS: Final = 4
"""A result with fewer weights than this does not repay a launch."""
LEAST_REUSE: Final = 64
"""How many results there must be for each element of an array, for it to count as weights."""
LEAST_TERMS: Final = 1 << 24
"""By default, a stencil with fewer terms in all reads its weights where they lie."""


def transposing_rule(schedule: Schedule, name: str, choose: Choose) -> Schedule:
    """Offer a copy, channels last, of each small input that has several weights in a row for each channel.

    Where they lie, each lane's weight is in a sector of its own, and loading them takes longer than all the arithmetic.
    """
    stage = schedule.stage(name)
    if not (schedule.target.is_cuda and is_local(stage) and sliding_axes(stage)):
        return schedule
    for tensor in (source for source in stage.sources if source in schedule.pipeline.inputs):
        shape, terms = schedule.nests.shape(tensor), stage.depth * sum(x.tensor == tensor for x in stage.loads)
        channel = _channel_dimension(stage, tensor)
        is_small = schedule.pipeline.inputs[tensor].size * LEAST_REUSE <= stage.size
        if channel is None or max(shape[channel + 1 :], default=1) == 1 or terms < FEWEST_WEIGHTS or not is_small:
            continue
        if choose(f"transpose_{tensor}", [True, False], stage.size * terms >= LEAST_TERMS):
            window, copy = (schedule.nests.new_name(None, f"{tensor}_{word}") for word in ("window", "transposed"))
            schedule = schedule.cache_input(name, tensor, name=window)
            order = [axis.name for axis in schedule.stage(window).axes]
            order.append(order.pop(channel))
            schedule = schedule.cache_output(window, copy, order=order).inline(window)
    return schedule


def _channel_dimension(stage: Stage, tensor: str) -> int | None:
    """Return the one dimension of a tensor whose index moves with a stencil's lanes, if there is just one."""
    columns = TileAxes.of(stage).columns
    reads = (load for load in stage.loads if load.tensor == tensor)
    found = {dimension for load in reads for dimension, index in enumerate(load.at) if columns in index.variables}
    return min(found) if len(found) == 1 else None

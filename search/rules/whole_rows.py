"""Running row reductions, and the stages that read them, in the kernel of the product that makes the rows.

If one tile spans a whole axis of the product, a reduction over that axis is complete within the block. Later stages
can then read its result, so a softmax or a normalisation needs no second launch:

    for each tile of rows, in a block:
        for each step along the depth:
            y[rows, :] += x[rows, step] @ w[step, :]
        top[rows] = max(y[rows, :])                      # in registers, and across lanes by shuffles
        total[rows] = sum(exp(y[rows, :] - top[rows]))
        out[rows, :] = exp(y[rows, :] - top[rows]) / total[rows]

The tilers put that axis along the tile's columns. Where several warps share a row, they combine through shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.index import Var
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.fusion import Consumer, fusable_consumers
from loopwright.search.rules.structure import state_bytes
from loopwright.search.tree.decisions import Choose

MAX_ROW_STATE_BYTES: Final = 64
"""The most that the reductions of one row may hold together. The tilers keep shared memory free to exchange this."""
FEWEST_ROWS_AN_SM: Final = 32
"""With fewer rows, tiles that span whole rows leave most SMs idle, because their sum cannot be split across blocks."""
LONGEST_SHORT_SUM, LONGEST_SHORT_WIDE_SUM = 1024, 128
"""With narrow factors and with wide ones, such a sum takes one block about as long as the launch that fusing saves."""


class WholeRows(NamedTuple):
    axis: Var
    """The axis of the product that one tile spans, and that the reductions fold."""
    consumers: Sequence[Consumer]

    @property
    def state_bytes(self) -> int:
        """The bytes that the reductions of one row hold together."""
        return sum(map(_row_state_bytes, self.consumers))


def choose_whole_rows(
    schedule: Schedule, stage: Stage, axes: Sequence[Var], otherwise: Sequence[Consumer], choose: Choose
) -> WholeRows | None:
    """Pose `whole_rows` if a tile that spans one of `axes` would fuse a stage that is not fused `otherwise`.

    The caller lists only the axes that its tiles can span, the preferred one first.
    """
    target, fused_anyway = schedule.target, {consumer.stage.name for consumer in otherwise}
    for axis in axes:
        found = fusable_consumers(schedule.nests, stage, 1, whole=axis, target=target)
        totals = itertools.accumulate(map(_row_state_bytes, found))
        found = [consumer for consumer, total in zip(found, totals, strict=True) if total <= MAX_ROW_STATE_BYTES]
        if any(x.reduces_across for x in found) and any(x.stage.name not in fused_anyway for x in found):
            pays = stage.size // axis.extent >= target.sms * FEWEST_ROWS_AN_SM or _is_short(stage)
            return WholeRows(axis, found) if choose("whole_rows", [True, False], pays) else None
    return None


def _is_short(stage: Stage) -> bool:
    is_narrow = all(load.dtype.is_narrow for load in stage.loads)
    return stage.depth <= (LONGEST_SHORT_SUM if is_narrow else LONGEST_SHORT_WIDE_SUM)


def _row_state_bytes(consumer: Consumer) -> int:
    return state_bytes(consumer.stage) if consumer.reduces_across else 0

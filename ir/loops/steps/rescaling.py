"""The step that lets a sum be taken in the same pass as the maximum and the total that its terms depend on."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace

from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.nest import Correction, Nest
from loopwright.ir.loops.steps.base import Step, require_untouched
from loopwright.ir.pipeline.rescaled_sums import Rescaled, rescaled
from loopwright.ir.pipeline.scaled_extremes import unscaled
from loopwright.ir.pipeline.stage import Stage
from loopwright.support.errors import ScheduleError


@dataclass(frozen=True)
class Rescale(Step):
    """Take a sum's exponential relative to the row's maximum, and move all that the row shares out of the sum.

    Before and after:

        for i, j:                             ->  for i, j: o_running[i] += exp(x[i, j] - m[i]) * v[j]
            p = exp(x[i, j] - b[i]) / l[i]        for i: o[i] = o_running[i] * (exp(m[i] - b[i]) / l[i])
            o[i] += p * v[j]

    The sum moves to `name` or `<stage>_running`. A kernel may compute it in the same loop as `m`, and then corrects it
    whenever the maximum moves. `m` is the pipeline's own maximum of `x` if it has one, and otherwise the new stage
    `<stage>_max`. Inline the maps between `x` and the sum first. A sum with no exponential only loses the row's
    factors.

    With `fast`, the exponential is the hardware's approximation, as it always is for 16-bit types. That suits terms
    which are rounded to 16 bits anyway. If `x` is a constant times `y`, the sum then follows `<m>_unscaled`, the
    maximum of `y`, which saves a product for each term.

    With `headroom` too, the weights are lowered by a power of two, so that large values cannot overflow their sum. Give
    it to every sum over the same scores or to none, or they cannot share their exponentials.
    """

    kind = "rescale"
    stage_fields = ("name",)
    name: str | None = None
    _: KW_ONLY
    fast: bool = False
    headroom: bool = False

    def change(self, nests: LoopForest, nest: Nest) -> LoopForest:
        new = self.rewritten(nests, nest)
        if self.fast and new.correction and (simpler := _with_unscaled(nests, new.correction[0].tensor)):
            nests, new = simpler, self.rewritten(simpler, nest)
        final = Nest.of(new.final)
        for helper in new.helpers:
            nests = nests.with_producer(Nest.of(helper), final)
        correction = Correction(*new.correction) if new.correction else None
        return nests.with_producer(replace(Nest.of(new.running), correction=correction), final).in_order()

    def rewritten(self, nests: LoopForest, nest: Nest) -> Rescaled:
        """Return the stages that take the place of the sum."""
        require_untouched(nests, nest)
        if nest.correction:
            raise ScheduleError(f"it already follows {nest.correction.extreme.tensor!r}")
        if self.headroom and not self.fast:
            raise ScheduleError("only the fast exponential can leave headroom")
        name, taken = nests.new_name(self.name, f"{nest.name}_running"), nests.taken_names
        stages, tables = _stages(nests), nests.pipeline.tables
        return rescaled(stages, tables, nest.stage, name, taken, fast=self.fast, lowers=self.headroom)


def _with_unscaled(nests: LoopForest, extreme: str) -> LoopForest | None:
    """Move a constant scale out of an extreme's terms, unless steps have already shaped, placed or followed it."""
    nest = nests.by_name.get(extreme)
    if nest is None or nest.place or nest.is_shaped or nests.children(extreme) or nests.followers(extreme):
        return None
    stages = unscaled(nest.stage, nests.new_name(None, f"{extreme}_unscaled"))
    return nests.with_producer(*map(Nest.of, stages)) if stages else None


def without_corrections(nests: LoopForest, extreme: str) -> LoopForest:
    """Drop the corrections that follow the stage `extreme`, once its readers get its values from elsewhere."""
    stale = nests.followers(extreme)
    return nests.updated(*(replace(nest, correction=None) for nest in stale)) if stale else nests


def _stages(nests: LoopForest) -> dict[str, Stage]:
    """Return the stages that take all their terms. One part's maximum must not pass for the row's."""
    return {nest.name: nest.stage for nest in nests if not nest.run_length}

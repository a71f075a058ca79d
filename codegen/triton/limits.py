"""What Triton cannot express, and errors that name the step which asked for it."""

from __future__ import annotations

from typing import Final

from loopwright.codegen.common.refusals import require_ordinary_stages
from loopwright.ir.algebra.dtypes import FLOAT8_E4M3
from loopwright.ir.algebra.expr import walk
from loopwright.ir.hardware.target import ADA, LOWEST_CAPABILITY, Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.steps import Bind, ComputeAt, Peel, Rfactor, ScaleBlocks, Scatter, Sort, Step
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ExportError

MOST_SELECTED_FIELDS: Final = 16
"""Each element of a tile holds a selection's whole state, and Triton's compile time grows quickly with its size."""


class Inexpressible(Exception):
    """Says why Triton cannot express a stage's loops. `blamed` turns it into an error for the user."""

    def __init__(self, stage: str, reason: str, *kinds: type[Step]) -> None:
        self.stage, self.reason, self.kinds = stage, reason, kinds

    def blamed(self, schedule: Schedule) -> ExportError:
        """Return an error that names the stage's last step of the kinds that can cause this."""
        steps = [step for step in schedule.steps if step.stage == self.stage and isinstance(step, self.kinds)]
        return _refusal(steps[-1] if steps else f"the loops of stage {self.stage!r}", self.reason)


def _refusal(what: object, reason: str) -> ExportError:
    return ExportError(f"Triton cannot express {what}: {reason}. `tune --for triton` searches only what it can")


def least_capability(pipeline: Pipeline) -> int:
    nodes = walk(value for stage in pipeline.stages for value in stage.body)
    dtypes = {*(node.dtype for node in nodes), *(spec.dtype for spec in pipeline.output_specs)}
    return ADA if FLOAT8_E4M3 in dtypes else LOWEST_CAPABILITY


def require_target(pipeline: Pipeline, target: Target) -> None:
    if not target.is_cuda:
        raise ExportError(f"Triton is for NVIDIA's cards, and {target.name} is not one; tune with --target h100")
    if target.capability < least_capability(pipeline):
        raise ExportError(f"Triton has no {FLOAT8_E4M3} on {target.name}: it needs compute capability 8.9 or later")
    for name, spec in pipeline.inputs.items():
        if spec.offset:
            raise ExportError(f"Triton takes PyTorch tensors, which have no negative strides, and {name!r} is {spec}")
    require_ordinary_stages(pipeline, "Triton", MOST_SELECTED_FIELDS)


def require_steps(schedule: Schedule) -> None:
    require_target(schedule.pipeline, schedule.target)
    nests = schedule.nests
    for step in schedule.steps:
        if reason := _obstacle(step, nests):
            raise _refusal(step, reason)
    for launch in schedule.plan.launches:
        if launch.warps.bit_count() > 1:
            reason = f"a block would have {launch.warps} warps, and num_warps must be a power of two"
            raise _refusal(_step_to_odd_warps(schedule, launch.stage), reason)


def _owner(step: Step) -> str | None:
    return step.to if isinstance(step, Bind) else step.across if isinstance(step, Rfactor) else None


def _obstacle(step: Step, nests: LoopForest) -> str | None:
    nest = nests.by_name.get(step.stage)
    if _owner(step) == Owner.CLUSTER:
        return "its programs cannot share memory in clusters"
    if isinstance(step, Scatter | Sort):
        return "it takes a scatter only as an ordinary reduction"
    if isinstance(step, ScaleBlocks):
        return "it scales the factors of a product, and not the sums of its blocks"
    if isinstance(step, Peel):
        return "its tiles cannot start at a different place in each row and still be known to be aligned"
    if nest and isinstance(step, ComputeAt) and nest.stage.reducer:
        return "a reduction can share only the loops of a stage that it follows; use consume_at"
    if nest and isinstance(step, Bind) and step.to == Owner.BLOCK and nest.stage.scan_axis:
        is_along = any(loop.name == step.loop and nest.folds(loop) for loop in nest.loops)
        return "its programs cannot wait for each other's totals" if is_along else None
    return None


def _step_to_odd_warps(schedule: Schedule, root: str) -> Step:
    """Return the step that made a kernel's number of warps no power of two.

    A loop keeps its name when `rfactor` moves it to another stage, so the step may name a stage outside the kernel.
    """
    members = {nest.name: nest for nest in schedule.nests if schedule.nests.root(nest).name == root}
    loops = (loop for nest in members.values() for loop in nest.loops if loop.owner is Owner.WARP)
    odd = {loop.name for loop in loops if loop.extent.bit_count() > 1}
    steps = [step for step in schedule.steps if _owner(step) == Owner.WARP and step.as_dict()["loop"] in odd]
    return min(steps, key=lambda step: step.stage not in members)

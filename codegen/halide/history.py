"""Replaying a schedule's steps: which Halide cannot express, and how the others cut each stage's loops."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from loopwright.codegen.halide.algorithm import Algorithm, Form, Needs
from loopwright.codegen.halide.boxes import uneven
from loopwright.codegen.halide.folds import can_factor
from loopwright.codegen.halide.loops import Cut, Script
from loopwright.ir.algebra.dtypes import FLOAT64
from loopwright.ir.loops import steps
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.loops.steps.base import Step
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ExportError

_HINTS: Final = (steps.Stream, steps.Prefix, steps.Occupy, steps.Snake, steps.Bound, steps.Skip)
"""The steps that are dropped, since they change only the speed of Loopwright's own code."""
_TRANSLATED: Final = (
    steps.Split, steps.Fuse, steps.Reorder, steps.Bind, steps.Unroll, steps.Vectorize, steps.Rfactor, steps.Inline,
    steps.ComputeAt, steps.Cache, steps.Scatter, steps.Privatize,
)  # fmt: skip


def refusal(step: Step | str, reason: str) -> ExportError:
    return ExportError(f"Halide cannot express {step}: {reason}. `tune --for halide` searches only what it can")


@dataclass
class Shaping:
    """What the steps did to one nest."""

    origin: str | None
    """The pipeline's stage that it computes all or part of. A cache has none."""
    axes: dict[str, str]
    """The Var of each of its axes."""
    state: str | None = None
    domain: dict[str, str] = field(default_factory=dict)
    """The RVar of each loop that combines terms."""
    script: Script = field(default_factory=Script)
    """The directives so far. They split and fuse the loops in `domain`, and must come before any others."""
    first_loops: dict[str, str] = field(default_factory=dict)
    """The Var of each loop that does not combine terms, before the `cuts`."""
    cuts: list[Cut] = field(default_factory=list)
    placing: Step | None = None
    shaped_by: dict[str, Step] = field(default_factory=dict)
    """The last step to name each loop, for errors."""

    def culprit(self, loops: Collection[str], stage: str) -> Step | str:
        """Return the step to name in an error when something about these loops cannot be expressed."""
        found = [step for loop, step in self.shaped_by.items() if loop in loops]
        return found[-1] if found else self.placing or f"the order of the loops of {stage!r}"


class History(NamedTuple):
    shapings: dict[str, Shaping]
    inlined: list[str]
    dropped: list[Step]
    replaced: set[str]
    """The nests of each scatter that Halide takes in order, and those placed in them. Their steps are left out."""


def needs_of(schedule: Schedule) -> Needs:
    """Return what a schedule needs of the algorithm. The first step on a scatter decides its form."""
    first = {step.stage: step for step in reversed(schedule.steps)}
    forms = {stage.name: _form(stage, first[stage.name]) for stage in schedule.pipeline.stages if stage.name in first}
    moved = {step.stage for step in schedule.steps if isinstance(step, steps.Inline | steps.ComputeAt)}
    return Needs(_tail_clamp(schedule), forms, moved, uneven(schedule))


def _form(stage: Stage, step: Step) -> Form:
    """Return the form of a scatter whose first step is `step`.

    Halide 21 has atomic instructions only for sums. For the rest it loops over a compare-and-swap, but computes the new
    value from a second load, and so can lose terms. Those scatters are ordered.
    """
    if isinstance(step, steps.Scatter) and stage.reducer and stage.reducer.kind == "sum":
        return Form.ORDERED if stage.body[0].dtype is FLOAT64 else Form.ATOMIC
    return Form.ORDERED if isinstance(step, steps.Scatter | steps.Sort) else Form.DENSE


def _tail_clamp(schedule: Schedule) -> str | None:
    """Return the Halide function with which to clamp RVars, or None if no reduction has a tail.

    After `rfactor`, Halide can lose sight of a tail's guard, and it computes producers outside that guard.
    """
    nests = schedule.nests
    if not any(nest.guards(reduces=True) for nest in nests):
        return None
    is_inlined = any(stage.reducer and stage.name not in nests.by_name for stage in schedule.pipeline.stages)
    is_placed = any(n.place.depth > nests[n.place.parent].reduction_depth for n in nests if n.place)
    return "clamp" if is_inlined or is_placed else "unsafe_promise_clamped"


def replay(schedule: Schedule, algorithm: Algorithm) -> History:
    """Apply the steps one by one and record what each does to its nest. Raise at the first that Halide lacks."""
    history, nests = History({}, [], [], set()), LoopForest.of(schedule.pipeline)
    for name, funcs in algorithm.stages.items():
        axes, domain = ({axis.name: text for axis, text in named.items()} for named in (funcs.axes, funcs.domain))
        loops = {axis: var for axis, var in axes.items() if axis not in domain}
        history.shapings[name] = Shaping(name, axes, funcs.state, domain, first_loops=loops)
    for step in schedule.steps:
        if isinstance(step, _HINTS) and step.stage not in history.replaced:
            history.dropped.append(step)
            continue
        after = step.apply(nests)
        known, host = algorithm.stages.get(step.stage), step.consumer if isinstance(step, steps.ComputeAt) else None
        if (known and known.form is Form.ORDERED) or not history.replaced.isdisjoint([step.stage, host]):
            history.replaced.update(after.by_name.keys() - nests.by_name.keys(), [step.stage])
        elif reason := _obstacle(step, nests, after):
            raise refusal(step, reason)
        else:
            _record(step, nests, after, history, algorithm)
        nests = after
    return history


def _obstacle(step: Step, before: LoopForest, after: LoopForest) -> str | None:
    """Return why Halide cannot express a step, or None if it can."""
    nest = before[step.stage]
    unproved = f"it cannot prove that the reducer of {nest.name!r} may take its terms in any order"
    match step:
        case steps.Bind(to=Owner.CLUSTER) | steps.Rfactor(across=Owner.CLUSTER):
            return "it has no clusters"
        case steps.Bind() if nest.folds(nest.loop(step.loop)):
            return "it runs a scan's terms one after another"
        case steps.Rfactor() if not can_factor(nest.stage):
            return unproved
        case steps.Reorder() if not can_factor(nest.stage) and _folding(nest) != _folding(after[nest.name]):
            return unproved
        case steps.Inline() if nest.stage.reducer and before.is_output(nest.name):
            return "it computes a reduction in one place, and this one is an output too"
        case steps.Inline() | steps.ComputeAt() if nest.name not in {s.name for s in before.pipeline.stages}:
            return "only the pipeline's own stages can be moved"
        case steps.Inline() if before.children(nest.name) or any(
            r.place and r.place.memory for r in _caches(before, nest)
        ):
            return "inline a stage before it is cached"
        case steps.Cache() if step.memory == "parked" or step.swizzle or step.pad:
            return "its buffers are not parked, padded or swizzled"
        case steps.ComputeAt(memory="parked"):
            return "its buffers are not parked"
        case steps.Privatize() if step.copies > 1:
            return "a block keeps one copy of a scatter's result"
        case steps.Privatize() | steps.Cache() | steps.ComputeAt() if any(
            x.private_copies and after.children(x.name) for x in after
        ):
            return "no stage can be placed in a scatter that has private copies"
        case steps.ConsumeAt():
            return "it places a producer in its consumer's loops, as compute_at does, and never the other way"
        case steps.Chain():
            return "it has no way to keep one reduction's results in registers for the next"
        case steps.Rescale() | steps.Partition() | steps.Outline() | steps.Clone():
            return "the export keeps the pipeline's own stages, and this step makes others"
    return None if isinstance(step, _TRANSLATED) else "it has no such directive"


def _caches(nests: LoopForest, nest: Nest) -> list[Nest]:
    traced = {stage.name for stage in nests.pipeline.stages}
    return [reader for reader in nests.readers(nest.name) if reader.name not in traced and not reader.stage.reducer]


def _folding(nest: Nest) -> list[str]:
    return [loop.name for loop in nest.loops if nest.folds(loop)]


def _record(step: Step, before: LoopForest, after: LoopForest, history: History, algorithm: Algorithm) -> None:
    shaping, nest = history.shapings[step.stage], before[step.stage]
    created = next((name for name in after.by_name if name not in before.by_name), "")
    match step:
        case steps.Split() | steps.Fuse():
            _cut(step, nest, after[nest.name], shaping, algorithm)
        case steps.Rfactor() if created:
            history.shapings[created] = _partial(step.loop, after[created], after[nest.name], shaping, algorithm)
        case steps.Rfactor() | steps.Bind() | steps.Unroll() | steps.Vectorize():
            shaping.shaped_by[step.loop] = step
        case steps.Inline():
            history.inlined.append(step.stage)
        case steps.ComputeAt():
            coordinates, shaping.placing = after[nest.name].coordinates, step
            loops = {axis.name: coordinates[axis].as_var for axis in nest.stage.reduce_axes}
            renamed = {var.name: shaping.domain.pop(axis) for axis, var in loops.items() if var}
            shaping.domain = shaping.domain | renamed
        case steps.Cache():
            history.shapings[created] = Shaping(None, {}, placing=step)
        case steps.Scatter():
            if created:  # the stage itself now only finishes the totals
                history.shapings[step.stage] = Shaping(step.stage, shaping.axes, first_loops=dict(shaping.axes))
            history.shapings[created or step.stage] = shaping
            shaping.first_loops, shaping.domain = shaping.domain, {}
        case steps.Privatize():
            shaping.placing = step


def _cut(step: steps.Split | steps.Fuse, before: Nest, after: Nest, shaping: Shaping, algorithm: Algorithm) -> None:
    old = (step.loop,) if isinstance(step, steps.Split) else tuple(step.loops)
    first = before.loop(old[0])
    if isinstance(step, steps.Split):
        inner = after.loops[after.depth_inside(step.loop)].name
        cut = Cut(old, inner, step.factor, first.extent % step.factor == 0)
    else:
        cut = Cut(old, after.loops[before.loops.index(first)].name)
    shaping.shaped_by.update(dict.fromkeys((*old, cut.new), step))
    if not before.folds(first):
        shaping.cuts.append(cut)
        return
    # An RVar's tail is always guarded, and each new one needs a name of its own.
    domain, names, update = shaping.domain, algorithm.names, f"{shaping.state}.update()"
    if cut.factor:
        whole, outer, inner = domain[old[0]], names.reduction_variable(old[0]), names.reduction_variable(cut.new)
        shaping.script.add(update, "split", whole, outer, inner, cut.factor)
        domain.update({old[0]: outer, cut.new: inner})
        return
    fused = domain.pop(old[-1])
    for loop in reversed(old[:-1]):
        inner, fused = fused, names.reduction_variable(cut.new)
        shaping.script.add(update, "fuse", inner, domain.pop(loop), fused)
    domain[cut.new] = fused


def _partial(loop: str, partial: Nest, final: Nest, shaping: Shaping, algorithm: Algorithm) -> Shaping:
    """Record an `rfactor` across blocks, and return the shaping of the partial results.

    The loops move to Halide's intermediate Func, and the stage starts afresh with the one RVar that is left.
    """
    func = algorithm.names.new(partial.name)
    part, factored = algorithm.names.variable("part", shaping.axes.values()), shaping.domain.pop(loop)
    shaping.script.define(func, f"{shaping.state}.update().rfactor({factored}, {part})")
    axes = {partial.stage.axes[0].name: part, **shaping.axes}
    # An earlier cut may have used the same name for another loop.
    first_loops, cuts = {**shaping.first_loops, f"\0{part}": part}, [*shaping.cuts, Cut((f"\0{part}",), loop)]
    moved = Shaping(shaping.origin, axes, func, shaping.domain, Script(), first_loops, cuts, None, shaping.shaped_by)
    shaping.domain, shaping.first_loops = {final.loops[-1].name: factored}, dict(shaping.axes)
    shaping.cuts, shaping.shaped_by = [], {}
    return moved

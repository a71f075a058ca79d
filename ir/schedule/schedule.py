"""A schedule: a pipeline, a target, and the steps that say how the pipeline runs on the target."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec

from loopwright.ir.algebra.sizes import Size
from loopwright.ir.hardware.target import DEFAULT_TARGET, Target, as_target
from loopwright.ir.loops import steps as step
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.nest import Nest
from loopwright.ir.pipeline.pipeline import Pipeline, pipeline_from_json
from loopwright.ir.pipeline.serialization import compact_json, encode_pipeline, parsed_part
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.plan.nodes import Plan
from loopwright.ir.plan.planner import make_plan
from loopwright.ir.plan.text import describe_plan
from loopwright.ir.schedule.serialization import (
    StoredSchedule,
    decode_step,
    decode_target,
    parse_schedule,
    schedule_to_json,
)
from loopwright.support import limits
from loopwright.support.errors import ArgumentError, Error, FormatError, ScheduleError

if TYPE_CHECKING:
    import networkx as nx

Fields = ParamSpec("Fields")


def _method(step_class: Callable[Fields, step.Step]) -> Callable[Concatenate[Schedule, Fields], Schedule]:
    """Return the method of `Schedule` that applies a step. It has the parameters and the docstring of the class."""

    def method(self: Schedule, /, *args: Fields.args, **kwargs: Fields.kwargs) -> Schedule:
        return self.then(step_class(*args, **kwargs))

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [receiver, *inspect.signature(step_class).parameters.values()]
    vars(method)["__signature__"] = inspect.Signature(parameters, return_annotation="Schedule")
    method.__name__ = vars(step_class)["kind"]
    method.__qualname__, method.__doc__ = f"Schedule.{method.__name__}", step_class.__doc__
    return method


class Change(NamedTuple):
    """Some steps, and the nests that they changed."""

    steps: tuple[step.Step, ...]
    nests: tuple[Nest, ...]


class Case(NamedTuple):
    """A part of a pipeline's ranges, and the schedule of the kernel that runs there, whose own ranges may be wider."""

    sizes: tuple[Size, ...]
    schedule: Schedule

    def __str__(self) -> str:
        return ", ".join(f"{size.name} {size.words}" for size in self.sizes) or "always"


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """How a pipeline runs on a target, as an immutable list of steps.

    Each step's method returns a new schedule, or raises an error that says why the step is not legal. With no steps,
    one thread runs each stage, in a launch of its own. What depends on all the steps together, such as the size of a
    block, is checked when the schedule is built.

    A schedule that `tune` found for a range of sizes has no steps of its own, but `cases`. A call takes the first that
    has its sizes.
    """

    pipeline: Pipeline
    target: Target
    steps: tuple[step.Step, ...]
    nests: LoopForest = field(compare=False)
    cases: tuple[Case, ...] = ()

    def __init__(self, pipeline: Pipeline, target: str | Target = DEFAULT_TARGET) -> None:
        if not isinstance(pipeline, Pipeline):
            raise ArgumentError(f"expected a pipeline made by trace, not {type(pipeline).__name__}")
        pipeline.check_at_most()
        vars(self).update(pipeline=pipeline, target=as_target(target), steps=(), nests=LoopForest.of(pipeline))

    def choosing(self, cases: Iterable[Case]) -> Schedule:
        """Return the schedule that chooses among these cases at run time. This method is internal."""
        chooser = Schedule(self.pipeline, self.target)
        vars(chooser)["cases"] = tuple(cases)
        return chooser

    @property
    def kernels(self) -> tuple[Schedule, ...]:
        """The distinct schedules of its cases or, if it has none, itself."""
        return tuple(dict.fromkeys(case.schedule for case in self.cases)) or (self,)

    @property
    def all_cases(self) -> tuple[Case, ...]:
        """Its cases or, if it has none, one for all its sizes. This property is internal."""
        return self.cases or (Case(tuple(self.pipeline.sizes.values()), self),)

    @property
    def choices(self) -> list[str]:
        """A line for each case, that says which of its kernels runs there. This property is internal."""
        return [f"{case}: choice {self.kernels.index(case.schedule) + 1}" for case in self.cases]

    def on(self, pipeline: Pipeline) -> Schedule:
        """Apply the same steps to the same computation at other sizes, or over a range of them."""
        self._require_steps()
        return functools.reduce(Schedule.then, self.steps, Schedule(pipeline, self.target))

    def at(self, /, **sizes: int) -> Schedule:
        """Return the steps that run at these sizes, as a schedule of fixed shapes."""
        pipeline = self.pipeline.at(**sizes)
        if pipeline.sizes:
            raise ArgumentError(f"give the size {next(iter(pipeline.sizes))!r} too")
        return self.kernel_for(sizes).on(pipeline)

    def kernel_for(self, sizes: Mapping[str, int]) -> Schedule:
        """Return the one of its kernels that runs at these sizes. This method is internal."""
        for case in self.all_cases:
            if all(size.has(sizes[size.name]) for size in case.sizes):
                return case.schedule
        raise ArgumentError(f"the schedule has no kernel for {sizes}")

    def _require_steps(self) -> None:
        if self.cases:
            raise ArgumentError("this schedule chooses among kernels at run time; take one of its `kernels`")

    def stage(self, name: str) -> Stage:
        """Return the stage of this name, as the steps so far have left it."""
        return self.nests[name].stage

    def then(self, new: step.Step) -> Schedule:
        """Apply a step that is given as an object. This method is internal."""
        self._require_steps()
        return self._after((new,), new.apply(self.nests))

    def since(self, earlier: Schedule) -> Change:
        """Return what the last steps did, if they added and removed no stage. This method is internal."""
        changed = tuple(nest for nest in self.nests if nest is not earlier.nests.by_name[nest.name])
        return Change(self.steps[len(earlier.steps) :], changed)

    def repeating(self, change: Change) -> Schedule:
        """Make a change again, unchecked. All that its steps read must be as it was. This method is internal."""
        return self._after(change.steps, self.nests.updated(*change.nests))

    def _after(self, steps: tuple[step.Step, ...], nests: LoopForest) -> Schedule:
        limits.STEPS.check("the schedule", len(self.steps) + len(steps), ScheduleError)
        after = object.__new__(Schedule)
        vars(after).update(pipeline=self.pipeline, target=self.target, steps=self.steps + steps, nests=nests)
        return after

    split = _method(step.Split)
    fuse = _method(step.Fuse)
    peel = _method(step.Peel)
    wrap = _method(step.Wrap)
    reorder = _method(step.Reorder)
    bind = _method(step.Bind)
    unroll = _method(step.Unroll)
    vectorize = _method(step.Vectorize)
    snake = _method(step.Snake)
    rfactor = _method(step.Rfactor)
    inline = _method(step.Inline)
    clone = _method(step.Clone)
    narrow = _method(step.Narrow)
    pick = _method(step.Pick)
    uncentre = _method(step.Uncentre)
    merge = _method(step.Merge)
    rescale = _method(step.Rescale)
    roll_up = _method(step.RollUp)
    scatter = _method(step.Scatter)
    privatize = _method(step.Privatize)
    sort = _method(step.Sort)
    bound = _method(step.Bound)
    skip = _method(step.Skip)
    restrict = _method(step.Restrict)
    reverse = _method(step.Reverse)
    presort = _method(step.Presort)
    chunk = _method(step.Chunk)
    outline = _method(step.Outline)
    compute_at = _method(step.ComputeAt)
    consume_at = _method(step.ConsumeAt)
    chain = _method(step.Chain)
    overlap = _method(step.Overlap)
    partition = _method(step.Partition)
    separate = _method(step.Separate)
    unflatten = _method(step.Unflatten)
    flatten = _method(step.Flatten)
    cache = _method(step.Cache)
    cache_input = _method(step.CacheInput)
    cache_output = _method(step.CacheOutput)
    reuse = _method(step.Reuse)
    stream = _method(step.Stream)
    store_tiles = _method(step.StoreTiles)
    prefetch = _method(step.Prefetch)
    pack = _method(step.Pack)
    lengthen = _method(step.Lengthen)
    unscale = _method(step.Unscale)
    sum_integers = _method(step.SumIntegers)
    join = _method(step.Join)
    roll = _method(step.Roll)
    scale_blocks = _method(step.ScaleBlocks)
    hoist_checks = _method(step.HoistChecks)
    tensorize = _method(step.Tensorize)
    prefetch_fragments = _method(step.PrefetchFragments)
    persist = _method(step.Persist)
    prefix = _method(step.Prefix)
    occupy = _method(step.Occupy)

    @cached_property
    def plan(self) -> Plan:
        """The launches that run the schedule, with their loops, buffers and barriers."""
        self._require_steps()
        return make_plan(self.nests, self.target)

    def graph(self) -> nx.DiGraph[str]:
        """Return the plan as a graph of launches, loops, statements and buffers, all with the same attributes.

        Every attribute is a number.
        """
        from loopwright.ir.plan.graph import plan_graph

        return plan_graph(self.plan)

    def to_json(self) -> str:
        """Return the pipeline, the target and the steps as JSON, which `from_json` reads."""
        kernels = self.kernels if self.cases else ()
        stored = [(self._ranges_of(each), each.steps) for each in kernels]
        cases = [(case.sizes, kernels.index(case.schedule)) for case in self.cases]
        return schedule_to_json(self.pipeline, self.target, self.steps, stored, cases)

    def _ranges_of(self, kernel: Schedule) -> list[Size]:
        """A size that a kernel has fixed is no longer in its pipeline, but it is in each of its cases."""
        case = next(case for case in self.cases if case.schedule == kernel)
        return [kernel.pipeline.sizes.get(size.name, size) for size in case.sizes]

    @staticmethod
    def from_json(text: str | bytes) -> Schedule:
        """Read a stored schedule. Its steps are applied again, so each is checked again."""
        pipeline, stored = parse_schedule(text)
        schedule = _replayed(pipeline, stored.target, stored.steps)
        return schedule.choosing(_stored_cases(pipeline, stored)) if stored.cases else schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        parts = f"{len(self.kernels)} kernel(s) for a range" if self.cases else f"{len(self.steps)} steps"
        return f"<schedule of {self.pipeline.name} for {self.target.name}: {parts}>"

    def __str__(self) -> str:
        if self.cases:
            kernels = (f"choice {number}:\n{kernel}" for number, kernel in enumerate(self.kernels, 1))
            return "\n\n".join(["\n".join(self.choices), *kernels])
        try:
            return describe_plan(self.plan, self.nests)
        except ScheduleError as error:
            return "\n".join([f"not yet a legal schedule: {error}", *map(str, self.steps)])


def steps_to_json(schedule: Schedule) -> str:
    return compact_json([step.as_dict() for step in schedule.steps])


def subject_to_json(pipeline: Pipeline, target: Target) -> tuple[str, str]:
    """Return the two pieces of JSON that say what a record's steps apply to."""
    return compact_json(encode_pipeline(pipeline)), compact_json(asdict(target))


def schedule_from_parts(pipeline: str, target: str, steps: str) -> Schedule:
    """Replay a schedule from the three pieces of JSON that a record holds."""
    return _replayed(
        pipeline_from_json(pipeline), parsed_part("target", target, dict), parsed_part("steps", steps, list)
    )


def _stored_cases(pipeline: Pipeline, stored: StoredSchedule) -> list[Case]:
    try:
        ranges = [{size.name: size.decoded() for size in kernel.sizes} for kernel in stored.kernels]
        kernels = [
            _replayed(pipeline.at(**own), stored.target, x.steps) for own, x in zip(ranges, stored.kernels, strict=True)
        ]
        cases = []
        for number, case in enumerate(stored.cases, 1):
            sizes = tuple(size.decoded() for size in case.sizes)
            if case.kernel >= len(kernels) or [size.name for size in sizes] != [*pipeline.sizes]:
                raise FormatError(f"case {number} must name one of the kernels, and each size in order")
            if not all(ranges[case.kernel].get(size.name, pipeline.sizes[size.name]).holds(size) for size in sizes):
                raise FormatError(f"case {number} has sizes for which its kernel is not compiled")
            cases.append(Case(sizes, kernels[case.kernel]))
    except Error as error:
        raise FormatError(f"the schedule's kernels or cases are damaged: {error}") from None
    return cases


def _replayed(pipeline: Pipeline, target: Mapping[str, Any], steps: Sequence[Any]) -> Schedule:
    limits.STEPS.check("the schedule", len(steps))
    schedule = Schedule(pipeline, decode_target(target))
    for number, entry in enumerate(steps, 1):
        try:
            schedule = schedule.then(decode_step(entry))
        except Error as error:
            raise FormatError(f"the schedule is damaged at step {number}: {error}") from None
    return schedule

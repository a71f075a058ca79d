"""A schedule: a pipeline, a target, and the steps that say how to run the one on the other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from loopwright.ir.hardware.target import DEFAULT_TARGET, Target, as_target
from loopwright.ir.loops import steps as step
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.pipeline import Pipeline, pipeline_from_json
from loopwright.ir.pipeline.serialization import compact_json, parsed_part
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.plan.nodes import Plan
from loopwright.ir.plan.planner import make_plan
from loopwright.ir.plan.text import describe_plan
from loopwright.ir.schedule.serialization import decode_step, decode_target, parse_schedule, schedule_to_json
from loopwright.support import limits
from loopwright.support.errors import ArgumentError, Error, FormatError, ScheduleError

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """Immutable: each step returns a new schedule, or raises an error that says why the step is not legal.

    With no steps, one thread runs each stage, in a launch of its own. What depends on all the steps together, such
    as the size of a block, is checked when the schedule is built.
    """

    pipeline: Pipeline
    target: Target
    steps: tuple[step.Step, ...]
    nests: LoopForest = field(compare=False)

    def __init__(self, pipeline: Pipeline, target: str | Target = DEFAULT_TARGET) -> None:
        if not isinstance(pipeline, Pipeline):
            raise ArgumentError(f"expected a pipeline made by trace, not {type(pipeline).__name__}")
        vars(self).update(pipeline=pipeline, target=as_target(target), steps=(), nests=LoopForest.of(pipeline))

    def stage(self, name: str) -> Stage:
        """What the stage of this name computes, after the steps so far."""
        return self.nests[name].stage

    def then(self, new: step.Step) -> Schedule:
        """Internal: apply a step that is given as data."""
        limits.STEPS.check("the schedule", len(self.steps) + 1, ScheduleError)
        after, nests = object.__new__(Schedule), new.apply(self.nests)
        vars(after).update(pipeline=self.pipeline, target=self.target, steps=(*self.steps, new), nests=nests)
        return after

    def split(self, stage: str, loop: str, factor: int, inner: str | None = None) -> Schedule:
        """Put a new loop of `factor` iterations, named `inner`, inside `loop`, which keeps its name.

        The factor need not divide: `k in 0..100` by 32 gives `k in 0..4` around `k_inner in 0..32`, and a masked tail.
        """
        return self.then(step.Split(stage, loop, factor, inner))

    def fuse(self, stage: str, loops: Sequence[str], name: str | None = None) -> Schedule:
        """Replace adjacent loops, all reductions or none, by one: `i in 0..5` and `j in 0..7` give `i_j in 0..35`."""
        return self.then(step.Fuse(stage, _names(loops), name))

    def peel(self, stage: str, loop: str, tensor: str, multiple: int, *, read: int = 0) -> Schedule:
        """Start a contiguous loop early, at the last element of `tensor` whose address is a `multiple` of elements.

        Rows of any width can then be split into aligned vectors, and what lies before and after a row is masked.
        `tensor` may be the stage itself, to align its stores. `read` picks among several reads of the tensor.
        """
        return self.then(step.Peel(stage, loop, tensor, multiple, read))

    def reorder(self, stage: str, loops: Sequence[str]) -> Schedule:
        """Put these loops in this order, outermost first, in the places that they hold now."""
        return self.then(step.Reorder(stage, _names(loops)))

    def bind(self, stage: str, loop: str, to: str) -> Schedule:
        """Give each iteration of an output loop its own "block", block of a "cluster", "warp" or "lane".

        Loops of one owner multiply. A scan's loop may be bound too: its blocks then pass on their totals in one launch.
        """
        return self.then(step.Bind(stage, loop, to))

    def unroll(self, stage: str, loop: str) -> Schedule:
        """Unroll a loop fully, so that values indexed by it can stay in registers."""
        return self.then(step.Unroll(stage, loop))

    def vectorize(self, stage: str, loop: str) -> Schedule:
        """Unroll the innermost loop, and move up to 16 bytes at once where an access is contiguous and aligned."""
        return self.then(step.Vectorize(stage, loop))

    def snake(self, stage: str, loop: str) -> Schedule:
        """In a register tile, run the loops inside `loop` backwards every other time, so a turn keeps its operand."""
        return self.then(step.Snake(stage, loop))

    def rfactor(self, stage: str, loop: str, across: str, name: str | None = None) -> Schedule:
        """Keep a partial state for each iteration of a loop, across "register", "lane", "warp", "cluster" or "block".

        Lanes combine by shuffles, warps through shared memory, and the blocks of a cluster through each other's. Across
        blocks, the loops move to a new stage, `name` or `<stage>_partial`, and `stage` becomes a fresh reduction of
        its results in a second launch. Across "serial" does the same, and leaves the loop for later steps to shape.
        """
        return self.then(step.Rfactor(stage, loop, across, name))

    def inline(self, stage: str) -> Schedule:
        """Compute an elementwise stage, or a reduction of up to 16 terms, afresh wherever it is read.

        An output is still written by its own loops.
        """
        return self.then(step.Inline(stage))

    def merge(self, stage: str, into: str) -> Schedule:
        """Make a reduction part of the earlier reduction `into`, over the same axes, so that one pass serves both.

        If `stage` reads `into`, it must sum `exp(x - max)`, with or without a weight, or `(x - mean) ** 2`. The two
        then become an online reducer, or Welford's.
        """
        return self.then(step.Merge(stage, into))

    def roll_up(self, stage: str, finer: str) -> Schedule:
        """Make a reduction from the states of `finer`, which folds the same terms over fewer axes."""
        return self.then(step.RollUp(stage, finer))

    def chunk(self, stage: str, length: int) -> Schedule:
        """Scan in three stages, so that no block waits for another.

        `<stage>_chunks` scans each run of `length` terms, `<stage>_carries` their totals, and `stage` joins the two.
        """
        return self.then(step.Chunk(stage, length))

    def outline(self, stage: str, part: int) -> Schedule:
        """The inverse of `inline`: make a stage, `<stage>_part`, of a part of the expression. Operands count first."""
        return self.then(step.Outline(stage, part))

    def compute_at(self, stage: str, consumer: str, loop: str | None, memory: str | None = None) -> Schedule:
        """In each iteration of `loop` of `consumer`, first compute the box of `stage` that the iteration reads.

        The box stays in registers if every thread reads only what it made, and otherwise goes to shared memory.
        `memory="shared"` insists on that; with `"register"`, the stage takes over the consumer's inner loops.
        """
        return self.then(step.ComputeAt(stage, consumer, loop, memory))

    def consume_at(self, stage: str, producer: str, loop: str | None) -> Schedule:
        """In each iteration of `loop` of `producer`, go on to compute `stage` from the results just made.

        The stage takes over the producer's inner loops and threads, and has a fresh loop for each other axis. It may
        also be a sibling, which reads what the producer reads. If it reduces over the producer's outer loops, it
        keeps its state across them; across blocks, that makes a stage `<stage>_partial`, as `rfactor` does.
        """
        return self.then(step.ConsumeAt(stage, producer, loop))

    def cache(
        self,
        stage: str,
        tensor: str,
        loop: str | None,
        memory: str = "shared",
        *,
        name: str | None = None,
        read: int = 0,
        order: Sequence[str] | None = None,
        pad: int = 0,
        swizzle: int = 0,
    ) -> Schedule:
        """In each turn of `loop`, copy what `stage` reads of `tensor` to "shared", "register" or "parked" memory.

        The copy is a stage, `name` or `<tensor>_<memory>`, over the reader's axes. In shared memory it has fresh
        loops; `order` lists its axes as they lie there, and `pad` adds elements to each row. Or `swizzle` cuts it
        into panels of that many bytes a row, as the TMA and the tensor cores need. In registers it takes over the
        reader's inner loops, and so it does when parked: in shared memory, each thread with its own part.
        `read` picks among several reads of the tensor.
        """
        in_order = None if order is None else _names(order)
        return self.then(step.Cache(stage, tensor, loop, memory, name, read, in_order, pad, swizzle))

    def cache_output(self, stage: str, name: str | None = None) -> Schedule:
        """Move a stage's work to a new one, `name` or `<stage>_local`, and leave `stage` to copy its results out.

        With `compute_at`, the results are then made in one layout and stored in another.
        """
        return self.then(step.CacheOutput(stage, name))

    def reuse(self, stage: str, copy: str, *, read: int = 0) -> Schedule:
        """Read from `copy`, another stage's cache, the elements that it holds."""
        return self.then(step.Reuse(stage, copy, read))

    def stream(self, stage: str, tensor: str) -> Schedule:
        """Tell the caches not to keep an input that the stage reads, or with its own name, what it writes."""
        return self.then(step.Stream(stage, tensor))

    def store_tiles(self, stage: str) -> Schedule:
        """Have each warp gather boxes of the stage's results in shared memory, and the TMA write them out."""
        return self.then(step.StoreTiles(stage))

    def prefetch(self, stage: str, slots: int = 2, engine: str = "registers") -> Schedule:
        """Run a placed stage ahead of its loop, into a ring of `slots` buffers.

        Values pass through "registers", which gives two slots; or they go straight to shared memory, by "async" copies
        of each thread or by the "tma". The TMA is driven by a warp of its own, and a tile that all blocks of a cluster
        need is loaded once for all of them. With one slot, an "async" copy is awaited at once, and may be parked.
        """
        return self.then(step.Prefetch(stage, slots, engine))

    def pack(
        self,
        stage: str,
        operand: int,
        *,
        name: str | None = None,
        order: Sequence[str] | None = None,
        multiple: int = 1,
        rounded: bool = False,
    ) -> Schedule:
        """Make a stage, `name` or `<tensor>_packed`, of an operand of the terms: of `a @ b`, 0 is `a` and 1 is `b`.

        It has the reader's axes, in `order`, and its rows are padded to a `multiple` of elements. A narrow value that
        is computed stays float32 unless it is `rounded` to its own type, as the tensor cores need it.
        """
        return self.then(step.Pack(stage, operand, name, None if order is None else _names(order), multiple, rounded))

    def unscale(self, stage: str, name: str | None = None) -> Schedule:
        """Take the factors that all terms share out of a sum, which moves to `name` or `<stage>_unscaled`."""
        return self.then(step.Unscale(stage, name))

    def tensorize(self, stage: str, instruction: str) -> Schedule:
        """Give the three innermost loops of a sum of products, rows, columns and terms, to "mma" or "wgmma".

        Their extents are 16 or 64; a multiple of 8, up to 16 or 256; and 32 bytes' worth. They become the loops over
        warps, lanes and registers in which the instruction leaves its result. Then cache each factor, swizzled.
        """
        return self.then(step.Tensorize(stage, instruction))

    def persist(self, stage: str, blocks: int) -> Schedule:
        """Launch only this many blocks or clusters. The block loops become `worker` and `tile`, which each runs."""
        return self.then(step.Persist(stage, blocks))

    def prefix(self, stage: str, text: str) -> Schedule:
        """Start the name of a stage's kernel with `text`. NVIDIA's assembler orders code differently for "cutlass"."""
        return self.then(step.Prefix(stage, text))

    def occupy(self, stage: str, blocks: int) -> Schedule:
        """Cap the registers of a stage's kernel so that this many of its blocks fit on one SM."""
        return self.then(step.Occupy(stage, blocks))

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.nests, self.target)

    def graph(self) -> nx.DiGraph[str]:
        """The plan as a graph of launches, loops, statements and buffers, all with the same numeric attributes."""
        from loopwright.ir.plan.graph import plan_graph

        return plan_graph(self.plan)

    def to_json(self) -> str:
        return schedule_to_json(self.pipeline, self.target, self.steps)

    @staticmethod
    def from_json(text: str | bytes) -> Schedule:
        """Replay a stored schedule."""
        return _replayed(*parse_schedule(text))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<schedule of {self.pipeline.name} for {self.target.name}: {len(self.steps)} steps>"

    def __str__(self) -> str:
        try:
            return describe_plan(self.plan, self.nests)
        except ScheduleError as error:
            return "\n".join([f"not yet a legal schedule: {error}", *map(str, self.steps)])


def steps_to_json(schedule: Schedule) -> str:
    return compact_json([step.as_dict() for step in schedule.steps])


def schedule_from_parts(pipeline: str, target: str, steps: str) -> Schedule:
    """Replay a schedule from the three pieces of JSON that a record holds."""
    return _replayed(
        pipeline_from_json(pipeline), parsed_part("target", target, dict), parsed_part("steps", steps, list)
    )


def _replayed(pipeline: Pipeline, target: Mapping[str, Any], steps: Sequence[Any]) -> Schedule:
    limits.STEPS.check("the schedule", len(steps))
    schedule = Schedule(pipeline, decode_target(target))
    for number, entry in enumerate(steps, 1):
        try:
            schedule = schedule.then(decode_step(entry))
        except Error as error:
            raise FormatError(f"the schedule is damaged at step {number}: {error}") from None
    return schedule


def _names(names: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(names, Iterable):
        raise ScheduleError(f"expected a list of names, not {names!r}")
    return (names,) if isinstance(names, str) else tuple(names)

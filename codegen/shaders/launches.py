"""A launch made ready for a shading language, or refused with the reason."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from loopwright.codegen.common.refusals import require_ordinary_stages
from loopwright.codegen.kernel_ir import For, Function, If, Issue, Let, Program, Statement, nested
from loopwright.codegen.shaders.convergence import converged
from loopwright.codegen.shaders.forms import Use, uses
from loopwright.codegen.shaders.opacity import with_opaque_operands
from loopwright.codegen.shaders.unrolling import unrolled, values
from loopwright.ir.algebra.dtypes import FLOAT64
from loopwright.ir.hardware.target import ShaderTarget
from loopwright.ir.loops import steps
from loopwright.ir.loops.layout import Owner
from loopwright.ir.loops.nest import Engine
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.plan.nodes import Buffer
from loopwright.ir.plan.workgroups import Workgroup, shuffle_distance
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ExportError
from loopwright.support.integers import ceil_div

MAX_BUFFER_BYTES: Final = 2**32
"""A buffer must be smaller than this, because a shader's offsets and lengths have 32 bits."""
MOST_SELECTED_FIELDS: Final = 6
"""Each value and position of a selection takes a storage buffer, and a launch can count on only 8."""


@dataclass(frozen=True)
class Shader:
    name: str
    body: tuple[Statement, ...]
    uses: Mapping[Buffer, Sequence[Use]]
    workgroup: Workgroup
    aliases: Mapping[Buffer, Buffer]
    """For each shared buffer that is not declared, the one whose array it uses. Its uses are listed under that one."""

    @cached_property
    def bound(self) -> list[Buffer]:
        """The storage buffers by slot. Written ones come first, as Shader Model 5.0 has only `u0` to `u7` for them."""
        stored = (buffer for buffer in self.uses if buffer.memory.is_global)
        return sorted(stored, key=lambda buffer: buffer not in self.workgroup.written)

    def slot(self, buffer: Buffer) -> int:
        """Return a buffer's slot. Workgroup memory sorts after the last slot."""
        return self.bound.index(buffer) if buffer.memory.is_global else len(self.bound)

    @property
    def workgroups(self) -> tuple[int, int, int]:
        count = self.workgroup.count
        down = ceil_div(count, self.workgroup.target.dimension_workgroups)
        return ceil_div(count, down), down, 1


def loop_turns(statements: Sequence[Statement]) -> int:
    """Return the most loop iterations that one thread runs in these statements."""
    loops = sum(x.var.extent * (1 + loop_turns(x.body)) for x in statements if isinstance(x, For))
    return loops + sum(loop_turns(x.body + x.otherwise) for x in statements if isinstance(x, If))


def check_pipeline(pipeline: Pipeline, language: str) -> None:
    require_ordinary_stages(pipeline, language, MOST_SELECTED_FIELDS)


def shaders_of(program: Program, target: ShaderTarget, language: str) -> list[Shader]:
    check_pipeline(program.pipeline, language)
    for buffer in (*program.interface.buffers, *program.tables):
        if buffer.dtype is FLOAT64:
            raise _no_float64(language, buffer.tensor)
        if buffer.bytes >= MAX_BUFFER_BYTES:
            raise ExportError(f"{buffer.tensor!r} has {buffer.bytes} bytes, and a shader's buffer must be under 4 GiB")
    return [_shader(function, target, language) for function in program.functions]


def _shader(function: Function, target: ShaderTarget, language: str) -> Shader:
    def refusal(reason: str) -> ExportError:
        return ExportError(f"{language} cannot run {function.name}: {reason}; {_way_out(language)}")

    statements = list(nested(function.body))
    if any(value.dtype is FLOAT64 for statement in statements for value in values(statement)):
        raise _no_float64(language, function.name)
    if issue := next((statement for statement in statements if isinstance(statement, Issue)), None):
        raise refusal(f"it uses the instruction {issue.instruction.primitive}")
    if function.cluster_blocks > 1 or function.tickets:
        raise refusal("its blocks wait for each other")
    body = converged(with_opaque_operands(unrolled(function.body)))
    aliases = _aliases(function.shared_offsets)
    used = uses(body, aliases)
    written = {buffer for buffer, each in used.items() if any(use.writes for use in each)}
    widest = max((shuffle_distance(x.value) for x in statements if isinstance(x, Let)), default=0)
    workgroup = Workgroup(target, function.blocks, function.threads, used, written, widest)
    if excess := workgroup.excess():
        raise refusal(excess)
    return Shader(function.name, body, used, workgroup, aliases)


def _aliases(offsets: Mapping[Buffer, int]) -> dict[Buffer, Buffer]:
    """Map each buffer that starts where an earlier one does to that one."""
    first = {offset: buffer for buffer, offset in reversed(list(offsets.items()))}
    return {buffer: first[offset] for buffer, offset in offsets.items() if buffer != first[offset]}


def _way_out(language: str) -> str:
    return f"search with tune --for {language}"


def _no_float64(language: str, where: str) -> ExportError:
    return ExportError(
        f"{language} has no float64, and {where!r} needs it; use float32, and astype(np.float32) on integers before "
        "they meet a float or a division"
    )


def check_schedule(schedule: Schedule, language: str) -> None:
    """Raise an error that names the first step that "wgsl" or "hlsl" cannot express, if any.

    The printers see only the kernel IR, so they could not name the step.
    """
    check_pipeline(schedule.pipeline, language)
    so_far = Schedule(schedule.pipeline, schedule.target)
    for step in schedule.steps:
        if lacking := _lacking(step, so_far):
            raise ExportError(f"{language} cannot express {step}: shaders have no {lacking}; {_way_out(language)}")
        so_far = so_far.then(step)


def _lacking(step: steps.Step, before: Schedule) -> str | None:
    match step:
        case steps.Tensorize() | steps.ScaleBlocks():
            return "tensor cores"
        case steps.Chain() | steps.Rescale() | steps.Partition():
            return "chained products or running sums"
        case steps.Skip():
            return "loops that skip tiles"
        case steps.Scatter() | steps.Sort():
            return "scatters other than ordinary reductions"
        case steps.StoreTiles() | steps.Prefetch(engine=Engine.TMA):
            return "TMA"
        case steps.Prefetch(engine=Engine.ASYNC):
            return "asynchronous copies"
        case steps.Bind(to=Owner.CLUSTER) | steps.Rfactor(across=Owner.CLUSTER):
            return "clusters"
        case steps.Bind(to=Owner.BLOCK):
            loop = (nest := before.nests[step.stage]).loop(step.loop)
            return "way to wait for another workgroup" if nest.folds(loop) and loop.is_long else None
    return None

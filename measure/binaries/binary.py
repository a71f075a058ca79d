"""A schedule as machine code, with what is needed to launch it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from loopwright.codegen.cuda.nvrtc import Compiled, compile_cuda
from loopwright.codegen.cuda.printer import print_cuda
from loopwright.codegen.kernel_ir import Interface
from loopwright.codegen.lower import lower
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import CompileError, ExportError
from loopwright.support.file_cache import digest

if TYPE_CHECKING:
    from loopwright.measure.binaries.shader_binary import ShaderBinary


@dataclass(frozen=True)
class Binary:
    compiled: Compiled
    interface: Interface

    @property
    def code_hash(self) -> str:
        """A digest that is equal for schedules that run the same instructions on the same grids."""
        return digest(self.compiled.cubin, repr(self.interface.calls))

    def at(self, values: Mapping[str, Any]) -> Binary:
        """Return the same machine code, with the interface of the call that has these sizes and floats."""
        return Binary(self.compiled, self.interface.at(values))

    @property
    def registers(self) -> int:
        return self.compiled.registers

    @property
    def spill_bytes(self) -> int:
        return self.compiled.spill_bytes

    @property
    def shared_bytes(self) -> int:
        return max((call.shared_bytes for call in self.interface.calls), default=0)


Executable: TypeAlias = "Binary | ShaderBinary"


@dataclass(frozen=True)
class Built:
    """The result of compiling a schedule: a binary, or the compiler's error."""

    source_hash: str
    binary: Executable | None
    error: str = ""


CRASHED: Final = Built("", None, "the compiler crashed, or did not end")


def emit(schedule: Schedule) -> tuple[str, Interface]:
    """Return the CUDA source of a schedule, and the buffers and launches that it needs."""
    program = lower(schedule.plan, reports_bad_indices=True)
    return print_cuda(program), program.interface


def joined_source(schedule: Schedule) -> tuple[str, list[Interface]]:
    """Return one CUDA source with all the kernels of a schedule, and the interface of each."""
    programs = [
        lower(kernel.plan, reports_bad_indices=True, suffix=str(number) if schedule.cases else "")
        for number, kernel in enumerate(schedule.kernels, 1)
    ]
    return print_cuda(*programs), [program.interface for program in programs]


def source_of(schedule: Schedule) -> str:
    """Return the source of a schedule in its target's language."""
    if schedule.target.is_cuda:
        return joined_source(schedule)[0]
    from loopwright.measure.binaries.shader_binary import in_own_language

    return in_own_language(schedule).source


def source_hash(source: str, interface: Interface) -> str:
    """Return a digest of the source and its launches.

    For a given compiler it determines the code hash, and it needs no compilation.
    """
    return digest(source, repr(interface.calls))


def compile_schedule(schedule: Schedule, *, reuse: bool = True) -> Built:
    if not schedule.target.is_cuda:
        return _printed(schedule)
    source, interface = emit(schedule)
    try:
        binary = Binary(compile_cuda(source, schedule.target.architecture, reuse=reuse), interface)
    except CompileError as error:
        return Built(source_hash(source, interface), None, str(error))
    return Built(source_hash(source, interface), binary)


def _printed(schedule: Schedule) -> Built:
    """Build a schedule for a shader target. The result is WGSL text, which only a driver can compile further."""
    from loopwright.codegen.shaders import print_wgsl
    from loopwright.measure.binaries.shader_binary import ShaderBinary

    try:
        program = lower(schedule.plan)
        binary = ShaderBinary(print_wgsl(program), program.interface)
    except ExportError as error:
        return Built("", None, str(error))
    return Built(binary.code_hash, binary)

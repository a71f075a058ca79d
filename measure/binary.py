"""A schedule as machine code, with what is needed to launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from loopwright.codegen.cuda import print_cuda
from loopwright.codegen.file_cache import digest
from loopwright.codegen.kernel_ir import Interface
from loopwright.codegen.lower import lower
from loopwright.codegen.nvrtc import Compiled, compile_cuda
from loopwright.ir.errors import CompileError
from loopwright.ir.schedule import Schedule


@dataclass(frozen=True)
class Binary:
    compiled: Compiled
    interface: Interface

    @property
    def code_hash(self) -> str:
        """The same for schedules that run the same instructions on the same grids."""
        return digest(self.compiled.cubin, repr(self.interface.calls))

    @property
    def shared_bytes(self) -> int:
        return max((call.shared_bytes for call in self.interface.calls), default=0)


@dataclass(frozen=True)
class Built:
    """What came of compiling a schedule."""

    source_hash: str
    binary: Binary | None
    error: str = ""


CRASHED: Final = Built("", None, "the compiler crashed, or did not end")


def emit(schedule: Schedule) -> tuple[str, Interface]:
    program = lower(schedule.plan)
    return print_cuda(program), program.interface


def source_hash(source: str, interface: Interface) -> str:
    """Under one compiler it decides the code hash, and is much quicker to find."""
    return digest(source, repr(interface.calls))


def compile_schedule(schedule: Schedule, *, reuse: bool = True) -> Built:
    source, interface = emit(schedule)
    try:
        binary = Binary(compile_cuda(source, schedule.target.architecture, reuse=reuse), interface)
    except CompileError as error:
        return Built(source_hash(source, interface), None, str(error))
    return Built(source_hash(source, interface), binary)

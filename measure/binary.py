"""A schedule as machine code, with what is needed to launch it."""

from __future__ import annotations

from dataclasses import dataclass

from loopwright.codegen.cuda import print_cuda
from loopwright.codegen.file_cache import digest
from loopwright.codegen.kernel_ir import Interface
from loopwright.codegen.lower import lower
from loopwright.codegen.nvrtc import Compiled, compile_cuda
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


def compile_schedule(schedule: Schedule) -> Binary:
    program = lower(schedule.plan)
    return Binary(compile_cuda(print_cuda(program), schedule.target.architecture), program.interface)

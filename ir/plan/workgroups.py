"""What a launch asks of a shader's workgroup, and whether a target allows that."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from loopwright.ir.algebra.expr import Const, Expr, Op
from loopwright.ir.algebra.ops import SHUFFLE
from loopwright.ir.hardware.target import VECTOR_BYTES, ShaderTarget
from loopwright.ir.plan.nodes import Buffer, Launch, Memory
from loopwright.support.errors import ScheduleError
from loopwright.support.integers import round_up


def shuffle_distance(node: Expr) -> int:
    """Return how many lanes apart a shuffle exchanges values, or 0 for any other expression."""
    match node:
        case Op(name=name, operands=(_, Const(value=distance))) if name == SHUFFLE:
            return int(distance)
    return 0


def shared_bytes(buffer: Buffer, target: ShaderTarget) -> int:
    return round_up(buffer.size * target.shared_width(buffer.dtype.bytes), VECTOR_BYTES)


@dataclass(frozen=True)
class Workgroup:
    target: ShaderTarget
    count: int
    threads: int
    buffers: Collection[Buffer]
    written: Collection[Buffer]
    widest_shuffle: int

    @property
    def exchange_bytes(self) -> int:
        return self.target.exchange_bytes(self.threads, self.widest_shuffle)

    @property
    def bytes(self) -> int:
        return self.exchange_bytes + sum(shared_bytes(buffer, self.target) for buffer in self._shared)

    @property
    def _shared(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.memory is Memory.SHARED]

    def excess(self) -> str | None:
        """Return a message that names the first limit that it exceeds, or None."""
        target = self.target
        sizes = [f"{buffer.label} {shared_bytes(buffer, target)}" for buffer in self._shared]
        if self.exchange_bytes:
            sizes.append(f"shuffles {self.exchange_bytes}")
        demands = (
            ("threads in a workgroup", self.threads, target.workgroup_threads),
            (f"bytes of workgroup memory ({', '.join(sizes)})", self.bytes, target.workgroup_bytes),
            ("storage buffers", _in_storage(self.buffers), target.bound_buffers),
            ("writable buffers", _in_storage(self.written), target.written_buffers),
            ("workgroups", self.count, target.dimension_workgroups**2),
        )
        over = (f"it needs {n} {what}, and {target.name} allows {most}" for what, n, most in demands if n > most)
        return next(over, None)


def _in_storage(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.memory.is_global for buffer in buffers)


def check_workgroup(launch: Launch, target: ShaderTarget) -> None:
    if launch.tickets:
        raise ScheduleError(f"on {target.name} no block may wait for another, so scan in parts, with chunk")
    written = {access.buffer for assign in launch.statements for access in assign.targets}
    widest = max((shuffle_distance(node) for assign in launch.statements for node in assign.nodes), default=0)
    if excess := Workgroup(target, launch.blocks, launch.threads, launch.allocated, written, widest).excess():
        raise ScheduleError(excess)

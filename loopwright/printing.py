"""What a printer of your own reads: a schedule as typed statements. `docs/printers.md` describes them."""

from __future__ import annotations

from loopwright.codegen import lower as lowering
from loopwright.codegen.common.identifiers import identifier
from loopwright.codegen.kernel_ir import Copy, Declare, For, If, Let, LetIndex, LetLookup, Local, Program, Store, Sync
from loopwright.ir.algebra.expr import Const, IndexValue, Op
from loopwright.ir.algebra.index import Div, Mod, Var
from loopwright.ir.plan.nodes import HARDWARE, Access
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ArgumentError

__all__ = [
    "HARDWARE", "Access", "Const", "Copy", "Declare", "Div", "For", "If", "IndexValue", "Let", "LetIndex", "LetLookup",
    "Local", "Mod", "Op", "Store", "Sync", "Var", "identifier", "lower",
]  # fmt: skip


def lower(schedule: Schedule) -> Program:
    """Return a schedule's kernel IR, from which CUDA and the shaders are printed too."""
    if not isinstance(schedule, Schedule):
        raise ArgumentError(f"lower takes a schedule, not {type(schedule).__name__}")
    return lowering.lower(schedule.plan)

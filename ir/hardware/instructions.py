"""The machine instructions that are more than scalar arithmetic, and the table of those that multiply matrices."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Final, NamedTuple

from loopwright.ir.algebra.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, DType
from loopwright.ir.hardware.target import ADA, HOPPER, LOWEST_CAPABILITY, Target

WARPGROUP_WARPS: Final = 4
WARP_ROWS: Final = 16
"""The rows of a result that one warp holds, for every matrix instruction."""
COLUMN_GROUP: Final = 8
DEPTH_BYTES: Final = 32
"""What one matrix instruction takes of each operand's row."""
PROMOTED_TERMS: Final = 128
"""Tensor cores add FP8 products with fewer bits than float32 has, so only this many are left to them at a time."""
OPERAND_TYPES: Final = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", FLOAT8_E4M3: "e4m3", FLOAT8_E5M2: "e5m2"}


class Primitive(StrEnum):
    """Each is a function of the same name in emitted code, and another in the emulator."""

    COPY_ASYNC = "copy_async"
    COMMIT_COPIES = "commit_copies"
    AWAIT_COPIES = "await_copies"
    INIT_MBARRIER = "init_signal"
    """A signal is an mbarrier."""
    PUBLISH_MBARRIERS = "publish_signals"
    EXPECT_BYTES = "expect_bytes"
    AWAIT_MBARRIER = "await_signal"
    ARRIVE = "signal"
    ARRIVE_IN_BLOCK = "signal_block"
    LOAD_TILE = "load_tile"
    STORE_TILE = "store_tile"
    COMMIT_STORES = "commit_stores"
    AWAIT_STORES = "await_stores"
    FENCE_PROXY = "fence_proxy"
    SYNC_WARP = "sync_warp"
    LOAD_MATRICES = "load_matrices"
    MMA = "mma"
    WGMMA = "wgmma"
    BEGIN_WGMMA = "begin_wgmma"
    COMMIT_WGMMA = "commit_wgmma"
    AWAIT_WGMMA = "await_wgmma"
    PIN_REGISTERS = "pin_registers"
    """Keeps the compiler from moving a use of registers across the wait for the instruction that writes them."""
    GROW_REGISTERS = "grow_registers"
    SHRINK_REGISTERS = "shrink_registers"


class Instruction(NamedTuple):
    primitive: Primitive
    constants: tuple[int | str, ...] = ()
    """Numbers, and the names of operand types."""


class MatrixUnit(NamedTuple):
    primitive: Primitive
    warps: int
    """How many issue it together."""
    most_columns: int
    is_asynchronous: bool
    """Whether it reads shared memory itself, and has to be waited for."""

    @property
    def rows(self) -> int:
        return self.warps * WARP_ROWS

    def runs_on(self, target: Target, dtypes: Sequence[DType]) -> bool:
        if self.is_asynchronous:
            return target.capability == HOPPER
        return target.capability >= (ADA if dtypes[0].bytes == 1 else LOWEST_CAPABILITY)


MATRIX_UNITS: Final = {
    unit.primitive.value: unit
    for unit in (MatrixUnit(Primitive.WGMMA, WARPGROUP_WARPS, 256, True), MatrixUnit(Primitive.MMA, 1, 16, False))
}


def types_fit(dtypes: Sequence[DType], allow: frozenset[str]) -> bool:
    """Whether tensor cores multiply operands of these types."""
    if not OPERAND_TYPES.keys() >= set(dtypes) or (FLOAT32 in dtypes and "tf32" not in allow):
        return False
    return len(set(dtypes)) == 1 or all(dtype.bytes == 1 for dtype in dtypes)


def needs_promotion(dtype: DType, allow: frozenset[str]) -> bool:
    return dtype.bytes == 1 and "fast_fp8" not in allow

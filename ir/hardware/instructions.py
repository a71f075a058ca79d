"""The machine instructions that are more than scalar arithmetic, and the table of those that multiply matrices.

A `MatrixUnit` is what a schedule names: "mma" or "wgmma". Each row of `MATRIX_INSTRUCTIONS` is one form of a unit, for
certain types and with its operands in certain memories. `tensorize`, the plan and the printer all read the row.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Final, NamedTuple

from loopwright.ir.algebra.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from loopwright.ir.hardware.fragments import COLUMN_GROUP as COLUMN_GROUP
from loopwright.ir.hardware.fragments import WARP_ROWS as WARP_ROWS
from loopwright.ir.hardware.fragments import Fragment, left_fragment, result_fragment, right_fragment
from loopwright.ir.hardware.target import ADA, HOPPER, LOWEST_CAPABILITY, WORD_BYTES, Target

WARPGROUP_WARPS: Final = 4
DEPTH_BYTES: Final = 32
"""The bytes of terms that one matrix instruction takes from each row of an operand."""
PROMOTED_TERMS: Final = 128
"""Tensor cores add FP8 products with fewer bits than float32 has, so they are given only this many at a time."""
OPERAND_TYPES: Final = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", FLOAT8_E4M3: "e4m3", FLOAT8_E5M2: "e5m2"}
"""PTX's name for each float type of factor."""
INTEGER_TYPES: Final = {INT8: "s8", UINT8: "u8"}
TRANSPOSABLE_BYTES: Final = 2
"""`ldmatrix` and `wgmma` transpose only elements of this size as they read them from shared memory."""


class Primitive(StrEnum):
    """An instruction that is more than scalar arithmetic. Emitted code and the emulator call it `lw_<value>`."""

    COPY_ASYNC = "copy_async"
    COMMIT_COPIES = "commit_copies"
    AWAIT_COPIES = "await_copies"
    INIT_MBARRIER = "init_signal"
    """Emitted code calls an mbarrier a "signal"."""
    PUBLISH_MBARRIERS = "publish_signals"
    EXPECT_BYTES = "expect_bytes"
    AWAIT_MBARRIER = "await_signal"
    ARRIVE = "signal"
    ARRIVE_IN_BLOCK = "signal_block"
    LOAD_TILE = "load_tile"
    LOAD_PIXELS = "load_pixels"
    """A TMA load in im2col mode. After the coordinates of its first pixel come the shifts of all its pixels."""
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
    PIN_WORDS = "pin_words"
    """The same for the registers of a fragment, which must be written before the fence that `wgmma` starts with."""
    GROW_REGISTERS = "grow_registers"
    SHRINK_REGISTERS = "shrink_registers"


class MatrixUnit(NamedTuple):
    """A family of matrix instructions, with the shapes that all its forms share."""

    primitive: Primitive
    warps: int
    """How many warps issue it together."""
    most_columns: int
    is_asynchronous: bool
    """Whether it runs on after it is issued, so that its results have to be waited for."""

    @property
    def rows(self) -> int:
        return self.warps * WARP_ROWS

    def form(self, dtypes: Collection[DType], *, from_registers: bool = False) -> MatrixInstruction | None:
        """Return the first row in which this unit multiplies these types, if asked with a left factor in registers."""
        rows = (row for row in MATRIX_INSTRUCTIONS if row.unit == self and row.takes(dtypes))
        return next((row for row in rows if row.left.is_in_registers or not from_registers), None)

    def runs_on(self, target: Target, dtypes: Sequence[DType]) -> bool:
        row = self.form(dtypes)
        return row is not None and row.runs_on(target)


class Operand(NamedTuple):
    """Where an instruction finds one factor."""

    fragment: Callable[[int], Fragment] | None
    """Its layout in registers, given the instruction's columns. None means a swizzled tile in shared memory."""
    may_transpose: bool
    """Whether its tile in shared memory may have the terms as its outer axis, and not only as the contiguous one."""

    @property
    def is_in_registers(self) -> bool:
        return self.fragment is not None


@dataclass(frozen=True, eq=False)
class MatrixInstruction:
    """One form of `result[rows, columns] += left[rows, terms] * right[terms, columns]`. The result is in registers."""

    unit: MatrixUnit
    factor_types: tuple[DType, ...]
    """Each factor may have any of these. They are all of one size."""
    accumulator: DType
    depth: int
    """How many terms it takes."""
    left: Operand
    right: Operand
    result: Callable[[int], Fragment]
    """The layout of the accumulators, given the instruction's columns."""
    lowest_capability: int
    highest_capability: int | None
    ptx: str
    """The opcode, as a template over `columns`, `depth` and PTX's names for the types `left` and `right`."""
    immediates: tuple[int, ...] = ()
    """Constants that follow the operands."""
    needs_allowing: str | None = None
    """The word that the pipeline's `allow` must have, if the instruction rounds its factors."""
    promoted_terms: int | None = None
    """If it accumulates with too few bits: after how many terms its sums must be added to the true accumulators."""

    def column_multiple(self, columns: int) -> int:
        """Return what a number of columns must be a multiple of. Wide integer instructions have only every other."""
        return 2 * COLUMN_GROUP if not self.accumulator.is_float and columns > 3 * COLUMN_GROUP else COLUMN_GROUP

    def takes(self, dtypes: Collection[DType]) -> bool:
        return all(dtype in self.factor_types for dtype in dtypes)

    def runs_on(self, target: Target) -> bool:
        return self.lowest_capability <= target.capability <= (self.highest_capability or target.capability)

    def is_allowed(self, allow: frozenset[str]) -> bool:
        return self.needs_allowing is None or self.needs_allowing in allow

    def promotes(self, allow: frozenset[str]) -> bool:
        return self.promoted_terms is not None and "fast_fp8" not in allow

    def __repr__(self) -> str:
        return f"{self.unit.primitive}({', '.join(map(str, self.factor_types))} -> {self.accumulator})"

    def __reduce__(self) -> tuple[Callable[[int], MatrixInstruction], tuple[int]]:
        return _row, (MATRIX_INSTRUCTIONS.index(self),)


class Instruction(NamedTuple):
    """A primitive as a kernel issues it."""

    primitive: Primitive
    constants: tuple[int | str, ...] = ()
    """Numbers, and the names of operand types."""
    form: MatrixInstruction | None = None
    """The row of the table, for a matrix instruction."""


WGMMA: Final = MatrixUnit(Primitive.WGMMA, warps=WARPGROUP_WARPS, most_columns=256, is_asynchronous=True)
MMA: Final = MatrixUnit(Primitive.MMA, warps=1, most_columns=2 * COLUMN_GROUP, is_asynchronous=False)
"""The hardware takes one group of columns. We issue it twice for two, whose fragments a single `ldmatrix` loads."""
MATRIX_UNITS: Final = {unit.primitive.value: unit for unit in (WGMMA, MMA)}


def _wgmma(*types: DType, needs_allowing: str | None = None, promoted_terms: int | None = None) -> MatrixInstruction:
    """Return the row for `wgmma` on floats, with both factors in shared memory."""
    tile = Operand(fragment=None, may_transpose=types[0].bytes == TRANSPOSABLE_BYTES)
    return MatrixInstruction(
        unit=WGMMA,
        factor_types=types,
        accumulator=FLOAT32,
        depth=DEPTH_BYTES // types[0].bytes,
        left=tile,
        right=tile,
        result=lambda columns: result_fragment(WGMMA.warps, columns),
        lowest_capability=HOPPER,
        highest_capability=HOPPER,
        ptx="wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{left}.{right}",
        immediates=(1, 1),  # neither factor is negated
        needs_allowing=needs_allowing,
        promoted_terms=promoted_terms,
    )


def _wgmma_from_registers(dtype: DType, needs_allowing: str | None = None) -> MatrixInstruction:
    """Return the row for `wgmma` with its left factor in registers, where another product may have left it."""
    left = Operand(lambda _: left_fragment(WGMMA.warps, WORD_BYTES // dtype.bytes), may_transpose=False)
    return replace(_wgmma(dtype, needs_allowing=needs_allowing), left=left)


def _mma(
    *types: DType, since: int = LOWEST_CAPABILITY, needs_allowing: str | None = None, promoted_terms: int | None = None
) -> MatrixInstruction:
    """Return the row for `mma` on floats. Both factors are in registers."""
    packed, may_transpose = WORD_BYTES // types[0].bytes, types[0].bytes == TRANSPOSABLE_BYTES
    return MatrixInstruction(
        unit=MMA,
        factor_types=types,
        accumulator=FLOAT32,
        depth=DEPTH_BYTES // types[0].bytes,
        left=Operand(lambda _: left_fragment(MMA.warps, packed), may_transpose),
        right=Operand(lambda columns: right_fragment(columns, packed), may_transpose),
        result=lambda columns: result_fragment(MMA.warps, columns),
        lowest_capability=since,
        highest_capability=None,
        ptx="mma.sync.aligned.m16n{columns}k{depth}.row.col.f32.{left}.{right}.f32",
        needs_allowing=needs_allowing,
        promoted_terms=promoted_terms,
    )


def _on_integers(row: MatrixInstruction) -> MatrixInstruction:
    """Return a row for 8-bit integers in the place of one for floats. Its sums are exact, and wrap as NumPy's do."""
    return replace(row, accumulator=INT32, ptx=row.ptx.replace("f32", "s32"), immediates=())


MATRIX_INSTRUCTIONS: Final = (
    _wgmma(FLOAT16),
    _wgmma(BFLOAT16),
    _wgmma(FLOAT32, needs_allowing="tf32"),
    _wgmma(FLOAT8_E4M3, FLOAT8_E5M2, promoted_terms=PROMOTED_TERMS),
    _mma(FLOAT16),
    _mma(BFLOAT16),
    _mma(FLOAT32, needs_allowing="tf32"),
    _mma(FLOAT8_E4M3, FLOAT8_E5M2, promoted_terms=PROMOTED_TERMS, since=ADA),
    _wgmma_from_registers(FLOAT16),
    _wgmma_from_registers(BFLOAT16),
    _wgmma_from_registers(FLOAT32, needs_allowing="tf32"),
    _on_integers(_wgmma(INT8, UINT8)),
    _on_integers(_mma(INT8, UINT8)),
)


def _row(number: int) -> MatrixInstruction:
    return MATRIX_INSTRUCTIONS[number]


def types_fit(dtypes: Sequence[DType], allow: frozenset[str]) -> bool:
    """Return whether some instruction that `allow` permits multiplies factors of these types."""
    return any(row.takes(dtypes) and row.is_allowed(allow) for row in MATRIX_INSTRUCTIONS)


def needs_promotion(dtype: DType, allow: frozenset[str]) -> bool:
    """Return whether the tensor cores' sums over factors of this type must be moved to float32 as they go."""
    return any(row.takes([dtype]) and row.promotes(allow) for row in MATRIX_INSTRUCTIONS)

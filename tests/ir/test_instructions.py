"""The table of matrix instructions: its layouts, and what a new row needs of the printer."""

import itertools
import pickle
from dataclasses import replace

import pytest

from loopwright.codegen.cuda.intrinsics import forms
from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.ir.algebra.dtypes import BFLOAT16, BOOL, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, INT32, DType
from loopwright.ir.algebra.index import ZERO
from loopwright.ir.hardware.fragments import MatrixAxis, left_fragment, result_fragment
from loopwright.ir.hardware.instructions import (
    MATRIX_INSTRUCTIONS,
    MMA,
    WGMMA,
    Instruction,
    Operand,
    needs_promotion,
    types_fit,
)
from loopwright.ir.hardware.target import TARGETS

ROWS, COLUMNS, TERMS = MatrixAxis


def elements(fragment, *axes):
    """The coordinates of each element, in the order of warps, lanes, registers and places in a register."""
    parts = [part for owner in ("warp", "lane", "register", "packed") for part in fragment.owned_by(owner)]
    return [
        tuple(sum(n * part.stride for n, part in zip(digits, parts, strict=True) if part.axis is a) for a in axes)
        for digits in itertools.product(*(range(part.extent) for part in parts))
    ]


@pytest.mark.parametrize("row", MATRIX_INSTRUCTIONS, ids=repr)
def test_each_layout_holds_each_element_once(row):
    sizes = {ROWS: row.unit.rows, COLUMNS: 16, TERMS: row.depth}
    layouts = {(ROWS, COLUMNS): row.result, (ROWS, TERMS): row.left.fragment, (TERMS, COLUMNS): row.right.fragment}
    for axes, layout in layouts.items():
        if layout:
            assert sorted(elements(layout(16), *axes)) == list(itertools.product(*(range(sizes[a]) for a in axes)))
    assert pickle.loads(pickle.dumps(row)) is row


def test_a_lane_and_a_register_hold_what_the_ptx_manual_says():
    left = MMA.form([FLOAT16]).left.fragment(8)
    assert left.position("lane", ZERO + 13) == {ROWS: ZERO + 3, COLUMNS: ZERO, TERMS: ZERO + 2}
    corners = [left.position("register", ZERO + n) for n in range(left.registers)]
    assert [(at[ROWS].constant, at[TERMS].constant) for at in corners] == [(0, 0), (8, 0), (0, 8), (8, 8)]


@pytest.mark.parametrize("warps", [MMA.warps, WGMMA.warps])
def test_accumulators_lie_as_a_16_bit_left_operand_does(warps):
    assert elements(result_fragment(warps, 16), ROWS, COLUMNS) == elements(left_fragment(warps, 2), ROWS, TERMS)


def test_types_are_looked_up_in_the_table_and_not_told_by_their_size():
    nothing = frozenset()
    assert types_fit([FLOAT8_E4M3, FLOAT8_E5M2], nothing)
    assert not types_fit([FLOAT16, BFLOAT16], nothing)
    assert [types_fit([FLOAT32], frozenset(allow)) for allow in ([], ["tf32"])] == [False, True]
    assert [needs_promotion(dtype, nothing) for dtype in (FLOAT8_E5M2, BOOL, FLOAT16)] == [True, False, False]
    assert not needs_promotion(FLOAT8_E5M2, frozenset(["fast_fp8"]))


def test_each_row_runs_on_its_own_targets():
    def targets(unit, dtype):
        return [name for name in ("a100", "rtx4090", "h100", "b200", "webgpu") if unit.runs_on(TARGETS[name], [dtype])]

    assert targets(WGMMA, FLOAT16) == ["h100"]
    assert targets(MMA, FLOAT16) == ["a100", "rtx4090", "h100", "b200"]
    assert targets(MMA, FLOAT8_E4M3) == ["rtx4090", "h100", "b200"]
    assert targets(MMA, BOOL) == []


INTEGERS = replace(
    MMA.form([FLOAT8_E4M3]),
    factor_types=(DType("int8", "int", 1),),
    accumulator=INT32,
    ptx="mma.sync.aligned.m16n{columns}k{depth}.row.col.s32.{left}.{right}.s32",
    promoted_terms=None,
)
LEFT_IN_REGISTERS = replace(WGMMA.form([BFLOAT16]), left=Operand(lambda _: left_fragment(WGMMA.warps, 2), False))


@pytest.mark.parametrize(
    ("row", "constants", "call"),
    [
        (INTEGERS, (16, "s8", "s8"), "lw_mma<16, lw_s8, lw_s8>(d, words, words + 4);"),
        (
            LEFT_IN_REGISTERS,
            (16, "bf16", "bf16", 1),
            'asm volatile("wgmma.fence.sync.aligned;"); lw_wgmma<16, lw_bf16, lw_bf16, 1>(d, words, tile, 1);'
            'asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");',
        ),
    ],
    ids=["int8 into int32", "the left operand in registers"],
)
def test_the_printer_makes_ptx_that_assembles_from_a_new_row(row, constants, call):
    definitions = "\n".join(forms([(Instruction(row.unit.primitive, constants, row), 3)], TARGETS["h100"]))
    kind = "float" if row.accumulator.is_float else "int"
    source = f"""enum lw_operand {{ lw_bf16 }};
enum lw_integer {{ lw_s8 }};
{definitions}
extern "C" __global__ void product({kind}* out, const int* words, unsigned long long tile) {{
  {kind} d[8] = {{}};
  {call}
  for (int n = 0; n < 8; ++n) out[n] = d[n];
}}"""
    assert compile_cuda(source, "sm_90a").registers >= 8

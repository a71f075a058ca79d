"""Types, literals and scalar operations in CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from loopwright.codegen.common.spelling import INFIX, decoded, encoded
from loopwright.ir.algebra.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    UINT32,
    UINT64,
    DType,
    extremes,
)
from loopwright.ir.algebra.expr import Const, Op
from loopwright.ir.algebra.ops import (
    BITCAST,
    DIVIDE_BY_INVARIANT,
    IN_BOUNDS,
    MASK_AND_FLIP,
    MULTIPLY_ADD_PAIR,
    PACK_PAIR,
    QUICK_DIVIDE,
    QUICK_EXP2,
    REPEAT_BITS,
    ROUNDED,
    SCALED,
    SEAL,
    SHUFFLE,
    STRAIGHT_DIVIDE,
    TIMES_RECIPROCAL,
    UNSEAL,
)

OVERRUN: Final = "overrun"
"""The variable in which a thread keeps the extent of an axis that a bad index has missed, until the kernel ends."""
_TYPES: Final = {
    "float64": "double", "float32": "float", "bool": "bool",
    "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "unsigned long long",
}  # fmt: skip
_SUFFIXES: Final = {INT64: "LL", UINT32: "u", UINT64: "ull"}
_LIBRARY_NAMES: Final = {
    "absolute": "fabs", "power": "pow", "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2",
    "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh",
}  # fmt: skip

_ANY_TYPE: Final = {
    "where": "{0} ? {1} : {2}",
    SHUFFLE: "__shfl_xor_sync(0xffffffffu, {0}, {1})",
    ROUNDED: "{0}",
    IN_BOUNDS: f"lw_in_bounds({{0}}, {{1}}, {OVERRUN})",
    DIVIDE_BY_INVARIANT: "lw_divide_by_invariant<true>({0}, {1})",
    TIMES_RECIPROCAL: "lw_divide_by_invariant<false>({0}, {1})",
    STRAIGHT_DIVIDE: "lw_straight_divide({0}, {1})",
    QUICK_DIVIDE: "lw_quick_divide({0}, {1})",
    QUICK_EXP2: "lw_ex2({0})",
    REPEAT_BITS: "{0} * (1 + (1 << {1}))",
    SCALED: "__fmul_rn({0}, {1})",
    SEAL: "lw_seal({0}, {1})",
    **{name: f"lw_{name}({{0}}, {{1}})" for name in PACK_PAIR.values()},
    **{name: f"lw_{name}({{0}}, {{1}}, {{2}})" for name in (*MULTIPLY_ADD_PAIR.values(), MASK_AND_FLIP)},
}
_BY_KIND: Final = {
    "bool": {
        "add": "{0} | {1}", "multiply": "{0} & {1}", "maximum": "{0} | {1}", "minimum": "{0} & {1}",
        "fmax": "{0} | {1}", "fmin": "{0} & {1}", "absolute": "{0}", "invert": "!{0}",
        SHUFFLE: "__shfl_xor_sync(0xffffffffu, (int){0}, {1}) != 0",
    },
    # Signed overflow is undefined in C++, and wraps in NumPy. U is an unsigned type that C++ does not promote.
    "int": {
        "add": "({T})(({U}){0} + {1})", "subtract": "({T})(({U}){0} - {1})",
        "multiply": "({T})(({U}){0} * {1})", "negative": "({T})-({U}){0}",
        "absolute": "{0} < 0 ? ({T})-({U}){0} : {0}", "sign": "({0} > 0) - ({0} < 0)", "invert": "~{0}",
        "maximum": "{0} > {1} ? {0} : {1}", "minimum": "{0} < {1} ? {0} : {1}",
        "fmax": "{0} > {1} ? {0} : {1}", "fmin": "{0} < {1} ? {0} : {1}",
        "left_shift": "({U}){1} < {BITS} ? ({T})(({U}){0} << ({1} & ({BITS} - 1))) : 0",
        "right_shift": "{0} >> (({U}){1} < {BITS} ? {1} : {BITS} - 1)",
        **{name: f"lw_int_{name}({{0}}, {{1}})" for name in ("floor_divide", "remainder", "fmod", "power")},
    },
    "float": {
        "negative": "-{0}", "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", "isnan": "{0} != {0}",
        "isinf": "isinf({0})", "signbit": "signbit({0})",
        "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}", "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
        "floor_divide": "lw_floor_divide({0}, {1})", "remainder": "lw_remainder({0}, {1})",
    },
}  # fmt: skip
_UNSIGNED: Final = {
    "absolute": "{0}", "sign": "{0} != 0", "right_shift": "{1} < {BITS} ? {0} >> ({1} & ({BITS} - 1)) : 0",
    "floor_divide": "{1} ? {0} / ({1} | !{1}) : 0", "remainder": "{0} % ({1} | !{1})", "fmod": "{0} % ({1} | !{1})",
}  # fmt: skip
# A product written with `*` might be fused into an addition in one place and not in another.
_BY_HELD_TYPE: Final = {
    FLOAT32: {"maximum": "lw_max_nan({0}, {1})", "minimum": "lw_min_nan({0}, {1})", "multiply": "__fmul_rn({0}, {1})"},
    FLOAT64: {"multiply": "__dmul_rn({0}, {1})"},
}
_FAST: Final = {"exp": "lw_ex2({0} * 1.44269504f)", "tanh": "lw_tanh({0})"}


def value_type(dtype: DType) -> str:
    return _TYPES[dtype.held.name]


def storage_type(dtype: DType) -> str:
    """Return the C++ type of an element in memory. A narrow float is stored as its bits."""
    return {1: "unsigned char", 2: "unsigned short"}[dtype.bytes] if dtype.is_narrow else _TYPES[dtype.name]


def literal(value: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.is_float:
        with np.errstate(over="ignore"):
            number = dtype.held.numpy.type(value)
        if math.isfinite(number):
            text = str(number) + ("" if dtype is FLOAT64 else "f")
        else:
            bits = 0x7FC00000 if math.isnan(number) else 0x7F800000 if number > 0 else 0xFF800000
            text = ("(double)" if dtype is FLOAT64 else "") + f"__uint_as_float({bits:#x})"
    else:
        if dtype.bytes < INT32.bytes:
            return f"({value_type(dtype)}){int(value)}"
        suffix = _SUFFIXES.get(dtype, "")
        text = f"{int(value) + 1}{suffix} - 1" if value == extremes(dtype)[0] < 0 else f"{int(value)}{suffix}"
    return f"({text})" if text.startswith("-") else text


def operation(node: Op, operands: Sequence[str]) -> str:
    """Return an operation as C++. `operands` are names or literals, so they need no brackets and may be repeated."""
    if node.name in ("convert", "cast"):
        return _conversion(node, operands[0])
    if node.name == BITCAST:
        return _bitcast(node.operands[0].dtype, node.dtype, operands[0])
    if node.name == UNSEAL:
        return f"lw_unseal<{value_type(node.dtype)}>({', '.join(operands)})"
    dtype = node.operands[0].dtype
    template = (
        (_FAST.get(node.name) if dtype.is_narrow else None)
        or _BY_HELD_TYPE.get(dtype.held, {}).get(node.name)
        or (_UNSIGNED.get(node.name) if dtype.is_unsigned else None)
        or _BY_KIND[dtype.kind].get(node.name)
        or _ANY_TYPE.get(node.name)
    )
    if template:
        unsigned = "unsigned long long" if dtype.bytes == 8 else "unsigned int"
        text = template.format(*operands, T=value_type(dtype), U=unsigned, BITS=8 * dtype.bytes)
        return f"(short)lw_{MASK_AND_FLIP}({text}, 0xffff, 0)" if dtype is INT16 and _negates(node) else text
    if node.name in INFIX:
        return f" {INFIX[node.name]} ".join(operands)
    return f"{_LIBRARY_NAMES.get(node.name, node.name)}{'' if dtype is FLOAT64 else 'f'}({', '.join(operands)})"


def _negates(node: Op) -> bool:
    """Whether an operation may become PTX's `neg`.

    In 16 bits, the assembler takes its result to need no wrapping, so -32768 would be widened to 32768. A mask that
    the compiler cannot see through makes it wrap.
    """
    numbers = [operand.value if isinstance(operand, Const) else None for operand in node.operands]
    is_spelt_out = (node.name == "subtract" and numbers[0] == 0) or (node.name == "multiply" and -1 in numbers)
    return is_spelt_out or node.name == "negative"


def _conversion(node: Op, operand: str) -> str:
    source, wanted = node.operands[0].dtype.held, node.dtype
    if node.name == "cast" and wanted.is_narrow:
        return decoded(wanted, encoded(wanted, operand if source is FLOAT32 else f"lw_round_to_odd({operand})"))
    if source.is_float and wanted.kind == "int" and wanted not in (INT32, INT64):
        # The hardware would saturate. NumPy goes through a signed integer of 32 bits or more, and then wraps.
        if wanted is UINT64:
            return f"{operand} < 0 ? (unsigned long long)(long long){operand} : (unsigned long long){operand}"
        operand = f"({value_type(INT64 if wanted is UINT32 else INT32)}){operand}"
    return operand if source is wanted.held else f"({value_type(wanted)}){operand}"


def _bitcast(source: DType, wanted: DType, operand: str) -> str:
    if source is BFLOAT16:  # unlike a conversion, this keeps a NaN's bits
        return f"__float_as_uint({operand}) >> 16"
    if source.is_narrow or wanted.is_narrow:
        return decoded(wanted, encoded(source, operand))
    return f"lw_bitcast<{value_type(wanted)}>({operand})"

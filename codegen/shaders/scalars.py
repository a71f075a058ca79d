"""Types, literals and scalar operations. An int64 is two words, the low one first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from loopwright.codegen.common.spelling import decoded, encoded
from loopwright.ir.algebra.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from loopwright.ir.algebra.expr import Op
from loopwright.ir.algebra.ops import DIVIDE_BY_INVARIANT, FAST_WHEN_NARROW, QUICK_DIVIDE, ROUNDED, TIMES_RECIPROCAL

_TYPES: Final = {FLOAT32: "f32", INT32: "i32", INT64: "vec2<u32>", BOOL: "bool"}
_PLAIN_FLOATS: Final = (1e-37, 1e38)
"""Floats outside this range are written as bits, because compilers differ over their decimal literals."""


def _infix(**operators: str) -> dict[str, str]:
    return {name: f"{{0}} {operator} {{1}}" for name, operator in operators.items()}


def _each(names: str, template: str) -> dict[str, str]:
    return {name: template.replace("@", name) for name in names.split()}


_ORDER: Final = _infix(less="<", less_equal="<=", greater=">", greater_equal=">=", equal="==")
_FLOAT_ORDER: Final = {
    **{name: f"(({test}) && lw_is_ordered({{0}}, {{1}}))" for name, test in _ORDER.items()},
    "not_equal": "!(({0} == {1}) && lw_is_ordered({0}, {1}))",
}
"""Comparisons that test for NaN themselves. A compiler may turn `!(a < b)` into `a >= b`, and `a == a` into true."""
_RING: Final = _infix(add="+", subtract="-", multiply="*")
_BITS: Final = _infix(bitwise_and="&", bitwise_or="|", bitwise_xor="^") | {"invert": "~{0}"}
_ANY_TYPE: Final = {"where": "select({2}, {1}, {0})", "not_equal": "!({0} == {1})"}
_WHOLE: Final = _each("floor ceil trunc", "{0}")
_DIVISIONS: Final = "floor_divide remainder fmod power"
_TEMPLATES: Final = {
    BOOL: {
        **_each("add maximum fmax bitwise_or", "{0} || {1}"),
        **_each("multiply minimum fmin bitwise_and", "{0} && {1}"),
        "bitwise_xor": "{0} != {1}", "equal": "{0} == {1}", "absolute": "{0}", "invert": "!{0}",
        "less": "!{0} && {1}", "less_equal": "!{0} || {1}", "greater": "{0} && !{1}", "greater_equal": "{0} || !{1}",
    },
    INT32: {
        **_RING, **_ORDER, **_BITS, **_WHOLE, "negative": "-{0}", "absolute": "max({0}, -{0})",
        "sign": "clamp({0}, -1, 1)", **_each("maximum fmax", "max({0}, {1})"), **_each("minimum fmin", "min({0}, {1})"),
        **_each(f"{_DIVISIONS} left_shift right_shift", "i32(lw_long_@(lw_widened({0}), lw_widened({1})).x)"),
    },
    INT64: {
        **_BITS, **_WHOLE, "equal": "all({0} == {1})", "not_equal": "any({0} != {1})",
        "less": "lw_long_less({0}, {1})", "less_equal": "!lw_long_less({1}, {0})",
        "greater": "lw_long_less({1}, {0})", "greater_equal": "!lw_long_less({0}, {1})",
        **_each("maximum fmax", "select({0}, {1}, lw_long_less({0}, {1}))"),
        **_each("minimum fmin", "select({1}, {0}, lw_long_less({0}, {1}))"),
        **_each("negative absolute sign", "lw_long_@({0})"),
        **_each(f"add subtract multiply {_DIVISIONS} left_shift right_shift", "lw_long_@({0}, {1})"),
    },
    # Any other is a function of the library, under NumPy's name.
    FLOAT32: {
        **_RING, **_FLOAT_ORDER, **_each("floor ceil trunc", "@({0})"), "negative": "-{0}", "absolute": "abs({0})",
        "rint": "round({0})", "fma": "fma({0}, {1}, {2})", ROUNDED: "{0}",
        DIVIDE_BY_INVARIANT: "lw_divide({0}, {1})",
        **_each(f"{QUICK_DIVIDE} {TIMES_RECIPROCAL}", "lw_quick_divide({0}, {1})"),
    },
}  # fmt: skip
_CONVERSIONS: Final = {
    (BOOL, INT32): "select(0, 1, {0})", (BOOL, INT64): "vec2<u32>(select(0u, 1u, {0}), 0u)",
    (BOOL, FLOAT32): "select(0.0f, 1.0f, {0})",
    (INT32, BOOL): "({0} != 0)", (INT32, INT64): "lw_widened({0})", (INT32, FLOAT32): "f32({0})",
    (INT64, BOOL): "(({0}.x | {0}.y) != 0u)", (INT64, INT32): "i32({0}.x)", (INT64, FLOAT32): "lw_long_to_float({0})",
    (FLOAT32, BOOL): "(lw_size_bits({0}) != 0u)", (FLOAT32, INT64): "lw_float_to_long({0})",
    (FLOAT32, INT32): "(i32({0}) + i32(lw_zero))",  # or a conversion back would become `trunc`, which keeps -0.0
}  # fmt: skip


def value_type(dtype: DType) -> str:
    return _TYPES[dtype.held]


def stored_type(dtype: DType) -> str:
    """Return the type of an element of an array. Even in registers, an array of narrow floats holds their bits."""
    return "u32" if dtype.is_narrow else _TYPES[dtype]


def stored_zero(dtype: DType) -> str:
    return "0u" if dtype.is_narrow else literal(0, dtype)


def literal(value: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype is INT64:
        return f"vec2<u32>({int(value) % 2**32}u, {(int(value) >> 32) % 2**32}u)"
    if dtype is INT32:
        number = (int(value) + 2**31) % 2**32 - 2**31
        return "i32(-2147483647 - 1)" if number == -(2**31) else f"({number})" if number < 0 else str(number)
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if _PLAIN_FLOATS[0] < abs(single) < _PLAIN_FLOATS[1] or (single == 0 and math.copysign(1, single) > 0):
        return f"({single!s}f)" if single < 0 else f"{single!s}f"
    return f"lw_float({int(single.view(np.uint32)):#x}u)"


def converted(text: str, source: DType, wanted: DType) -> str:
    return text if source.held is wanted.held else _CONVERSIONS[source.held, wanted.held].format(text)


def operation(node: Op, operands: Sequence[str]) -> str:
    """Return an operation as WGSL. `operands` need no brackets and may be repeated.

    They must not all be literals, or WGSL might refuse the constant that results.
    """
    dtype = node.operands[0].dtype
    if node.name == "cast" and node.dtype.is_narrow:
        to_odd = {INT32: "lw_long_to_odd(lw_widened({0}))", INT64: "lw_long_to_odd({0})"}.get(dtype)
        wide = to_odd.format(*operands) if to_odd else converted(operands[0], dtype, FLOAT32)
        return decoded(node.dtype, encoded(node.dtype, wide))
    if node.name in ("convert", "cast"):
        return converted(operands[0], dtype, node.dtype)
    if dtype.is_narrow and node.name in FAST_WHEN_NARROW:
        return f"lw_quick_{node.name}({operands[0]})"
    template = _TEMPLATES[dtype.held].get(node.name) or _ANY_TYPE.get(node.name)
    return template.format(*operands) if template else f"lw_{node.name}({', '.join(operands)})"

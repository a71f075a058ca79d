"""Tracing ufuncs and the other elementwise functions, with NumPy's broadcasting and result types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from loopwright.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT64,
    INT32,
    INT64,
    DType,
    as_dtype,
    extremes,
    product_type,
    promote,
    promote_scalar,
    round_to,
)
from loopwright.ir.errors import TraceError
from loopwright.ir.expr import Const, Expr, IndexValue, Load, Op, constant, convert, index_value, unchecked
from loopwright.ir.index import Index
from loopwright.ir.ops import OPERATIONS
from loopwright.ir.stage import MOST_FOLDED_OPERATIONS, Stage
from loopwright.ir.tracing.array import Traced, as_traced, handles
from loopwright.ir.tracing.recording import axes_of, current

_LARGEST_INDEX: Final = 1 << 48
"""Integer arithmetic on indices stays symbolic while it is far from overflowing."""


def is_scalar(value: object) -> bool:
    """Whether this is a Python number, which takes its type from the other operand. `np.float64` does not."""
    return type(value) in (bool, int, float)


def common_type(operands: Sequence[Any]) -> DType:
    types = [as_traced(operand).element.dtype for operand in operands if not is_scalar(operand)]
    return functools.reduce(promote_scalar, filter(is_scalar, operands), functools.reduce(promote, types, BOOL))


def mapped(label: str, operands: Sequence[Any], dtypes: Sequence[DType], build: Callable[..., Expr]) -> Traced:
    """Broadcast `operands`, give each its type, and record `build` of their elements as a stage."""
    arrays = [
        Traced((), _scalar(operand, dtype)) if is_scalar(operand) else as_traced(operand)
        for operand, dtype in zip(operands, dtypes, strict=True)
    ]
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise TraceError(f"{label}: shapes {shapes} cannot be broadcast together") from None
    at = [axis.index for axis in axes_of(shape)]
    element = build(*(convert(array.broadcast_at(at), dtype) for array, dtype in zip(arrays, dtypes, strict=True)))
    if not isinstance(unchecked(element), Op) or current().scalar_mode or not math.prod(shape):
        return Traced(shape, element)
    return Traced(shape, current().add(Stage(label, axes_of(shape), (element,)))[0])


def _scalar(value: float, dtype: DType) -> Expr:
    if dtype.kind == "int" and not extremes(dtype)[0] <= value <= extremes(dtype)[1]:
        raise TraceError(f"the Python integer {value} is out of range for {dtype}")
    return constant(value, dtype)


def operation(name: str, *operands: Any) -> Traced:
    """Apply an operation of `ir.ops` under NumPy's type rules."""
    rule, dtype = OPERATIONS[name], common_type(operands)
    if rule.domain == "float" and not dtype.is_float:
        dtype = FLOAT16 if dtype is BOOL and name != "divide" else FLOAT64
    if (dtype is BOOL and rule.domain in ("number", "integer")) or (
        dtype.is_float and rule.domain in ("integer", "bits")
    ):
        raise TraceError(f"np.{name} is not defined for {dtype} here; convert with astype first")
    if name == "multiply" and not any(map(is_scalar, operands)):
        dtype = product_type(dtype, dtype)
    if dtype.is_float and not rule.ulps:
        operands = tuple(_rounded(value, dtype) for value in operands)
    elif rule.is_test and dtype is INT32 and any(is_scalar(value) and abs(value) >= 1 << 31 for value in operands):
        dtype = INT64

    def build(*values: Expr) -> Expr:
        return _index_arithmetic(name, values) or Op(BOOL if rule.is_test else dtype, name, values)

    return mapped(name, operands, [dtype] * len(operands), build)


def _rounded(value: Any, dtype: DType) -> Any:
    """A number that is compared or selected is rounded as NumPy rounds it, so that it equals itself later."""
    if not (is_scalar(value) and dtype.is_float):
        return value
    with np.errstate(all="ignore"):
        return float(round_to(np, np.float64(value), dtype))


def as_index(value: Expr) -> Index | None:
    if isinstance(value, Const) and value.dtype.kind == "int":
        return Index({}, int(value.value))
    return value.index if isinstance(value, IndexValue) else None


def _index_arithmetic(name: str, values: Sequence[Expr]) -> Expr | None:
    """Keep `2 * i + 1` an index, so that an array read there is a strided access and not a gather."""
    known = [index for value in values if value.dtype is INT64 and (index := as_index(value)) is not None]
    match name, known if len(known) == len(values) else None:
        case "add", [a, b]:
            result = a + b
        case "subtract", [a, b]:
            result = a - b
        case "negative", [a]:
            result = a * -1
        case "multiply", [a, b] if not (a.terms and b.terms):
            result = a * b.constant if a.terms else b * a.constant
        case "floor_divide", [a, b] if not b.terms and b.constant > 0:
            result = a // b.constant
        case "remainder", [a, b] if not b.terms and b.constant > 0:
            result = a % b.constant
        case _:
            return None
    is_small = max(map(abs, result.span)) < _LARGEST_INDEX and result.operations <= MOST_FOLDED_OPERATIONS
    return index_value(result) if is_small else None


def _truth(value: Any) -> Any:
    return bool(value) if is_scalar(value) else astype(value, BOOL)


def _as_float(value: Any) -> Traced:
    dtype = common_type([value])
    return astype(value, FLOAT16 if dtype is BOOL else FLOAT64) if not dtype.is_float else as_traced(value)


def _power(base: Any, exponent: Any) -> Any:
    if is_scalar(exponent):
        dtype = common_type([base, exponent])
        if exponent < 0 and not dtype.is_float:
            raise TraceError("integers to negative integer powers are not allowed")
        if exponent in (1, 2, 3, 4) and dtype is not BOOL:
            return mapped("power", [base], [dtype], lambda x: _product(x, int(exponent)))
        if exponent == 0.5 and dtype is as_traced(base).element.dtype:
            return operation("sqrt", base)
    return operation("power", base, exponent)


def _product(factor: Expr, count: int) -> Expr:
    if count == 1:
        return factor
    return Op(factor.dtype, "multiply", (_product(factor, count // 2), _product(factor, count - count // 2)))


def _reciprocal(x: Any) -> Traced:
    if not common_type([x]).is_float:
        raise TraceError("np.reciprocal of integers truncates; write 1 / x")
    return operation("divide", 1, x)


def _logaddexp(a: Any, b: Any) -> Any:
    # Equal infinities would give a NaN by their difference.
    gap = where(operation("equal", a, b), 0, -operation("absolute", operation("subtract", a, b)))
    return operation("maximum", a, b) + operation("log1p", operation("exp", gap))


def _whole(name: str) -> Callable[[Any], Traced]:
    return lambda x: operation(name, x) if common_type([x]).is_float else as_traced(x)


def _float_test(name: str) -> Callable[[Any], Traced]:
    return lambda x: operation(name, x) if common_type([x]).is_float else full_like(x, False, bool)


_COMPOSITES: Final[dict[str, Callable[..., Any]]] = {
    "power": _power,
    "square": lambda x: _power(x, 2),
    "reciprocal": _reciprocal,
    "positive": as_traced,
    "conjugate": as_traced,
    "fabs": lambda x: operation("absolute", _as_float(x)),
    "deg2rad": lambda x: _as_float(x) * (math.pi / 180),
    "rad2deg": lambda x: _as_float(x) * (180 / math.pi),
    "logaddexp": _logaddexp,
    "divmod": lambda a, b: (operation("floor_divide", a, b), operation("remainder", a, b)),
    "isfinite": lambda x: ~(_float_test("isnan")(x) | _float_test("isinf")(x)),
    "logical_not": lambda x: operation("invert", _truth(x)),
    "logical_and": lambda a, b: operation("bitwise_and", _truth(a), _truth(b)),
    "logical_or": lambda a, b: operation("bitwise_or", _truth(a), _truth(b)),
    "logical_xor": lambda a, b: operation("bitwise_xor", _truth(a), _truth(b)),
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    **{name: _float_test(name) for name in ("isnan", "isinf")},
}


@handles("__call__")
def call(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> Any:
    name = {"radians": "deg2rad", "degrees": "rad2deg"}.get(ufunc.__name__, ufunc.__name__)
    if dtype is not None:
        operands = tuple(operand if is_scalar(operand) else astype(operand, dtype) for operand in operands)
    if name in _COMPOSITES:
        return _COMPOSITES[name](*operands)
    if name not in OPERATIONS:
        raise TraceError(f"np.{name} cannot be traced")
    return operation(name, *operands)


@handles("outer")
def outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = as_traced(a), as_traced(b)
    return call(ufunc, a.reshape(a.shape + (1,) * b.ndim), b)


@handles(np.astype)
def astype(array: Any, dtype: Any, *, copy: bool = True) -> Traced:
    x, wanted = as_traced(array), as_dtype(dtype)
    source, element = x.element.dtype, unchecked(x.element)
    # A narrow float that was computed is held wide, so even a cast to its own type rounds it.
    is_stored = isinstance(element, Load) and element.tensor not in current().stages
    if wanted is source and (is_stored or not source.is_narrow):
        return x
    widens = wanted.kind == source.kind and wanted.bytes > source.bytes and (is_stored or not wanted.is_narrow)
    if widens or source is BOOL:
        return mapped("astype", [x], [wanted], lambda value: value)
    return mapped("astype", [x], [source], lambda value: Op(wanted, "cast", (value,)))


@handles(np.where)
def where(condition: Any, x: Any, y: Any) -> Traced:
    dtype = common_type([x, y])
    return mapped(
        "where",
        [_truth(condition), _rounded(x, dtype), _rounded(y, dtype)],
        [BOOL, dtype, dtype],
        lambda *v: Op(dtype, "where", v),
    )


@handles(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for name, bound in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        a = a if bound is None else operation(name, a, bound)
    return a


@handles(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    dtype, scale = common_type([a]), 10.0 ** abs(decimals)
    if not dtype.is_float:
        return a if decimals >= 0 else astype(round_(astype(a, FLOAT64), decimals), dtype)
    if decimals == 0:
        return operation("rint", a)
    return operation("rint", a * scale) / scale if decimals > 0 else operation("rint", a / scale) * scale


@handles(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Traced:
    a = as_traced(a)
    wanted = a.element.dtype if dtype is None else as_dtype(dtype)
    fill = (
        Traced((), constant(_rounded(fill_value, wanted), wanted))
        if is_scalar(fill_value)
        else astype(fill_value, wanted)
    )
    return Traced(a.shape, fill.broadcast_at([axis.index for axis in axes_of(a.shape)]))


handles(np.zeros_like)(lambda a, dtype=None: full_like(a, 0, dtype))
handles(np.ones_like)(lambda a, dtype=None: full_like(a, 1, dtype))
handles(np.result_type)(lambda *values: common_type([v if _is_value(v) else np.zeros((), v) for v in values]).numpy)


def _is_value(value: Any) -> bool:
    return is_scalar(value) or isinstance(value, Traced | np.ndarray | np.generic)

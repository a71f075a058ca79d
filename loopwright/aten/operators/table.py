"""The table of operators, and PyTorch's rules for types.

A lowering takes the spec of its result, as PyTorch inferred it, and then the operator's arguments. So it need not work
out a shape or a type again. For several results it gets a spec for each, or None for one that nothing reads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeVar

import numpy as np

from loopwright.ir.algebra.dtypes import BOOL, FLOAT32, DType
from loopwright.ir.algebra.unknowns import is_fixed
from loopwright.ir.pipeline.stage import Spec
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.elementwise import astype, full_like, is_scalar, promoted
from loopwright.support.errors import TraceError

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
OPERATORS: Final[dict[str, Callable[..., Any]]] = {}
"""By name, as `aten.add.Tensor`. A default overload has none in its name."""


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register a lowering for some operators, which are ATen's unless they start with `prims.`."""

    def register(function: Lowering) -> Lowering:
        OPERATORS.update({name if name.startswith("prims.") else f"aten.{name}": function for name in names.split()})
        return function

    return register


def as_type(value: Any, dtype: DType) -> Any:
    """Convert an operand. A Python number stays one, and wraps into an integer type as it does in PyTorch."""
    if not is_scalar(value):
        return value if value.element_type is dtype else astype(value, dtype)
    if not is_fixed(value):
        return value
    if dtype.kind == "int":
        return np.array(int(value) % (1 << 64), np.uint64).astype(dtype.numpy).item()
    return bool(value) if dtype is BOOL else float(value)


def wide(value: Any) -> Any:
    """Return a narrow float as the float32 in which PyTorch computes with it."""
    return astype(value, FLOAT32) if not is_scalar(value) and value.element_type.is_narrow else value


def truncated_quotient(dividend: Any, divisor: Any) -> Any:
    """Divide integers towards zero, as C does. NumPy's `//` rounds down."""
    return (dividend - np.fmod(dividend, divisor)) // divisor


def filled(shape: tuple[int, ...], value: Any, dtype: DType) -> Any:
    single = full_like(as_traced(np.zeros((), dtype.numpy)), as_type(value, dtype), dtype)
    return np.broadcast_to(single, shape)


def as_array(value: Any, dtype: DType) -> Any:
    return filled((), value, dtype) if is_scalar(value) else as_type(value, dtype)


def as_result(value: Any, wanted: Spec) -> Traced:
    """Give a lowering's result its type. A narrow float is rounded only where that shows, as in a NumPy function."""
    if value is None:
        raise TraceError("one of its results is read, which only PyTorch's own kernel can give")
    array = as_traced(value)
    if array.element_type is FLOAT32 and wanted.dtype.is_narrow:
        array = promoted(array, wanted.dtype)
    if array.shape != wanted.shape:
        raise TraceError(f"its result has the shape {array.shape}, where PyTorch's has {wanted.shape}")
    result: Traced = as_type(array, wanted.dtype)
    return result


def per_axis(values: Any, rank: int) -> list[int]:
    """Return an option such as a stride for each of `rank` axes. PyTorch lets one number stand for all."""
    return [values] * rank if isinstance(values, int) else list(values) * (rank if len(values) == 1 else 1)

"""PyTorch's types and symbolic numbers as ours."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch
from torch._dynamo.source import TensorPropertySource

from loopwright.ir.algebra.dtypes import DType, as_input_dtype
from loopwright.ir.algebra.sizes import OPEN_END, Size, greater, lesser
from loopwright.ir.pipeline.stage import Spec, spec
from loopwright.support.errors import ArgumentError, TraceError

_FUNCTIONS: Final[Mapping[str, Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: math.prod([base] * power) if power > 0 else _refuse(f"{base} ** {power}"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "ToFloat": lambda value: value * 1.0,
    "FloatPow": operator.pow,
    "OpaqueUnaryFn_sqrt": lambda value: value**0.5,
    "Max": lambda *values: functools.reduce(greater, values),
    "Min": lambda *values: functools.reduce(lesser, values),
}


def our_type(dtype: torch.dtype) -> DType:
    try:
        return as_input_dtype(str(dtype).removeprefix("torch."))
    except ArgumentError:
        raise TraceError(f"there are no arrays of type {dtype}") from None


def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def hint(number: Any) -> Any:
    """Return the value that a symbolic number has in the call that is being traced, with no guard on it."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    return number.node.hint if number.node.has_hint() else int(number)


def _refuse(expression: object) -> Any:
    raise TraceError(f"the number {expression} is no simple formula of the inputs' lengths")


class Sizes:
    """Gives PyTorch's symbols names in the order in which it meets them, so that equal programs get equal sizes."""

    def __init__(self, given: Mapping[Any, Size] | None = None) -> None:
        self.of_symbols: dict[Any, Size] = dict(given or {})
        self.hints: dict[str, int] = {}
        """Each size's value in the call that is being compiled."""

    def number(self, value: Any) -> Any:
        """Return a symbolic number as a formula of sizes. Any other value is returned as it is."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        return self._formula(value.node.expr, value.node.shape_env)

    def _formula(self, expression: Any, environment: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Number:
            return float(expression)
        if expression.is_Symbol and expression.is_integer:
            return self.of_symbols.get(expression) or self._new(expression, environment)
        function = _FUNCTIONS.get(type(expression).__name__) or _refuse(expression)
        return function(*(self._formula(each, environment) for each in expression.args))

    def _new(self, symbol: Any, environment: Any) -> Size:
        if environment.is_unbacked_symint(symbol):
            raise TraceError("its shape depends on the data")
        bounds = environment.bound_sympy(symbol)
        is_length = any(isinstance(x, TensorPropertySource) for x in environment.var_to_sources.get(symbol, ()))
        if bounds.lower < 1 or (bounds.upper > OPEN_END and not is_length):
            raise TraceError("it reads an integer that changes, and that may lie outside the range of a length")
        size = Size(f"size{len(self.of_symbols)}", int(bounds.lower), int(min(bounds.upper, OPEN_END)))
        self.of_symbols[symbol], self.hints[size.name] = size, int(environment.backed_var_to_val[symbol])
        return size

    def spec(self, tensor: Any, strides: Sequence[Any] | None = None) -> Spec:
        """Describe a tensor as row-major, or with these strides."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TraceError("only dense tensors have a pipeline, and this one is sparse or nested")
        shape = [self.number(extent) for extent in tensor.shape]
        return spec(shape, our_type(tensor.dtype), None if strides is None else [*map(self.number, strides)])

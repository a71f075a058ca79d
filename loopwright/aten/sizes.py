"""PyTorch's types and symbolic numbers as ours."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch

from loopwright.ir.algebra.dtypes import DType, as_input_dtype
from loopwright.ir.algebra.sizes import Size, greater, lesser
from loopwright.ir.pipeline.stage import Spec, spec
from loopwright.support.errors import ArgumentError, TraceError

OPEN_END: Final = 1 << 31
"""Where a symbol's range ends if PyTorch knows no end."""
_FUNCTIONS: Final[Mapping[str, Callable[..., Any]]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: math.prod([base] * power) if power > 0 else _refuse(f"{base} ** {power}"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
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


def _refuse(expression: object) -> Any:
    raise TraceError(f"the size {expression} is no polynomial of the inputs' lengths")


class Sizes:
    """Gives PyTorch's symbols names in the order in which it meets them, so that equal programs get equal sizes."""

    def __init__(self, given: Mapping[Any, Size] | None = None) -> None:
        self.of_symbols: dict[Any, Size] = dict(given or {})
        self.hints: dict[str, int] = {}
        """Each size's value in the call that is being compiled."""

    def number(self, value: Any) -> Any:
        """Return a `SymInt` as a formula of sizes. Any other value is returned as it is."""
        if isinstance(value, torch.SymFloat | torch.SymBool):
            _refuse(value)
        return self._formula(value.node.expr, value.node.shape_env) if isinstance(value, torch.SymInt) else value

    def _formula(self, expression: Any, environment: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self.of_symbols.get(expression) or self._new(expression, environment)
        function = _FUNCTIONS.get(type(expression).__name__) or _refuse(expression)
        return function(*(self._formula(each, environment) for each in expression.args))

    def _new(self, symbol: Any, environment: Any) -> Size:
        if environment.is_unbacked_symint(symbol):
            raise TraceError("its shape depends on the data")
        bounds = environment.bound_sympy(symbol)
        size = Size(f"size{len(self.of_symbols)}", int(max(bounds.lower, 1)), int(min(bounds.upper, OPEN_END)))
        self.of_symbols[symbol], self.hints[size.name] = size, int(environment.size_hint(symbol))
        return size

    def spec(self, tensor: Any, strides: Sequence[Any] | None = None) -> Spec:
        """Describe a tensor as row-major, or with these strides."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TraceError("only dense tensors have a pipeline, and this one is sparse or nested")
        shape = [self.number(extent) for extent in tensor.shape]
        return spec(shape, our_type(tensor.dtype), None if strides is None else [*map(self.number, strides)])

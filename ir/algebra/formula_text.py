"""Run-time numbers as text: reading a stored formula, and compiling formulas into one quick function."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from loopwright.ir.algebra.polynomials import Spelling
from loopwright.ir.algebra.reals import FUNCTIONS, Real
from loopwright.ir.algebra.sizes import lesser
from loopwright.ir.algebra.unknowns import is_fixed

_OPERATORS: Final[dict[type, Callable[[Any, Any], Any]]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv, ast.Pow: lambda base, exponent: Real.of("**", base, exponent),
}  # fmt: skip
NAMES: Final = {**FUNCTIONS, "inf": math.inf, "nan": math.nan}
"""All that a formula may name, besides `min` and its run-time numbers."""


def parsed(text: str, values: Mapping[str, Any]) -> Any:
    """Return a formula's value, given those of its names. Nothing in the text is run."""

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in values or name in ("inf", "nan"):
                return values.get(name, NAMES.get(name))
            case ast.UnaryOp(ast.USub(), operand):
                return -value_of(operand)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](value_of(left), value_of(right))
            case ast.Call(ast.Name("min"), [left, right]):
                return lesser(value_of(left), value_of(right))
            case ast.Call(ast.Name(name), [operand]) if name in FUNCTIONS:
                return Real.of(name, value_of(operand))
        raise ValueError(f"the formula {text!r} cannot have {ast.unparse(node)!r}")

    try:
        return value_of(ast.parse(text, mode="eval").body)
    except (SyntaxError, ArithmeticError) as error:
        raise ValueError(f"{text!r} is not a formula: {error}") from None


def numbered(names: Sequence[str]) -> Spelling:
    """Return the spelling for generated Python, in which the nth name is `valueN`. So it holds no text of a user's."""
    return Spelling(lambda name: f"value{names.index(name)}")


def spelt(numbers: Any, spelling: Spelling) -> str:
    """Return a number, or nested sequences of them, as Python."""
    if isinstance(numbers, tuple | list):
        return f"({''.join(f'{spelt(each, spelling)}, ' for each in numbers)})"
    return repr(numbers) if is_fixed(numbers) else str(numbers.text(spelling))


def parameters(names: Sequence[str]) -> str:
    return "".join(f"value{number}, " for number in range(len(names)))


def compiled(numbers: Any, names: Sequence[str]) -> Callable[..., Any]:
    """Return a function from the values of `names` to those of nested numbers, as nested tuples."""
    function: Callable[..., Any] = eval(f"lambda {parameters(names)}: {spelt(numbers, numbered(names))}", dict(NAMES))
    return function

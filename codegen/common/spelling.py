"""What the printers of several languages spell alike."""

from __future__ import annotations

import re
from typing import Final

from loopwright.ir.algebra.dtypes import DType
from loopwright.ir.algebra.index import Div, Mod

INFIX: Final = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==",
    "not_equal": "!=",
}  # fmt: skip
"""The operator for each binary operation, by NumPy's name."""


def grouped(text: str) -> str:
    """Return `text` in brackets, unless it is a name, a call or an element."""
    outside, count = text, 1
    while count:
        outside, count = re.subn(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "", outside)
    return text if re.fullmatch(r"[\w.]*", outside) else f"({text})"


def division(atom: Div | Mod) -> str:
    """Return the operator and divisor for an operand that is never negative. A power of two gets a shift or a mask."""
    if atom.divisor.bit_count() == 1:
        return f">> {atom.divisor.bit_length() - 1}" if isinstance(atom, Div) else f"& {atom.divisor - 1}"
    return f"{'/' if isinstance(atom, Div) else '%'} {atom.divisor}"


def decoded(dtype: DType, stored: str) -> str:
    """Return the value of a stored element. A narrow float is stored as its bits, which a helper converts."""
    return f"lw_from_{dtype.name}({stored})" if dtype.is_narrow else stored


def encoded(dtype: DType, value: str) -> str:
    """Return a value as it is stored: the inverse of `decoded`."""
    return f"lw_to_{dtype.name}({value})" if dtype.is_narrow else value

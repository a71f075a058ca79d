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
"""By NumPy's name."""


def grouped(text: str) -> str:
    """In brackets, unless it is a name, a call or an element."""
    outside, count = text, 1
    while count:
        outside, count = re.subn(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "", outside)
    return text if re.fullmatch(r"[\w.]*", outside) else f"({text})"


def division(atom: Div | Mod) -> str:
    """What follows an operand that is never negative: a shift or a mask, if the divisor is a power of two."""
    if atom.divisor.bit_count() == 1:
        return f">> {atom.divisor.bit_length() - 1}" if isinstance(atom, Div) else f"& {atom.divisor - 1}"
    return f"{'/' if isinstance(atom, Div) else '%'} {atom.divisor}"


def decoded(dtype: DType, stored: str) -> str:
    """A narrow float lies in memory as its bits. CUDA's support and the shaders' library both convert them."""
    return f"lw_from_{dtype.name}({stored})" if dtype.is_narrow else stored


def encoded(dtype: DType, value: str) -> str:
    return f"lw_to_{dtype.name}({value})" if dtype.is_narrow else value

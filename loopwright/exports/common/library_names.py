"""The name of an exported function and its files: the user's own if that is safe, and otherwise one like it."""

from __future__ import annotations

import builtins
import keyword
import re
import sys
from collections.abc import Callable
from typing import Final

from loopwright.codegen.common.identifiers import identifier
from loopwright.exports.common.text import render

_PLAIN: Final = re.compile(r"(?!.*__)[A-Za-z]\w{0,127}", re.ASCII)
_C_FAMILIES: Final = re.compile(
    r"(lw|LW|pthread|posix|sched|sm|si|CU|CUDA|CUDART|M|FE|FP|FLT|DBL|LDBL|LC)_.*|cuda[A-Z].*|cu[A-Z].*|CU[a-z].*"
    r"|(SA|SI|BUS|FPE|ILL|SEGV|POLL|REG|ADJ|MOD|STA)_[A-Z\d_]+|U?INT(_FAST|_LEAST|MAX|PTR)?\d*_[A-Z]+"
    r"|(PRI|SCN)[diouxX][A-Z\d]+|(make_)?u?(char|short|int|long|longlong|float|double)[1-4](_16a|_32a)?"
    r"|atomic[A-Z].*|(tex|surf)([123]D|Cubemap).*"
)
"""Reserved names that `c_words.jinja` need not list."""
_PYTHON_NEIGHBOURS: Final = (
    "cuda", "filelock", "fsspec", "functorch", "jinja2", "mpmath", "networkx", "numpy", "nvidia", "sympy", "torch",
    "torchgen", "triton", "typing_extensions",
)  # fmt: skip
"""The packages that PyTorch imports. An exported file of such a name would hide one."""


def c_name(wanted: str) -> str:
    words = frozenset(render("common/c_words.jinja").split())
    return _chosen(wanted, lambda name: name in words or bool(_C_FAMILIES.fullmatch(name)))


def python_name(wanted: str) -> str:
    words = {*keyword.kwlist, *vars(builtins), *sys.stdlib_module_names, *_PYTHON_NEIGHBOURS}
    return _chosen(wanted, words.__contains__)


def _chosen(wanted: str, is_reserved: Callable[[str], bool]) -> str:
    name = wanted if _PLAIN.fullmatch(wanted) else identifier(wanted)
    return f"launch_{name}" if is_reserved(name) else name

"""Expressions as text for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Final

from loopwright.ir.expr import Const, Expr, IndexValue, Load, Op, Param, walk
from loopwright.ir.index import Atom, Lookup

_INFIX: Final = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}  # fmt: skip
_LONGEST_REPEAT: Final = 32
"""A longer part that is used twice is given a name, which keeps the text in proportion to the expression."""


def describe(roots: Sequence[Expr]) -> str:
    nodes = walk(roots)
    uses = Counter(child for node in nodes for child in node.children)
    text: dict[Expr, str] = {}
    bracketed: set[Expr] = set()
    definitions: list[str] = []

    def atom_text(atom: Atom) -> str:
        return text[atom.value] if isinstance(atom, Lookup) else str(atom)

    def operand(node: Expr) -> str:
        return f"({text[node]})" if node in bracketed else text[node]

    for node in nodes:
        match node:
            case Const():
                text[node] = repr(node.value)
            case Param():
                text[node] = f"${node.position}"
            case IndexValue():
                text[node] = node.index.format(atom_text)
                if node.index.as_var is None:
                    bracketed.add(node)
            case Load():
                field = f".{node.field}" if node.field else ""
                text[node] = f"{node.tensor}{field}[{', '.join(index.format(atom_text) for index in node.at)}]"
            case Op(name="convert"):
                text[node] = operand(node.operands[0])
            case Op() if node.name in _INFIX:
                text[node] = f" {_INFIX[node.name]} ".join(map(operand, node.operands))
                bracketed.add(node)
            case Op():
                name = node.dtype.name if node.name == "cast" else node.name
                text[node] = f"{name}({', '.join(text[child] for child in node.operands)})"
            case _:
                text[node] = f"<{type(node).__name__}>"
        if uses[node] > 1 and len(text[node]) > _LONGEST_REPEAT:
            name = f"t{len(definitions)}"
            definitions.append(f"{name} = {text[node]}")
            text[node] = name
            bracketed.discard(node)
    return ", ".join(text[root] for root in roots) + (f" where {'; '.join(definitions)}" if definitions else "")

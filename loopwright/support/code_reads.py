"""What a piece of Python code can read, found from its bytecode.

`jit`'s guards and the content keys both start from here. A pattern that is not recognised counts as a read of the
whole value, so a new release of Python can make the answer coarser, but not wrong.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Final, TypeAlias

_GLOBAL_LOADS: Final = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS: Final = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT_LOADS: Final = ("LOAD_CONST", "LOAD_SMALL_INT")
_PADDING: Final = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")
_METADATA: Final = ("shape", "dtype", "ndim")
_ADDING_METHODS: Final = ("append", "add", "extend")
_REFLECTION: Final = ("vars", "dir", "eval", "exec", "attrgetter", "methodcaller", "__dict__", "__getattribute__")
_ANY_VARIABLE: Final = ("globals", "locals", "eval", "exec")
_LOOKAHEAD: Final = 12
"""How many instructions after a load are examined.

The longest pattern is `getattr` of a dotted name, with a default.
"""
_CACHED_CODE_OBJECTS: Final = 4096


class Usage(Enum):
    WHOLE = auto()
    METADATA = auto()
    """Only an array's shape or type is read."""
    UPDATE = auto()
    """The value is read only to be added to, as in `calls += 1` and `log.append(line)`."""


@dataclass(frozen=True)
class Item:
    """Only the item with this constant key is read."""

    key: Hashable


Use: TypeAlias = Usage | Item
Uses: TypeAlias = defaultdict[str, set[Use]]


@dataclass
class Reads:
    """How a code object, with those nested in it, uses each name."""

    globals: Uses = field(default_factory=lambda: defaultdict(set))
    variables: Uses = field(default_factory=lambda: defaultdict(set))
    """Parameters, locals and closure cells."""
    attributes: Uses = field(default_factory=lambda: defaultdict(set))
    imports: set[str] = field(default_factory=set)
    """The modules that it imports. A relative import starts with its dots."""
    any_attribute: bool = False
    """Whether it computes the name of an attribute."""
    any_variable: bool = False
    """Whether it computes the name of a global or a variable."""


@functools.lru_cache(_CACHED_CODE_OBJECTS)
def reads_of(code: CodeType) -> Reads:
    reads = Reads()
    _scan(code, reads)
    return reads


def _scan(code: CodeType, reads: Reads) -> None:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    # The load and the store of an augmented assignment's target cover the same columns of the source.
    stores = {
        (each.argval, each.positions)
        for each in instructions
        if each.opname.startswith("STORE_") and each.positions and each.positions.col_offset is not None
    }
    for number, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        following = instructions[number + 1 : number + 1 + _LOOKAHEAD]
        if (uses := _names_loaded_by(operation, reads)) is not None:
            if isinstance(name, tuple):  # one instruction for two variables
                for each in name:
                    uses[each].add(Usage.WHOLE)
                continue
            is_target = (name, instruction.positions) in stores and operation != "IMPORT_FROM"
            uses[name].add(Usage.UPDATE if is_target else _use_by(following))
            if uses is not reads.variables:
                _note_reflection(name, following, reads)
        elif operation == "IMPORT_NAME":
            reads.imports.add("." * instructions[number - 2].argval + name)
        elif operation == "MATCH_CLASS":
            reads.any_attribute = True
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, reads)


def _names_loaded_by(operation: str, reads: Reads) -> Uses | None:
    if operation in _GLOBAL_LOADS:
        return reads.globals
    if operation in _ATTRIBUTE_LOADS:
        return reads.attributes
    if "LOAD_FAST" in operation or (operation.startswith("LOAD_") and operation.endswith("DEREF")):
        return reads.variables
    return None


def _use_by(following: Sequence[dis.Instruction]) -> Use:
    """Return how the instructions after a load use the loaded value."""
    first, *rest = following
    if first.opname in _ATTRIBUTE_LOADS:
        if first.argval in _METADATA:
            return Usage.METADATA
        if first.argval in _ADDING_METHODS:
            return Usage.UPDATE
        if first.argval == "get" and _is_constant_argument(rest):
            return Item(rest[0].argval)
    if first.opname in _CONSTANT_LOADS and isinstance(first.argval, str | int) and _is_subscript(rest[:1]):
        return Item(first.argval)
    loads_a_key = first.opname in (*_CONSTANT_LOADS, *_GLOBAL_LOADS, "LOAD_FAST", "LOAD_DEREF")
    if loads_a_key and [(each.opname, each.arg) for each in rest[:2]] == [("COPY", 2)] * 2 and _is_subscript(rest[2:3]):
        return Usage.UPDATE  # as in `calls[name] += 1`
    return Usage.WHOLE


def _is_subscript(instructions: Sequence[dis.Instruction]) -> bool:
    return any(
        each.opname == "BINARY_SUBSCR" or (each.opname, each.argrepr) == ("BINARY_OP", "[]") for each in instructions
    )


def _is_constant_argument(instructions: Sequence[dis.Instruction], earlier: int = 0) -> bool:
    """Return whether the instructions load a string, perhaps a constant default, and then make a call.

    The call must have `earlier` arguments before the string.
    """
    match [(each.opname, each.argval) for each in instructions[:3]]:
        case [("LOAD_CONST", str()), ("CALL", count), *_]:
            return bool(count == earlier + 1)
        case [("LOAD_CONST", str()), (default, _), ("CALL", count)]:
            return default in _CONSTANT_LOADS and bool(count == earlier + 2)
    return False


def _note_reflection(name: str, following: Sequence[dis.Instruction], reads: Reads) -> None:
    reads.any_attribute |= name in _REFLECTION
    reads.any_variable |= name in _ANY_VARIABLE
    if name in ("getattr", "hasattr"):
        after_owner = [each for each in following[1:] if each.opname != "LOAD_ATTR"]
        if _is_constant_argument(after_owner, earlier=1):
            reads.attributes[after_owner[0].argval].add(Usage.WHOLE)
        else:
            reads.any_attribute = True

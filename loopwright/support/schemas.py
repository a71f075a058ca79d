"""Checking plain data against a type with msgspec, and saying in plain words what does not fit."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any, Final, TypeVar

import msgspec

from loopwright.support.errors import FormatError

T = TypeVar("T")

_TYPE_WORDS: Final = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "None",
}


class Mismatch(FormatError):
    """The value at `key`, a path such as `stages[0].name`, does not fit its type. Callers add whose key it is."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key!r} {self.problem}" if self.key else f"content {self.problem}"


def converted(data: Any, schema: type[T]) -> T:
    """Return `data`, which is made of dicts, lists and scalars, as a `schema`. Raise `Mismatch` if it does not fit."""
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        raise _reworded(str(error), data) from None


def struct_of(dataclass: type[Any], types: Mapping[str, Any]) -> type[msgspec.Struct]:
    """Return a schema with the fields and defaults of a dataclass, and these `types` for them."""
    members = [
        (field.name, types[field.name], msgspec.NODEFAULT if field.default is MISSING else field.default)
        for field in fields(dataclass)
    ]
    return msgspec.defstruct(dataclass.__name__, members, kw_only=True)


def _reworded(message: str, data: Any) -> Mismatch:
    """Turn "Expected `int`, got `float` - at `$.factor`" into "'factor' must be a whole number, not 2.5"."""
    cause, _, where = message.partition(" - at `$")
    key = where.strip(".`")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", cause):
        return Mismatch(f"{key}.{missing[1]}".removeprefix("."), "is missing")
    expected = re.fullmatch(r"Expected `([\w |]+)`([^,]*)(?:, got .*)?", cause)
    if not expected or "..." in key:  # msgspec writes [...] for any key of a mapping
        return Mismatch(key, f"is not valid: {cause}")
    for name, position in re.findall(r"(\w+)|\[(\d+)\]", key):
        data = data[name or int(position)]
    wanted = " or ".join(_TYPE_WORDS.get(name, name) for name in expected[1].split(" | ")) + expected[2]
    if data is None:
        return Mismatch(key, f"is missing: it must be {wanted}, not None")
    return Mismatch(key, f"must be {wanted}, not {reprlib.repr(data)}")

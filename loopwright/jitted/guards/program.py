"""A guard as straight-line Python, since a loop over conditions would take as long as the launch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

Check: TypeAlias = Callable[[Sequence[Any]], bool]
"""A compiled guard. It takes the values of a call, and returns whether the trace is still valid."""

MISSING: Final = object()
"""Stands for an item that is not there."""


def same(value: Any, saved: Any) -> bool:
    """Whether a value can stand in for a constant. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
    if type(value) is not type(saved):
        return False
    if isinstance(saved, tuple):
        return same_items(value, saved)
    if isinstance(saved, np.generic):
        return bool(value.dtype == saved.dtype and value.tobytes() == saved.tobytes())
    return repr(value) == repr(saved) if isinstance(saved, float | complex | slice) else bool(value == saved)


def same_items(items: Collection[Any], saved: Sequence[Any]) -> bool:
    return len(items) == len(saved) and (all(map(operator.is_, items, saved)) or all(map(same, items, saved)))


class Program:
    """The lines of a guard. The user's names and keys enter it only as constants, never as text."""

    def __init__(self) -> None:
        self._lines: list[tuple[str, Hashable]] = []
        self._constants: dict[str, Any] = {"MISSING": MISSING, "same": same, "same_items": same_items}
        self._names: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: Any) -> str:
        """Return the name by which the lines can refer to a value. The guard keeps the value alive."""
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def assign(self, expression: str) -> str:
        variable = f"v{len(self._lines)}"
        self._lines.append((f"{variable} = {expression}", None))
        return variable

    def require(self, condition: str, *, if_read: Hashable = None) -> None:
        """With `if_read`, the condition counts only if `compiled` is told that this place was read."""
        self._lines.append((f"if not ({condition}): return False", if_read))

    def compiled(self, read: Collection[Hashable]) -> Check:
        """Compile the lines into a check. It fails on any exception, as from a deleted attribute or an emptied cell."""
        lines = [line for line, place in self._lines if place is None or place in read]
        body = "\n        ".join([*lines, "return True"])
        source = f"def check(values):\n    try:\n        {body}\n    except Exception:\n        return False"
        names: dict[str, Any] = {}
        exec(compile(source, "<jit guard>", "exec"), names)
        check: Check = names.pop("check")
        names.update({name: self._constants[name] for name in check.__code__.co_names if name in self._constants})
        return check

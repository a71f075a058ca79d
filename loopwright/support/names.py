"""Making names that are not yet taken."""

from __future__ import annotations

from collections.abc import Container


def fresh(name: str, taken: Container[str]) -> str:
    """Return `name`, or the first of `name_2`, `name_3`, ... that is not in `taken`."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate

"""Remembering results under the caller's key, for functions whose arguments hold more than the result depends on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """Keeps the results of the `most` keys that were used last. An error is not kept."""

    def __init__(self, most: int) -> None:
        self._slot = functools.lru_cache(most)(lambda key: list[Result]())

    def get(self, key: Hashable, make: Callable[[], Result]) -> Result:
        if not (slot := self._slot(key)):
            slot.append(make())
        return slot[0]

"""The backend's own options, among those that `torch.compile` passes on."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Final

from loopwright.api.options import deadline_after
from loopwright.ir.pipeline.stage_graph import as_allowances
from loopwright.support.errors import ArgumentError, unknown

TAKES: Final = ("faster", "all")


@dataclass(frozen=True)
class Settings:
    take: str = "faster"
    seconds: float = 140
    """The time for tuning one graph, or a forward graph and its backward together."""
    explain: bool | Callable[[Any], object] = False
    progress: bool = True
    allow: frozenset[str] = frozenset()
    store: str | os.PathLike[str] | None = None
    emulate: bool = False

    @staticmethod
    def among(options: Mapping[str, Any]) -> Settings:
        own = {name: value for name, value in options.items() if name in NAMES}
        settings = Settings(**{**own, "allow": as_allowances(own.get("allow", ()))})
        if settings.take not in TAKES:
            raise ArgumentError(unknown("value of take", settings.take, TAKES))
        if settings.seconds is None:
            raise ArgumentError("seconds must be a number, not None")
        deadline_after(settings.seconds)
        if not (isinstance(settings.explain, bool) or callable(settings.explain)):
            raise ArgumentError(f"explain must be True, False or a function, not {settings.explain!r}")
        if not isinstance(settings.store, str | os.PathLike | None):
            raise ArgumentError(f"store must be a path, not {settings.store!r}")
        return settings

    @property
    def key(self) -> str:
        """All that decides what becomes of a graph."""
        return repr((self.take, self.seconds, sorted(self.allow), self.emulate))


NAMES: Final = tuple(field.name for field in fields(Settings))

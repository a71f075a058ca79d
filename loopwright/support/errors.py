"""Every error that Loopwright raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that Loopwright raises on purpose."""


class TraceError(Error):
    """A function does something that cannot become a pipeline."""


class ScheduleError(Error):
    """A step, or a schedule as a whole, is not legal."""


class ArgumentError(Error):
    """An argument has the wrong value, shape, type or place."""


class BadIndexError(Error, IndexError):
    """An index that came from data is outside its axis."""


class LimitError(Error):
    """Something is larger than `support.limits` allows."""


class FormatError(Error):
    """A stored file is damaged, or comes from a newer release."""


class StoreError(Error):
    """Records cannot be read or written."""


class CompileError(Error):
    """A compiler is missing, or refused the emitted code."""


class DeviceError(Error):
    """The GPU is missing, too small, or refused a launch."""


class ClusterError(Error):
    """A Dask cluster cannot be reached, or lacks the workers that are needed."""


class EmulationError(Error):
    """The emulator caught a kernel breaking CUDA's rules."""


class ExportError(Error):
    """A format cannot express a step, an operation or a type."""


class TuningError(Error):
    """A search ended with no schedule that works."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return a message that there is no `kind` called `name`, which offers the nearest known names."""
    names = list(known)
    near = difflib.get_close_matches(str(name), names, n=3)
    if near:
        return f"unknown {kind} {name!r}: did you mean {' or '.join(map(repr, near))}?"
    return f"unknown {kind} {name!r}: " + (f"choose from {', '.join(names)}" if names else "there is none")

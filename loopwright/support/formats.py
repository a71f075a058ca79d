"""The header that every stored format shares: its name, its version, and the release that wrote it."""

from __future__ import annotations

from typing import Any

from loopwright.support.errors import FormatError
from loopwright.support.version import VERSION


def header(name: str, version: int) -> dict[str, Any]:
    """Return the keys with which a JSON object of this format starts."""
    return {"format": name, "version": version, "loopwright": VERSION}


def check_version(found: object, readable: int | str, subject: str = "it") -> None:
    """Raise a `FormatError` about `subject` unless the version `found` in it is the one that this release reads."""
    if found != readable:
        raise FormatError(
            f"{subject} has format version {found!r}, and this release reads version {readable}; "
            "if it comes from a newer Loopwright, upgrade"
        )

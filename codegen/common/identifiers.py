"""Turning the user's names, which may be any text, into identifiers that are harmless in generated code."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Final

from loopwright.support.names import fresh

_LONGEST: Final = 48


def identifier(text: str) -> str:
    """Return `text` as lower-case ASCII that starts with a letter and has no double underscore.

    So it can be neither a macro nor a name that C++ reserves.
    """
    plain = unicodedata.normalize("NFKD", text.casefold()).encode("ascii", "ignore").decode()
    joined = "_".join(re.findall(r"[a-z0-9]+", plain))[:_LONGEST].rstrip("_")
    return joined if joined[:1].isalpha() else f"n{joined}"


class Identifiers:
    """Gives each thing an identifier of its own."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._given: dict[Hashable, str] = {}

    def of(self, thing: Hashable, *words: str) -> str:
        if thing not in self._given:
            self._given[thing] = fresh("_".join(map(identifier, words)), self._taken)
            self._taken.add(self._given[thing])
        return self._given[thing]

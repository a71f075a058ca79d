"""Matching the attribute names in the code that ran with the objects that it could reach.

Bytecode does not say which object an attribute is read from, so every name is looked up in every object.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, Final

from loopwright.jitted.guards.program import MISSING, Program
from loopwright.support.code_reads import Usage, Use

_IMPLICIT: Final = ("__call__", "__wrapped__", "__array_interface__", "__bool__")
"""Python and NumPy read these attributes with no code naming them."""
_SMALL: Final = 24
"""Up to about this many entries, going through a namespace is quicker than looking up a typical function's names."""


class Namespace:
    """The attributes of an object, a class or a module, or the members of a PyTorch module."""

    def __init__(self, variable: str, entries: Mapping[str, Any], owner: Any, *, is_users: bool = True) -> None:
        self.variable, self.entries, self.owner, self.is_users = variable, entries, owner, is_users
        self.absent: set[str] = set()
        """The names that were looked up here and not found."""
        self.is_exposed = False


class Descriptors(Mapping[str, Any]):
    """The slots of an object, and the attributes of one that is written in C."""

    def __init__(self, owner: Any, names: Collection[str]) -> None:
        self._owner, self._names = owner, names

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, MISSING)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Namespaces:
    def __init__(self, program: Program, follow: Callable[[str, Any, Collection[Use], Hashable], None]) -> None:
        """`follow` takes each attribute that is found: its path, its value, its uses and its place."""
        self._program, self._follow = program, follow
        self._all: list[Namespace] = []
        self._names: defaultdict[str, set[Use]] = defaultdict(set, {name: {Usage.WHOLE} for name in _IMPLICIT})
        self._is_all_exposed = False

    def add(self, namespace: Namespace) -> None:
        self._all.append(namespace)
        for name, uses in self._names.items():
            self.look_up(namespace, name, uses)
        if self._is_all_exposed:
            self.expose(namespace)

    def look_for(self, names: Mapping[str, Collection[Use]]) -> None:
        """Look these names up in every namespace, including those that are added later."""
        for name, uses in names.items():
            if not self._names[name].issuperset(uses):
                self._names[name].update(uses)
                for namespace in self._all:
                    self.look_up(namespace, name, self._names[name])

    def look_up(self, namespace: Namespace, name: str, uses: Collection[Use]) -> None:
        entries = namespace.entries
        if name in entries:
            key = self._program.constant(sys.intern(name))
            if isinstance(entries, Descriptors):
                path, place = f"getattr({namespace.variable}, {key}, MISSING)", id(namespace.owner)
            else:
                path, place = f"{namespace.variable}[{key}]", id(entries)
            self._follow(path, entries[name], uses, (place, name))
        elif namespace.is_users and not isinstance(entries, Descriptors):
            namespace.absent.add(name)

    def expose(self, namespace: Namespace) -> None:
        """Follow all of a namespace, since code computes a name in it."""
        if namespace.is_users and not namespace.is_exposed:
            namespace.is_exposed = True
            if not isinstance(namespace.entries, Descriptors):
                self._program.require(f"len({namespace.variable}) == {len(namespace.entries)}")
            for name in [name for name in namespace.entries if isinstance(name, str) and not name.startswith("__")]:
                self.look_up(namespace, name, [Usage.WHOLE])

    def expose_those_of(self, owners: Collection[Any]) -> None:
        for namespace in self._all:
            if any(namespace.owner is owner for owner in owners):
                self.expose(namespace)

    def expose_all(self) -> None:
        self._is_all_exposed = True
        for namespace in self._all:
            self.expose(namespace)

    def require_absences(self, namespace: Namespace) -> None:
        """Require that the absent names stay absent.

        One that appeared later would hide a class's attribute, a built-in, or the default of a `getattr`.
        """
        if namespace.absent:
            variable, names = namespace.variable, self._program.constant(frozenset(namespace.absent))
            if not namespace.entries:
                self._program.require(f"not {variable} or {names}.isdisjoint({variable})")
            elif len(namespace.entries) <= _SMALL:
                self._program.require(f"{names}.isdisjoint({variable})")
            else:
                self._program.require(f"{variable}.keys().isdisjoint({names})")

    def absent_names(self) -> frozenset[str]:
        return frozenset().union(*(namespace.absent for namespace in self._all))

    def finish(self) -> None:
        for namespace in self._all:
            self.require_absences(namespace)

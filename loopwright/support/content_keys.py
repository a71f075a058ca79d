"""Keys that follow what a strategy, a model or a rule holds, and that are the same in every process.

A pickle would not do: it names a function without its code, and its bytes depend on addresses and on the order of sets.
"""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, Final

import numpy as np

from loopwright.support.code_reads import Usage, reads_of
from loopwright.support.file_cache import digest
from loopwright.support.libraries import is_library
from loopwright.support.python_sources import files_of_module, is_installed, with_imports

_SCALARS: Final = (type(None), type(...), bool, int, float, complex, str, bytes)
_BOOKKEEPING: Final = frozenset({
    "__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__", "__annotations__",
    "__dataclass_fields__", "_abc_impl",
})  # fmt: skip
"""The members that Python adds to a class for its own use. They are not part of a key."""
_PROTOCOL: Final = 4
"""The pickle protocol for reducing objects. From 5 on, an array's contents would be passed out of band and missed."""


def content_key(value: Any) -> str:
    """Return a key that changes with a value's data, its code, and the closures, defaults and globals of that code."""
    try:
        return _Keys().of(value)
    except RecursionError:  # a unique key makes every cache miss, which is safe
        return uuid.uuid4().hex


def files_key(paths: Iterable[Path]) -> str:
    """Return a key of these files' contents, and of the user's modules that the Python files among them import."""
    files = [file for path in paths for file in (with_imports(path) if path.suffix.lower() == ".py" else [path])]
    return digest(*(digest(file.read_bytes()) for file in files))


class _Keys:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}
        """Each value with its key, by id. The value is held so that it cannot be freed and its id reused."""

    def of(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return digest(value) if isinstance(value, bytes) else repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            self._known[id(value)] = value, digest(type(value).__qualname__, *self._parts(value))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[str | bytes]:
        kind = type(value)
        if kind in (tuple, list):
            return [self.of(item) for item in value]
        if kind in (set, frozenset):
            return sorted(self.of(item) for item in value)
        if kind in (dict, MappingProxyType):
            return sorted(self.of(key) + self.of(item) for key, item in value.items())
        if kind is np.ndarray and not value.dtype.hasobject:
            return repr((value.dtype, value.shape)), value.tobytes()
        if kind is CodeType:
            layout = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_exceptiontable, repr(layout), self.of(value.co_consts)
        if kind is FunctionType:
            return self._of_function(value)
        if issubclass(kind, type):
            return self._of_class(value)
        if issubclass(kind, ModuleType):
            return self._of_module(value)
        return self._of_object(value)

    def _of_function(self, function: FunctionType) -> Iterator[str]:
        reads = reads_of(function.__code__)
        yield function.__qualname__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != type(cell)():  # it is not empty
                yield from self._of_variable(cell.cell_contents, reads.variables.get(name, ()), reads.attributes)
        if release := _release_of(function.__globals__.get("__name__")):
            yield release
            return
        yield self.of((function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)))
        for name, uses in sorted(reads.globals.items()):
            if name in function.__globals__:
                yield from self._of_variable(function.__globals__[name], uses, reads.attributes)
        files = [
            file
            for name in sorted(reads.imports)
            for file in files_of_module(name.lstrip("."), _beside(function, name))
        ]
        yield files_key(file for file in files if not is_installed(file))

    def _of_variable(self, value: Any, uses: Collection[object], attributes: Collection[str]) -> Iterator[str]:
        if set(uses) == {Usage.UPDATE} and type(value) in (int, float, list, set, dict):
            return  # a counter or a log, which the function only adds to
        yield self.of(value)
        if isinstance(value, ModuleType) and not _release_of(value.__name__):
            yield self.of({name: item for name, item in vars(value).items() if name in attributes})

    def _of_class(self, kind: type) -> Iterable[str]:
        if release := _release_of(kind.__module__):
            return release, kind.__qualname__
        members = {name: member for name, member in vars(kind).items() if name not in _BOOKKEEPING}
        return kind.__qualname__, self.of(kind.__bases__), self.of(members)

    def _of_module(self, module: ModuleType) -> Iterable[str]:
        if release := _release_of(module.__name__):
            return [release]
        file = Path(getattr(module, "__file__", None) or "")
        return module.__name__, files_key([file] if file.is_file() else [])

    def _of_object(self, value: Any) -> Iterable[str]:
        if isinstance(value, staticmethod | classmethod):
            return [self.of(value.__func__)]
        if isinstance(value, property):
            return [self.of(value.fget)]
        if isinstance(value, functools.cached_property):
            return [self.of(value.func)]
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):  # a lock, a file or a connection
            return self.of(type(value)), self.of(getattr(value, "__dict__", None))
        if isinstance(reduced, str):  # it is pickled by name, as a built-in or a cached function is
            return reduced, self.of(getattr(value, "__wrapped__", None))
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in reduced]


def _beside(function: FunctionType, imported: str) -> list[str] | None:
    """Return the folder in which a relative import starts, in a list, or None for an absolute import."""
    level = len(imported) - len(imported.lstrip("."))
    return [str(Path(function.__code__.co_filename).resolve().parents[level - 1])] if level else None


def _release_of(module: object) -> str | None:
    """Return the name and version of a module that is installed. The user's own has none."""
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    if not (is_library(module) or (file and is_installed(Path(file)))):
        return None
    package = sys.modules.get(str(module).partition(".")[0])
    return f"{module} {getattr(package, '__dict__', {}).get('__version__')}"

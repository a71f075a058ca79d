"""The user's Python files that a file imports, and keeping the loaded copies of them up to date."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from loopwright.support.libraries import is_library

_INSTALLED: Final = (*site.getsitepackages(), site.getusersitepackages())
_IMPORTING_FUNCTIONS: Final = ("import_module", "__import__")
_as_loaded: Final[dict[Path, bytes]] = {}
"""The text that each imported file had when a plug-in last used it."""


def is_installed(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _INSTALLED)


def with_imports(path: Path) -> list[Path]:
    """Return a Python file and those of the user's that it imports, directly or not, at its top or in a function.

    Nothing is run. Installed packages are left out, except the one that the file itself belongs to.
    """
    found, home = [path.resolve()], _top_folder(path.resolve())
    for file in found:
        for imported in _imported_by(file, [str(found[0].parent), *sys.path]):
            is_own = not is_installed(imported) or (home is not None and imported.is_relative_to(home))
            if is_own and imported not in found:
                found.append(imported)
    return found


def files_of_module(name: str, folders: Sequence[str] | None = None) -> Iterator[Path]:
    """Yield the source files that importing a module runs: those of its packages, and its own."""
    parts = name.split(".")
    if is_library(parts[0]):
        return
    for count in range(len(parts)):
        spec = getattr(sys.modules.get(".".join(parts[: count + 1])), "__spec__", None)
        spec = importlib.machinery.PathFinder.find_spec(parts[count], folders) or spec
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield Path(spec.origin).resolve()
        folders = list(spec.submodule_search_locations or ())


def forget_edited(path: Path) -> bool:
    """Make the next import of a file's modules run them as they are now, and return whether one had been edited.

    Python would otherwise keep the old module, and results of old code would be stored under the new text's key.
    """
    importlib.invalidate_caches()
    texts = {file: file.read_bytes() for file in with_imports(path)}
    for file in texts:
        # Python trusts its bytecode after an edit within the same second that keeps the size.
        with contextlib.suppress(OSError):
            bytecode = Path(importlib.util.cache_from_source(str(file)))
            if bytecode.stat().st_mtime_ns <= file.stat().st_mtime_ns:
                bytecode.unlink()
    del texts[path.resolve()]
    is_edited = any(_as_loaded.get(file, text) != text for file, text in texts.items())
    _as_loaded.update(texts)
    for name in modules_in(texts) if is_edited else ():
        del sys.modules[name]
    return is_edited


def modules_in(files: Iterable[Path]) -> list[str]:
    """Return the names of the loaded modules that come from these files, but never the running script's."""
    wanted = set(files)
    names = {file.name for file in wanted}
    origins = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    paths = {name: Path(origin) for name, origin in origins.items() if isinstance(origin, str) and name != "__main__"}
    return [name for name, path in paths.items() if path.name in names and path.resolve() in wanted]


def _top_folder(file: Path) -> Path | None:
    """The folder of the outermost package that holds a file."""
    top = None
    for folder in file.parents:
        if not (folder / "__init__.py").is_file():
            break
        top = folder
    return top


def _imported_by(file: Path, folders: Sequence[str]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # loading it will say so
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield from files_of_module(alias.name, folders)
            case ast.ImportFrom(module, names, level):
                where = [str(file.parents[min(level, len(file.parents)) - 1])] if level else folders
                for alias in names:  # each may be a module too
                    yield from files_of_module(".".join(filter(None, [module, alias.name])), where)
            case ast.Call(ast.Name(function) | ast.Attribute(_, function), [ast.Constant(str(name)), *_]):
                if function in _IMPORTING_FUNCTIONS and not name.startswith("."):
                    yield from files_of_module(name, folders)

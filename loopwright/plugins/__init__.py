"""Strategies, models, feature sets, rules and printers by name: ours, an installed package's, or `FILE.py:NAME`."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any, Final

import cloudpickle

from loopwright.cost_model.models.feature_model import FeatureModel
from loopwright.cost_model.models.named import MODELS, ModelLike, as_model
from loopwright.cost_model.models.protocol import CostModel
from loopwright.exports.common.request import Request
from loopwright.exports.formats import FORMATS
from loopwright.search.rule_sets.named import RULE_SETS, RulesLike, as_rule_set
from loopwright.search.strategies import STRATEGIES, Recipe, StrategyFactory
from loopwright.search.strategies.optuna_search import SAMPLERS, optuna_search
from loopwright.support import python_sources
from loopwright.support.content_keys import content_key, files_key
from loopwright.support.errors import ArgumentError, Error, unknown
from loopwright.support.file_cache import digest

GROUPS: Final = {
    "strategy": ["loopwright.strategies"],
    "model": ["loopwright.models", "loopwright.features"],
    "set of rules": ["loopwright.rules"],
    "format": ["loopwright.formats"],
}
"""The entry point groups of each kind of plug-in."""
OPTUNA_NAMES: Final = {f"optuna-{sampler}": sampler for sampler in SAMPLERS}
_IN_FILE: Final = re.compile(r"(.+\.py):(\w+)", re.IGNORECASE)

Printer = Callable[[Request], Mapping[str, str]]
"""A function that returns the text of each file of an export, by the file's name."""


def keeping_output_for_the_result() -> AbstractContextManager[object]:
    """Send what a user's code prints to standard error, so that standard output holds only the result."""
    return redirect_stdout(sys.stderr)


def strategy(given: str | StrategyFactory) -> Recipe:
    """Return the recipe of a strategy that is given by name or as a factory."""
    if callable(given):
        return Recipe(given)
    if not isinstance(given, str):
        raise ArgumentError(f"a strategy is a name, or a class that takes a scorer and a seed, not {given!r}")
    if given in OPTUNA_NAMES:
        return Recipe(optuna_search(OPTUNA_NAMES[given]), by_kernel=True)
    return STRATEGIES.get(given) or Recipe(_found("strategy", given, [*STRATEGIES, *OPTUNA_NAMES]))


def rules(given: RulesLike) -> RulesLike:
    """Return the name of a built-in set of rules, or load a plug-in, which is one rule or a list of them."""
    if isinstance(given, str) and given not in RULE_SETS:
        found = _found("set of rules", given, RULE_SETS)
        given = [found] if callable(found) else found
    as_rule_set(given)
    return given


def model(given: ModelLike) -> CostModel:
    """Return a cost model, given one, its name, its file or a plug-in.

    A plug-in is a model's class, or a function that gives features. `NAME=SAVED` loads the file that it saved.
    """
    if not isinstance(given, str) or given in MODELS or _is_data_file(given):
        return as_model(given)
    name, saved = _without_saved(given)
    kind = _found("model", name, MODELS)
    try:
        with keeping_output_for_the_result():
            if isinstance(kind, type):
                return as_model(kind.load(saved) if saved else kind())  # type: ignore[attr-defined]
            return FeatureModel.load(saved, kind) if saved else FeatureModel(kind)
    except Error:
        raise
    except Exception as error:
        raise ArgumentError(f"cannot make the model {given}: {type(error).__name__}: {error}") from None


def printer(given: str | Printer) -> Printer:
    """Return the printer of a built-in format or of a plug-in."""
    if callable(given):
        return given
    if not isinstance(given, str):
        raise ArgumentError(unknown("format", given, FORMATS))
    found: Printer = FORMATS[given].files if given in FORMATS else _found("format", given, FORMATS)
    if not callable(found):
        raise ArgumentError(f"a printer is a function of one request, and {given} is a {type(found).__name__}")
    return found


def installed(kind: str) -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name: point for group in GROUPS[kind] for point in importlib.metadata.entry_points(group=group)}


def files_of(name: str) -> list[Path]:
    """Return the user's files that a plug-in's name refers to. The plug-in must have been loaded."""
    plugin, saved = _without_saved(name)
    in_file = _IN_FILE.fullmatch(plugin)
    paths = [Path(text).expanduser() for text in (in_file[1] if in_file else name, saved) if text]
    modules = [sys.modules.get(point.module) for point in _points(name)]
    paths += [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    return [path for path in paths if path.is_file()]


def stored_key(name: str) -> str:
    """Return a key of what a name refers to on disk: its files, the modules that they import, and its release."""
    releases = [f"{point.value} {point.dist and point.dist.version}" for point in _points(name)]
    return digest(name, *releases, files_key(files_of(name)))


def loaded_key(given: object, loaded: object) -> str:
    """Return a key of a plug-in as it is in memory, which may hold a setting from the environment or a data file."""
    is_ours = isinstance(given, str) and not (_IN_FILE.fullmatch(_without_saved(given)[0]) or _points(given))
    return "" if is_ours else content_key(loaded)


def is_saved(name: str) -> bool:
    return bool(_without_saved(name)[1])


def _points(name: str) -> list[importlib.metadata.EntryPoint]:
    plugin = _without_saved(name)[0]
    return [points[plugin] for kind in GROUPS if plugin in (points := installed(kind))]


def _without_saved(name: str) -> tuple[str, str]:
    """Split `NAME=SAVED` into the plug-in's name and its saved file, which may be empty."""
    found = re.fullmatch(r"(.+\.py:\w+|[\w-]+)=(.+)", name, re.IGNORECASE)
    return (found[1], found[2]) if found else (name, "")


def _is_data_file(text: str) -> bool:
    path, name = Path(text).expanduser(), _without_saved(text)[0]
    if path.suffix.lower() == ".py" or _IN_FILE.fullmatch(name) or name in installed("model"):
        return False
    return bool(path.suffix) or path.exists()


def _found(kind: str, name: str, built_in: Iterable[str]) -> Any:
    """Load the plug-in of this name, from `FILE.py:NAME` or an entry point. `built_in` serves for the error message."""
    if in_file := _IN_FILE.fullmatch(name):
        return load_from_file(Path(in_file[1]).expanduser(), in_file[2])
    if name.lower().endswith(".py"):
        raise ArgumentError(f"name a class or function of the file, as {name}:NAME")
    if name not in (points := installed(kind)):
        raise ArgumentError(unknown(kind, name, [*built_in, *points]))
    try:
        return points[name].load()
    except Exception as error:
        raise ArgumentError(f"cannot load the plug-in {points[name].value}: {type(error).__name__}: {error}") from None


def load_from_file(path: Path, name: str) -> Any:
    """Run a Python file afresh, and return its function, class or list of this name."""
    loader = importlib.machinery.SourceFileLoader(f"_loopwright_{digest(str(path.resolve()))}", str(path))
    found = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    if not path.is_file() or path.suffix.lower() != ".py" or found is None or found.loader is None:
        raise ArgumentError(f"{path} is not a Python file" if path.exists() else f"there is no file {path}")
    has_edited_imports = python_sources.forget_edited(path)
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.insert(0, str(path.resolve().parent))  # as when Python runs the file, it can import its neighbours
    try:
        with keeping_output_for_the_result():
            found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"cannot load {path}: {type(error).__name__}: {error}") from None
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it
    for imported in python_sources.modules_in(python_sources.with_imports(path)) if has_edited_imports else ():
        cloudpickle.register_pickle_by_value(sys.modules[imported])  # a worker may still have the old one
    functions = {
        key: value for key, value in vars(module).items() if callable(value) or isinstance(value, list | tuple)
    }
    if name not in functions:
        raise ArgumentError(f"in {path}: {unknown('function or class', name, functions)}")
    return functions[name]

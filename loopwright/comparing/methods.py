"""The methods of a comparison: each strategy with each model and each set of rules."""

from __future__ import annotations

import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple

from loopwright import plugins
from loopwright.api import training
from loopwright.cost_model.models.decisions import UnaskedModel
from loopwright.cost_model.models.named import MODELS, SHIPPED
from loopwright.cost_model.models.protocol import CostModel, has_own, reads_decisions
from loopwright.datasets.records.files import Source
from loopwright.search.rule_sets.named import RulesLike
from loopwright.search.strategies import StrategyFactory
from loopwright.support.errors import ArgumentError
from loopwright.support.file_cache import digest

NO_MODEL: Final = "none"

_log = logging.getLogger("loopwright")


class Part(NamedTuple):
    """The strategy, the model or the rules of a method."""

    name: str
    value: Any
    identity: str | None
    """A key that changes with the part's code and data. A Python object has none, so its runs are never resumed."""


@dataclass(frozen=True)
class Method:
    strategy: Part
    model: Part
    rules: Part
    label: str
    """The strategy's name, with those of the model and the rules where they vary or are not the strategy's own."""

    @property
    def identity(self) -> str | None:
        parts = [part.identity for part in (self.strategy, self.model, self.rules)]
        return None if None in parts else digest(*filter(None, parts))


class Methods:
    """Every combination of a comparison's strategies, models and rules.

    By default, a strategy takes its own of both.
    """

    def __init__(
        self,
        strategies: Sequence[str | StrategyFactory],
        models: Sequence[Any],
        rules: Sequence[RulesLike],
        train: Sequence[Source],
    ) -> None:
        self._strategies = _parts("strategy", strategies, plugins.strategy)
        self._rules = _parts("set of rules", rules, plugins.rules)
        self._models, self._train = _parts("model", models, plugins.model), train
        self.unfitted = {part.name for part in self._models if train and _is_new(part)}
        """The names of the models that are still untrained. They are fitted only if some run is not already saved."""
        sources = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in train]
        for source in sources:
            if isinstance(source, str) and source != "shipped" and not Path(source).expanduser().exists():
                raise ArgumentError(f"cannot train on {source}: there is no such file")
        for number, part in enumerate(self._models):
            if part.name in self.unfitted:
                identities = [part.identity, *map(_identity, sources)]
                self._models[number] = part._replace(identity=None if None in identities else digest(repr(identities)))

    def fit_new_models(self) -> None:
        for number, part in enumerate(self._models):
            if part.name in self.unfitted:
                _log.warning("note: %s is new, so it is first trained", part.name)
                self._models[number] = part._replace(value=training.train(*self._train, model=part.value))

    def on(self, usual_model: str | None) -> list[Method]:
        """Return the methods for a space, which may name a model to take the place of each strategy's own."""
        found = []
        for strategy in self._strategies:
            recipe = strategy.value
            models = self._models or _parts("model", [usual_model or recipe.model], plugins.model)
            models = models if recipe.asks_the_model else [Part(NO_MODEL, UnaskedModel(), NO_MODEL)]
            for model, rules in itertools.product(models, self._rules or _parts("rules", [recipe.rules], str)):
                names = [strategy.name]
                if len(models) > 1:
                    names.append(model.name)
                if len(self._rules) > 1 or rules.value != recipe.rules:
                    names.append(rules.name)
                found.append(Method(strategy._replace(value=recipe.strategy), model, rules, " + ".join(names)))
        return found


def _is_new(part: Part) -> bool:
    model: CostModel = part.value
    if model.seen or reads_decisions(model) or not has_own(model, "fit"):
        return False
    if plugins.is_saved(part.name):
        _log.warning("warning: %s has an empty `seen`, so it may have been trained on a replayed space", part.name)
        return False
    return True


def _parts(kind: str, given: Sequence[Any], resolve: Callable[[Any], Any]) -> list[Part]:
    """Load each of the given strategies, models or sets of rules. An item may be a pair of a name and the thing."""
    parts = []
    for item in given:
        name, thing = item if isinstance(item, tuple) and isinstance(item[0], str) else (_name(item), item)
        thing = os.fspath(thing) if isinstance(thing, os.PathLike) else thing
        value = resolve(thing)
        stored = _identity(thing)
        parts.append(Part(name, value, stored and digest(stored, plugins.loaded_key(thing, value))))
    for name, count in Counter(part.name for part in parts).items():
        if count > 1:
            raise ArgumentError(f"the {kind} {name!r} is given twice; to tell two apart, name them in a dict")
    return parts


def _name(thing: Any) -> str:
    if isinstance(thing, str | os.PathLike):
        return str(thing)
    if isinstance(thing, list | tuple):
        return "+".join(map(_name, thing))
    return str(getattr(getattr(thing, "func", thing), "__name__", type(thing).__name__))


def _identity(thing: Any) -> str | None:
    if not isinstance(thing, str):
        return None
    return digest(thing, SHIPPED.read_bytes()) if thing in MODELS else plugins.stored_key(thing)

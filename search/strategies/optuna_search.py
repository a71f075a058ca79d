"""Optuna's samplers, with the cost model screening their proposals."""

from __future__ import annotations

import datetime
import functools
import importlib.util
import math
import os
import random
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final, TypeAlias

from loopwright.datasets.records.record import Choice
from loopwright.search.scoring import Point, Scorer
from loopwright.search.strategies.drawing import filled_up
from loopwright.search.tree.decision_tree import Candidate, Key
from loopwright.search.tree.trial import Trial
from loopwright.support.errors import ArgumentError, StoreError, unknown

if TYPE_CHECKING:
    import optuna

PROPOSALS_A_PICK: Final = 3
"""How many candidates Optuna proposes for each one that is measured."""
SURVEYED_PATHS: Final = 128
"""How many random paths are drawn to learn the range of each decision."""
FIRST_PROPOSALS: Final = 16
"""How many of those paths, the fastest by the model, are Optuna's first trials."""
SAMPLERS: Final = {
    "tpe": "TPESampler", "random": "RandomSampler", "nsga2": "NSGAIISampler", "cmaes": "CmaEsSampler",
    "gp": "GPSampler",
}  # fmt: skip
_NEEDS: Final = {"cmaes": "cmaes", "gp": "torch"}
SamplerLike: TypeAlias = "str | Callable[[int], optuna.samplers.BaseSampler]"


def optuna_search(
    sampler: SamplerLike = "tpe", *, study: str | os.PathLike[str] | None = None
) -> Callable[[Scorer, int], OptunaSearch]:
    """Return a strategy that uses the Optuna sampler of this name, or the one that a function makes from a seed.

    With a `study`, which is an SQLite file or one of Optuna's storage URLs, each search is kept there as a new study.
    """
    if not callable(sampler) and sampler not in SAMPLERS:
        raise ArgumentError(unknown("sampler", sampler, SAMPLERS) + "; or give a function that makes one from a seed")
    if isinstance(sampler, str) and sampler in _NEEDS and not importlib.util.find_spec(_NEEDS[sampler]):
        raise ArgumentError(f"Optuna's sampler {sampler!r} needs a package: pip install {_NEEDS[sampler]}")
    return functools.partial(OptunaSearch, sampler=sampler, study=study)


def _named_sampler(name: str, seed: int) -> optuna.samplers.BaseSampler:
    import optuna

    options: dict[str, object] = {"multivariate": True} if name == "tpe" else {}
    if name == "cmaes":  # it samples only numbers, and would leave the words to chance, with a warning for each
        options = {"independent_sampler": optuna.samplers.TPESampler(seed=seed), "warn_independent_sampling": False}
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        made: optuna.samplers.BaseSampler = getattr(optuna.samplers, SAMPLERS[name])(seed=seed, **options)
    return made


def _new_study(sampler: SamplerLike, seed: int, kept_in: str | os.PathLike[str] | None) -> optuna.Study:
    import optuna
    from sqlalchemy.engine import URL
    from sqlalchemy.exc import SQLAlchemyError

    made = sampler(seed) if callable(sampler) else _named_sampler(sampler, seed)
    storage = None if kept_in is None else os.fspath(kept_in)
    if storage and "://" not in storage:
        storage = URL.create("sqlite", database=os.path.expanduser(storage)).render_as_string()
    name = f"{type(made).__name__}, seed {seed}, {datetime.datetime.now().isoformat()}"
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=made, storage=storage, study_name=name)
    except (SQLAlchemyError, ImportError) as error:
        raise StoreError(f"cannot keep a study in {kept_in}: {str(error).splitlines()[0]}") from None
    finally:
        optuna.logging.set_verbosity(verbosity)


class OptunaSearch:
    """Optuna proposes several candidates for each one that is wanted, and the model picks among them.

    Optuna wants each parameter's range fixed, while the choices of a decision follow from earlier answers. So a range
    covers every choice that was offered on some random paths, and Optuna's value becomes the nearest legal choice.
    """

    def __init__(
        self, scorer: Scorer, seed: int, sampler: SamplerLike = "tpe", study: str | os.PathLike[str] | None = None
    ) -> None:
        self.study = _new_study(sampler, seed % 2**32, study)
        self._scorer, self._generator = scorer, random.Random(seed)
        self._proposed: set[Key] = set()
        self._waiting: dict[Key, optuna.Trial] = {}
        survey = [scorer.point(scorer.space.default), *scorer.draw(self._generator, SURVEYED_PATHS)]
        self._ranges = _ranges(survey)
        for point in scorer.ranked(list(dict.fromkeys(survey)))[:FIRST_PROPOSALS]:
            self.study.enqueue_trial({name: value for name, value in point.key if name in self._ranges})

    def ask(self, count: int) -> Sequence[Candidate]:
        from optuna.trial import TrialState

        scorer = self._scorer
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Clip non-finite")  # the GP rightly takes a failure for the worst time
            asked = [self.study.ask(self._ranges) for _ in range(count * PROPOSALS_A_PICK)]
        answers = [{name: round(v) if isinstance(v, float) else v for name, v in t.params.items()} for t in asked]
        proposals = zip(scorer.complete(answers), asked, strict=True)
        new = {point: trial for point, trial in proposals if point and point.key not in self._proposed}
        self._waiting = {point.key: new[point] for point in scorer.ranked(list(new))[:count]}
        for trial in asked:
            if trial not in self._waiting.values():
                self.study.tell(trial, state=TrialState.FAIL)  # the sampler ignores these: they were never timed
        return filled_up(scorer, self._waiting, self._generator, count, self._proposed)

    def tell(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.key in self._waiting:
                asked = self._waiting.pop(trial.key)
                asked.set_user_attr("decisions", dict(trial.decisions))
                asked.set_user_attr("time_us", trial.time_us)
                asked.set_user_attr("measured", trial.measured)
                if trial.composed:
                    asked.set_user_attr("composed", True)
                self.study.tell(asked, math.log(trial.time_us) if trial.time_us else math.inf)


def _ranges(points: Sequence[Point]) -> dict[str, optuna.distributions.BaseDistribution]:
    """Return Optuna's distribution for each decision with several choices: logarithmic for sizes, else categorical."""
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    offered: dict[str, dict[Choice, None]] = {}
    for decision in (decision for point in points for decision in point.decisions):
        offered.setdefault(decision.name, {}).update(dict.fromkeys(decision.choices))

    def range_of(choices: list[Choice]) -> BaseDistribution:
        sizes = [choice for choice in choices if type(choice) is int and choice > 0]
        if len(sizes) < len(choices):
            return CategoricalDistribution(choices)
        return FloatDistribution(min(sizes) / math.sqrt(2), max(sizes) * math.sqrt(2), log=True)

    return {name: range_of(list(choices)) for name, choices in offered.items() if len(choices) > 1}

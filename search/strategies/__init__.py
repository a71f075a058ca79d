"""Search strategies. A strategy only proposes and learns: the tuner owns the budget, the measuring and the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, Protocol, runtime_checkable

from loopwright.cost_model.models.named import DEFAULT_MODEL
from loopwright.search.rule_sets.named import DEFAULT_RULES
from loopwright.search.scoring import Scorer
from loopwright.search.strategies.bayes import BayesianSearch
from loopwright.search.strategies.blind import DefaultOnly, ExhaustiveSearch, RandomSearch
from loopwright.search.strategies.by_kernel import beam_search
from loopwright.search.strategies.coarse_to_fine import CoarseToFineSearch, OneShot, TopFive
from loopwright.search.strategies.descent import CoordinateDescent
from loopwright.search.strategies.evolution import EvolutionarySearch
from loopwright.search.strategies.optuna_search import OptunaSearch
from loopwright.search.tree.decision_tree import Candidate
from loopwright.search.tree.trial import Trial


class Strategy(Protocol):
    def ask(self, count: int) -> Sequence[Candidate]:
        """Propose up to `count` candidates that it has not proposed before. An empty list ends the search."""

    def tell(self, trials: Sequence[Trial]) -> None:
        """Learn from finished trials, failed ones included. The model has already adapted to them."""


@runtime_checkable
class Stopping(Protocol):
    """A strategy that knows better than the tuner when more of a search is not worth its time."""

    def reason_to_stop(self) -> str | None: ...


@runtime_checkable
class Confirming(Protocol):
    """A strategy that tests the model's verdict that no gain is likely, before the search ends on it."""

    def wants_to_confirm(self) -> bool:
        """Return whether the strategy has one more batch for that test, which its next `ask` then proposes."""


StrategyFactory = Callable[[Scorer, int], Strategy]
"""Makes a strategy from a scored space and a seed."""


class Recipe(NamedTuple):
    """A strategy, with the rules and the model that it takes unless it is given others."""

    strategy: StrategyFactory
    rules: str = DEFAULT_RULES
    model: str = DEFAULT_MODEL
    asks_the_model: bool = True
    by_kernel: bool = False
    """Whether `tune` gives it composed times by default. The baselines and users' strategies get whole pipelines'."""


DEFAULT_STRATEGY: Final = "beam"
STRATEGIES: Final = {
    DEFAULT_STRATEGY: Recipe(beam_search, by_kernel=True),
    "optuna": Recipe(OptunaSearch, by_kernel=True),
    "evolution": Recipe(EvolutionarySearch, by_kernel=True),
    "bayes": Recipe(BayesianSearch, by_kernel=True),
    "descent": Recipe(CoordinateDescent, asks_the_model=False, by_kernel=True),
    "random": Recipe(RandomSearch, asks_the_model=False, by_kernel=True),
    "exhaustive": Recipe(ExhaustiveSearch, asks_the_model=False, by_kernel=True),
    "li2018": Recipe(DefaultOnly, "li2018", asks_the_model=False),
    "anderson2021": Recipe(CoarseToFineSearch, "anderson2021", "anderson2021"),
    "anderson2021-one-shot": Recipe(OneShot, "anderson2021", "anderson2021"),
    "anderson2021-top5": Recipe(TopFive, "anderson2021", "anderson2021"),
}

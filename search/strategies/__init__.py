"""Search strategies. One only proposes and learns: the tuner owns the budget, the measuring and the training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, Protocol

from loopwright.ir.errors import ArgumentError, unknown
from loopwright.search.scoring import Scorer
from loopwright.search.space import Candidate
from loopwright.search.strategies.beam import BeamSearch
from loopwright.search.strategies.random_search import RandomSearch
from loopwright.search.strategies.tpe import OptunaSearch
from loopwright.search.trial import Trial


class Strategy(Protocol):
    def ask(self, count: int) -> Sequence[Candidate]:
        """Propose up to `count` candidates that it has not proposed before. None means that the search is over."""

    def tell(self, trials: Sequence[Trial]) -> None:
        """Learn from finished trials, failed ones included. The model has already adapted to them."""


StrategyFactory = Callable[[Scorer, int], Strategy]
"""Makes a strategy from a scored space and a seed."""

STRATEGIES: Final[dict[str, StrategyFactory]] = {"beam": BeamSearch, "optuna": OptunaSearch, "random": RandomSearch}


def as_strategy(strategy: str | StrategyFactory) -> StrategyFactory:
    if callable(strategy):
        return strategy
    if strategy not in STRATEGIES:
        raise ArgumentError(unknown("strategy", strategy, STRATEGIES))
    return STRATEGIES[strategy]

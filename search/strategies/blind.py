"""The strategies that learn nothing."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

from loopwright.search.scoring import Scorer
from loopwright.search.strategies.drawing import draw_new
from loopwright.search.tree.decision_tree import Candidate, Key
from loopwright.search.tree.trial import Trial


class RandomSearch:
    """Answers every decision at random: the baseline that other strategies must beat."""

    def __init__(self, scorer: Scorer, seed: int) -> None:
        self._space, self._generator = scorer.space, random.Random(seed)
        self._proposed: set[Key] = set()

    def ask(self, count: int) -> Sequence[Candidate]:
        return draw_new(self._space, self._generator, count, self._proposed)

    def tell(self, trials: Sequence[Trial]) -> None:
        """Ignore the results."""


class ExhaustiveSearch:
    """Takes every schedule in the tree's order, from the default on."""

    def __init__(self, scorer: Scorer, seed: int) -> None:
        self._left = scorer.space.candidates()

    def ask(self, count: int) -> Sequence[Candidate]:
        return list(itertools.islice(self._left, count))

    def tell(self, trials: Sequence[Trial]) -> None:
        """Ignore the results."""


class DefaultOnly(ExhaustiveSearch):
    """Takes the space's default, and no other."""

    def __init__(self, scorer: Scorer, seed: int) -> None:
        self._left = iter([scorer.space.default])

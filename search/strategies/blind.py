"""The strategies that learn nothing."""

from __future__ import annotations

import itertools
import random
from collections.abc import Collection, Sequence
from typing import Final

from loopwright.search.scoring import Scorer
from loopwright.search.tree import Candidate, Key, Tree
from loopwright.search.trial import Trial

REPEATS_BEFORE_LISTING: Final = 200


def draw_new(space: Tree, generator: random.Random, count: int, proposed: set[Key]) -> list[Candidate]:
    """Up to `count` random candidates that are not in `proposed`, to which they are added."""
    found: list[Candidate] = []
    repeats = 0
    while len(found) < count and repeats < REPEATS_BEFORE_LISTING:
        candidate = space.draw(generator)
        repeats = repeats + 1 if candidate.key in proposed else 0
        if not repeats:
            proposed.add(candidate.key)
            found.append(candidate)
    # Chance rarely reaches the last few, which lie behind many unlikely answers.
    rest = list(itertools.islice((c for c in space.candidates() if c.key not in proposed), count - len(found)))
    proposed.update(candidate.key for candidate in rest)
    return found + rest


def filled_up(
    space: Tree, chosen: Collection[Key], generator: random.Random, count: int, proposed: set[Key]
) -> list[Candidate]:
    """The chosen, and random new ones up to `count`. All are added to `proposed`."""
    proposed.update(chosen)
    return [*map(space.at, chosen), *draw_new(space, generator, count - len(chosen), proposed)]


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

"""Random search."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Final

from loopwright.search.scoring import Scorer
from loopwright.search.space import Candidate, Key, Space
from loopwright.search.trial import Trial

REPEATS_BEFORE_GIVING_UP: Final = 200


def draw_new(space: Space, generator: random.Random, count: int, proposed: set[Key]) -> list[Candidate]:
    """Up to `count` random candidates that are not in `proposed`, to which they are added."""
    found: list[Candidate] = []
    repeats = 0
    while len(found) < count and repeats < REPEATS_BEFORE_GIVING_UP:
        candidate = space.draw(generator)
        repeats = repeats + 1 if candidate.key in proposed else 0
        if not repeats:
            proposed.add(candidate.key)
            found.append(candidate)
    return found


class RandomSearch:
    """Answers every decision at random: the baseline that other strategies must beat."""

    def __init__(self, scorer: Scorer, seed: int) -> None:
        self._space, self._generator = scorer.space, random.Random(seed)
        self._proposed: set[Key] = set()

    def ask(self, count: int) -> Sequence[Candidate]:
        return draw_new(self._space, self._generator, count, self._proposed)

    def tell(self, trials: Sequence[Trial]) -> None:
        """Ignore the results."""

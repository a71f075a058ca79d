"""The learned model: trees that predict how far each measured time lies from the analytic model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from loopwright.cost_model.features import features
from loopwright.ir.schedule import Schedule

TREES: Final = 48
FAILURE_SLOWDOWN: Final = 10.0
"""A failed schedule is learned as this many times slower than the best."""


class LearnedModel:
    """Trees that correct the analytic model from the times of this search."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._forest: Any = None

    def describe(self, schedule: Schedule) -> NDArray[np.float64]:
        return features(schedule)

    def fit(self, descriptions: Sequence[NDArray[np.float64]], times_us: Sequence[float | None]) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        best = min(filter(None, times_us), default=None)
        if best is None:
            return
        rows, times = np.array(descriptions), np.array([time or FAILURE_SLOWDOWN * best for time in times_us])
        # Only the order at the fast end decides a search.
        forest = ExtraTreesRegressor(TREES, max_features=0.5, random_state=self._seed)
        self._forest = forest.fit(np.log1p(rows), np.log(times / rows[:, 0]), sample_weight=(best / times) ** 2)

    def predict(self, descriptions: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
        rows = np.array(descriptions)
        if self._forest is None:
            return rows[:, 0]
        inputs = np.log1p(rows).astype(np.float32)
        # Asking the trees directly skips checks that cost more than a small batch does.
        ratios = np.mean([tree.tree_.predict(inputs).reshape(-1) for tree in self._forest.estimators_], axis=0)
        return np.asarray(rows[:, 0] * np.exp(ratios))

"""What a search needs of a cost model, and the models that have names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from loopwright.cost_model.analytic import AnalyticModel
from loopwright.cost_model.learned import LearnedModel
from loopwright.ir.errors import ArgumentError, unknown
from loopwright.ir.schedule import Schedule


@runtime_checkable
class CostModel(Protocol):
    def describe(self, schedule: Schedule) -> Any:
        """Whatever the model needs to know of a schedule. It is asked once, so it must not depend on `fit`."""

    def fit(self, descriptions: Sequence[Any], times_us: Sequence[float | None]) -> None:
        """Learn from every measurement of this search. At first there is none; a failure has no time."""

    def predict(self, descriptions: Sequence[Any]) -> NDArray[np.float64]:
        """Microseconds for each."""


MODELS: Final[dict[str, Callable[[int], CostModel]]] = {
    "learned": LearnedModel,
    "analytic": lambda seed: AnalyticModel(),
}


def as_model(model: str | CostModel, seed: int) -> CostModel:
    if isinstance(model, CostModel):
        return model
    if not isinstance(model, str) or model not in MODELS:
        raise ArgumentError(unknown("model", model, MODELS))
    return MODELS[model](seed)

"""The interface that searching, training and evaluating need from a cost model."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ArgumentError


class Timings(NamedTuple):
    """The schedules of one workload that were timed on one model of card."""

    digest: str
    descriptions: Sequence[Any]
    times_us: NDArray[np.float64]


@runtime_checkable
class CostModel(Protocol):
    """A predictor of schedules' times.

    A subclass needs only `predict`, and `describe` or `describe_decisions`. A class that does not inherit from this one
    must define every member.
    """

    seen: frozenset[str] = frozenset()
    """The digests of the workloads that it was fitted to. `train` sets it, and `save` should keep it."""

    def describe(self, schedule: Schedule) -> Any:
        """Return whatever the model needs to know about a schedule.

        It may run in another process, and must not depend on `fit`. A partial schedule arrives completed with the
        default of each open decision.
        """
        raise ArgumentError(f"{type(self).__name__} reads no schedules: it has no `describe` of its own")

    def fit(self, workloads: Sequence[Timings]) -> None:
        """Train on a dataset, from scratch. A model with no `fit` of its own needs no training."""
        return

    @abstractmethod
    def predict(self, descriptions: Sequence[Any]) -> NDArray[np.float64]:
        """Return the predicted time of each described schedule, in microseconds."""

    def uncertainty(self, descriptions: Sequence[Any]) -> NDArray[np.float64]:
        """Return the standard deviation of the logarithm of each prediction."""
        return np.zeros(len(descriptions))

    def adapted(self, descriptions: Sequence[Any], times_us: Sequence[float | None]) -> CostModel:
        """Return a model that has also learned from all the times of one search so far.

        A failure's time is None. This model must not change.
        """
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        raise ArgumentError(f"{type(self).__name__} cannot be saved: it has no `save` of its own")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        raise ArgumentError(f"{cls.__name__} cannot be loaded: it has no `load` of its own")


def reads_decisions(model: CostModel) -> bool:
    """Return whether a model has `describe_decisions(answers)`, and so can search a table that has no schedules."""
    return hasattr(model, "describe_decisions")


def has_own(model: CostModel, method: str) -> bool:
    """Return whether a model overrides this method of `CostModel`."""
    bound = getattr(model, method)
    return getattr(bound, "__func__", bound) is not getattr(CostModel, method)


def checked_predictions(model: CostModel, descriptions: Sequence[Any]) -> NDArray[np.float64]:
    """Return a model's predictions, after checking that there is one positive time for each schedule."""
    times = np.asarray(model.predict(descriptions), np.float64)
    if times.shape != (len(descriptions),) or not (times > 0).all():
        raise ArgumentError(
            f"{type(model).__name__}.predict must give {len(descriptions)} positive times, one for each schedule, "
            f"not {np.array2string(times, threshold=8)}"
        )
    return times

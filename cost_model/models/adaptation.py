"""How a trained model learns from the few measurements of one search: by a Gaussian process over its errors.

The constants maximise the likelihood of the errors on workloads that a model was not trained on. Errors are in units of
the natural logarithm of a time.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Final, NamedTuple, Self

import numpy as np

from loopwright.cost_model.features.description import Floats
from loopwright.cost_model.models.gaussian_process import GaussianProcess
from loopwright.cost_model.models.protocol import CostModel

SHARED_ERROR: Final = 0.25
"""The standard deviation of the error that all schedules of a workload share.

It is wide enough for a card that the model has never seen.
"""
OWN_ERROR, OWN_PER_SPREAD, OWN_PER_SLOWDOWN = 0.05, 0.35, 0.18
"""The standard deviation of the error that a schedule shares only with similar ones.

It grows with the disagreement among the ensemble's members, and with the schedule's predicted slowdown.
"""
REACH: Final = 0.5
"""The kernel's length scale: the mean distance between scaled features over which that similarity fades."""
MEMBERS_ERROR: Final = 0.7
"""The scale of the error along the members' deviations: a workload may suit some members better than others."""
NOISE, NOISE_PER_SLOWDOWN = 0.003, 0.2
"""The standard deviation of a measured time. It grows with the slowdown, so that slow schedules are fitted loosely."""
NOISIEST_SLOWDOWN: Final = 2.0
"""The noise stops growing this far above the fastest time."""
FAILURE_SLOWDOWN: Final = 10.0
"""A failed schedule counts as this many times as slow as the fastest. Unlike the others, this is a plain ratio."""
MOST_TIMES: Final = 384
"""Only this many of the fastest times are learned from, since the cost grows with the cube of their number."""


class Prior(NamedTuple):
    """A trained ensemble's predictions before any adaptation, with a row for each schedule."""

    log_us: Floats
    """The logarithms of the predicted times, with a column for each member of the ensemble."""
    place: Floats
    """The scaled features. Schedules that lie close together have similar errors."""

    @property
    def mean(self) -> Floats:
        return np.asarray(self.log_us.mean(axis=1))

    @property
    def deviations(self) -> Floats:
        return np.asarray((self.log_us - self.mean[:, None]) / np.sqrt(self.log_us.shape[1]))

    def own_error(self, fastest: float) -> Floats:
        """Return the standard deviation of each schedule's own error. `fastest` is the least predicted log time."""
        slowdown = np.clip(self.mean - fastest, 0, 1)
        spread = np.linalg.norm(self.deviations, axis=1)
        return np.asarray(OWN_ERROR + OWN_PER_SPREAD * spread + OWN_PER_SLOWDOWN * slowdown)

    def variance(self, fastest: float = np.inf) -> Floats:
        """Return the variance of each error, without the shared part, which cannot affect the schedules' order."""
        return np.asarray(self.own_error(fastest) ** 2 + MEMBERS_ERROR**2 * (self.deviations**2).sum(axis=1))


class Correction:
    """The posterior of a model's errors, given the measured times of some schedules."""

    def __init__(self, prior: Prior, times_us: Sequence[float | None]) -> None:
        """Condition on `times_us`, in which None is a failure. At least one schedule must have a time."""
        best_us = min(filter(None, times_us))
        log_us = np.log([time or FAILURE_SLOWDOWN * best_us for time in times_us])
        kept = np.argsort(log_us, kind="stable")[:MOST_TIMES]
        self._known, log_us = Prior(prior.log_us[kept], prior.place[kept]), log_us[kept]
        self._fastest = float(self._known.mean.min())
        noise = NOISE + NOISE_PER_SLOWDOWN * np.minimum(log_us - log_us[0], NOISIEST_SLOWDOWN)
        self._process = GaussianProcess(self._covariance(self._known), noise**2, log_us - self._known.mean)

    def _covariance(self, prior: Prior, others: Prior | None = None) -> Floats:
        """Return the covariance between the errors of these schedules (rows) and of `others`, or the measured ones."""
        from scipy.spatial.distance import cdist

        others = others or self._known
        likeness = np.exp(-cdist(prior.place, others.place, "cityblock") / REACH)
        own = np.outer(prior.own_error(self._fastest), others.own_error(self._fastest)) * likeness
        return np.asarray(SHARED_ERROR**2 + own + MEMBERS_ERROR**2 * prior.deviations @ others.deviations.T)

    def covariance(self, prior: Prior) -> Floats:
        return self._process.covariance(self._covariance(prior), self._covariance(prior, prior))

    def log_us(self, prior: Prior) -> Floats:
        return np.asarray(prior.mean + self._process.mean(self._covariance(prior)))

    def variance(self, prior: Prior) -> Floats:
        variance = self._process.variance(self._covariance(prior), SHARED_ERROR**2 + prior.variance(self._fastest))
        return np.asarray(np.maximum(variance, NOISE**2))


class AdaptingModel(CostModel):
    """An ensemble whose predictions are corrected by the measured times of a search."""

    _correction: Correction | None = None

    @abstractmethod
    def _prior(self, descriptions: Sequence[Floats]) -> Prior: ...

    def predict(self, descriptions: Sequence[Floats]) -> Floats:
        if not len(descriptions):
            return np.zeros(0)
        prior = self._prior(descriptions)
        return np.exp(self._correction.log_us(prior) if self._correction else prior.mean)

    def uncertainty(self, descriptions: Sequence[Floats]) -> Floats:
        if not len(descriptions):
            return np.zeros(0)
        prior = self._prior(descriptions)
        return np.sqrt(self._correction.variance(prior) if self._correction else prior.variance())

    def covariance(self, descriptions: Sequence[Floats]) -> Floats:
        prior = self._prior(descriptions)
        return self._correction.covariance(prior) if self._correction else np.diag(prior.variance())

    def adapted(self, descriptions: Sequence[Floats], times_us: Sequence[float | None]) -> Self:
        model = copy.copy(self)
        model._correction = Correction(self._prior(descriptions), times_us) if any(times_us) else None
        return model

"""The linear algebra of Gaussian process regression. Each model that uses it brings its own covariance function."""

from __future__ import annotations

import numpy as np

from loopwright.cost_model.features.description import Floats


class GaussianProcess:
    """A zero-mean Gaussian process, conditioned on noisy observations by a Cholesky factorisation.

    `covariance` is that of the observed points with each other, and `noise` the variance of the observations: one
    number, or one for each. In the methods, `cross` has a row for each new point and a column for each observed one.
    """

    def __init__(self, covariance: Floats, noise: Floats | float, observed: Floats) -> None:
        identity = np.eye(len(observed))
        factor = np.linalg.cholesky(covariance + noise * identity)
        # Solving by the factor once makes each prediction a NumPy product. SciPy's triangular solvers would run on a
        # second BLAS, which loads after a search has limited the threads, and would compete with the compilers.
        self._whitening = np.linalg.solve(factor, identity)
        whitened = self._whitening @ observed
        self._weights = self._whitening.T @ whitened
        self.loss = float(whitened @ whitened / 2 + np.log(np.diag(factor)).sum())
        """The negative log marginal likelihood of the observations, without its constant term."""

    def mean(self, cross: Floats) -> Floats:
        """Return the posterior mean at each new point."""
        return np.asarray(cross @ self._weights)

    def variance(self, cross: Floats, prior_variance: Floats | float) -> Floats:
        """Return the posterior variance at each new point. Rounding may leave it slightly below 0."""
        return np.asarray(prior_variance - ((cross @ self._whitening.T) ** 2).sum(axis=1))

    def covariance(self, cross: Floats, prior: Floats) -> Floats:
        """Return the posterior covariance among new points, given their `prior` one."""
        whitened = cross @ self._whitening.T
        return np.asarray(prior - whitened @ whitened.T)

    def loss_gradient(self) -> Floats:
        """Return the derivative of `loss` by each element of the covariance matrix."""
        precision = self._whitening.T @ self._whitening
        return np.asarray((precision - np.outer(self._weights, self._weights)) / 2)

import numpy as np
from scipy.stats import multivariate_normal

from loopwright.cost_model.models.gaussian_process import GaussianProcess

POINTS, OBSERVED, NOISE = np.array([0.0, 0.4, 1.0, 2.5]), np.array([0.3, -0.2, 0.9, 0.1]), np.array([1, 2, 3, 4]) / 100


def kernel(first, second):
    return np.exp(-np.abs(first[:, None] - second))


def test_the_posterior_is_the_conditional_of_the_joint_normal():
    new = np.array([0.7])
    both = np.append(POINTS, new)
    precision = np.linalg.inv(kernel(both, both) + np.diag(np.append(NOISE, 0)))
    process = GaussianProcess(kernel(POINTS, POINTS), NOISE, OBSERVED)
    np.testing.assert_allclose(process.variance(kernel(new, POINTS), 1.0), [1 / precision[-1, -1]])
    np.testing.assert_allclose(process.mean(kernel(new, POINTS)), [-precision[-1, :-1] @ OBSERVED / precision[-1, -1]])


def test_the_loss_is_the_negative_log_density_and_its_gradient_matches_a_finite_difference():
    covariance, step = kernel(POINTS, POINTS), 1e-7 * kernel(2 * POINTS, 2 * POINTS)
    process = GaussianProcess(covariance, NOISE, OBSERVED)
    log_density = multivariate_normal(cov=covariance + np.diag(NOISE)).logpdf(OBSERVED)
    np.testing.assert_allclose(process.loss, -log_density - len(POINTS) * np.log(2 * np.pi) / 2)
    change = GaussianProcess(covariance + step, NOISE, OBSERVED).loss - process.loss
    np.testing.assert_allclose((process.loss_gradient() * step).sum(), change, rtol=1e-4)

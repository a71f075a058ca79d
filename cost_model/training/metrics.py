"""Scores for how well predicted times pick out the fastest measured schedules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from loopwright.cost_model.features.description import Floats


class Scores(NamedTuple):
    top_1: float
    """The best measured time over that of the model's first pick, as a geometric mean over workloads."""
    top_5: float
    """The same as `top_1`, for the fastest of the model's first five picks."""
    rank_correlation: float | None
    """Spearman's correlation within a workload, as a mean over workloads."""
    time_error: float | None
    """The median of |predicted - measured| / measured, over all schedules."""


def score(measured: Sequence[Floats], predicted: Sequence[Floats] | None) -> Scores:
    """Score predictions against measurements, with one array for each workload.

    With no predictions, return what random picks can expect.
    """
    pairs = list(zip(measured, predicted or [np.ones(len(times)) for times in measured], strict=True))
    top_1, top_5 = (math.exp(np.mean([_log_top(k, *pair) for pair in pairs])) for k in (1, 5))
    if predicted is None:
        return Scores(top_1, top_5, None, None)
    correlations = [spearmanr(*pair).statistic if min(map(np.ptp, pair)) > 0 else 0.0 for pair in pairs]
    errors = np.concatenate([np.abs(guess / times - 1) for times, guess in pairs])
    return Scores(top_1, top_5, float(np.mean(correlations)), float(np.median(errors)))


def _log_top(k: int, measured: Floats, predicted: Floats) -> float:
    """Return the logarithm of the best time over the best of the `k` first picks.

    It is the expectation over all ways to break ties, so that the order of the records cannot help a model.
    """
    cut = np.sort(predicted)[min(k, len(predicted)) - 1]
    sure, tied = measured[predicted < cut], np.sort(measured[predicted == cut])
    picks = min(k, len(predicted)) - len(sure)
    # The chance that each of the tied is the fastest of those picked from them.
    chances = [math.comb(len(tied) - 1 - rank, picks - 1) / math.comb(len(tied), picks) for rank in range(len(tied))]
    return float(np.log(measured.min() / np.minimum(tied, sure.min(initial=np.inf))) @ chances)

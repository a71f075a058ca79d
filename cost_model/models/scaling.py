"""Standardising features. They span many powers of ten and are often 0, so each first goes through an arcsinh."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from loopwright.cost_model.features.description import Floats
from loopwright.cost_model.models.model_files import Arrays

KNEE_QUANTILE: Final = 0.2
"""Each feature's knee is this quantile of its positive values, so most of them lie on the logarithmic part."""
LEAST_SPREAD: Final = 1e-6
"""A feature that varies less than this is constant, and is not divided by its spread."""


def fit(rows: Floats) -> Arrays:
    """Return each feature's scaling. Its "knee" is the value at which the arcsinh turns from linear to logarithmic."""
    positive = [column[column > 0] for column in rows.T]
    knee = np.array([np.quantile(values, KNEE_QUANTILE) if values.size else 1.0 for values in positive])
    squashed = np.arcsinh(rows / knee)
    spread = squashed.std(axis=0)
    bounds = {"low": squashed.min(axis=0), "high": squashed.max(axis=0)}
    return {"knee": knee, "mean": squashed.mean(axis=0), "spread": np.where(spread > LEAST_SPREAD, spread, 1), **bounds}


def scaled(arrays: Arrays, rows: Floats) -> Any:
    """Return standardised features, clipped to the range that training saw.

    Beyond that range the cost terms extrapolate well, and the learned corrections do not.
    """
    squashed = np.clip(np.arcsinh(rows / arrays["knee"]), arrays["low"], arrays["high"])
    return ((squashed - arrays["mean"]) / arrays["spread"]).astype(np.float32)

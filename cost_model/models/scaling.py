"""Standardising features. They span many powers of ten and are often 0, so each first goes through an arcsinh."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.cost_model.features.description import Floats
from loopwright.cost_model.models.model_files import Arrays


def fit(rows: Floats) -> Arrays:
    """Return each feature's scaling. Its "knee" is the value at which the arcsinh turns from linear to logarithmic."""
    knee = np.array([np.quantile(column[column > 0], 0.2) if (column > 0).any() else 1.0 for column in rows.T])
    squashed = np.arcsinh(rows / knee)
    spread = squashed.std(axis=0)
    bounds = {"low": squashed.min(axis=0), "high": squashed.max(axis=0)}
    return {"knee": knee, "mean": squashed.mean(axis=0), "spread": np.where(spread > 1e-6, spread, 1), **bounds}


def scaled(arrays: Arrays, rows: Floats) -> Any:
    """Return standardised features, clipped to the range that training saw.

    Beyond that range the cost terms extrapolate well, and the learned corrections do not.
    """
    squashed = np.clip(np.arcsinh(rows / arrays["knee"]), arrays["low"], arrays["high"])
    return ((squashed - arrays["mean"]) / arrays["spread"]).astype(np.float32)

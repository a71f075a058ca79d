"""The analytic model, which needs no measurement."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from loopwright.cost_model.features.description import Floats, analytic_us, features
from loopwright.cost_model.models.protocol import CostModel


class AnalyticModel(CostModel):
    """A roofline over memory, caches, instruction issue and latency."""

    describe = staticmethod(features)

    def predict(self, descriptions: Sequence[Floats]) -> Floats:
        return np.array([analytic_us(description) for description in descriptions])

"""Choosing a batch of schedules to measure together, by their expected gain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from loopwright.cost_model.features.description import Floats
from loopwright.search.scoring import Point, Scorer, expected_gains

SHORTLIST: Final = 256
"""A batch is chosen among this many points, which have the largest gains alone."""
NOISE_SHARE: Final = 0.02
"""The noise of a measurement that is still to come, as a share of its variance."""


def hopeful_batch(scorer: Scorer, points: Sequence[Point], best_us: float, count: int) -> list[Point]:
    """Return `count` points, each with the largest expected gain once those before it count as measured.

    This is the kriging believer of Ginsbourger and others, 2010: a chosen point is taken to come out as predicted. That
    leaves less doubt about its like, so a batch does not spend itself on one question.
    """
    if not points:
        return []
    shortlist = [points[n] for n in np.argsort(-scorer.expected_gains(points, best_us), kind="stable")[:SHORTLIST]]
    leads: Floats = math.log(best_us) - np.log(scorer.predict(shortlist))
    covariance, chosen = scorer.covariance(shortlist), list[int]()
    for _ in range(min(count, len(shortlist))):
        gains = expected_gains(leads, np.sqrt(np.maximum(covariance.diagonal(), 0)))
        gains[chosen] = -math.inf
        chosen.append(best := int(gains.argmax()))
        if (variance := covariance[best, best] * (1 + NOISE_SHARE)) > 0:
            covariance = covariance - np.outer(covariance[best], covariance[best]) / variance
    return [shortlist[n] for n in chosen]

"""What NumPy requires of the data, where only a kernel can test it.

A kernel tests a requirement as it tests an index, and reports only the extent of the axis. So each requirement has an
extent of its own, by which the error names the cause.
"""

from __future__ import annotations

import enum
from typing import Final


class Requirement(enum.IntEnum):
    """Its value is its extent. Stored pipelines hold these numbers, so they must not change."""

    FINITE_RANGE = 999_999_001
    DISTINCT_EDGES = 999_999_002
    WEIGHTS_WITH_A_SUM = 999_999_003
    NO_NEGATIVE_WEIGHT = 999_999_004
    NO_NEGATIVE_EXPONENT = 999_999_005
    ORDERED_EDGES = 999_999_006


CAUSES: Final[dict[int, str]] = {
    Requirement.FINITE_RANGE: "the range of a histogram is not finite, or ends before it starts",
    Requirement.DISTINCT_EDGES: "a histogram has too many bins for its range, so that some have no width",
    Requirement.WEIGHTS_WITH_A_SUM: "the weights of an average sum to zero",
    Requirement.NO_NEGATIVE_WEIGHT: "a weight of a covariance is negative",
    Requirement.NO_NEGATIVE_EXPONENT: "an integer is raised to a negative power",
    Requirement.ORDERED_EDGES: "the edges of the bins are out of order",
}
"""What has gone wrong, by the extent that is reported."""

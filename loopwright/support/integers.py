"""Division that rounds up, exactly, at any size."""

from __future__ import annotations


def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple

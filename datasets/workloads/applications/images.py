"""What the applications share. An image's last two axes are its rows and its columns."""

from __future__ import annotations

from typing import Any

import numpy as np


def luminance(image: Any) -> Any:
    return 0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2]


def with_edges(image: Any, rows: int | tuple[int, int], columns: int | tuple[int, int]) -> Any:
    """Pad an image by repeating its edges. Each width is for both sides, or a pair for before and after."""
    widths = [width if isinstance(width, tuple) else (width, width) for width in (rows, columns)]
    return np.pad(image, [*[(0, 0)] * (image.ndim - 2), *widths], mode="edge")


def shifts(image: Any, count: int, axis: int, step: int = 1) -> list[Any]:
    """Return the `count` slices that a window of that length covers as it moves along an axis."""
    length = image.shape[axis] - count + 1
    before = (slice(None),) * (axis % image.ndim)
    return [image[*before, first : first + length : step] for first in range(count)]


def filtered(image: Any, taps: tuple[float, ...], axis: int, step: int = 1) -> Any:
    """Correlate an image with `taps` along one axis, without padding, and keep every `step`th result."""
    weighted = zip(taps, shifts(image, len(taps), axis, step), strict=True)
    first, *others = (x if tap == 1 else tap * x for tap, x in weighted)
    return sum(others, first)


def interleaved(even: Any, odd: Any, axis: int) -> Any:
    """Return the array that has the elements of `even` and `odd` in turn along an axis."""
    axis %= even.ndim
    return np.stack([even, odd], axis + 1).reshape(*even.shape[:axis], -1, *even.shape[axis + 1 :])


def between(low: Any, high: Any, share: Any) -> Any:
    return low + share * (high - low)

"""The applications that are layers of neural networks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loopwright.datasets.workloads.applications.images import with_edges


def conv_layer(x: Any, filters: Any, bias: Any) -> Any:
    """Convolve without padding, add a bias and take the ReLU. Filters are (channel, row, column, filter)."""
    windows = sliding_window_view(x, filters.shape[1:3], axis=(1, 2))
    return np.maximum(np.einsum("nhwcrs,crsk->nhwk", windows, filters) + bias, 0)


def depthwise_separable(x: Any, depthwise: Any, pointwise: Any, bias: Any) -> Any:
    """Convolve each channel alone with 3 × 3 weights, then mix the channels, add a bias and take the ReLU."""
    windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), axis=(1, 2))
    return np.maximum(np.einsum("nhwcrs,rsc->nhwc", windows, depthwise) @ pointwise + bias, 0)


def _neighbours(position: Any, extent: int) -> tuple[Any, Any]:
    """Return the indices of the two elements around each position and their weights, along a new first axis."""
    position = np.clip(position, 0, extent - 1)
    lower = np.clip(position.astype(np.int32), 0, extent - 2)
    share = position - lower.astype(np.float32)
    return np.stack([lower, lower + 1]), np.stack([1 - share, share])


def _cells(pixels: int, cells: int) -> tuple[Any, Any]:
    """Return the same for the centres of pixels among coarser cells, which are padded with one more on each side."""
    cell = pixels // cells
    lower, within = np.divmod(np.arange(pixels) + cell // 2, cell)
    share = ((within + 0.5) / cell).astype(np.float32)
    return np.stack([lower, lower + 1]), np.stack([1 - share, share])


def bilateral_slice(grid: Any, guide: Any, image: Any) -> Any:
    """Transform each pixel's colour by an affine map that is read from a coarse grid, at its place and its guide value.

    The grid is (output, input, depth, row, column), and its last input is the constant.
    """
    (rows, down), (columns, across) = map(_cells, guide.shape, grid.shape[3:])
    layers, deep = _neighbours(guide * grid.shape[2] - 0.5, grid.shape[2])
    corners = with_edges(grid, 1, 1)[:, :, layers[:, None, None], rows[:, None, :, None], columns[:, None]]
    affine = (corners * (deep[:, None, None] * down[:, None, :, None] * across[:, None])).sum(axis=(2, 3, 4))
    return (affine[:, :-1] * image).sum(axis=1) + affine[:, -1]


def warp(images: Any, flow: Any) -> Any:
    """Sample images bilinearly, at each pixel's own place plus its flow down and across."""
    batch, channels, height, width = images.shape
    rows, down = _neighbours(np.arange(height, dtype=np.float32)[:, None] + flow[:, :1], height)
    columns, across = _neighbours(np.arange(width, dtype=np.float32) + flow[:, 1:], width)
    image, channel = np.arange(batch)[:, None, None, None], np.arange(channels)[:, None, None]
    return (images[image, channel, rows[:, None], columns] * (down[:, None] * across)).sum(axis=(0, 1))

"""The applications that count an image's values into bins, and then look each pixel up in those."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.datasets.workloads.applications.images import between, filtered, luminance, with_edges


def histogram_equalisation(image: Any) -> Any:
    """Spread the luminance of 8-bit colours evenly over its range. The histogram is first taken for each row."""
    colours = image.astype(np.float32)
    grey = luminance(colours)
    red_excess, blue_excess = (colours[0] - grey) * 0.713, (colours[2] - grey) * 0.564
    levels = np.clip(grey, 0, 255).astype(np.int32)
    by_row = (levels[:, None, :] == np.arange(256, dtype=np.int32)[:, None]).sum(axis=2, dtype=np.int32)
    below = by_row.sum(axis=0, dtype=np.int32).cumsum(dtype=np.int32)
    even = np.clip(np.take(below, levels, mode="clip").astype(np.float32) * (255 / grey.size), 0, 255)
    planes = even + 1.4 * red_excess, even - 0.343 * blue_excess - 0.711 * red_excess, even + 1.765 * blue_excess
    return np.clip(np.stack(planes), 0, 255).astype(np.uint8)


def bilateral_grid(image: Any, cell: int = 8, range_sigma: float = 0.1) -> Any:
    """Blur within regions of like values: count pixels into a coarse grid over space and value, blur it, and sample it.

    The image's sides must be multiples of `cell`.
    """
    (height, width), depth, margin = image.shape, round(1 / range_sigma) + 2, 2 * cell + cell // 2
    values = np.clip(with_edges(image, margin, margin), 0, 1)
    cells = values.reshape(height // cell + 5, cell, width // cell + 5, cell)
    bins = (cells * (1 / range_sigma) + 0.5).astype(np.int32) + 2
    lands = bins == np.arange(depth + 4, dtype=np.int32).reshape(-1, 1, 1, 1, 1)
    grid = np.where(lands, np.stack([cells, np.ones_like(cells)])[:, None], 0).sum(axis=(3, 5))
    for axis in (1, 3, 2):
        grid = filtered(grid, (1, 4, 6, 4, 1), axis)

    level = np.clip(image, 0, 1) * (1 / range_sigma)
    z = np.clip(level.astype(np.int32), 0, depth - 2)
    (y, down), (x, across) = (np.divmod(np.arange(side, dtype=np.int32), cell) for side in image.shape)
    down, across = down.astype(np.float32)[:, None] / cell, across.astype(np.float32) / cell

    def in_layer(layer: Any) -> Any:
        top, bottom = (
            between(grid[:, layer, row, x], grid[:, layer, row, x + 1], across) for row in (y[:, None], y[:, None] + 1)
        )
        return between(top, bottom, down)

    total, count = between(in_layer(z), in_layer(z + 1), level - z.astype(np.float32))
    return total / count

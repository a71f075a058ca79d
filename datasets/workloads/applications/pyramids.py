"""The applications that work on pyramids of an image. Each level repeats its own edges."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loopwright.datasets.workloads.applications.images import (
    between,
    filtered,
    interleaved,
    luminance,
    shifts,
    with_edges,
)


def halved(image: Any) -> Any:
    """Downsample with a 1-3-3-1 filter."""
    rows = filtered(with_edges(image, (1, 2), (1, 2)), (1, 3, 3, 1), axis=-2, step=2) / 8
    return filtered(rows, (1, 3, 3, 1), axis=-1, step=2) / 8


def doubled(image: Any, like: Any) -> Any:
    """Upsample bilinearly, to the size of `like`."""
    image = with_edges(image, 1, 1)
    for axis in (-1, -2):
        before, here, after = shifts(image, 3, axis)
        image = 0.75 * np.repeat(here, 2, axis) + 0.25 * interleaved(before, after, axis)
    return image[..., : like.shape[-2], : like.shape[-1]]


def _pyramid(image: Any, levels: int) -> list[Any]:
    found = [image]
    while len(found) < levels and min(found[-1].shape[-2:]) > 1:
        found.append(halved(found[-1]))
    return found


def local_laplacian(image: Any, levels: int = 8, intensities: int = 8) -> Any:
    """Raise local contrast. Each detail comes from the pyramid of a copy that was remapped around its own intensity."""
    colours, top = image.astype(np.float32) / 65535, intensities - 1
    grey = luminance(colours)
    gaps = np.arange(-256 * top, 256 * top + 1, dtype=np.float32) / 256
    curve = gaps * np.exp(-gaps * gaps / 2) / top
    steps = np.clip((grey * (256 * top)).astype(np.int32), 0, 256 * top)
    centres = 256 * np.arange(intensities, dtype=np.int32)[:, None, None]
    remapped = _pyramid(grey + np.take(curve, steps - centres + 256 * top, mode="clip"), levels)

    result = None
    for level, guide in reversed(list(enumerate(_pyramid(grey, levels)))):
        details = remapped[level] if result is None else remapped[level] - doubled(remapped[level + 1], guide)
        lower = np.clip((guide * top).astype(np.int32), 0, top - 1)
        low, high = (np.take_along_axis(details, at[None], axis=0)[0] for at in (lower, lower + 1))
        detail = between(low, high, guide * top - lower.astype(np.float32))
        result = detail if result is None else doubled(result, guide) + detail
    return (np.clip(result * (colours + 0.01) / (grey + 0.01), 0, 1) * 65535).astype(np.uint16)


def interpolate(image: Any, levels: int = 10) -> Any:
    """Fill the transparent parts of an RGBA image from the coarser levels of its pyramid."""
    pyramid = [np.concatenate([image[:3] * image[3], image[3:]])]
    while len(pyramid) < levels and min(pyramid[-1].shape[1:]) > 1:
        columns = filtered(with_edges(pyramid[-1], 1, 1), (1, 2, 1), axis=2, step=2) / 4
        pyramid.append(filtered(columns, (1, 2, 1), axis=1, step=2) / 4)
    filled = pyramid.pop()
    for level in reversed(pyramid):
        coarse = with_edges(filled, (0, 1), (0, 1))
        for axis in (2, 1):
            left, right = shifts(np.repeat(coarse, 2, axis), 2, axis)
            coarse = (left + right) / 2
        filled = level + (1 - level[3]) * coarse[:, : level.shape[1], : level.shape[2]]
    return filled[:3] / filled[3]


def _depths(left: Any, right: Any, slices: int, levels: int) -> Any:
    """Return the displacement at which a stereo pair agrees best. Where that is unclear, coarser levels decide."""
    moved = sliding_window_view(with_edges(right, 0, (0, 2 * slices - 1)), left.shape[2], axis=2).transpose(0, 2, 1, 3)
    gaps = np.maximum(left[:, None], moved) - np.minimum(left[:, None], moved)
    red, green, blue = np.minimum(gaps[:, 0::2], gaps[:, 1::2]).astype(np.float32)
    cost = red * red + green * green + blue * blue
    confidence = (cost * cost).sum(axis=0) / slices - (cost / slices).sum(axis=0) ** 2
    *finer, pulled = _pyramid(np.stack([cost * confidence, np.broadcast_to(confidence, cost.shape)]), levels)
    for level in reversed(finer):
        pulled = between(doubled(pulled, level), level, 0.5)
    return (pulled[0] / pulled[1]).argmin(axis=0).astype(np.int32)


def _noise(shape: tuple[int, ...], seed: int) -> Any:
    """Return numbers between -1 and 1 that are a hash of their positions."""
    state = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape) * 2654435761 + seed
    state = (state ^ state >> 15) * 2246822519
    return ((state ^ state >> 13) >> 8).astype(np.float32) / (1 << 23) - 1


def lens_blur(left: Any, right: Any, slices: int = 32, focus: int = 13, samples: int = 32, levels: int = 8) -> Any:
    """Estimate depth from a stereo pair, and blur what is out of focus by sampling an aperture at random."""
    (height, width), reach = left.shape[1:], max(slices - focus, focus) // 2
    depth = _depths(left, right, slices, levels)
    radius = abs(depth - focus).astype(np.float32) / 2
    widest = with_edges(radius, reach, reach)
    for axis in (0, 1):
        widest = sliding_window_view(widest, 2 * reach + 1, axis=axis).max(axis=-1)

    down, across = ((_noise((samples, height, width), seed) * widest).astype(np.int32) for seed in (1, 2))
    y = np.clip(np.arange(height, dtype=np.int32)[:, None] + down, 0, height - 1)
    x = np.clip(np.arange(width, dtype=np.int32) + across, 0, width - 1)
    distance = (down * down + across * across).astype(np.float32)
    is_seen = ((distance < radius * radius) | (depth[y, x] < depth)) & (distance < radius[y, x] ** 2)
    weights = is_seen.astype(np.float32)
    total = left.astype(np.float32) + (weights * left[:, y, x].astype(np.float32)).sum(axis=1)
    return total / (255 * (1 + weights.sum(axis=0)))

"""The kinds of generated workloads that are short steps of image programs. None is a whole application."""

from __future__ import annotations

import functools
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loopwright.datasets.workloads.applications import layers
from loopwright.datasets.workloads.applications.images import filtered, interleaved, luminance, shifts, with_edges
from loopwright.datasets.workloads.applications.pyramids import doubled, halved
from loopwright.datasets.workloads.drawing import Kind, traced
from loopwright.datasets.workloads.sizes import Sizes
from loopwright.ir.gradients import vjp
from loopwright.ir.pipeline.pipeline import Pipeline


def _planes(sizes: Sizes, *counts: int) -> tuple[int, int, int]:
    """Draw the shape of an image with one of these numbers of planes. Its sides are even."""
    planes = sizes.random.choice(counts)
    side = (sizes.most_elements / 2 / planes) ** 0.5 / 2 ** sizes.random.uniform(0, 1.75)
    height, width = (max(8, sizes.side(side / 1.5, side) // 2 * 2) for _ in range(2))
    return planes, height, width


def _taps(sizes: Sizes, count: int) -> tuple[int, ...]:
    return tuple(sizes.random.randint(1, 9) for _ in range(count))


def _edge_filter(sizes: Sizes) -> Pipeline:
    """Draw a few separable filters of an image whose edges repeat, or of its luminance."""
    passes = [_taps(sizes, sizes.random.choice([3, 5, 9])) for _ in range(sizes.random.randint(1, 2))]
    reach, is_grey = sum(len(taps) // 2 for taps in passes), sizes.random.random() < 0.5

    def function(image: Any) -> Any:
        smooth = with_edges(luminance(image) if is_grey else image, reach, reach)
        for taps in passes:
            smooth = filtered(filtered(smooth, taps, axis=-1), taps, axis=-2) / sum(taps) ** 2
        return image * smooth / (1 + smooth * smooth)

    return traced(function, "f32", _planes(sizes, 3))


def _integer_stencils(sizes: Sizes) -> Pipeline:
    """Draw a chain of square stencils in integers that wrap."""
    side, count = sizes.random.choice([3, 4, 5]), sizes.random.choice([1, 2, 3, 5, 8])
    weights = _taps(sizes, side * side)

    def function(image: Any) -> Any:
        for _ in range(count):
            windows = (x for row in shifts(image, side, axis=0) for x in shifts(row, side, axis=1))
            first, *others = (weight * x for weight, x in zip(weights, windows, strict=True))
            image = sum(others, first)
        return image

    _, height, width = _planes(sizes, 2)
    return traced(
        function, sizes.random.choice(["uint8", "uint16", "int32"]), (height + side * count, width + side * count)
    )


def _resampling(sizes: Sizes) -> Pipeline:
    function = sizes.random.choice([
        halved,
        lambda image: halved(halved(image * image)),
        lambda image: doubled(image[:, ::2, ::2], image) * image,
        lambda image: image - doubled(halved(image), image),
    ])  # fmt: skip
    return traced(function, "f32", _planes(sizes, 1, 3, 4, 8, 32))


def _morphology(sizes: Sizes) -> Pipeline:
    """Draw a minimum over many scattered taps."""
    reach = sizes.random.choice([4, 8, 16, 32])
    taps = {(sizes.random.randrange(reach), sizes.random.randrange(reach)) for _ in range(3 * reach)}

    def function(image: Any) -> Any:
        (height, width), padded = image.shape[1:], with_edges(image, (0, reach), (0, reach))
        rows = np.minimum(padded[:, :-1], padded[:, 1:])
        return functools.reduce(np.minimum, (rows[:, y : y + height, x : x + width] for y, x in sorted(taps)))

    return traced(function, "f32", _planes(sizes, 1, 3))


def _mosaic(sizes: Sizes) -> Pipeline:
    """Draw a filter of each of a mosaic's four phases, which are interleaved again, looked up and perhaps smoothed."""
    curve, taps = np.sqrt(np.arange(256) * 255).astype(np.uint8), _taps(sizes, sizes.random.choice([1, 3]))

    def function(raw: Any) -> Any:
        phases = [raw[row::2, column::2].astype(np.int32) for row in (0, 1) for column in (0, 1)]
        a, b, c, d = (
            np.maximum(x[1:, 1:], y[:-1, :-1]) + x[1:, :-1] for x, y in zip(phases, phases[::-1], strict=True)
        )
        mapped = np.take(np.array(curve), interleaved(interleaved(a, b, 1), interleaved(c, d, 1), 0) >> 8, mode="clip")
        return (filtered(mapped.astype(np.int32), taps, axis=0) // sum(taps)).astype(np.uint8)

    return traced(function, "uint16", _planes(sizes, 2)[1:])


def _block_matching(sizes: Sizes) -> Pipeline:
    """Draw the cost of each of some displacements, summed over a patch, and weighted or at its least."""
    moves, patch, is_soft = sizes.random.choice([8, 16, 32]), sizes.random.choice([3, 5]), sizes.random.random() < 0.5

    def function(left: Any, right: Any) -> Any:
        moved = sliding_window_view(with_edges(right, 0, (0, moves - 1)), left.shape[1], axis=1).transpose(1, 0, 2)
        costs = abs(left - moved)
        for axis in (1, 2):
            costs = sliding_window_view(costs, patch, axis=axis).sum(axis=-1)
        return np.exp(-costs).sum(axis=0) if is_soft else costs.min(axis=0)

    return traced(function, "f32", *[_planes(sizes, moves // 2)[1:]] * 2)


def _splat(sizes: Sizes) -> Pipeline:
    """Draw the gradient, by the images alone, of sampling them at places that are read from an array."""
    batch, (channels, height, width) = 2, _planes(sizes, 4, 8, 32)
    shapes = (batch, channels // 2, height, width), (batch, 2, height, width)
    return vjp(traced(layers.warp, "f32", *shapes, allow=["atomics"]), wrt=["images"])


IMAGE_KINDS: Final = {
    "edge_filter": Kind(2, _edge_filter),
    "integer_stencils": Kind(2, _integer_stencils),
    "resampling": Kind(3, _resampling),
    "morphology": Kind(1, _morphology),
    "mosaic": Kind(1, _mosaic),
    "block_matching": Kind(2, _block_matching),
    "splat": Kind(1, _splat),
}

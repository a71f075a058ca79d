"""A camera's pipeline, from a raw Bayer mosaic to a sharpened 8-bit image, in fixed-point arithmetic."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from loopwright.datasets.workloads.applications.images import interleaved, shifts

COLOUR_MATRIX: Final = ((553, -111, -110, -7094), (-92, 439, -71, -6967), (-28, -289, 517, -7103))
"""From the sensor's colours and a constant to sRGB, in units of 1/256."""
BLACK, WHITE = 25, 1023


def _average(a: Any, b: Any) -> Any:
    return ((a.astype(np.int32) + b + 1) >> 1).astype(a.dtype)


def _at(plane: Any, down: int = 0, across: int = 0) -> Any:
    """Return a plane's neighbours in one direction, for all but a border of one."""
    return plane[1 + down : len(plane) - 1 + down, 1 + across : plane.shape[1] - 1 + across]


def _without_hot_pixels(raw: Any) -> Any:
    """Limit each pixel to the brightest of the four nearest of its colour."""
    (left, _, centre, _, right), (above, *_, below) = shifts(raw[2:-2], 5, axis=1), shifts(raw[:, 2:-2], 5, axis=0)
    return np.maximum(np.minimum(centre, np.maximum(np.maximum(left, right), np.maximum(above, below))), 0)


def _along_the_smoother(first: tuple[Any, Any], second: tuple[Any, Any], values: tuple[Any, Any]) -> Any:
    """Return the first of `values` where the first pair of pixels differs less than the second, and else the other."""
    return np.where(abs(first[0] - first[1]) < abs(second[0] - second[1]), *values)


def _demosaiced(mosaic: Any) -> list[Any]:
    """Return the red, green and blue planes, without a border of four pixels. The mosaic starts with green and red."""
    green_r, red, blue, green_b = (mosaic[row::2, column::2] for row in (0, 1) for column in (0, 1))

    def green_between(across: tuple[Any, Any], down: tuple[Any, Any]) -> Any:
        return _along_the_smoother(across, down, (_average(*across), _average(*down)))

    green_at_red = green_between((_at(green_r, 0, 1), _at(green_r)), (_at(green_b, -1, 0), _at(green_b)))
    green_at_blue = green_between((_at(green_b, 0, -1), _at(green_b)), (_at(green_r, 1, 0), _at(green_r)))
    green_r, red, blue, green_b = map(_at, (green_r, red, blue, green_b))

    def missing(colour: Any, its_green: Any, green: Any, *places: tuple[int, int]) -> Any:
        """Average a colour's two neighbours, and correct that by the error that the same would give for green."""
        error = _at(green) - _average(*(_at(its_green, *place) for place in places))
        return error + _average(*(_at(colour, *place) for place in places))

    def diagonal(colour: Any, its_green: Any, green: Any, down: int, across: int) -> Any:
        one, other = [(0, 0), (down, across)], [(0, across), (down, 0)]
        pairs = ((_at(colour, *first), _at(colour, *second)) for first, second in (one, other))
        values = missing(colour, its_green, green, *one), missing(colour, its_green, green, *other)
        return _along_the_smoother(next(pairs), next(pairs), values)

    reds = (
        missing(red, green_at_red, green_r, (0, 0), (0, -1)), _at(red),
        diagonal(red, green_at_red, green_at_blue, 1, -1), missing(red, green_at_red, green_b, (0, 0), (1, 0)),
    )  # fmt: skip
    blues = (
        missing(blue, green_at_blue, green_r, (0, 0), (-1, 0)), diagonal(blue, green_at_blue, green_at_red, -1, 1),
        _at(blue), missing(blue, green_at_blue, green_b, (0, 0), (0, 1)),
    )  # fmt: skip
    greens = _at(green_r), _at(green_at_red), _at(green_at_blue), _at(green_b)
    return [interleaved(interleaved(a, b, 1), interleaved(c, d, 1), 0) for a, b, c, d in (reds, greens, blues)]


def tone_curve(gamma: float = 2.0, contrast: float = 50.0) -> Any:
    """Return the 8-bit value for each 10-bit one."""
    level = np.clip((np.arange(WHITE + 1) - BLACK) / (WHITE - BLACK), 0, 1) ** (1 / gamma)
    slope, nearer = 2 - 2 ** (contrast / 100), np.minimum(level, 1 - level)
    bent = (2 - 2 * slope) * nearer**2 + slope * nearer
    return (np.where(level > 0.5, 1 - bent, bent) * 255 + 0.5).astype(np.uint8)


def camera_pipe(raw: Any) -> Any:
    """Suppress hot pixels, demosaic, correct the colours, apply a tone curve and sharpen.

    The result lacks 24 rows and 32 columns.
    """
    planes = _demosaiced(_without_hot_pixels(raw[4:-4, 8:-8].astype(np.int16)))
    red, green, blue = (plane[1:-1, 1:-1].astype(np.int32) for plane in planes)
    corrected = np.stack([(r * red + g * green + b * blue + offset) >> 8 for r, g, b, offset in COLOUR_MATRIX])
    curved = blurred = np.take(tone_curve(), corrected.astype(np.int16), mode="clip")
    for axis in (1, 2):
        before, here, after = shifts(blurred, 3, axis)
        blurred = _average(_average(before, after), here)
    return np.clip(2 * curved[:, 1:-1, 1:-1].astype(np.int16) - blurred, 0, 255).astype(np.uint8)

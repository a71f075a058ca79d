"""The TMA's im2col mode, in which the rows of a box are consecutive pixels of a convolution's result.

The hardware walks a base pixel over a window of each image, row after row and on into the next image. To every base it
adds the same shift, which is the filter's tap, and it reads zeros where the sum lies outside the image.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from loopwright.ir.algebra.digits import Digits
from loopwright.ir.algebra.index import ZERO, Atom, Div, Guard, Index, Mod, Var, axes_at
from loopwright.ir.algebra.sizes import gcd
from loopwright.ir.algebra.unknowns import is_fixed
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.plan.map_dimensions import UNEVEN, Addressing, Dimension, Obstacle, bounded_dimensions, digits_in
from loopwright.ir.plan.nodes import PixelWalk

MAX_STEP: Final = 8
"""The longest step between base pixels that a tensor map can have."""
_CORNER_BITS: Final = {1: 16, 2: 8, 3: 5}
"""By the number of spatial dimensions, the bits of each corner of the walk, and of each shift."""


class _Spatial(NamedTuple):
    """A dimension of the image, and the digit of the pixel that walks it. With none, the walk stays at one place."""

    dimension: Dimension
    digit: Var | None

    @property
    def step(self) -> int:
        return self.dimension.coordinate.terms[self.digit] if self.digit else 1

    @property
    def base(self) -> Index:
        return self.digit.index * self.step if self.digit else ZERO

    @property
    def tap(self) -> Index:
        return self.dimension.coordinate - self.base

    @property
    def corners(self) -> tuple[int, int]:
        """How far the first base lies from the image's first pixel, and the last from its last."""
        return self.tap.low, self.tap.low + self.base.high + 1 - self.dimension.extent

    def fits(self, bits: int) -> bool:
        """Return whether its corners fit in signed fields of this many bits, and its shifts in unsigned ones."""
        are_near = all(-(2 ** (bits - 1)) <= corner < 2 ** (bits - 1) for corner in self.corners)
        return are_near and 1 <= self.step <= MAX_STEP and self.tap.high - self.tap.low < 2**bits

    def with_tap(self, atom: Atom, coefficient: int) -> _Spatial:
        """Return the dimension, made longer and perhaps finer, with one more term of the address in its shift."""
        stride = gcd(self.dimension.stride, coefficient)
        finer = self.dimension.coordinate * (self.dimension.stride // stride)
        return _Spatial(Dimension.spanning(finer + Index({atom: coefficient // stride}), stride), self.digit)


def pixel_addressing(
    address: Index, guards: Sequence[Guard], pixel: Var, channel: Var, element_bytes: int
) -> Addressing:
    """Describe a read whose boxes have `pixel` along their rows. That axis may be several, flattened."""
    digits = digits_in(pixel, [address, *(guard.value for guard in guards)])
    try:
        return _walking(address, guards, digits, channel, element_bytes, crosses_images=True)
    except Obstacle:
        return _walking(address, guards, digits, channel, element_bytes, crosses_images=False)


def _walking(
    address: Index, guards: Sequence[Guard], digits: Digits, channel: Var, element_bytes: int, *, crosses_images: bool
) -> Addressing:
    """Describe the read. With `crosses_images`, the pixel's outermost digit numbers the images.

    Each other term of the address becomes part of a shift if it can, and else of the first channel or the first image.
    """
    address = digits.apart(address) - channel.index
    bounded, rest = bounded_dimensions(address, [Guard(digits.apart(value), limit) for value, limit in guards])
    walked, still = _with_digits(bounded, digits.parts, rest)
    others = {atom: step for atom, step in rest.terms.items() if atom not in digits.parts}
    images = walked[-1] if crosses_images else None
    if any(not x.variables.isdisjoint(digits.parts) for x in others) or (images and images.dimension in bounded):
        raise Obstacle(UNEVEN)
    spatial = [*(walked[:-1] if images else walked), *still]
    if (bits := _CORNER_BITS.get(len(spatial))) is None:
        raise Obstacle("an image has one to three dimensions")

    # `within` is the coordinate along the channels, and `across` the part of the address that passes whole images.
    shortest, within, across = min(each.dimension.stride for each in walked), channel.index, ZERO
    free = [n for n, each in enumerate(spatial) if each.dimension not in bounded]
    for atom, coefficient in others.items():
        longer = {n: spatial[n].with_tap(atom, coefficient) for n in free}
        fitting = [
            n for n, x in longer.items() if x.fits(bits) and x.dimension.stride * element_bytes % VECTOR_BYTES == 0
        ]
        if fitting:
            best = min(fitting, key=lambda n: longer[n].tap.high + longer[n].step)
            spatial[best] = longer[best]
        elif abs(coefficient) < shortest:
            within += Index({atom: coefficient})
        else:
            across += Index({atom: coefficient})
    if not all(is_fixed(*each.corners) for each in spatial):
        raise Obstacle("the last window's distance from the image's edge depends on a size")
    if not all(each.fits(bits) for each in spatial):
        raise Obstacle("its window is too large, or its stride too long")

    batch = _images(images, across, spatial)
    dimensions = [Dimension.spanning(within, 1), *(each.dimension for each in spatial), batch]
    offset = (address + channel.index - Index.sum((x.coordinate, x.stride) for x in dimensions)).constant
    dimensions[1:-1] = (each.dimension._replace(coordinate=each.base + each.tap.low) for each in spatial)
    lower, upper = zip(*(each.corners for each in spatial), strict=True)
    places, pixel = axes_at(digits.parts, digits.axis.index), digits.axis
    beyond = ZERO if images else Index({Div(pixel.index, pixel.extent): 1})
    if not images:  # a box that starts past the last pixel must still start on the walk, in a later image
        places[digits.parts[0]] = Index({Mod(places[digits.parts[0]], digits.parts[0].extent): 1})
    located = [each._replace(coordinate=each.coordinate.substitute(places)) for each in dimensions]
    located[-1] = located[-1]._replace(coordinate=located[-1].coordinate + beyond)
    taps = tuple(each.tap - each.tap.low for each in spatial)
    open_axes = {var for index in (within, across, *taps) for var in index.variables}
    if within == channel.index:
        open_axes.discard(channel)
    if across != ZERO:
        open_axes.add(pixel)
    walk = PixelWalk(lower, upper, tuple(each.step for each in spatial))
    return Addressing(offset, tuple(located), rows=1, open_axes=frozenset(open_axes), walk=walk, shifts=taps)


def _with_digits(
    bounded: Sequence[Dimension], digits: Sequence[Var], rest: Index
) -> tuple[list[_Spatial], list[_Spatial]]:
    """Return a dimension for each digit, innermost first, and the bounded dimensions that no digit walks."""
    walked = []
    for digit in reversed(digits):
        own = [each for each in bounded if digit in each.coordinate.variables]
        dimension = own[0] if own else Dimension.of(digit, rest.terms.get(digit, 0))
        is_shared = len(own) > 1 or len(dimension.coordinate.variables & {*digits}) > 1
        if is_shared or dimension.stride < 1 or not dimension.coordinate.stride(digit):
            raise Obstacle(UNEVEN)
        walked.append(_Spatial(dimension, digit))
    return walked, [_Spatial(each, None) for each in bounded if each.coordinate.variables.isdisjoint(digits)]


def _images(images: _Spatial | None, across: Index, spatial: Sequence[_Spatial]) -> Dimension:
    """Return the outermost dimension, along which the walk takes steps of one."""
    stride = images.dimension.stride if images else gcd(*across.terms.values())
    if not stride:
        return Dimension(ZERO, 1, max(each.dimension.extent * each.dimension.stride for each in spatial))
    if any(coefficient % stride for coefficient in across.terms.values()):
        raise Obstacle(UNEVEN)
    first = Index({atom: coefficient // stride for atom, coefficient in across.terms.items()})
    return Dimension.spanning(first + (images.base if images else ZERO), stride)

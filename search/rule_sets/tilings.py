"""The tilings that Anderson2021 offers a kernel, after its pruning."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from loopwright.ir.hardware.target import MAX_BLOCK_THREADS, WARP_LANES
from loopwright.search.rules.structure import powers
from loopwright.support.integers import ceil_div

MOST_SERIAL_POINTS: Final = 16
MOST_THREAD_AXES: Final = 3
MOST_THREADS_LEADING, MOST_THREADS_ELSEWHERE = 64, 16
FEWEST_THREADS_LEADING: Final = 16
MOST_PADDING: Final = 1 / 7
"""The largest tail that threads may add to an axis other than the leading one, as a share of its extent."""
MOST_WAVE_WASTE: Final = 1.2
"""The most by which rounding the number of waves up may multiply it."""
_ODD_TILES: Final = (3, 5, 7)


class Tiling(NamedTuple):
    """For each axis: the points that a thread makes, and the threads of a block."""

    serial: tuple[int, ...]
    threads: tuple[int, ...]

    def blocks(self, shape: Sequence[int]) -> int:
        return math.prod(ceil_div(n, a * b) for n, a, b in zip(shape, self.serial, self.threads, strict=True))


@functools.lru_cache(maxsize=256)
def tiling_tree(shape: tuple[int, ...], order: tuple[int, ...], sms: int, *, has_serial: bool) -> Any:
    """Return a stage's tilings in nested dicts: by the serial size of each axis in `order`, and then by its threads."""
    by_sizes = {
        tuple(sizes[axis] for sizes in tiling for axis in order): tiling
        for tiling in _tilings(shape, order[0], sms, has_serial)
    }
    tree: dict[int, Any] = {}
    for (*path, last), tiling in sorted(by_sizes.items()):
        functools.reduce(lambda node, size: node.setdefault(size, {}), path, tree)[last] = tiling
    return tree


def _tilings(shape: tuple[int, ...], lead: int, sms: int, has_serial: bool) -> list[Tiling]:
    """Return the tilings of a stage, at least one. A soft limit is dropped if no tiling meets it."""
    found = list(_all_tilings(shape, lead, has_serial))
    fewest_blocks = 2 * sms
    while not any(tiling.blocks(shape) >= fewest_blocks for tiling in found):
        fewest_blocks //= 2

    def fills_its_last_wave(tiling: Tiling) -> bool:
        waves = tiling.blocks(shape) / sms
        return math.ceil(waves) / waves <= MOST_WAVE_WASTE

    limits: list[Callable[[Tiling], bool]] = [lambda tiling: tiling.blocks(shape) >= fewest_blocks, fills_its_last_wave]
    for limit in limits:
        found = list(filter(limit, found)) or found
    return found


def _all_tilings(shape: tuple[int, ...], lead: int, has_serial: bool) -> Iterator[Tiling]:
    sizes = [_serial_sizes(extent, axis == lead) if has_serial else [1] for axis, extent in enumerate(shape)]
    for serial in _bounded(sizes, MOST_SERIAL_POINTS):
        left = [ceil_div(extent, size) for extent, size in zip(shape, serial, strict=True)]
        counts = [_thread_counts(extent, axis == lead, len(shape) == 1) for axis, extent in enumerate(left)]
        for threads in _bounded(counts, MAX_BLOCK_THREADS):
            if sum(count > 1 for count in threads) <= MOST_THREAD_AXES:
                yield Tiling(serial, threads)


def _bounded(choices: Sequence[Sequence[int]], most: int) -> list[tuple[int, ...]]:
    """Return every way to take one size from each list such that their product is at most `most`."""
    found: list[tuple[int, ...]] = [()]
    for sizes in choices:
        found = [(*taken, size) for taken, size in itertools.product(found, sizes) if math.prod(taken) * size <= most]
    return found


def _serial_sizes(extent: int, leads: bool) -> list[int]:
    if extent in _ODD_TILES:
        return [1, extent]
    odd = [size for size in _ODD_TILES if leads and extent % (WARP_LANES * size) == 0]
    return sorted([size for size in (1, 2, 4, 8) if size <= extent] + odd)


def _thread_counts(extent: int, leads: bool, is_only_axis: bool) -> list[int]:
    """Return the numbers of threads that an axis may get.

    The original may also give a short axis exactly its extent. Our lanes come in powers of two, so that is rounded up.
    """
    whole = powers(extent)[-1:] if extent < MOST_THREADS_LEADING else []
    if leads:
        counts = powers(MOST_THREADS_LEADING, 1 if is_only_axis else FEWEST_THREADS_LEADING)
    else:
        counts = [n for n in powers(MOST_THREADS_ELSEWHERE) if -extent % n <= MOST_PADDING * extent]
    return sorted({*(count for count in counts if count <= extent), *whole})

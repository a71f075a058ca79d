"""Making the raw input arrays that a recipe describes, on NumPy or on CuPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright.ir.algebra.dtypes import INT32, INT64, DType, extremes
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec
from loopwright.measure.check.arrays import decode, raw_type
from loopwright.measure.check.dependence import normaliser_inputs
from loopwright.measure.check.inputs import PLAIN_INTEGERS, Outliers, Recipe, Sorting, most_terms, weight_scales
from loopwright.measure.check.lengths import length_inputs
from loopwright.measure.check.valid_values import destination_inputs, edge_inputs

POOL_SIZE: Final = 1 << 20
"""An input is filled with random picks from this many values, which are drawn on the host in the input's own type."""
_OUTLIERS_PER_REDUCTION: Final = math.log(2)
"""At this rate, half of the longest reductions meet an outlier and half do not."""
_NORMALISERS: Final = (1.0, 2.0)
"""The range of a softmax's saved sums. Near 0, a few rows would outweigh all the others in a sum over rows."""
_SHORTEST_REDUCTION: Final = 4
"""Shorter reductions count as this long, so that outliers are a minority in an elementwise pipeline too."""
_STRETCHES: Final = 64
"""In an input with patches, each axis has this many stretches of different density."""

_Array: TypeAlias = np.ndarray[Any, Any]
Fill = Callable[[_Array, int, int], Any]
"""Makes a flat array of random picks, given the pool to pick from, the array's size and a seed."""


def fill_on_host(pool: _Array, size: int, seed: int) -> _Array:
    return np.random.default_rng(seed).choice(pool, size)


@dataclass(frozen=True)
class InputDrawer:
    """Draws sets of inputs for one pipeline, as arrays of the module `xp`."""

    xp: Any
    pipeline: Pipeline
    fill: Fill
    random: np.random.Generator

    def draw(self, recipe: Recipe, indices: Mapping[str, Any]) -> list[Any]:
        """Return a flat raw array for each input. An input that is named in `indices` keeps to those values."""
        specs = self.pipeline.inputs
        pairs = zip(_pools(self.pipeline, recipe, indices, self.random), specs.values(), strict=True)
        raws = [self._filled(pool.view(raw_type(spec.dtype)), spec.size) for pool, spec in pairs]
        if recipe.patches:
            others = zip(self.draw(Recipe(recipe.patches), indices), raws, specs.values(), strict=True)
            raws = [self.xp.where(_patches(self.xp, s.shape, self.random), other, raw) for other, raw, s in others]
        if recipe.sorting:
            for number, (name, spec) in enumerate(specs.items()):
                has_axis = len(spec.shape) >= -recipe.sorting.axis
                if has_axis and spec.size and name not in indices and spec.dtype.kind != "bool":
                    raws[number] = self._sorted(spec, recipe.sorting)
        self._set_lengths(raws, recipe, indices)
        if recipe.outliers:
            self._add_outliers(raws, recipe.outliers, indices)
        for number, (name, spec) in enumerate(specs.items()):
            if name in edge_inputs(self.pipeline):
                raws[number] = raws[number][self.xp.argsort(decode(self.xp, raws[number], spec.dtype))]
        return raws

    def _filled(self, pool: _Array, size: int) -> Any:
        return self.fill(pool, size, int(self.random.integers(1 << 31)))

    def _set_lengths(self, raws: list[Any], recipe: Recipe, indices: Mapping[str, Any]) -> None:
        """Replace the inputs that are lengths. One that is an index too takes the nearest value that is valid."""
        specs, found = self.pipeline.inputs, length_inputs(self.pipeline)
        for part, (name, lengths) in enumerate(found.items()):
            spec = specs[name]
            count, (own, parts) = min(spec.size, POOL_SIZE), (part, len(found)) if recipe.spreads else (0, 1)
            if recipe.first_edge is None:
                values = lengths.spread(count, self.random, own, parts)
            else:  # with the same edge, a start and an end would always leave nothing between them
                values = np.resize(np.roll(lengths.edges, part - recipe.first_edge), count)
            if name in indices:
                values = indices[name][np.searchsorted(indices[name], values).clip(max=indices[name].size - 1)]
            values = _in_type(values, spec.dtype)
            raws[list(specs).index(name)] = (
                self.xp.asarray(values) if count == spec.size else self._filled(values, spec.size)
            )

    def _sorted(self, spec: Spec, sorting: Sorting) -> Any:
        """Return an input in which each line along the axis is one of a pool of sorted lines."""
        xp, axis = self.xp, len(spec.shape) + sorting.axis
        extent, inner = spec.shape[axis], math.prod(spec.shape[axis + 1 :])
        shape = max(1, min(spec.size, POOL_SIZE) // extent), extent
        gaps = self.random.uniform(0.5, 1.5, shape) if spec.dtype.is_float else self.random.integers(1, 4, shape)
        lines = gaps.cumsum(axis=1)[:, ::-1] if sorting.descending else gaps.cumsum(axis=1)
        pool = xp.asarray(_in_type(lines.reshape(-1), spec.dtype).view(raw_type(spec.dtype)))
        starts = self._filled(np.arange(shape[0]) * extent, spec.size // extent)
        return pool[(starts.reshape(-1, 1, inner) + xp.arange(extent).reshape(1, extent, 1)).reshape(-1)]

    def _add_outliers(self, raws: list[Any], outliers: Outliers, indices: Mapping[str, Any]) -> None:
        """Overwrite a few elements of the inputs. The last element is among them, since tails go wrong first."""
        specs = self.pipeline.inputs
        largest = max((spec.size for spec in specs.values()), default=0)
        # An outlier in a small input that is broadcast would reach every row, so only the largest must have one.
        required = outliers.inputs or {name for name, spec in specs.items() if spec.size == largest}
        rate = _OUTLIERS_PER_REDUCTION / max(most_terms(self.pipeline), _SHORTEST_REDUCTION) / max(len(required), 1)
        for raw, (name, spec) in zip(raws, specs.items(), strict=True):
            count = max(int(spec.size * rate), outliers.fewest if name in required else 0)
            count = min(count, spec.size, POOL_SIZE)
            if not count or (outliers.inputs and name not in outliers.inputs):
                continue
            last = np.arange(spec.size - min(count, outliers.fewest), spec.size)
            places = np.union1d(self.random.integers(spec.size, size=count - last.size), last)
            draw = outliers.values(self.random, places.size)
            values = _in_type(self.random.choice(indices[name], places.size) if name in indices else draw, spec.dtype)
            raw[self.xp.asarray(places)] = self.xp.asarray(values.view(raw_type(spec.dtype)))


def _pools(
    pipeline: Pipeline, recipe: Recipe, indices: Mapping[str, _Array], random: np.random.Generator
) -> Iterator[_Array]:
    """Yield, for each input, up to `POOL_SIZE` values in its own type, from which its elements are picked."""
    scales = weight_scales(pipeline, recipe.gain) if recipe.gain else recipe.scales or {}
    destinations = destination_inputs(pipeline)
    for name, spec in pipeline.inputs.items():
        size, landing = min(POOL_SIZE, 8 * spec.size + 8), destinations.get(name)
        pool: _Array
        if name in indices:
            pool = random.choice(indices[name], size).astype(spec.dtype.numpy)
            if recipe.integers and not landing:
                drawn = recipe.integers(random, size) * (recipe.scales or {}).get(name, 1)
                pool = np.where(np.isin(drawn, indices[name]), _in_type(drawn, spec.dtype), pool)
        elif landing and landing.span and recipe.spreads:
            pool = random.uniform(*landing.span, size)
        elif name in normaliser_inputs(pipeline):
            pool = random.uniform(*_NORMALISERS, size)
        elif spec.dtype.is_float:
            pool = recipe.floats(random, size) * scales.get(name, 1)
        elif recipe.integers:
            pool = recipe.integers(random, size) * (recipe.scales or {}).get(name, 1)
        else:
            kind = np.uint64 if spec.dtype.is_unsigned else np.int64
            pool = random.integers(*_integer_range(spec.dtype), size, kind, endpoint=True)
        pool = _in_type(pool, spec.dtype)
        if landing and recipe.frequent_share:
            is_allowed = landing.frequent is not None and (name not in indices or landing.frequent in indices[name])
            frequent = landing.frequent if is_allowed else np.sort(pool)[size * 3 // 4]
            pool[: int(size * recipe.frequent_share)] = frequent
        yield pool


def _integer_range(dtype: DType) -> tuple[int, int]:
    """Return the lowest and the highest value that a dense input of this type is drawn from.

    The types that are chosen for their size or their lack of a sign use their whole range, so that a wrong sign or a
    missed wrap shows. The usual ones hold small numbers.
    """
    if dtype.kind == "bool" or dtype in (INT32, INT64):
        return -PLAIN_INTEGERS, PLAIN_INTEGERS - 1
    lowest, highest = extremes(dtype)
    return int(lowest), int(highest)


def _in_type(values: _Array, dtype: DType) -> _Array:
    """Convert drawn values to an input's type. Values beyond its ends are clipped, and a positive value is True."""
    if dtype.is_float:
        limit = float(dtype.limits.max)
        return np.where(np.isinf(values), values, np.clip(values, -limit, limit)).astype(dtype.numpy)
    if dtype.kind == "bool":
        return values > 0
    whole = values if values.dtype.kind in "iu" else values.astype(np.int64)
    (lowest, highest), own = extremes(dtype), np.iinfo(whole.dtype)
    return np.asarray(np.clip(whole, max(lowest, own.min), min(highest, own.max)), dtype.numpy)


def _patches(xp: Any, shape: Sequence[int], random: np.random.Generator) -> Any:
    """Return a flat mask whose density varies along each axis, both from index to index and over longer stretches."""
    level = xp.zeros((), np.float32)
    for axis, extent in enumerate(shape):
        offsets = random.standard_normal(extent)
        offsets += random.standard_normal(_STRETCHES)[np.arange(extent) * _STRETCHES // extent]
        level = level + xp.asarray(offsets.astype(np.float32)).reshape(-1, *[1] * (len(shape) - axis - 1))
    return (level > 0).reshape(-1)

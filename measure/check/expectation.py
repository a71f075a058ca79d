"""The check that every candidate passes before it is timed: its whole output against the reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Final, NamedTuple, Self

import numpy as np

from loopwright.ir.algebra.dtypes import BOOL, DType
from loopwright.ir.algebra.reducers import ARG_KINDS
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.reference import Value, stored_stages
from loopwright.ir.pipeline.stage import Stage
from loopwright.measure.check import inputs as recipes
from loopwright.measure.check.arrays import decode, raw_type
from loopwright.measure.check.bounds import Bounds, NormBound, any_of
from loopwright.measure.check.sabotage import (
    SHIFTED,
    Attempt,
    Proof,
    Specimen,
    caught,
    combined,
    loose,
    missed,
    on_host,
    passing,
    picked,
    sharp,
)
from loopwright.measure.check.sampled_errors import PerturbedEvaluator, likely_errors
from loopwright.measure.check.tolerance import TolerantEvaluator
from loopwright.measure.outcome import UncheckedError
from loopwright.support.errors import BadIndexError

POOL_SIZE: Final = 1 << 20
"""An input is filled with random picks from this many values, which are drawn on the host in the input's own type."""
LEAST_SHARPNESS: Final = 0.25
"""Other inputs are tried if a smaller share of an output is held to a number."""
SMALL_OUTPUT: Final = 1 << 20
CHEAP_ELEMENTS: Final = 1 << 26
"""If a chain of reductions has no more in all its stages, a bound in norm costs little. It is then added even where
the ranges are loose but reject every sabotage."""

Fill = Callable[[np.ndarray[Any, Any], int, int], Any]
"""Makes a flat array of a given size from a pool and a seed."""


class Expectation:
    """Raw inputs, and the range in which each element of each output must lie. See also `bounded_in_norm`."""

    _evaluator: type[TolerantEvaluator] = TolerantEvaluator
    _perturbed: type[PerturbedEvaluator] = PerturbedEvaluator

    def __init__(self, xp: Any, pipeline: Pipeline, inputs: Sequence[Any]) -> None:
        self.xp, self.pipeline, self.inputs = xp, pipeline, inputs
        evaluator, specs = self._evaluator(xp), pipeline.output_specs
        results = [value.map(lambda array: array.reshape(-1)) for value in evaluator.run(pipeline, self._given())]
        self._bounds = [self._bounded(result, spec.dtype) for result, spec in zip(results, specs, strict=True)]
        self._norms: dict[int, NormBound] = {}
        self.specimens = [Specimen.of(result, s.shape, s.dtype) for result, s in zip(results, specs, strict=True)]
        stages = {s.name: s for s in stored_stages(pipeline) if s.reducer and s.reducer.kind in ARG_KINDS}
        self._positions = {
            number: _Extreme(evaluator, stages[output.stage], result.data)
            for number, (output, result) in enumerate(zip(pipeline.outputs, results, strict=True))
            if output.stage in stages and result.radius is not None
        }
        for number, extreme in self._positions.items():
            self.specimens[number] = replace(self.specimens[number], also_excludes=extreme.excludes_in_specimen)

    def _given(self) -> list[Value]:
        pairs = zip(self.inputs, self.pipeline.inputs.values(), strict=True)
        return [Value(decode(self.xp, raw, spec.dtype).reshape(spec.shape)) for raw, spec in pairs]

    @cached_property
    def proof(self) -> Proof:
        """How well it rejects each sabotage of each output."""
        return combined(specimen.proof(number) for number, specimen in enumerate(self.specimens))

    @property
    def sharpness(self) -> float:
        """Of the output that is checked least: the share of its elements that are held to a number."""
        return min((specimen.sharpness for specimen in self.specimens), default=1.0)

    @property
    def has_norms(self) -> bool:
        """Whether the range of each element, which allows for the worst case, was too wide to go by alone."""
        return bool(self._norms)

    def bounded_in_norm(self) -> Self:
        """Return a check that also holds each loose output to the error that rounding is likely to give it.

        That takes several more runs of the reference, so a check that is tight already is returned as it is.
        """
        numbers = sorted({attempt.output for attempt in loose(self.proof)})
        if not numbers:
            return self
        xp, tighter = self.xp, copy.copy(self)
        tighter._bounds, tighter._norms, tighter.specimens = list(self._bounds), {}, list(self.specimens)
        del tighter.proof
        pipeline = replace(self.pipeline, outputs=tuple(self.pipeline.outputs[number] for number in numbers))
        for number, error in zip(numbers, likely_errors(xp, pipeline, self._given(), self._perturbed), strict=True):
            specimen = self.specimens[number]
            with np.errstate(all="ignore"):
                worst = self._bounded(Value(error.reference, error.worst), specimen.dtype)
                tighter._bounds[number] = self._bounds[number].within(xp, worst)
                tighter._norms[number] = NormBound.around(xp, Value(error.reference, error.typical), specimen.dtype)
            radius = np.fmin(specimen.radius, picked(error.worst))
            tighter.specimens[number] = replace(specimen, radius=radius, typical=picked(error.typical))
        return tighter

    def _bounded(self, result: Value, dtype: DType) -> Bounds:
        # CuPy compiles each operation on first use, which takes longer than NumPy needs for a small array.
        xp = self.xp
        module = np if result.data.size <= SMALL_OUTPUT else xp
        value = result if module is xp else result.map(xp.asnumpy)
        with np.errstate(all="ignore"):
            return Bounds(*map(xp.asarray, Bounds.around(module, value, dtype)))

    def _values(self, raw: Any, dtype: DType) -> Any:
        # A poisoned bool is neither 0 nor 1.
        return raw.view(np.uint8) if dtype is BOOL else decode(self.xp, raw, dtype)

    def _is_within(self, raw: Any, dtype: DType, bounds: Bounds) -> bool:
        return not any_of(bounds.exclude(self._values(raw, dtype)))

    def fault(self, outputs: Sequence[Any]) -> str | None:
        """Say what is wrong with these raw outputs, if anything is."""
        for number, raw in zip(range(len(self._bounds)), outputs, strict=True):
            with np.errstate(all="ignore"):
                if fault := self._fault_of_elements(number, raw) or self._fault_in_norm(number, raw):
                    return fault
        return None

    def _fault_of_elements(self, number: int, raw: Any) -> str | None:
        spec, bounds = self.pipeline.output_specs[number], self._bounds[number]
        if number not in self._positions and self._is_within(raw, spec.dtype, bounds):
            return None
        values = self._values(raw, spec.dtype)
        wrong = bounds.exclude(values)
        if number in self._positions and not any_of(wrong):
            wrong = self._positions[number].excludes(values)
        if not any_of(wrong):
            return None
        first = int(wrong.argmax())
        where = [int(n) for n in np.unravel_index(first, spec.shape)]
        return (
            f"{int(wrong.sum())} of {spec.size} elements of {self.pipeline.outputs[number].stage!r} are wrong: "
            f"{where} is {values[first]}, not within {bounds.low[first]} to {bounds.high[first]}"
        )

    def _fault_in_norm(self, number: int, raw: Any) -> str | None:
        if number not in self._norms:
            return None
        error = self._norms[number].error(self.xp, self._values(raw, self.pipeline.output_specs[number].dtype))
        if error <= 1:
            return None
        stage = self.pipeline.outputs[number].stage
        return f"the elements of {stage!r} are wrong in norm: by at least {error:.2f} times what rounding can explain"


class _Extreme(NamedTuple):
    """An output of `argmax` or `argmin`. An index is right if the value there is within tolerance of the extreme."""

    evaluator: TolerantEvaluator
    stage: Stage
    expected: Any

    def excludes(self, given: Any) -> Any:
        return self._excludes(self.evaluator.xp.arange(self.stage.size), self.expected, given)

    def excludes_in_specimen(self, given: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        arrays = picked(np.arange(self.stage.size)), picked(self.expected), given
        return on_host(self._excludes(*map(self.evaluator.xp.asarray, arrays)))

    def _excludes(self, elements: Any, expected: Any, given: Any) -> Any:
        xp, stage, depths = self.evaluator.xp, self.stage, [axis.extent for axis in self.stage.reduce_axes]
        outer = xp.unravel_index(elements, stage.shape) if stage.axes else ()

        def value_at(positions: Any) -> Value:
            at = (*outer, *xp.unravel_index(xp.clip(positions, 0, stage.depth - 1), depths))
            box = dict(zip(stage.axes + stage.reduce_axes, at, strict=True))
            return self.evaluator.evaluate(stage.body[:1], box)[0]

        best, chosen = value_at(expected), value_at(given)
        slack = sum(value.radius for value in (best, chosen) if value.radius is not None)
        return (given < 0) | (given >= stage.depth) | (xp.abs(best.data * 1.0 - chosen.data) > slack)


def fill_on_host(pool: np.ndarray[Any, Any], size: int, seed: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(seed).choice(pool, size)


def expectations(
    pipeline: Pipeline, xp: Any = np, fill: Fill = fill_on_host, seed: int = 0, kind: type[Expectation] = Expectation
) -> list[Expectation]:
    """Sets of inputs: dense random values, which are also timed, then sparse ones, then any others that are needed.

    Dense sets are tried until they reject every sabotage of every output. `blind_spots` says what is left if none do.
    """
    random, choices = np.random.default_rng(seed), list(recipes.index_choices(pipeline))
    specs = pipeline.inputs.values()

    def drawn(recipe: recipes.Recipe, indices: Mapping[str, Any]) -> list[Any]:
        pools = zip(recipes.pools(pipeline, recipe, indices, random, POOL_SIZE), specs, strict=True)
        raws = [fill(pool.view(raw_type(s.dtype)), s.size, int(random.integers(1 << 31))) for pool, s in pools]
        if recipe.patches is None:
            return raws
        others = zip(drawn(recipes.Recipe(recipe.patches), indices), raws, specs, strict=True)
        return [xp.where(recipes.patches(xp, spec.shape, random), other, raw) for other, raw, spec in others]

    def expect(*wanted: recipes.Recipe) -> Iterator[Expectation]:
        """One for each recipe, but for those that put an index out of range however the integers are drawn."""
        for recipe in wanted:
            for position, indices in enumerate(choices):
                try:
                    found = kind(xp, pipeline, drawn(recipe, indices))
                except BadIndexError:
                    continue
                del choices[:position]
                yield found
                break

    def attempts() -> Iterator[Expectation]:
        """The cheap ones first. Other inputs alone seldom help where the errors of one reduction feed another."""
        normal = list(expect(recipes.NORMAL))
        yield from normal
        lacking = {attempt.sabotage for each in normal for attempt in set(each.proof) - sharp(each.proof)}
        if lacking == {SHIFTED}:
            yield from expect(*recipes.uneven(pipeline))
        if not recipes.chains_reductions(pipeline):
            yield from expect(*recipes.POSITIVE)
        yield from map(kind.bounded_in_norm, expect(*recipes.with_scaled_weights(pipeline)))
        yield from map(kind.bounded_in_norm, normal)
        yield from map(kind.bounded_in_norm, expect(*recipes.POSITIVE, *recipes.last_resorts(pipeline)))
        yield from map(kind.bounded_in_norm, expect(*recipes.uneven(pipeline)))

    sparse: list[Expectation] = []
    dense: list[Expectation] = []
    for number, attempt in enumerate(attempts()):
        if not number:
            sparse = list(expect(*recipes.sparse(pipeline)))
        dense = _needed([*dense, attempt])
        if _suffice(dense, sparse):
            break
    if not dense:
        raise UncheckedError(
            f"{pipeline.name} cannot be checked: all the random inputs that were tried put an index out of range. "
            'Clip the indices, or take them with mode="clip"'
        )
    is_cheap = sum(stage.size for stage in pipeline.stages) <= CHEAP_ELEMENTS
    if is_cheap and recipes.chains_reductions(pipeline) and not dense[0].has_norms:
        dense[0] = dense[0].bounded_in_norm()
    return [dense[0], *sparse, *dense[1:]]


def _needed(sets: Sequence[Expectation]) -> list[Expectation]:
    """The best of them, and those of the others that reject something more."""

    def merit(each: Expectation) -> tuple[float, ...]:
        real = sum(share is not None for share in each.proof.values())
        return len(sharp(each.proof)), len(caught(each.proof)), real, min(each.sharpness, LEAST_SHARPNESS)

    kept: list[Expectation] = []
    for each in sorted(sets, key=merit, reverse=True):
        known = combined(other.proof for other in kept)
        shows_a_miss = any(known.get(attempt) is None for attempt in missed(each.proof))
        if not kept or sharp(each.proof) - sharp(known) or caught(each.proof) - caught(known) or shows_a_miss:
            kept.append(each)
    return kept


def _suffice(dense: Sequence[Expectation], sparse: Sequence[Expectation]) -> bool:
    """Shifted rows may be left to the sparse sets, since neighbours in a long running sum hardly differ."""
    proof = combined(each.proof for each in dense)
    left = set(proof) - sharp(proof) - {x for each in sparse for x in sharp(each.proof) if x.sabotage == SHIFTED}
    specimens = zip(*(each.specimens for each in dense), strict=True)
    return not left and all(max(each.sharpness for each in output) >= LEAST_SHARPNESS for output in specimens)


def blind_spots(sets: Iterable[Expectation]) -> list[Attempt]:
    """The sabotages that would pass on all these sets of inputs."""
    return passing(combined(each.proof for each in sets))

"""Rewriting a sum so that its terms need nothing that is known only at the end of the row.

    sum_j exp(x - b) / L * v    becomes    (sum_j exp(x - M) * v) * (exp(M - b) / L),  with  M = max_j x

The new sum still means the final `M`. But it depends on `M` only through one factor that all its terms share, so a
kernel may use the maximum so far, and correct the sum whenever that moves.

Without `L`, the weights of n terms add up to as much as n, so large values could overflow their sum. A fast exponential
can therefore be divided by a power of two of at least n, its *headroom*, which the finishing map multiplies back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Final, NamedTuple

from loopwright.ir.algebra.dtypes import FLOAT16, FLOAT32, DType, promote
from loopwright.ir.algebra.expr import (
    Const,
    Expr,
    Load,
    Op,
    all_of,
    constant,
    convert,
    select,
    unconverted,
    walk,
)
from loopwright.ir.algebra.index import ZERO
from loopwright.ir.algebra.ops import ROUNDED
from loopwright.ir.algebra.patterns import is_normal, op, operands_of
from loopwright.ir.algebra.reducers import simple
from loopwright.ir.algebra.unknowns import largest
from loopwright.ir.pipeline.exponents import Exponential, readings
from loopwright.ir.pipeline.frames import same_elements
from loopwright.ir.pipeline.live_terms import Masks
from loopwright.ir.pipeline.products import operands, products, unwidened
from loopwright.ir.pipeline.row_factors import Factor, as_masked, factors_of
from loopwright.ir.pipeline.rows import Row, sole_axis
from loopwright.ir.pipeline.stage import Stage, Table
from loopwright.support.errors import ScheduleError
from loopwright.support.names import fresh

_OUT_OF_RANGE: Final = (
    "its terms are rounded to float16, which they could overflow or underflow without their row's factor; "
    "bfloat16 has the range"
)


class Rescaled(NamedTuple):
    helpers: tuple[Stage, ...]
    """The new reductions that the other two read: an extreme, and whether any term of a row is kept."""
    running: Stage
    final: Stage
    correction: tuple[Load, Expr] | None
    """The extreme that `running` follows, and its factor when that moves from parameter 0 to parameter 1."""


def rescaled(
    stages: Mapping[str, Stage],
    tables: Mapping[str, Table],
    stage: Stage,
    name: str,
    taken: Set[str],
    *,
    fast: bool,
    lowers: bool,
) -> Rescaled:
    """Split a sum into the running sum `name` and a map that finishes it, or raise a `ScheduleError` with the reason.

    Other new stages get names that are not `taken`. If it `lowers` the weights, they get headroom.
    """
    return _Rewrite(stages, tables, stage, {name, *taken}).result(name, fast=fast, lowers=lowers)


def _weight_candidates(stage: Stage) -> list[Expr]:
    """Return the operands of a product in which one is reused, or else the whole terms."""
    reusing = [pair for pair in products(stage) if pair[0].variables != pair[1].variables]
    return [operand for pair in reusing for operand in pair] or list(stage.body)


class _Rewrite:
    """The state of one rewrite. The *weight* is the part of the term that is factored: in `p @ v`, it is `p`."""

    def __init__(self, stages: Mapping[str, Stage], tables: Mapping[str, Table], stage: Stage, taken: set[str]) -> None:
        axis, reducer = sole_axis(stage), stage.reducer
        if not (reducer and axis and stage.is_float_sum):
            raise ScheduleError("it is not a sum of floats over one axis")
        self.stage, self.reducer, self.taken, self.helpers = stage, reducer, taken, list[Stage]()
        self.tables, self.masks = tables, Masks(stages, tables)
        rows = {weight: Row(stages, axis, weight) for weight in _weight_candidates(stage)}

        def promise(weight: Expr) -> tuple[bool, bool, bool]:
            found = factors_of(weight, rows[weight])
            is_centred = bool(rows[weight].statistics(weight))
            return is_centred, bool(found.exponentials), bool(found.fixed or found.fixed_gates)

        self.weight = max(rows, key=promise)
        self.row, self.is_product = rows[self.weight], self.weight is not stage.body[0]
        self.factors = factors_of(self.weight, self.row)
        self.is_float16 = self.factors.is_float16 or (self.is_product and self.weight.dtype is FLOAT16)

    def result(self, name: str, *, fast: bool, lowers: bool) -> Rescaled:
        stage, found, followed = self.stage, self.factors, self._followed()
        if followed is None and not (found.fixed or found.fixed_gates):
            raise ScheduleError("its terms have no exponential to follow, and no factor that is the same for a row")
        moving, fixed, correction, headroom = list(found.moving), list(found.fixed), None, 0
        if followed:
            moving.remove(followed)
        self._require_one_pass([*(factor.value for factor in moving), *found.moving_gates, *self._untouched()])
        if followed:
            exponential, x, extreme = self._with_extreme(followed)
            self._require_one_pass([x])
            kept = self._kept_for_float16(exponential)
            headroom = (
                self._headroom() if lowers and exponential.call.dtype.held is extreme.dtype.held is FLOAT32 else 0
            )
            moving = [Factor(exponential.relative(x, extreme, fast=fast, headroom=headroom)), *moving, *kept]
            fixed = [followed._replace(value=exponential.at(extreme)), *(f for f in fixed if f not in kept)]
            correction = extreme, convert(exponential.correction(extreme.dtype.held, fast=fast), stage.body[0].dtype)
        elif self.is_float16 and fixed:
            raise ScheduleError(_OUT_OF_RANGE)

        inner = _product(moving, self.weight.dtype)
        inner = select(all_of(found.moving_gates), inner, constant(0, inner.dtype))
        running = replace(stage, name=name, body=(self._term_with(inner),), reducer=self.reducer.unfinished)
        final = stage.finishing([self._finished(running.results[0], fixed, headroom)])
        return Rescaled(tuple(self.helpers), running, final, correction)

    def _followed(self) -> Factor | None:
        """Return the exponential that is taken relative to an extreme.

        If the user centred none, one beside other weights stays as it is: its largest value may have a weight of 0.
        """
        exponentials = self.factors.exponentials
        centred = [factor for factor in exponentials if self.row.statistics(factor.value)]
        return next(iter(centred or (exponentials if len(self.factors.weights) == 1 else ())), None)

    def _with_extreme(self, followed: Factor) -> tuple[Exponential, Expr, Load]:
        """Return a reading of the exponential, its `x`, and the extreme of that, which is made if there is none."""
        assert isinstance(followed.value, Op)
        every = readings(followed.value, self.row, divides=followed.divides)
        choices = [choice for choice in every if not choice.scales]
        statistics = self.row.statistics(self.weight)
        conditions = self._unapplied_conditions(choices[-1])
        is_always_dropped = conditions and all(x.factors.moving_gates or x.factors.masks for x in self._siblings)
        if not (is_always_dropped or (self.is_float16 and self._is_normalised_over(conditions, statistics))):
            for choice in every:
                for load in statistics:
                    if self._can_follow(choice, load):
                        return choice, _bare(choice.x), load
        # A term that a condition drops may be huge or NaN, and must not decide the extreme.
        kept = all_of(conditions)
        masked = [select(kept, _bare(c.x), constant(_never(c), _bare(c.x).dtype)) for c in choices]
        for choice, x in zip(choices, masked, strict=True):
            if existing := self._existing(choice.extreme, x):
                return choice, x, existing
        return choices[-1], masked[-1], self._made(choices[-1].extreme, masked[-1])

    def _can_follow(self, choice: Exponential, statistic: Load) -> bool:
        """Whether a statistic is the extreme of a reading's `x`.

        A scale of unknown sign leaves the terms unbounded, so the user must have centred them on that same extreme.
        """
        if _bare(self.row.terms(statistic)[0]) is not _bare(choice.x):
            return False
        if not choice.scales:
            return self._kind(statistic) == choice.extreme
        centres = [load for load in self.row.statistics(choice.call) if self._kind(load) in ("max", "min")]
        is_of_the_row = all(scale.value.variables <= statistic.variables for scale in choice.scales)
        return centres == [statistic] and is_of_the_row and not self.is_float16

    def _unapplied_conditions(self, innermost: Exponential) -> list[Expr]:
        """Return the conditions under which a term is kept, but for one that the exponent already applies."""
        applied = as_masked(innermost.x, _never(innermost))
        conditions = *self.factors.moving_gates, *self.factors.masks
        return [condition for condition in conditions if not (applied and condition is applied[0])]

    def _is_normalised_over(self, conditions: Sequence[Expr], statistics: Sequence[Load]) -> bool:
        """Whether a statistic has one of the conditions, so that the kept terms may be far below the row's extreme."""
        return not set(conditions).isdisjoint(walk(term for load in statistics for term in self.row.terms(load)))

    def _kind(self, load: Load) -> str | None:
        reducer = self.row.stages[load.tensor].reducer
        return reducer.kind if reducer else None

    def _existing(self, kind: str, term: Expr) -> Load | None:
        """Return this row's result of a stage that already folds `term` along the row, if there is one."""
        for other in *self.row.stages.values(), *self.helpers:
            if other.reducer and other.reducer.kind == kind and (axis := sole_axis(other)):
                names = same_elements(_bare(other.body[0]), term)
                if names and names.get(axis) == self.row.axis:
                    at = tuple(names[own].index if own in names else ZERO for own in other.axes)
                    return Load(other.dtypes[0], other.name, 0, at)
        return None

    def _made(self, kind: str, term: Expr) -> Load:
        """Add a stage that folds `term` along the row, and return this row's result."""
        name = fresh(f"{self.stage.name}_{'any' if kind == 'or' else 'max'}", self.taken)
        dtype, axes = term.dtype.held, tuple(axis for axis in self.stage.axes if axis in term.variables)
        self.taken.add(name)
        self.helpers.append(Stage(name, axes, (convert(term, dtype),), (self.row.axis,), simple(kind, dtype)))
        return self.helpers[-1].results[0]

    def _kept_for_float16(self, exponential: Exponential) -> list[Factor]:
        """Return the constants that must stay in a float16 weight, or refuse if it may not fit as the user's does.

        The new weight is at most 1, and at least the user's if that was normalised. Constants that enlarge it stay.
        """
        if not self.is_float16:
            return []
        numbers = [factor for factor in self.factors.fixed if _number(factor) is not None]
        others = [factor for factor in self.factors.fixed if factor not in numbers]
        is_centred = any(self._kind(load) == exponential.extreme for load in self.row.statistics(exponential.call))
        is_bounded = bool(others) or (is_centred and exponential.shift * exponential.logarithm <= 0)
        only_normalises = all(factor.divides and self.row.statistics(factor.value) for factor in others)
        size = abs(math.prod(_number(factor) or 1 for factor in numbers))
        if not (is_bounded and only_normalises and len(self.factors.weights) == 1) or size > float(FLOAT16.limits.max):
            raise ScheduleError(_OUT_OF_RANGE)
        return numbers if size > 1 else []

    def _headroom(self) -> int:
        """Return the power of two by which the weights are lowered.

        All sums over the same scores get the same, so that they can share their exponentials. It is 0 if the weights
        that matter to one of them could then underflow: in float16, or if the largest may be dropped or scaled down.
        """
        if any(x.is_float16 or len(x.factors.moving) > 1 or x.factors.moving_gates for x in self._siblings):
            return 0
        return math.ceil(math.log2(largest(self.row.axis.extent)))

    @functools.cached_property
    def _siblings(self) -> list[_Rewrite]:
        """This sum, and all that sum an exponential of the same scores."""
        sums = [x for x in self.row.stages.values() if x.is_float_sum and sole_axis(x) and self.row.reads_scores(x)]
        others = (_Rewrite(self.row.stages, self.tables, stage, set()) for stage in sums)
        return [self, *(other for other in others if other.factors.exponentials)]

    def _untouched(self) -> list[Expr]:
        """Return the other operand of a product."""
        return [part for part in operands(self.stage) if part is not self.weight] if self.is_product else []

    def _require_one_pass(self, parts: Sequence[Expr]) -> None:
        for part in parts:
            if statistics := self.row.statistics(part):
                raise ScheduleError(
                    f"its terms depend on {statistics[0].tensor!r}, a reduction of the same row, other than by a "
                    "factor of the whole row or by a shift of an exponent"
                )

    def _term_with(self, inner: Expr) -> Expr:
        """Return the stage's term with `inner` as its weight. An operand of a product keeps its type."""
        term, dtype = self.stage.body[0], self.weight.dtype
        if not self.is_product:
            return convert(inner, dtype)
        if unwidened(inner).dtype is not dtype:
            inner = Op(dtype, "cast", (inner,)) if dtype.is_narrow else Op(dtype, ROUNDED, (convert(inner, dtype),))
        product, position = unconverted(term), products(self.stage)[0].index(self.weight)
        pair = tuple(convert(inner, x.dtype) if at == position else x for at, x in enumerate(product.children))
        return convert(Op(product.dtype, "multiply", pair), term.dtype)

    def _finished(self, total: Expr, fixed: Sequence[Factor], headroom: int) -> Expr:
        """Apply the row's factors to its sum. They are combined first, since a large one may cancel a small one.

        The headroom joins them if they normalise the row, which saves a product for each result. Otherwise it comes
        last in a product, whose sum may be large, and first in a plain sum, whose factor may be tiny.
        """
        joins_them = headroom and any(factor.divides and self.row.statistics(factor.value) for factor in fixed)
        dtype, fixed = total.dtype, [self._gated(factor) for factor in fixed]
        restoring = [Factor(constant(2.0**headroom, dtype))] if headroom else []
        if joins_them:
            fixed, restoring = [*fixed, *restoring], []
        if len(fixed) > 1:
            fixed = [Factor(_product(fixed, dtype))]
        total = select(all_of(self.factors.fixed_gates), total, constant(0, dtype))
        factors = [*fixed, *restoring] if self.is_product else [*restoring, *fixed]
        return convert(_product([Factor(total), *factors], dtype), dtype)

    def _gated(self, factor: Factor) -> Factor:
        """Make a factor 1 in a row where its gates never hold. The sum is 0 there, and the factor may be NaN."""
        if _number(factor) is not None:
            return factor
        gates = [gate for gate in factor.gates if not self.row.moves(gate)]
        kept = all_of(filter(self.row.moves, factor.gates))
        if not self.masks.holds_in_every_row(self.stage, kept):
            gates.append(self._existing("or", kept) or self._made("or", kept))
        return Factor(select(all_of(gates), factor.value, constant(1, factor.value.dtype)), factor.divides)


def _product(factors: Sequence[Factor], dtype: DType) -> Expr:
    """Multiply and divide from left to right, in `dtype` or in the type of a wider factor."""
    widest = functools.reduce(promote, (x.value.dtype.held for x in factors if x.value.dtype.is_float), dtype.held)
    dtype = dtype if widest is dtype.held else widest
    if not factors or factors[0].divides:
        factors = [Factor(constant(1, dtype)), *factors]
    result = convert(factors[0].value, dtype)
    for value, divides, _ in factors[1:]:
        result = op("divide" if divides else "multiply", result, convert(value, dtype))
    return result


def _number(factor: Factor) -> float | None:
    """Return the number by which a factor multiplies, if it is a constant of ordinary size."""
    value = unconverted(factor.value)
    if not (isinstance(value, Const) and is_normal(value.value, FLOAT32)):
        return None
    return 1 / value.value if factor.divides else value.value


def _never(exponential: Exponential) -> float:
    """Return the `x` at which the exponential is 0."""
    return -math.inf if exponential.extreme == "max" else math.inf


def _bare(value: Expr) -> Expr:
    """Return a value without the outer changes of type that keep it as it is in a kernel."""
    while operands_of(value, "cast") and (value := unconverted(value)).dtype is value.children[0].dtype.held:
        value = value.children[0]
    return unconverted(value)

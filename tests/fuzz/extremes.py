"""The tuner's check, for inputs at the ends of their types' ranges, which the tuner itself never draws."""

import functools
import itertools

import numpy as np

from loopwright.ir.algebra.dtypes import FLOAT16
from loopwright.ir.pipeline.products import tensor_factors
from loopwright.ir.pipeline.reference import Value
from loopwright.measure.check.expectation import Expectation
from loopwright.measure.check.tensor_tolerance import as_tensor_cores_see
from loopwright.measure.check.tolerance import TolerantEvaluator

HUGE = 1e30
LARGE = 1e4
"""A product of such inputs can overflow float16."""


def _finite_part(value):
    return value._replace(data=np.where(np.isfinite(value.data), value.data, 0))


def _unbounded(value, where):
    if not np.any(where):
        return value
    return Value(*np.broadcast_arrays(value.data, np.where(where, np.inf, 0 if value.radius is None else value.radius)))


class _Evaluator(TolerantEvaluator):
    """A sum with an infinite term may be NaN if the other terms can overflow, or its other factor can be 0."""

    def run(self, pipeline, inputs):
        floats = [x for x in inputs if x.data.dtype.kind == "f"]
        self._has_huge_inputs = any((abs(_finite_part(x).data) > HUGE).any() for x in floats)
        self._may_have_infinities = not all((abs(x.data) < LARGE).all() for x in floats)
        return super().run(pipeline, inputs)

    def fold_rows(self, stage, reducer, terms):
        return self._sums(super().fold_rows, stage, reducer, terms)

    def scan_rows(self, stage, reducer, terms):
        return self._sums(super().scan_rows, stage, reducer, terms)

    def _sums(self, fold, stage, reducer, terms):
        state = fold(stage, reducer, terms)
        if reducer.kind != "sum" or not np.isinf(state[0].data).any():
            return state
        return [_unbounded(state[0], fold(stage, reducer, [_finite_part(terms[0])])[0].radius == np.inf)]

    def contract(self, stage, left, right, rank):
        total = self._aligned(stage, super().contract(stage, left, right, rank), (left, right), rank)
        if np.isfinite(total.data).all():
            return total
        is_free = super().contract(stage, _finite_part(left), _finite_part(right), rank).radius == np.inf
        for infinite, other in itertools.permutations(as_tensor_cores_see(np, self._pipeline, stage, left, right)):
            if other.radius is not None:
                may_be_zero = (other.radius > 0) & (other.radius >= abs(other.data))
                is_free |= self.sum_of_products(np.isinf(infinite.data) * 1.0, may_be_zero * 1.0, rank) > 0
        return _unbounded(total, is_free & np.isinf(total.data))

    def _aligned(self, stage, total, values, rank):
        """The tensor cores align terms by their exponent fields, so a subnormal factor counts as the least normal."""
        found = tensor_factors(stage, self._pipeline.allow)
        if not (found and all(factor.dtype is FLOAT16 for factor in found)):
            return total
        sizes = [abs(_finite_part(value).data) for value in values]
        raised = [np.where(size > 0, np.maximum(size, float(FLOAT16.limits.tiny)), 0) for size in sizes]
        lost = (self.sum_of_products(*raised, rank) - self.sum_of_products(*sizes, rank)) * 2.0**-23
        return Value(*np.broadcast_arrays(total.data, lost if total.radius is None else total.radius + lost))


class _Unscaling(_Evaluator):
    """With a scale moved out of it, a sum that has an infinite term may be infinite or NaN, as the docs say."""

    def fold_rows(self, stage, reducer, terms):
        state = super().fold_rows(stage, reducer, terms)
        return [_unbounded(state[0], np.isinf(terms[0].data).any(-1))] if reducer.kind == "sum" else state

    def contract(self, stage, left, right, rank):
        has_infinity = self._in_any_term(np.isinf(left.data), np.isinf(right.data), rank)
        return _unbounded(super().contract(stage, left, right, rank), has_infinity)


class _Masking(_Evaluator):
    """A NaN or an infinity may lie under a mask, and then need not turn a reduction into NaN."""

    def fold_rows(self, stage, reducer, terms):
        return [self._spared(value) for value in super().fold_rows(stage, reducer, terms)]

    def contract(self, stage, left, right, rank):
        return self._spared(super().contract(stage, left, right, rank))

    def _spared(self, total):
        return _unbounded(total, self._may_have_infinities and total.data != total.data)


class _Merging(_Evaluator):
    """Around a running maximum, terms are larger than around the last one. Huge weights can then overflow their sum."""

    def fold_rows(self, stage, reducer, terms):
        return [self._freed(stage, value) for value in super().fold_rows(stage, reducer, terms)]

    def contract(self, stage, left, right, rank):
        return self._freed(stage, super().contract(stage, left, right, rank))

    def _freed(self, stage, total):
        return _unbounded(total, self._has_huge_inputs and stage.name in self._rewritable)


class _Rescaling(_Evaluator):
    """Before its row's divisor has been applied, any sum of huge terms can overflow."""

    def fold_rows(self, stage, reducer, terms):
        is_free = self._has_huge_inputs and reducer.kind == "sum"
        return [_unbounded(value, is_free) for value in super().fold_rows(stage, reducer, terms)]

    def contract(self, stage, left, right, rank):
        return _unbounded(super().contract(stage, left, right, rank), self._has_huge_inputs)


def expectation_type(steps, has_lengths=False):
    """What lies beyond a length is left out under every schedule."""
    licences = {licence for step in steps for licence in LICENCES.get(step.kind, ())}
    return _expectation_type(frozenset(licences | {_Masking} if has_lengths else licences))


@functools.cache
def _expectation_type(licences):
    evaluator = type("Evaluator", (*sorted(licences, key=str), _Evaluator), {})
    return type("AtTheExtremes", (Expectation,), {"_evaluator": evaluator})


LICENCES = {
    "unscale": [_Unscaling],
    "sum_integers": [_Unscaling],
    "scale_blocks": [_Unscaling],
    "join": [_Unscaling, _Rescaling],
    "merge": [_Merging],
    "rescale": [_Unscaling, _Rescaling, _Masking],
    "skip": [_Masking],
}
"""The steps that are documented to change what happens at the extremes."""

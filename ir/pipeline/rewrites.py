"""Making one reduction of two, so that their terms are read once.

Two that do not depend on each other become a tuple. Where the second is centred on the result of the first, there are
two forms with a running centre: a sum of exponentials below a maximum, and squared deviations from a mean. And
where one folds the other's terms over more axes, it can fold the other's states instead.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopwright.ir.algebra.dtypes import BOOL, DType
from loopwright.ir.algebra.expr import (
    Const,
    Expr,
    Load,
    Op,
    Param,
    apply,
    constant,
    convert,
    loads,
    rewrite,
    substitute,
    unconverted,
)
from loopwright.ir.algebra.index import ZERO, Var
from loopwright.ir.algebra.ops import ROUNDED
from loopwright.ir.algebra.reducers import Batch, Monoid, Pass, through_zero
from loopwright.ir.pipeline.frames import same_elements
from loopwright.ir.pipeline.stage import Stage


@functools.lru_cache(maxsize=256)
def one_pass(first: Stage, second: Stage) -> Stage | None:
    """A stage with the results of `first` and then those of `second`, if there is a way to find them together."""
    if not (first.reducer and second.reducer) or first.scan_axis or second.scan_axis:
        return None
    if (first.axes, first.reduce_axes) != (second.axes, second.reduce_axes):
        return None
    if first.name not in second.sources:
        return replace(first, body=first.body + second.body, reducer=paired(first.reducer, second.reducer))
    dtype = first.body[0].dtype
    if second.reducer.kind != "sum" or not dtype.is_float or second.body[0].dtype is not dtype:
        return None
    form = {"max": _online_exponentials, "sum": _moments}.get(first.reducer.kind)
    return form(first, first.reducer, _factors(unrounded(second.body[0])), second.reducer) if form else None


def rolled_up(coarse: Stage, fine: Stage) -> tuple[Stage, Stage] | None:
    """Both stages anew, if `coarse` folds the very terms of `fine` over more axes, and so can fold its states."""
    ours, theirs = coarse.reducer, fine.reducer
    if not (ours and theirs and ours.commutative and coarse.reduce_axes and fine.reduce_axes):
        return None
    if (ours.identity, ours.combine) != (theirs.identity, theirs.combine) or coarse.depth <= fine.depth:
        return None
    for pair in itertools.product(fine.loads, coarse.loads):
        names = same_elements(*pair) or {}
        if (set(names), set(names.values())) != (_long_axes(fine), _long_axes(coarse)):
            continue
        folded = {names[axis] for axis in fine.reduce_axes if axis in names}
        terms = substitute(fine.body, {axis: other.index for axis, other in names.items()})
        if folded <= set(coarse.reduce_axes) and terms == coarse.body:
            finish = theirs.finish + tuple(field for field in theirs.state if field not in theirs.finish)
            at = tuple(names[axis].index if axis in names else ZERO for axis in fine.axes)
            states = tuple(Load(field.dtype, fine.name, finish.index(field), at) for field in theirs.state)
            rest = tuple(axis for axis in coarse.reduce_axes if axis not in folded)
            return replace(coarse, body=states, reduce_axes=rest), replace(fine, reducer=replace(theirs, finish=finish))
    return None


def _long_axes(stage: Stage) -> set[Var]:
    return {axis for axis in stage.axes + stage.reduce_axes if axis.extent > 1}


def second_passes(stages: Sequence[Stage]) -> set[str]:
    """The sums that read another reduction over the same axes, and so may be rewritten around a running centre."""
    found, centres = set(), dict[str, set[tuple[object, ...]]]()
    for stage in stages:
        reached = set().union(*(centres.get(source, ()) for source in stage.sources))
        if stage.reducer and (stage.axes, stage.reduce_axes) in reached:
            found.add(stage.name)
        centres[stage.name] = {(stage.axes, stage.reduce_axes)} if stage.reducer else reached
    return found


def unrounded(term: Expr) -> Expr:
    """A sum's term without its `rounded` marks, which are there for the sake of other readers of the same values."""
    return rewrite([term], lambda x: x.children[0] if isinstance(x, Op) and x.name == ROUNDED else x)[0]


def _operands(node: Expr, name: str) -> list[Expr]:
    node = unconverted(node)
    return [unconverted(operand) for operand in node.operands] if isinstance(node, Op) and node.name == name else []


def _factors(node: Expr) -> list[Expr]:
    return _operands(node, "multiply") or [unconverted(node)]


def _centre(node: Expr, first: Stage, reducer: Monoid) -> Expr | None:
    """If `node` is the term of `first` less something made of its result alone, that something, over its state."""
    term, centre = _operands(node, "subtract") or (None, None)
    own = Load(first.dtypes[0], first.name, 0, tuple(axis.index for axis in first.axes))
    if centre is None or term is not unconverted(unrounded(first.body[0])) or loads([centre]) != [own]:
        return None
    return unconverted(rewrite([centre], lambda part: reducer.finish[0] if part is own else part)[0])


def _op(name: str, *operands: Expr | float) -> Expr:
    dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Expr))
    return Op(dtype, name, tuple(x if isinstance(x, Expr) else constant(x, dtype) for x in operands))


def _params(dtype: DType, count: int) -> list[Expr]:
    return [Param(dtype, position) for position in range(count)]


def _online_exponentials(first: Stage, maximum: Monoid, factors: Sequence[Expr], total: Monoid) -> Stage | None:
    """The state is a maximum, the sum of `weight * exp(term - maximum)`, and if there are weights, the largest.

    Among terms that a mask has made huge and negative, the sum can overflow before the true maximum cancels it.
    """
    dtype = first.body[0].dtype
    centred = [x for x in factors if any(load.tensor == first.name for load in loads([x]))]
    gap = _operands(centred[0], "exp") if len(centred) == 1 else []
    if not gap or _centre(gap[0], first, maximum) is not Param(dtype, 0):
        return None
    weights = [convert(x, dtype) for x in factors if x is not centred[0]]
    terms = first.body[0], *(weights or [constant(1, dtype)]), *(_op("absolute", weight) for weight in weights)
    params, n = _params(dtype, 3 * len(terms)), len(terms)
    (top, sum_, *size), (new_top, new_sum, *new_size), (batch_top, batch_sum, *batch_size) = (
        params[start : start + n] for start in (0, n, 2 * n)
    )

    def factor(old: Expr, new: Expr) -> Expr:
        # Under a maximum of -inf, the lowest finite number keeps the exponential at 0 and not NaN.
        gap = _op("subtract", old, _op("fmax", new, float(np.finfo(dtype.numpy).min)))
        return convert(_op("exp", convert(gap, centred[0].dtype)), dtype)

    def rescaled(value: Expr, old: Expr, new: Expr, largest: Sequence[Expr]) -> Expr:
        scale = factor(old, new)
        product, vanishes = _op("multiply", value, scale), Op(BOOL, "equal", (scale, constant(0, dtype)))
        return through_zero(product, vanishes, *largest) if largest else product

    def larger(ours: Sequence[Expr], theirs: Sequence[Expr]) -> list[Expr]:
        return [_op("maximum", *pair) for pair in zip(ours, theirs, strict=True)]

    both, with_batch = _op("maximum", top, new_top), _op("maximum", top, batch_top)
    identity = constant(-math.inf, dtype), *[constant(0, dtype)] * (n - 1)
    added = _op("add", batch_sum, rescaled(new_sum, new_top, with_batch, new_size))
    passes = (
        Pass(identity[:1], (_op("maximum", batch_top, new_top),)),
        Pass(identity[1:], (added, *larger(batch_size, new_size))),
    )
    total_of_both = _op("add", rescaled(sum_, top, both, size), rescaled(new_sum, new_top, both, new_size))
    total_with_batch = _op("add", rescaled(sum_, top, with_batch, size), batch_sum)
    # NumPy's sum is NaN where every term is -inf.
    true_sum = _op("where", Op(BOOL, "equal", (top, identity[0])), math.nan, sum_)
    reducer = Monoid(
        "max_and_exp",
        identity,
        (both, total_of_both, *larger(size, new_size)),
        (*maximum.finish, *apply(total.finish, [true_sum])),
        commutative=True,
        batch=Batch(passes, (with_batch, total_with_batch, *larger(size, batch_size))),
    )
    return replace(first, body=terms, reducer=reducer)


class _Moments(NamedTuple):
    terms: Expr
    total: Expr
    centre: Expr
    deviations: Expr
    """The sum of the terms' deviations from the centre."""
    squares: Expr

    def about(self, centre: Expr) -> tuple[Expr, Expr]:
        """The sums of the deviations from another centre, and of their squares."""
        shift = _op("subtract", self.centre, centre)
        deviations = _op("add", _op("multiply", shift, self.terms), self.deviations)
        return deviations, _op("add", _op("multiply", shift, _op("add", deviations, self.deviations)), self.squares)


def _moments(first: Stage, total: Monoid, factors: Sequence[Expr], squares: Monoid) -> Stage | None:
    """The state is a count, a sum, a centre near their mean, and the sums of the deviations from it and their squares.

    Welford's and Chan's forms take a rounded mean for the true one, and so lose accuracy on data far from zero. With
    the sum of the deviations, a state moves to another centre exactly, however that was rounded. The plain sum makes
    the mean, which is then NumPy's even where a term is infinite.
    """
    dtype = first.body[0].dtype
    centre = _centre(factors[0], first, total) if len(factors) == 2 and factors[0] is factors[1] else None
    if centre is None or not _is_mean(centre, first.depth):
        return None
    params, zero = _params(dtype, 14), constant(0, dtype)
    state, term = _Moments(*params[:5]), _Moments(*params[5:10])
    batch_sums, batch_deviations = params[10:12], params[12:]

    def added(ours: Sequence[Expr], theirs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(_op("add", *pair) for pair in zip(ours, theirs, strict=True))

    count, sum_ = added(state[:2], term[:2])
    centre = _op("divide", sum_, _op("fmax", count, 1))
    combine = count, sum_, centre, *added(state.about(centre), term.about(centre))

    # A batch's count is a constant, so its centre needs no division. That would put a branch between the two passes,
    # and the assembler would then load the terms twice.
    share = _op("divide", 1, _op("fmax", batch_sums[0], 1))
    batch_centre = _op(ROUNDED, _op("multiply", batch_sums[1], share))
    passes = (
        Pass((zero, zero), added(batch_sums, term[:2])),
        Pass((zero, zero), added(batch_deviations, term.about(batch_centre))),
    )
    update = apply(combine, (*state, *batch_sums, batch_centre, *batch_deviations))

    spread = about_the_mean(state.squares, state.deviations, first.depth)
    finish = *apply(total.finish, [state.total]), *apply(squares.finish, [spread])
    reducer = Monoid("moments", (zero,) * 5, combine, finish, commutative=True, batch=Batch(passes, update))
    nothing = constant(-0.0, dtype)  # adding it changes no value, so it costs no instruction
    return replace(first, body=(constant(1, dtype), first.body[0], first.body[0], nothing, nothing), reducer=reducer)


def about_the_mean(squares: Expr, deviations: Expr, count: int) -> Expr:
    """The sum of squared deviations from the true mean, given that and the sum of deviations from a nearby centre."""
    corrected = _op("subtract", squares, _op("multiply", deviations, _op("divide", deviations, count)))
    is_finite = Op(BOOL, "less", (squares, constant(math.inf, squares.dtype)))
    return _op("where", is_finite, _op("maximum", corrected, 0), squares)


def _is_mean(centre: Expr, count: int) -> bool:
    match _operands(centre, "divide"), _operands(centre, "multiply"):
        case [Param(), Const(value=divisor)], _:
            return divisor == count
        case _, [Param(), Const(value=share)] | [Const(value=share), Param()]:
            return share == 1 / count
    return False


def paired(a: Monoid, b: Monoid) -> Monoid:
    """Both reducers side by side."""
    fields = [field.dtype for field in a.identity + b.identity]
    params = [Param(dtype, position) for position, dtype in enumerate(fields * 2)]
    n, size = len(a.identity), len(fields)
    own = params[:n] + params[size : size + n], params[n:size] + params[size + n :]
    combine = apply(a.combine, own[0]) + apply(b.combine, own[1])
    finish = apply(a.finish, own[0]) + apply(b.finish, own[1])
    commutative = a.commutative and b.commutative
    passes, update = list[Pass](), list[Expr]()
    for reducer, arguments in zip((a, b), own, strict=True):
        batch = reducer.batch or _as_batch(reducer)
        for field in (field for each in batch.passes for field in each.identity):
            params.append(Param(field.dtype, len(params)))
            arguments.append(params[-1])
        passes += [Pass(each.identity, apply(each.step, arguments)) for each in batch.passes]
        update += apply(batch.update, arguments)
    both = Batch(tuple(passes), tuple(update)) if commutative and (a.batch or b.batch) else None
    return Monoid(f"{a.kind},{b.kind}", a.identity + b.identity, combine, finish, commutative, both)


def _as_batch(reducer: Monoid) -> Batch:
    n = len(reducer.identity)
    params = [Param(field.dtype, position) for position, field in enumerate(reducer.identity * 3)]
    state, term, result = params[:n], params[n : 2 * n], params[2 * n :]
    return Batch(
        (Pass(reducer.identity, apply(reducer.combine, result + term)),), apply(reducer.combine, state + result)
    )

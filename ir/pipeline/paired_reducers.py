"""Running two independent reducers as one, whose state is both of theirs."""

from __future__ import annotations

from loopwright.ir.algebra.expr import Expr, Param, apply
from loopwright.ir.algebra.reducers import Batch, Monoid, Pass


def paired(a: Monoid, b: Monoid) -> Monoid:
    """Return the reducer whose terms, state and results are those of `a` followed by those of `b`."""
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
    """Return the batch form of a reducer that has none: one pass that folds the terms."""
    n = len(reducer.identity)
    params = [Param(field.dtype, position) for position, field in enumerate(reducer.identity * 3)]
    state, term, result = params[:n], params[n : 2 * n], params[2 * n :]
    return Batch(
        (Pass(reducer.identity, apply(reducer.combine, result + term)),), apply(reducer.combine, state + result)
    )

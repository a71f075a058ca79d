"""What masks do to a Triton kernel: the loop that `skip` names, and the factors that lie beyond a live length."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Final

from loopwright.codegen.triton.body import Body
from loopwright.ir.algebra import formulas as f
from loopwright.ir.algebra.dtypes import INT32
from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Op, constant, convert, index_value, unconverted
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.nest import Nest
from loopwright.ir.loops.visits import Visits, masks_of
from loopwright.ir.pipeline.products import factors, unwidened
from loopwright.ir.plan.lengths import dead_operands

MOST_VISITED_WITH_A_TEST: Final = 0.75
"""Triton does not prefetch the loads under a test, so a test must leave out a good share of the iterations."""


@contextmanager
def skipping_loop(body: Body, visits: Visits, resolved: Callable[[Expr], Expr], options: str) -> Iterator[None]:
    """Open a loop over the iterations that are visited. `resolved` turns the loads of a value into accesses.

    Its bounds leave out those at the ends. If there can be gaps too, as under a block mask, each iteration has a test.
    """

    def bound(value: Expr, hint: str) -> str:
        if isinstance(value, Const):
            return body.count(value.value)  # type: ignore[arg-type]
        if isinstance(value, IndexValue) and not value.children:
            found = body.index(value.index)
        else:
            (found,) = body.values([resolved(convert(value, INT32))])
        return f"_bound({body.named(found, hint).text})"

    first, stop, _ = visits.range
    ends = f"{bound(first, 'first')}, {bound(stop, 'stop')}"
    with (
        body.loop(visits.var, f"tl.range({ends}, {options})" if options else f"range({ends})"),
        body.branch(body.values([resolved(visits.condition)])[0]) if _has_gaps(visits) else nullcontext(),
    ):
        yield


def _has_gaps(visits: Visits) -> bool:
    """Return whether enough iterations within the loop's bounds may be empty to repay a test."""
    first, stop, is_exact = visits.range
    if is_exact or visits.depends_on_data:
        return not is_exact
    iteration = index_value(visits.var.index)
    within = f.sampled_share(f.both(f.at_most(first, iteration), f.less(iteration, stop)), visits.masks.arrays)
    return visits.share < MOST_VISITED_WITH_A_TEST * within


def live_factors(nests: LoopForest, nest: Nest) -> list[Expr]:
    """Return a product's factors, with 0 for the elements beyond a live length, which may hold anything.

    The planner has done that already for a product without tensor cores.
    """
    found = dead_operands(nests, nest, masks_of(nests)) if nest.matrix else {}
    terms = set(map(unconverted, nest.stage.body))
    dead = {unwidened(operand): condition for (node, operand), condition in found.items() if node in terms}
    return [
        Op(x.dtype, "where", (dead[unwidened(x)], constant(0, x.dtype), x)) if unwidened(x) in dead else x
        for x in factors(nest.stage)
    ]

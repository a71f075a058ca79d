"""Building guarded statements, with no test that cannot fail and none repeated without need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from loopwright.codegen.kernel_ir import For, If, Statement
from loopwright.ir.algebra.index import ZERO, Guard, Index, Var, below


def at_values(guards: Sequence[Guard], values: Mapping[Var, Index]) -> tuple[Guard, ...]:
    """The guards at other values of their variables, less those that then cannot fail."""
    simple = (new for guard in guards for new in below(guard.value.substitute(values), guard.limit))
    return tuple(dict.fromkeys(simple))


def every_element(guards: Sequence[Guard], var: Var) -> tuple[Guard, ...]:
    """Guards that are linear in `var` hold for all of its values if each holds at its worse end."""
    return _at_ends(guards, var, worse=True)


def some_element(guards: Sequence[Guard], var: Var) -> tuple[Guard, ...]:
    """Where one of them fails even at its better end, they hold for no value of `var`."""
    return _at_ends([guard for guard in guards if guard.value.stride(var) is not None], var, worse=False)


def _at_ends(guards: Sequence[Guard], var: Var, *, worse: bool) -> tuple[Guard, ...]:
    ends = ((g, ZERO + (var.extent - 1) * ((g.value.terms.get(var, 0) > 0) == worse)) for g in guards)
    return tuple(dict.fromkeys(new for guard, end in ends for new in at_values([guard], {var: end})))


def guarded(guards: tuple[Guard, ...], body: Sequence[Statement]) -> list[Statement]:
    if not body or any(guard.value.low >= guard.limit for guard in guards):
        return []
    return [If(guards, tuple(body))] if guards else list(body)


def looped(var: Var, unrolled: bool, body: Sequence[Statement]) -> list[Statement]:
    """A guard on the whole body that the loop does not change goes outside, where it is one branch and not many."""
    if var.extent == 1 or not body:
        return list(body)
    match body:
        case [If(guards, inner, ())]:
            changing = tuple(guard for guard in guards if var in guard.value.variables)
            fixed = tuple(guard for guard in guards if guard not in changing)
            return guarded(fixed, [For(var, unrolled, tuple(guarded(changing, inner)))])
    return [For(var, unrolled, tuple(body))]

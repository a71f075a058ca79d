"""The sets of rules that have names. Each derives a whole schedule, and poses its decisions on the way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from loopwright.codegen.shaders import check_pipeline
from loopwright.datasets.records.record import USUAL_RULES
from loopwright.ir.hardware.target import ShaderTarget
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search import rules as default_rules
from loopwright.search.rule_sets import anderson2021, halide_rules, li2018, triton_rules
from loopwright.search.tree.decisions import Chooser, Rule
from loopwright.support.errors import ArgumentError, unknown

RuleSet: TypeAlias = Callable[[Schedule, Chooser], Schedule]
RulesLike: TypeAlias = str | Sequence[Rule]

DEFAULT_RULES: Final = USUAL_RULES
RULE_SETS: Final[dict[str, RuleSet]] = {
    DEFAULT_RULES: default_rules.derive,
    "li2018": li2018.derive,
    "anderson2021": anderson2021.derive,
    "halide": halide_rules.derive,
    "triton": triton_rules.derive,
}


def as_rule_set(rules: RulesLike) -> RuleSet:
    """Return the set of rules of this name, or the default set with the user's rules tried first."""
    if isinstance(rules, str):
        if rules not in RULE_SETS:
            raise ArgumentError(unknown("set of rules", rules, RULE_SETS))
        return functools.partial(_checked, RULE_SETS[rules])
    own = tuple(rules) if isinstance(rules, list | tuple) else None
    if own is None or not all(map(callable, own)):
        raise ArgumentError(f"rules must be the name of a set, or a list of functions, not {rules!r}")
    return functools.partial(_checked, functools.partial(default_rules.derive, own=own))


def _checked(derive: RuleSet, schedule: Schedule, chooser: Chooser) -> Schedule:
    """Derive a schedule, but first refuse a pipeline that the target's language lacks, before any search."""
    if isinstance(schedule.target, ShaderTarget):
        check_pipeline(schedule.pipeline, schedule.target.language)
    return derive(schedule, chooser)

"""A slice of a space, in which only some decisions are free."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from loopwright.datasets.records.record import Choice
from loopwright.ir.hardware.target import Target
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.search.rule_sets.named import DEFAULT_RULES
from loopwright.search.space import Space
from loopwright.search.tree.decision_tree import Answer, Candidate

Free = Mapping[str, Sequence[Choice]]
"""The choices that decisions keep beside their defaults, by patterns of their names, as `*.vector`."""


class Slice(Space):
    """A space whose other decisions take their defaults. Unlike a pin, a default follows the answers before it."""

    def __init__(
        self, pipeline: Pipeline, target: Target, free: Free, pin: Mapping[str, Choice] = {}, rules: str = DEFAULT_RULES
    ) -> None:
        self._free = free
        super().__init__(pipeline, target, pin=pin, rules=rules)

    def kept_choices(self, decision: str) -> list[Choice]:
        return [each for pattern, choices in self._free.items() if fnmatchcase(decision, pattern) for each in choices]

    def walk(self, answer: Answer) -> Candidate | None:
        def narrowed(name: str, choices: Sequence[Choice], default: Choice) -> Choice:
            kept = [default, *self.kept_choices(name)]
            offered = [choice for choice in choices if choice in kept]
            return answer(name, offered, default) if len(offered) > 1 else default

        return super().walk(narrowed)

"""The space: the tree of decisions that the rules pose for a pipeline on a target."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Final

from loopwright.datasets.records import Choice
from loopwright.ir.errors import ArgumentError, ScheduleError, unknown
from loopwright.ir.nest import Nest
from loopwright.ir.pipeline import Pipeline
from loopwright.ir.schedule import Schedule
from loopwright.ir.target import Target
from loopwright.measure.device import resolve_target
from loopwright.search.decisions import C, Choose, Decision, Rule, nearest
from loopwright.search.rules import RULES
from loopwright.search.rules.operands import packing_rule, unscaling_rule
from loopwright.search.rules.rewriting import inlining_rule, merging_rule, rolling_rule
from loopwright.search.rules.structure import is_along_rows

PIN_ATTEMPTS: Final = 400
"""How many random paths are tried to find one on which every pinned value is on offer."""

Key = tuple[tuple[str, Choice], ...]
"""The answers along one path."""
Answer = Callable[[str, Sequence[Choice], Choice], Choice]
"""Given a decision's name, choices and default, returns one of the choices."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """One path through the tree, and the schedule at its end."""

    decisions: tuple[Decision, ...]
    schedule: Schedule

    @cached_property
    def answers(self) -> dict[str, Choice]:
        return {decision.name: decision.value for decision in self.decisions}

    @cached_property
    def key(self) -> Key:
        return tuple(self.answers.items())


class _PinNotOffered(Exception):
    """Earlier answers have ruled out a pinned value."""


class Space:
    """Every schedule that the rules can derive.

    `pin` fixes decisions by name. `rules` are tried on each stage before the built-in ones.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        target: str | Target | None = None,
        *,
        pin: Mapping[str, Choice] | None = None,
        rules: Sequence[Rule] = (),
    ) -> None:
        self._start = Schedule(pipeline, resolve_target(target))
        self.pipeline, self.target = pipeline, self._start.target
        if not isinstance(pin or {}, Mapping) or not all(isinstance(v, Integral | str) for v in (pin or {}).values()):
            raise ArgumentError(f"pin must map each decision's name to one value, as {{'sum.vector': 4}}, not {pin!r}")
        if not isinstance(rules, Sequence) or not all(map(callable, rules)):
            raise ArgumentError(f"rules must be a list of functions, not {rules!r}")
        self._pins, self._rules = dict(pin or {}), (*rules, *RULES)
        self._offered: dict[str, dict[Choice, None]] = {}
        self.default = self._first_candidate()

    def walk(self, answer: Answer) -> Candidate | None:
        """Go down the tree. None means that the answers ruled out a pinned value."""
        decisions: list[Decision] = []

        def chooser(prefix: str) -> Choose:
            def choose(name: str, choices: Iterable[C], default: C) -> C:
                name, offered = prefix + name, tuple(choices)
                if not offered:
                    raise ScheduleError(f"a rule offered no choices for {name!r}")
                if name in self._pins:
                    self._offered.setdefault(name, {}).update(dict.fromkeys(offered))
                    offered = tuple(choice for choice in offered if choice == self._pins[name])
                    if not offered:
                        raise _PinNotOffered
                fallback = nearest(offered, default)
                fallback = offered[0] if fallback is None else fallback
                value = offered[offered.index(answer(name, offered, fallback))] if len(offered) > 1 else fallback
                decisions.append(Decision(name, offered, value))
                return value

            return choose

        try:
            schedule = self._derive(chooser)
        except _PinNotOffered:
            return None
        return Candidate(tuple(decisions), schedule)

    def _derive(self, chooser: Callable[[str], Choose]) -> Schedule:
        schedule = self._start
        for stage in self.pipeline.stages:
            schedule = inlining_rule(schedule, stage.name, chooser(f"{stage.name}."))
        for name in list(schedule.nests.by_name):
            schedule = unscaling_rule(schedule, name, chooser(f"{name}."))
        schedule = rolling_rule(merging_rule(schedule, chooser), chooser)
        for name in [nest.name for nest in schedule.nests if nest.stage.reduce_axes]:
            schedule = packing_rule(schedule, name, chooser(f"{name}."))
        # A stage that was spread over blocks comes back, with another body, to combine their partial states.
        visited: dict[str, Nest] = {}
        while nest := _next_nest(schedule, visited):
            choose = chooser(f"{nest.name}.combine." if nest.name in visited else f"{nest.name}.")
            visited[nest.name] = nest
            schedule = next(filter(None, (rule(schedule, nest.name, choose) for rule in self._rules)))
        return schedule

    def complete(self, answers: Mapping[str, Choice]) -> Candidate | None:
        """Take the nearest choice to each of `answers`, and the default elsewhere."""

        def answer(name: str, choices: Sequence[Choice], default: Choice) -> Choice:
            found = nearest(choices, answers[name]) if name in answers else None
            return default if found is None else found

        return self.walk(answer)

    def at(self, key: Key) -> Candidate:
        """The candidate at the end of a path that is known to exist."""
        candidate = self.complete(dict(key))
        assert candidate is not None
        return candidate

    def draw(self, generator: random.Random) -> Candidate:
        """Answer every decision at random."""
        for _ in range(PIN_ATTEMPTS):
            if candidate := self.walk(lambda name, choices, default: generator.choice(choices)):
                return candidate
        return self.default

    def candidates(self) -> Iterator[Candidate]:
        """Every path through the tree."""
        pending: list[tuple[Choice, ...]] = [()]
        while pending:
            if candidate := self._first_below(pending.pop(), pending):
                yield candidate

    def _first_below(self, prefix: tuple[Choice, ...], branches: list[tuple[Choice, ...]]) -> Candidate | None:
        """Follow `prefix` and then the defaults, and add each branch that is passed by to `branches`."""
        taken: list[Choice] = []

        def answer(name: str, choices: Sequence[Choice], default: Choice) -> Choice:
            if len(taken) >= len(prefix):
                branches.extend((*taken, choice) for choice in choices if choice != default)
            taken.append(prefix[len(taken)] if len(taken) < len(prefix) else default)
            return taken[-1]

        return self.walk(answer)

    def sample(self, seed: int = 0) -> Schedule:
        """A random schedule, the same one for the same seed."""
        if not isinstance(seed, Integral):
            raise ArgumentError(f"seed must be a whole number, not {seed!r}")
        return self.draw(random.Random(int(seed))).schedule

    def _first_candidate(self) -> Candidate:
        """The default, or under pins that it does not allow, the first random path that poses them all."""
        generator, names = random.Random(0), set[str]()
        for attempt in range(PIN_ATTEMPTS):
            candidate = (
                self.walk(lambda _, choices, default: generator.choice(choices)) if attempt else self.complete({})
            )
            names.update(candidate.answers if candidate else ())
            if candidate and self._pins.keys() <= candidate.answers.keys():
                return candidate
        for name, value in self._pins.items():
            if name in self._offered and value not in self._offered[name]:
                choices = ", ".join(
                    map(repr, sorted(self._offered[name], key=lambda choice: (len(str(choice)), str(choice))))
                )
                raise ArgumentError(f"cannot pin {name!r} to {value!r}: its choices are {choices}")
        for name in self._pins.keys() - self._offered.keys() if names else ():
            raise ArgumentError(f"cannot pin: {unknown('decision', name, sorted(names))}")
        raise ArgumentError(f"no schedule has all of these pinned values at once: {self._pins}")

    def __str__(self) -> str:
        lines = (f"{d.name} = {d.value!r}  of {', '.join(map(repr, d.choices))}" for d in self.default.decisions)
        return "\n".join([f"space of {self.pipeline.name} on {self.target.name}, along its default path:", *lines])


def _next_nest(schedule: Schedule, visited: Mapping[str, Nest]) -> Nest | None:
    """Of the stages whose producers are scheduled, the lightest, so that consumers can follow the heavy ones.

    Among equals, reductions along contiguous rows come first and maps last: each can take the others into its kernel.
    """
    nests = schedule.nests
    waiting = {
        nest.name: nest
        for nest in nests
        if not (nest.place or nest.is_shaped or visited.get(nest.name) is nest) and nest.stage.size
    }

    def urgency(nest: Nest) -> tuple[int, bool, bool]:
        stage = nest.stage
        return stage.size * stage.depth, stage.reducer is None, stage.size == 1 or not is_along_rows(nests, stage)

    ready = [nest for nest in waiting.values() if waiting.keys().isdisjoint(nest.stage.sources)]
    return min(ready, key=urgency) if len(ready) > 1 else next(iter(ready), None)

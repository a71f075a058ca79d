"""A tree of decisions, which is all that a strategy sees of a space. Rules pose one, and so can a table of times."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, Protocol

from loopwright.datasets.records.record import Choice
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.tree.decisions import Decision, nearest
from loopwright.support.errors import ArgumentError

PIN_ATTEMPTS: Final = 400
"""How many random paths are tried to find one on which every pinned value is on offer."""

Key = tuple[tuple[str, Choice], ...]
"""The answers along one path."""
Prefix = tuple[Choice, ...]
"""The first answers of a path, to those decisions that have several choices."""
Answer = Callable[[str, Sequence[Choice], Choice], Choice]
"""Given a decision's name, choices and default, returns one of the choices."""


class Stored(Protocol):
    """What a schedule can be rebuilt from, such as a record."""

    @property
    def schedule(self) -> Schedule: ...


@dataclass(frozen=True, eq=False)
class Candidate:
    """One path through the tree, and the schedule at its end."""

    decisions: tuple[Decision, ...]
    source: Schedule | Stored | None = field(repr=False)
    """The schedule, or what it is rebuilt from on demand. It is None in another tuner's table."""

    @cached_property
    def schedule(self) -> Schedule:
        if self.source is None:
            raise ArgumentError("another tuner's table has decisions and times, but no schedules")
        return self.source if isinstance(self.source, Schedule) else self.source.schedule

    @property
    def answers(self) -> dict[str, Choice]:
        """The value of each decision by name, as a new dict that a strategy may change."""
        return dict(self.key)

    @cached_property
    def key(self) -> Key:
        return tuple((decision.name, decision.value) for decision in self.decisions)


class Tree(ABC):
    default: Candidate

    @abstractmethod
    def walk(self, answer: Answer) -> Candidate | None:
        """Follow one path, asking `answer` at each decision. Return None if the answers rule out a pinned value.

        This is not part of the public interface.
        """

    def complete(self, answers: Mapping[str, Choice]) -> Candidate | None:
        """Take the nearest choice to each of `answers`, and the default elsewhere."""

        def answer(name: str, choices: Sequence[Choice], default: Choice) -> Choice:
            found = nearest(choices, answers[name]) if name in answers else None
            return default if found is None else found

        return self.walk(answer)

    def at(self, key: Key) -> Candidate:
        """Return the candidate at the end of a path, given the `key` of a point or of another candidate."""
        candidate = self.complete(dict(key))
        if candidate is None or not dict(key).items() <= candidate.answers.items():
            raise ArgumentError(f"the space has no path with the answers {dict(key)}; `complete` finds the nearest")
        return candidate

    def draw(self, generator: random.Random) -> Candidate:
        """Answer every decision at random."""
        for _ in range(PIN_ATTEMPTS):
            if candidate := self.walk(lambda name, choices, default: generator.choice(choices)):
                return candidate
        return self.default

    def candidates(self) -> Iterator[Candidate]:
        """Yield the candidate of every path through the tree, from the default on."""
        return self.candidates_below([()])

    def candidates_below(self, pending: list[Prefix]) -> Iterator[Candidate]:
        """Yield the candidates whose paths start with any of `pending`, which meanwhile holds what is left to do.

        This is not part of the public interface.
        """
        while pending:
            if candidate := self._first_below(pending.pop(), pending):
                yield candidate

    def _first_below(self, prefix: Prefix, branches: list[Prefix]) -> Candidate | None:
        """Follow `prefix` and then the defaults, and add each branch that is passed by to `branches`."""
        taken: list[Choice] = []

        def answer(name: str, choices: Sequence[Choice], default: Choice) -> Choice:
            if len(taken) >= len(prefix):
                branches.extend((*taken, choice) for choice in choices if choice != default)
            taken.append(prefix[len(taken)] if len(taken) < len(prefix) else default)
            return taken[-1]

        return self.walk(answer)

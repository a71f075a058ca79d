"""The search of Anderson2021: beam search in coarse-to-fine passes, with hierarchical sampling and freezing."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Final, NamedTuple, TypeAlias

from loopwright.datasets.records.record import Choice
from loopwright.search.scoring import Point, Scorer
from loopwright.search.strategies.drawing import draw_new
from loopwright.search.tree.decision_tree import Candidate, Key
from loopwright.search.tree.decisions import Decision
from loopwright.search.tree.trial import Trial

BEAM_WIDTH, PASSES = 32, 4
"""The original's settings. It counts five passes, of which one only freezes decisions."""
SAMPLES_A_ROUND: Final = 80
KEPT_THROUGHOUT: Final = 0.01
"""A greedy sample drops states at random, so that one path survives all its steps with this chance."""
NEAR_BEST: Final = 1.2
"""A pass keeps the structure of each schedule whose time is within this factor of its best."""
UNKEPT_PENALTY: Final = 10
"""Added to the factor on a state's cost if the previous pass did not keep its structure."""
MOST_CHILDREN: Final = 256
"""The most combinations of choices that one step of the search takes together."""


class _State(NamedTuple):
    """A partial schedule: the first `depth` answers of a point. The rest are defaults."""

    point: Point
    depth: int
    time_us: float
    parent: _State | None

    @property
    def prefix(self) -> Key:
        return self.point.key[: self.depth]


_Scored: TypeAlias = list[tuple[Point, float] | None]
_Sample: TypeAlias = Generator[list[Key], _Scored, list[_State]]
"""A generator that yields partial schedules to be completed and scored, and returns whole ones, best first."""


class CoarseToFineSearch:
    """Each round has 80 samples, one from a wide beam and the rest greedy with dropout, and measures all of them."""

    measured_a_round: int = SAMPLES_A_ROUND
    rounds: float = math.inf

    def __init__(self, scorer: Scorer, seed: int) -> None:
        self._scorer, self._generator, self._round = scorer, random.Random(seed), 0
        self._proposed: set[Key] = set()
        self._waiting: list[Candidate] = []

    def ask(self, count: int) -> Sequence[Candidate]:
        if not self._waiting and self._round < self.rounds:
            self._round += 1
            new = [point for point in dict.fromkeys(self._samples()) if point.key not in self._proposed]
            keys = [point.key for point in self._scorer.ranked(new)[: self.measured_a_round]]
            self._proposed.update(keys)
            space = self._scorer.space
            self._waiting = list(map(space.at, keys)) or draw_new(space, self._generator, count, self._proposed)
        asked, self._waiting = self._waiting[:count], self._waiting[count:]
        return asked

    def tell(self, trials: Sequence[Trial]) -> None:
        """Ignore the results, since only the model learns from them."""

    def _samples(self) -> list[Point]:
        start = self._scorer.point(self._scorer.space.default)
        root, frozen = _State(start, 0, 0.0, None), self._frozen(start)
        steps = max(1, len(list(_steps(start))))
        keep = KEPT_THROUGHOUT ** (1 / steps)
        greedy = [self._pass(root, 1, 0, set(), frozen, keep) for _ in range(SAMPLES_A_ROUND - 1)]
        return [best[0].point for best in self._side_by_side([self._passes(root, frozen), *greedy]) if best] or [start]

    def _side_by_side(self, samples: Sequence[_Sample]) -> list[list[_State]]:
        """Run all the samples in step, so that the model and the cores get large batches, and return their results."""
        results, replies = [], dict[_Sample, _Scored | None].fromkeys(samples)
        while replies:
            requests: dict[_Sample, list[Key]] = {}
            for sample, reply in replies.items():
                try:
                    requests[sample] = next(sample) if reply is None else sample.send(reply)
                except StopIteration as end:
                    results.append(end.value)
            scored = iter(self._scored([dict(prefix) for prefixes in requests.values() for prefix in prefixes]))
            replies = {sample: list(itertools.islice(scored, len(prefixes))) for sample, prefixes in requests.items()}
        return results

    def _scored(self, partial_answers: Sequence[Mapping[str, Choice]]) -> _Scored:
        points = self._scorer.complete(partial_answers)
        distinct = list(dict.fromkeys(filter(None, points)))
        times = dict(zip(distinct, self._scorer.predict(distinct), strict=True))
        return [(point, times[point]) if point else None for point in points]

    def _frozen(self, start: Point) -> dict[str, Choice]:
        """Return the answers that stay fixed in this round.

        A greedy pass answers the N decisions that are not sizes. All are frozen but the log₂ N that change the
        predicted time most.
        """
        answers, stakes = dict[str, Choice](), dict[str, float]()
        for decision in start.decisions:
            if len(decision.choices) > 1 and not _is_size(decision.value):
                scored = self._scored([{**answers, decision.name: choice} for choice in decision.choices])
                if times := {choice: each[1] for choice, each in zip(decision.choices, scored, strict=True) if each}:
                    answers[decision.name] = min(times, key=times.__getitem__)
                    stakes[decision.name] = max(times.values()) - min(times.values())
        count = math.floor(len(stakes) - math.log2(len(stakes))) if len(stakes) > 1 else 0
        return {name: answers[name] for name in sorted(stakes, key=stakes.__getitem__)[:count]}

    def _passes(self, root: _State, frozen: Mapping[str, Choice]) -> _Sample:
        """Run the beam's passes. Each favours the coarse structures that did well in the pass before."""
        winners, kept = [], set[Key]()
        for number in range(PASSES):
            finals = yield from self._pass(root, BEAM_WIDTH, number, kept, frozen, 1.0)
            winners += finals[:1]
            for state in (state for state in finals if state.time_us <= NEAR_BEST * finals[0].time_us):
                ancestor: _State | None = state
                while ancestor:
                    kept.add(structure(ancestor.prefix, number))
                    ancestor = ancestor.parent
        return sorted(winners, key=lambda state: state.time_us)

    def _pass(
        self, root: _State, width: int, number: int, kept: set[Key], frozen: Mapping[str, Choice], keep: float
    ) -> _Sample:
        beam, finals = [root], []
        while beam:
            asked = [(state, prefix) for state in beam for prefix in self._children(state, number, frozen)]
            scored = yield [prefix for _, prefix in asked]
            states = {
                each[0].key[: len(prefix)]: _State(each[0], len(prefix), each[1], parent)
                for (parent, prefix), each in zip(asked, scored, strict=True)
                if each
            }
            ranked = _diversified(states.values(), number, kept)
            beam = ([state for state in ranked if self._generator.random() < keep] or ranked[-1:])[:width]
            finals += [state for state in beam if state.depth >= len(state.point.decisions)]
            beam = [state for state in beam if state.depth < len(state.point.decisions)]
        return sorted(finals, key=lambda state: state.time_us)

    def _children(self, state: _State, number: int, frozen: Mapping[str, Choice]) -> list[Key]:
        """Return a state's extensions to score. Of n that have the same structure in this pass, log₂ n are drawn."""
        decisions = state.point.decisions[state.depth : next(_steps(state.point, state.depth), state.depth)]
        options = [
            [
                (d.name, choice)
                for choice in d.choices
                if frozen.get(d.name) not in d.choices or choice == frozen[d.name]
            ]
            for d in decisions
        ]
        buckets = defaultdict(list)
        for answers in itertools.product(*options) if options else ():
            buckets[structure(answers, min(number, 1))].append(state.prefix + answers)
        sample = self._generator.sample
        return [child for alike in buckets.values() for child in sample(alike, max(1, len(alike).bit_length() - 1))]


class OneShot(CoarseToFineSearch):
    """Measures only the one of 80 samples that the model predicts to be fastest."""

    measured_a_round, rounds = 1, 1


class TopFive(CoarseToFineSearch):
    """Measures the five of 80 samples that the model predicts to be fastest."""

    measured_a_round, rounds = 5, 1


def structure(answers: Key, fineness: int) -> Key:
    """Return the part of the answers that tells schedules apart at a level of detail.

    At fineness 0, that is the answers that are not sizes. At 1, it is also which sizes exceed 1. From 2 on, it is
    everything.
    """
    if fineness > 1:
        return answers
    return tuple((name, v != 1 if _is_size(v) else v) for name, v in answers if fineness or not _is_size(v))


def _diversified(states: Iterable[_State], number: int, kept: set[Key]) -> list[_State]:
    """Rank states so that the beam keeps different structures.

    The nth best of one structure costs n times its time, and more if the previous pass dropped that structure.
    """
    seen, costs = Counter[Key](), []
    for state in sorted(states, key=lambda state: state.time_us):
        seen[fine := structure(state.prefix, number + 1)] += 1
        was_dropped = number > 0 and structure(state.prefix, number - 1) not in kept
        costs.append((state.time_us * (seen[fine] + UNKEPT_PENALTY * was_dropped), state))
    return [state for _, state in sorted(costs, key=lambda pair: pair[0])]


def _steps(point: Point, depth: int = 0) -> Generator[int]:
    """Yield the depth at which each step ends. A step is a run of one stage's sizes, or of its other decisions."""
    decisions, children = point.decisions, 1
    for position in range(depth, len(decisions)):
        decision, following = decisions[position], decisions[position + 1 : position + 2]
        children *= len(decision.choices)
        has_room = following and children * len(following[0].choices) <= MOST_CHILDREN
        if not (has_room and (children == 1 or _kind(decision) == _kind(following[0]))):
            children = 1
            yield position + 1


def _kind(decision: Decision) -> tuple[str, bool]:
    return decision.name.rpartition(".")[0], _is_size(decision.value)


def _is_size(value: Choice) -> bool:
    return type(value) is int

"""The measured spaces of one workload on one card: listed schedule by schedule, or composed of kernels."""

from __future__ import annotations

import functools
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loopwright.cost_model.features.description import features
from loopwright.cost_model.training.examples import described
from loopwright.datasets.records import freshness
from loopwright.datasets.records.compositions import Composition
from loopwright.datasets.records.noise import USUAL_NOISE
from loopwright.datasets.records.other_tuners import Row
from loopwright.datasets.records.record import Choice, Record, split_pins
from loopwright.ir.pipeline.pipeline import pipeline_from_json
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.workers.resources import Cores
from loopwright.search.replay import composed, costs
from loopwright.search.replay.table import MeasuredSpace, ReplayRunner
from loopwright.search.scoring import Describe
from loopwright.search.space import Space, stored_space
from loopwright.search.tree.decision_tree import Candidate, Key, Tree
from loopwright.search.tree.trial import Trial
from loopwright.search.tuning.runners import TrialRunner
from loopwright.support.errors import Error, FormatError
from loopwright.support.file_cache import digest


@dataclass(frozen=True)
class Replay:
    """Spaces in which every schedule has a row."""

    name: str
    card: str | None
    rows: Mapping[str, Sequence[Row]]
    """The measurements, by the name of the set of rules that made them."""
    noise: float = USUAL_NOISE
    """The share by which two timings of one kernel may differ."""

    @functools.cached_property
    def records(self) -> list[Record]:
        """The records behind all rows. Another tuner's file has none."""
        return [row.record for rows in self.rows.values() for row in rows if row.record]

    @property
    def workloads(self) -> set[str]:
        """The digests that a model must not have been trained on."""
        return {record.digest for record in self.records}

    @functools.cached_property
    def optimum_us(self) -> float:
        return min(map(self.optimum_of, self.rows))

    def optimum_of(self, rules: str) -> float:
        return min(row.time_us for row in self.by_key(rules).values() if row.time_us)

    def size(self, rules: str) -> int:
        return len(self.by_key(rules))

    @functools.cached_property
    def digest(self) -> str:
        return digest(*(repr(row[:4]) for rules in sorted(self.rows) for row in self.rows[rules]))

    @functools.cached_property
    def is_stale(self) -> bool:
        """Whether a sample shows that today's compiler makes other machine code than was measured."""
        return freshness.has_stale(self.records)

    def pins(self, rules: str) -> Mapping[str, Choice]:
        """Return the decisions that were held fixed while a space was measured."""
        record = self.rows[rules][0].record
        return split_pins(record.pins)[1] if record else {}

    def by_key(self, rules: str) -> dict[Key, Row]:
        return _by_key(self.rows[rules])

    def table(self, rules: str) -> Tree:
        try:
            return _table(self.by_key(rules))
        except FormatError as error:
            raise FormatError(f"cannot replay {self.name}: {error}") from None

    def runner(self, rules: str) -> TrialRunner:
        return ReplayRunner(self.by_key(rules))

    def costs(self, rules: str) -> Callable[[Trial], float]:
        """Return the function that gives the seconds which compiling and measuring a trial would have taken."""
        records = [row.record for row in self.rows[rules] if row.record]
        if not records:
            return functools.partial(_of_key, {key: row.cost_seconds for key, row in self.by_key(rules).items()})
        sample = random.Random(0).sample(records, min(len(records), costs.COMPILED_SAMPLES))
        compiling = costs.compile_seconds([record.replayed() or _nearest_schedule(record) for record in sample])
        return functools.partial(costs.trial_seconds, compiling)

    def describer(self, rules: str, describe: Callable[[Schedule], Any], cores: Cores) -> Describe:
        """Describe all of a space's schedules now, and return the function that looks a candidate's up."""
        rows = self.by_key(rules)
        return functools.partial(
            _of_key, dict(zip(rows, _descriptions([*rows.values()], describe, cores), strict=True))
        )


@dataclass(frozen=True)
class ComposedReplay(Replay):
    """Spaces whose rows are those of their kernels."""

    compositions: Mapping[str, Composition] = field(default_factory=dict)

    @property
    def workloads(self) -> set[str]:
        return super().workloads | {fingerprint(pipeline_from_json(x.pipeline)) for x in self.compositions.values()}

    @functools.cached_property
    def digest(self) -> str:
        return digest(super().digest, repr(self.compositions))

    def kernels(self, rules: str) -> dict[composed.Table, dict[Key, Row]]:
        tables = defaultdict[composed.Table, list[Row]](list)
        for row in self.rows[rules]:
            assert row.record
            tables[row.record.digest, row.record.pins].append(row)
        return {table: _by_key(rows) for table, rows in tables.items()}

    def optimum_of(self, rules: str) -> float:
        return composed.optimum_us(self.compositions[rules], self.kernels(rules))

    def size(self, rules: str) -> int:
        composition, kernels = self.compositions[rules], self.kernels(rules)
        sizes = [len(kernels.get(composed.table_of(place), ())) for place in composition.places]
        return sum(math.prod(sizes[number] for number in each.places) for each in composition.groupings)

    def pins(self, rules: str) -> Mapping[str, Choice]:
        return {}

    def table(self, rules: str) -> composed.ComposedSpace:
        composition, kernels = self.compositions[rules], self.kernels(rules)
        tables = {table: _table(rows) for table, rows in kernels.items()}
        return composed.ComposedSpace(composition, composed.measured_groupings(composition, kernels), tables)

    def runner(self, rules: str) -> TrialRunner:
        return composed.ComposedRunner(self.kernels(rules))

    def describer(self, rules: str, describe: Callable[[Schedule], Any], cores: Cores) -> Describe:
        """The built-in features are joined from the kernels'. Any others need each whole schedule, which is slower."""
        if describe is not features:
            return functools.partial(_of_schedule, describe)
        return functools.partial(composed.joined_features, self.kernel_descriptions(rules, cores))

    def kernel_descriptions(self, rules: str, cores: Cores) -> dict[tuple[composed.Table, Key], Any]:
        rows = {(table, key): row for table, own in self.kernels(rules).items() for key, row in own.items()}
        return dict(zip(rows, _descriptions([*rows.values()], features, cores), strict=True))


def _by_key(rows: Sequence[Row]) -> dict[Key, Row]:
    """Return rows by their answers. Of two with the same answers the newer is kept, or else the first."""
    found: dict[Key, Row] = {}
    for row in rows:
        kept = found.setdefault(key := tuple(row.answers.items()), row)
        if row.record and kept.record and row.record.date > kept.record.date:
            found[key] = row
    return found


def _table(rows: Mapping[Key, Row]) -> MeasuredSpace:
    record = next(iter(rows.values())).record
    space = record and _space_of(record)
    return MeasuredSpace({key: row.record for key, row in rows.items()}, space.default.answers if space else {})


def _space_of(record: Record) -> Space | None:
    """Return the space that a record was measured in, or None if today's rules no longer make it."""
    rules, pins = split_pins(record.pins)
    try:
        return stored_space(record.pipeline, record.target, rules, pins)
    except Error:
        return None


def _descriptions(rows: Sequence[Row], describe: Callable[[Schedule], Any], cores: Cores) -> list[Any]:
    records = [row.record for row in rows if row.record]
    found = dict(described([records], describe, cores)[0])
    return [found[record] if record in found else describe(_nearest_schedule(record)) for record in records]


def _nearest_schedule(record: Record) -> Schedule:
    """Return what today's rules make of the answers of a record whose steps the compiler now refuses."""
    space = stored_space(record.pipeline, record.target, split_pins(record.pins)[0])
    return (space.complete(json.loads(record.decisions)) or space.default).schedule


def _of_key(values: Mapping[Key, Any], keyed: Candidate | Trial) -> Any:
    return values[keyed.key]


def _of_schedule(describe: Callable[[Schedule], Any], candidate: Candidate) -> Any:
    return describe(candidate.schedule)

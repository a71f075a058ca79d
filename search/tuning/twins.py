"""Finding a schedule's outcome among the records of its pipeline's twins, which differ from it only in names."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

from loopwright.datasets.records.record import Choice, Record, Setting
from loopwright.datasets.records.store import Store
from loopwright.ir.pipeline.extraction import extract_all
from loopwright.ir.pipeline.pipeline import Pipeline, pipeline_from_json
from loopwright.ir.pipeline.serialization import compact_json, encode_pipeline
from loopwright.ir.schedule.parts import without_names
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.binaries.binary import emit, source_hash
from loopwright.measure.outcome import Outcome, Status
from loopwright.support.errors import Error


class Twins:
    """The times that a store has of a pipeline under other names, or as a kernel that was cut out of a longer one."""

    def __init__(self, pipeline: Pipeline, store: Store, setting: Setting) -> None:
        encoded, structure = encode_pipeline(pipeline), extract_all(pipeline).pipeline
        axes = compact_json({key: encoded["stages"][0][key] for key in ("axes", "reduce_axes")})
        self._records: defaultdict[tuple[Choice, ...], list[Record]] = defaultdict(list)
        for digest, text in store.pipelines_containing(axes.strip("{}")).items():
            if digest != encoded["digest"] and _structure(text) == structure:
                records = store.records_of(digest, setting)
                failed = {record.code_hash for record in records if record.status != Status.OK}
                for record in records:
                    if record.code_hash not in failed and not record.repeat:
                        self._records[tuple(json.loads(record.decisions).values())].append(record)

    def outcome(self, answers: Mapping[str, Choice], schedule: Callable[[], Schedule]) -> Outcome | None:
        """Return the outcome of a twin's record that has the same steps, and whose CUDA is still what it was.

        Replaying a schedule is slow, so only records with the same answers are compared.
        """
        for record in self._records.get(tuple(answers.values()), ()):
            with suppress(Error):
                theirs = record.schedule
                is_same = without_names(theirs) == without_names(schedule())
                if is_same and source_hash(*emit(theirs)) == record.source_hash:
                    return record.outcome
        return None


def _structure(text: str) -> Pipeline | None:
    """Return a stored pipeline without its names, or None if this release cannot read it."""
    try:
        return extract_all(pipeline_from_json(text)).pipeline
    except Error:
        return None

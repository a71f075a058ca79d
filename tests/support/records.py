"""Records of real schedules, with made-up times."""

import random
from dataclasses import asdict, replace

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.datasets.records.record import Record
from loopwright.ir.pipeline.serialization import compact_json, encode_pipeline
from loopwright.ir.schedule.schedule import steps_to_json
from loopwright.measure.binaries.binary import emit, source_hash


def record_of(candidate, time_us=2.0):
    """Nothing is compiled: the hash of the source stands for that of the code."""
    schedule, pipeline = candidate.schedule, encode_pipeline(candidate.schedule.pipeline)
    hashed = source_hash(*emit(schedule))
    return Record(
        pipeline["digest"], compact_json(pipeline), compact_json(asdict(schedule.target)), steps_to_json(schedule),
        compact_json(candidate.answers), "random", "", "", "ok", "", time_us, (time_us,) * 3, hashed, hashed,
        32, 0, 128, "2026-01-01T00:00:00+00:00", "0", "a card'; --", 1980, "580", compiler_version(), lw.__version__,
    )  # fmt: skip


def row_sums(rows, name="row_sum"):
    return lw.Space(replace(lw.trace(lambda x: x.sum(axis=1), lw.spec((rows, 2048))), name=name), "h100")


def drawn(space, count):
    generator = random.Random(0)
    return list({(candidate := space.draw(generator)).key: candidate for _ in range(count)}.values())


SCHEDULE = row_sums(64).default.schedule
RECORD = record_of(row_sums(64).default)

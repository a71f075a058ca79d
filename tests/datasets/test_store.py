import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

import loopwright as lw
from loopwright.datasets.records import Record, Setting
from loopwright.datasets.store import Store
from loopwright.measure.outcome import Outcome, Status

PIPELINE = lw.trace(lambda x: x.sum(axis=1), lw.spec((64, 500)))
SETTING = Setting("a card'; --", 1980, "580", "nvrtc 13")
RECORD = Record(
    lw.Space(PIPELINE, "h100").sample(0), {"sum.vector": 4, "sum.fuse": True}, "abc",
    Outcome(Status.OK, (3.0, 1.0, 2.0)), SETTING, "2026-01-01T00:00:00+00:00", 32, 0, 128,
)  # fmt: skip


def test_a_record_is_on_disk_and_whole_as_soon_as_it_is_added(tmp_path):
    path = tmp_path / "größe 1" / "records.sqlite"
    with closing(Store(path)) as writer, closing(Store(path)) as reader:
        writer.add(RECORD)
        writer.add(RECORD)
        assert list(reader.records()) == [RECORD]
        assert reader.outcomes(PIPELINE, SETTING)["abc", ""].time_us == 2.0


@pytest.mark.parametrize("key", ["card", "driver", "compiler", "loopwright"])
def test_times_from_elsewhere_are_not_taken_for_ours(tmp_path, key):
    with closing(Store(tmp_path / "records.sqlite")) as store:
        store.add(RECORD)
        assert not store.outcomes(PIPELINE, replace(SETTING, **{key: "another"}))


def test_several_runs_share_a_store(tmp_path):
    def write(run):
        with closing(Store(tmp_path / "records.sqlite")) as store:
            for number in range(10):
                store.add(replace(RECORD, code_hash=f"{run}-{number}"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    with closing(Store(tmp_path / "records.sqlite")) as store:
        assert len(store.outcomes(PIPELINE, SETTING)) == 40


@pytest.mark.parametrize(
    ("is_ours", "statement", "cause"),
    [(False, "CREATE TABLE notes (text)", "not a Loopwright store"), (True, "PRAGMA user_version = 99", "version 99")],
)
def test_a_foreign_or_newer_database_is_refused_and_left_alone(tmp_path, is_ours, statement, cause):
    path = tmp_path / "other.sqlite"
    if is_ours:
        Store(path).close()
    with closing(sqlite3.connect(path)) as database:
        database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(lw.Error, match=f"other.sqlite.*{cause}"):
        Store(path)
    assert path.read_bytes() == before


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but somebody's notes" * 9)
    with pytest.raises(lw.Error, match=r"notes\.txt: file is not a database"):
        Store(tmp_path / "notes.txt")

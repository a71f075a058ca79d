import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import loopwright as lw
from loopwright.datasets.records.record import Setting
from loopwright.datasets.records.store import Store
from support.records import RECORD, SCHEDULE

SETTING = Setting(*RECORD[-5:])


def test_a_record_is_on_disk_and_whole_as_soon_as_it_is_added(tmp_path):
    path = tmp_path / "größe 1" / "records.sqlite"
    with closing(Store(path)) as writer, closing(Store(path)) as reader:
        writer.add([RECORD])
        writer.add([RECORD])
        assert reader.records() == reader.records_of(RECORD.digest, SETTING) == [RECORD]
        assert reader.records()[0].schedule == SCHEDULE


@pytest.mark.parametrize("key", SETTING._fields)
def test_times_from_another_setting_are_not_reused(tmp_path, key):
    with closing(Store(tmp_path / "records.sqlite")) as store:
        store.add([RECORD])
        assert not store.records_of(RECORD.digest, SETTING._replace(**{key: "another"}))


def test_several_runs_share_a_store(tmp_path):
    def write(run):
        with closing(Store(tmp_path / "records.sqlite")) as store:
            for number in range(10):
                store.add([RECORD._replace(code_hash=f"{run}-{number}")])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    with closing(Store(tmp_path / "records.sqlite")) as store:
        assert len(store.records()) == 40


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

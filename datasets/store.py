"""The SQLite store. Each record is committed as it arrives, and several runs may share one file."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, Final

from loopwright.codegen.file_cache import home
from loopwright.datasets.records import Record, Setting
from loopwright.ir.errors import FormatError, StoreError
from loopwright.ir.formats import fingerprint, schedule_from_json
from loopwright.ir.pipeline import Pipeline
from loopwright.measure.outcome import Outcome, Status

STORE_VERSION: Final = 1
APPLICATION_ID: Final = int.from_bytes(b"LPWR")
LOCK_SECONDS: Final = 60.0

_SETTING: Final = Setting.__match_args__
_SCHEMA: Final = (
    "CREATE TABLE pipelines (fingerprint TEXT PRIMARY KEY, json TEXT NOT NULL)",
    f"""CREATE TABLE records (
        pipeline TEXT NOT NULL REFERENCES pipelines, schedule TEXT NOT NULL, decisions TEXT NOT NULL,
        code_hash TEXT NOT NULL, race TEXT NOT NULL, status TEXT NOT NULL, time_us REAL, samples_us TEXT NOT NULL,
        message TEXT NOT NULL, registers INTEGER, spill_bytes INTEGER, shared_bytes INTEGER, date TEXT NOT NULL,
        card TEXT NOT NULL, clock_mhz INTEGER NOT NULL, driver TEXT NOT NULL, compiler TEXT NOT NULL,
        loopwright TEXT NOT NULL, UNIQUE (pipeline, code_hash, race, {", ".join(_SETTING)}))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {STORE_VERSION}",
)


def default_store_path() -> Path:
    return home() / "records.sqlite"


class Store:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = default_store_path() if path is None else Path(path).expanduser()
        with self._explained("open"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=LOCK_SECONDS, isolation_level=None)
            self._database.row_factory = sqlite3.Row
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    def _prepare(self) -> None:
        if self._is_blank():
            with self._transaction():
                for statement in _SCHEMA if self._is_blank() else ():  # another run may have won the lock
                    self._database.execute(statement)
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise FormatError(f"{self.path} is an SQLite database, but not a Loopwright store")
        if (version := self._value("PRAGMA user_version")) != STORE_VERSION:
            raise FormatError(
                f"{self.path} has store version {version}, and this release reads version {STORE_VERSION}; "
                "upgrade Loopwright, or use another store"
            )

    def _is_blank(self) -> bool:
        return not self._value("SELECT count(*) FROM sqlite_master")

    def _value(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot {action} the store {self.path}: {error}") from None

    def add(self, record: Record) -> None:
        schedule = json.loads(record.schedule.to_json())
        pipeline, outcome = schedule.pop("pipeline"), record.outcome
        row = {
            "pipeline": pipeline["digest"],
            "schedule": json.dumps(schedule),
            "decisions": json.dumps(dict(record.decisions)),
            "status": outcome.status.value,
            "time_us": outcome.time_us,
            "samples_us": json.dumps(outcome.samples_us),
            "message": outcome.message,
            **{key: getattr(record, key) for key in _PLAIN},
            **asdict(record.setting),
        }
        insert = f"INSERT OR IGNORE INTO records ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        with self._explained("write to"), self._transaction():
            self._database.execute(
                "INSERT OR IGNORE INTO pipelines VALUES (?, ?)", (row["pipeline"], json.dumps(pipeline))
            )
            self._database.execute(insert, tuple(row.values()))

    def outcomes(self, pipeline: Pipeline, setting: Setting) -> dict[tuple[str, str], Outcome]:
        """What is known of a pipeline in exactly this setting, by code hash and race."""
        query = f"SELECT * FROM records WHERE pipeline = ? AND {' AND '.join(f'{key} = ?' for key in _SETTING)}"
        with self._explained("read"):
            rows = self._database.execute(query, (fingerprint(pipeline), *astuple(setting)))
            return {(row["code_hash"], row["race"]): _outcome(row) for row in rows}

    def records(self) -> Iterator[Record]:
        """Every record, oldest first."""
        query = "SELECT records.*, json FROM records JOIN pipelines ON pipeline = fingerprint ORDER BY records.rowid"
        with self._explained("read"):
            for row in self._database.execute(query):
                text = json.dumps({**json.loads(row["schedule"]), "pipeline": json.loads(row["json"])})
                yield Record(
                    schedule=schedule_from_json(text),
                    decisions=json.loads(row["decisions"]),
                    outcome=_outcome(row),
                    setting=Setting(*(row[key] for key in _SETTING)),
                    **{key: row[key] for key in _PLAIN},
                )

    def close(self) -> None:
        self._database.close()


_PLAIN: Final = ("code_hash", "race", "registers", "spill_bytes", "shared_bytes", "date")
"""The fields of a record that are columns as they stand."""


def _outcome(row: sqlite3.Row) -> Outcome:
    return Outcome(Status(row["status"]), tuple(json.loads(row["samples_us"])), row["message"])

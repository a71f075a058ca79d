"""Full and read-only disks, and two writers."""

import errno
import io
import json
import os
import resource
import sqlite3
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.models.named import as_model
from loopwright.datasets.records import files
from loopwright.datasets.records.store import Store
from loopwright.measure.workers.compilers import CompilerPool
from loopwright.support.file_cache import cached, write_whole
from support.records import RECORD, SCHEDULE

QUICKLY = ["--strategy", "random", "--model", "analytic", "--no-early-stop"]


@contextmanager
def no_file_over(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def test_a_store_that_fills_its_disk_is_named_and_keeps_what_it_had(run, small, card, stored):
    command = ["tune", *small, *QUICKLY, "--store", "records.sqlite", "--budget"]
    run(*command, "2")
    with no_file_over(Path("records.sqlite").stat().st_size + 1000):
        code, out, err = run(*command, "40")
    assert (code, out, "cannot write to the store records.sqlite" in err) == (2, "", True)
    assert len(stored()) == card.measured["double"] - 1 >= 2


def test_a_read_only_store_is_read_and_its_refusal_named(tmp_path, monkeypatch):
    path, connect = tmp_path / "records.sqlite", sqlite3.connect
    files.write([RECORD], path)
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, *rest, **more: connect(f"file:{path}?mode=ro", *rest, **more, uri=True)
    )
    with closing(Store(path)) as store, pytest.raises(lw.Error, match=r"records\.sqlite: .*readonly"):
        store.add([RECORD._replace(code_hash="new")])
    assert files.read([path]) == [RECORD]


def test_two_searches_make_and_share_one_store(card, stored):
    pipeline = lw.trace(lambda x: x * 2, lw.spec(65536))
    options = {"strategy": "random", "model": "analytic", "budget": 5, "store": "records.sqlite"}
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda seed: lw.tune(pipeline, seed=seed, **options), (0, 1)))
    new = {trial.schedule for result in results for trial in result.trials if not trial.reused}
    assert {record.schedule for record in stored()} == new


def test_a_cache_on_a_full_disk_only_costs_time(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path))
    with no_file_over(10):
        assert cached("cubins", "key", lambda: b"first" * 9) == b"first" * 9
    assert not os.listdir(tmp_path / "cubins")
    assert cached("cubins", "key", lambda: b"second") == cached("cubins", "key", bytes) == b"second"
    os.truncate(tmp_path / "cubins" / "key", 36)
    assert cached("cubins", "key", lambda: b"third") == b"third"


def test_a_result_that_cannot_be_saved_is_printed_and_spares_the_earlier_one(run, small, card):
    command = ["tune", *small, *QUICKLY, "--store", "records.sqlite", "--out", "out", "--budget=2", "--overwrite"]
    run(*command)
    sizes = {name: len(content) for name, content in contents("out").items()}
    for name in sizes:
        Path("out", name).write_text("earlier")
    with no_file_over(max(sizes.values()) - 1):
        code, out, err = run(*command)
    assert (code, "µs measured" in out, "cannot write to the folder out" in err) == (2, True, True)
    assert contents("out") == dict.fromkeys(sizes, b"earlier")


def test_a_result_that_cannot_be_printed_is_saved(run, small, card, monkeypatch):
    class Full(io.StringIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patches:
        patches.setattr(sys, "stdout", Full())
        code, _, err = run("tune", *small, *QUICKLY, "--budget", "1", "--store", "records.sqlite", "--out", "out")
        sys.stdout.close()
    assert (code, "No space left" in err, json.loads(Path("out/run.json").read_text())["measured"]) == (2, True, True)


def test_a_folder_with_no_room_is_refused_before_the_search(run, small, card):
    with no_file_over(0):
        code, _, err = run("tune", *small, "--out", "out")
    assert (code, "cannot write to the folder out" in err, card.measured) == (2, True, {})


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: files.write([RECORD], folder / "table.csv", overwrite=True),
        lambda folder: files.write([RECORD], folder / "table.parquet", overwrite=True),
        lambda folder: as_model("network").save(folder / "model.npz", overwrite=True),
        lambda folder: lw.export(SCHEDULE, "cuda", folder, overwrite=True),
    ],
    ids=["csv", "parquet", "model", "export"],
)
def test_a_full_disk_leaves_every_earlier_file_as_it_was(tmp_path, write):
    write(tmp_path)
    for path in tmp_path.glob("[!.]*"):
        path.write_bytes(path.read_bytes() + b"\n")
    before = contents(tmp_path)
    with (
        no_file_over(max(map(len, before.values())) - 100),
        pytest.raises(lw.Error, match=f"write .*{tmp_path}.*large"),
    ):
        write(tmp_path)
    assert contents(tmp_path) == before


def test_a_link_a_pipe_and_a_files_mode_survive_being_written(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.touch(0o600)
    link.symlink_to("file")
    write_whole(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (True, b"new", 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert (pipe.is_fifo(), reader.read()) == (True, b"new")


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    for use in (CompilerPool, lambda: lw.build(SCHEDULE).emulate(np.ones((64, 2048), "float32"))):
        with pytest.raises(lw.Error, match=r"TMPDIR.*gone"):
            use()

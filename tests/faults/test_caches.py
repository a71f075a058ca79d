"""The caches stay within their limit, and neither eviction nor clearing touches the user's data."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopwright as lw
from loopwright.datasets.records import files
from loopwright.measure.runtime.cupy_cache import give_cupy_a_cache
from loopwright.support.eviction import BLOCK_BYTES, CacheFolder
from loopwright.support.file_cache import CACHES, cache_folder, cached, digest, keep
from support.records import RECORD

LIMIT = 600_000
"""That of the cubins, of 1 MB in all."""


@pytest.fixture(autouse=True)
def small_home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path))
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "1")


def content_of(number):
    return str(number).encode().ljust(20_000)


def use(number):
    return cached("cubins", digest(str(number)), lambda: content_of(number))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_cache_never_passes_its_limit_and_keeps_what_is_in_use(tmp_path):
    use("favourite")
    for number in range(100):
        use(number)
        assert cached("cubins", digest("favourite"), lambda: b"made again") == content_of("favourite")
        assert size_of(tmp_path / "cubins") <= LIMIT
    assert size_of(tmp_path / "cubins") > 0.8 * LIMIT
    assert [(tmp_path / "cubins" / digest(str(number))).exists() for number in (0, 99)] == [False, True]


def test_the_folder_is_listed_only_now_and_then_and_never_for_a_hit(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "100")
    listings = []
    monkeypatch.setattr(CacheFolder, "entries", lambda folder: listings.append(folder) or [])
    for number in [*range(50), *range(50)]:
        use(number)
    assert len(listings) == 1


def test_a_cache_that_was_filled_with_no_limit_is_trimmed_at_the_first_write(tmp_path):
    (tmp_path / "cubins").mkdir()
    for number in range(60):
        (tmp_path / "cubins" / digest(str(number))).write_bytes(content_of(number))
    use("new")
    assert size_of(tmp_path / "cubins") <= LIMIT


def test_writers_that_evict_each_others_entries_get_the_right_contents(tmp_path):
    numbers = [number * 7 % 60 for number in range(240)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, numbers)) == list(map(content_of, numbers))
    assert size_of(tmp_path / "cubins") <= LIMIT + 4 * 20_000


def test_cupys_kernels_in_our_folder_are_trimmed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.setenv("CUPY_CACHE_DIR", "")  # so that it is put back
    monkeypatch.delenv("CUPY_CACHE_DIR")
    (tmp_path / "cupy").mkdir()
    for number in range(5):
        (tmp_path / "cupy" / f"{number:040x}.cubin").write_bytes(content_of(number))
    give_cupy_a_cache()
    assert size_of(tmp_path / "cupy") == 40_000


def test_the_command_shows_and_clears_the_caches_but_not_the_users_data(run, tmp_path):
    for name in CACHES:
        keep(name, tmp_path / name / digest("family") / f"{digest(name)}.json", b"entry")
    files.write([RECORD], tmp_path / "records.sqlite")
    (tmp_path / "features" / "notes.txt").write_text("mine")
    shown = json.loads(run("cache", "--json")[1])["caches"]
    assert [(row["name"], row["entries"], row["bytes"]) for row in shown] == [(x, 1, BLOCK_BYTES) for x in CACHES]
    assert sum(row["limit_bytes"] for row in shown) == 1_000_000
    assert json.loads(run("cache", "--clear", "--json")[1])["freed_bytes"] == len(CACHES) * BLOCK_BYTES
    assert [file for name in CACHES for file in os.listdir(tmp_path / name)] == ["notes.txt"]
    assert files.read([tmp_path / "records.sqlite"]) == [RECORD]
    assert "0.6 MB" in run("cache")[1]


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "2 GB")
    with pytest.raises(lw.Error, match=r"LOOPWRIGHT_CACHE_MB.*'2 GB'"):
        cache_folder("cubins")

import bz2
import gzip
import json
import lzma

import pytest

import loopwright as lw
from loopwright.datasets.records.other_tuners import read_other_tuners
from support.tables import CONFIGURATIONS, cache_text, milliseconds, t4_text

EXPECTED = [(each, milliseconds(**each) and 1e3 * milliseconds(**each)) for each in CONFIGURATIONS]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "space").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_other_tuners(tmp_path / "space")[0]

    return read


def outcomes(rows):
    return [(row.answers, row.time_us) for row in rows]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("text", [cache_text, t4_text])
def test_both_formats_are_read_plain_or_compressed(read, text, pack):
    rows = read(pack(text().encode()))
    assert outcomes(rows) == EXPECTED
    assert {(row.status, row.cost_seconds) for row in rows} == {("ok", 0.25), ("compile error", 0.25)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_in_windows_encodings_are_read(read, encoding):
    assert outcomes(read(cache_text().replace("\n", "\r\n").encode(encoding))) == EXPECTED


def test_a_cache_cut_anywhere_keeps_its_whole_entries(read, caplog):
    text = cache_text(CONFIGURATIONS[:4])
    ends = [number + 6 for number in range(len(text)) if text.startswith("250.0}", number)]
    for length in range(ends[0], len(text)):
        assert outcomes(read(text[:length])) == EXPECTED[: sum(end <= length for end in ends)]
    assert "is cut short" in caplog.text


def test_a_compressed_cache_that_is_cut_short_is_still_read(read):
    found = outcomes(read(gzip.compress(cache_text().encode())[:-300]))
    assert 0 < len(found) < len(EXPECTED)
    assert found == EXPECTED[: len(found)]


def test_newer_caches_name_a_failure_apart_from_the_time(read):
    content = json.loads(cache_text())
    first, second, *_ = content["cache"].values()
    first["__error__"], second["time"] = "RuntimeFailedConfig", 1e20
    del first["time"]
    assert [(row.status, row.time_us) for row in read(json.dumps(content))[:2]] == [("launch error", None)] * 2


def test_a_time_in_quotes_is_read_as_a_number(read):
    assert outcomes(read(cache_text().replace('"time": 0.5,', '"time": "0.5",'))) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}", "neither a Kernel Tuner cache nor in the T4 format"),
        (t4_text()[:-50], "not whole JSON"),
        (t4_text().replace("miliseconds", "fortnights"), "no known unit"),
        (t4_text().replace('"1.0.0"', '"2.0.0"'), "schema version 2.0.0"),
        (cache_text().replace('"tile": 2,', '"tile": ,', 1), "damaged in the middle"),
        (cache_text().replace('"tile": 2,', "", 1), "damaged .*tile"),
        (t4_text().replace('"correct"', '"Correct"', 1), "invalidity 'Correct'"),
        (cache_text([]), "no configuration in it has a time"),
    ],
    ids=range(8),
)
def test_an_unreadable_file_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(lw.Error, match=cause):
        read(content)


def test_a_parameter_in_quotes_is_still_a_number(read):
    assert outcomes(read(cache_text().replace('"block": 128', '"block": "128"'))) == EXPECTED


def t4_with(objectives, measurements, **times):
    """A T4 file of two results. Each measurement has a name, a unit and the two values."""
    results = [
        {
            "configuration": {"tile": n},
            "objectives": objectives,
            "invalidity": "correct",
            "times": {name: values[n] for name, values in times.items()},
            "measurements": [{"name": name, "unit": unit, "value": values[n]} for name, unit, *values in measurements],
        }
        for n in (0, 1)
    ]
    return json.dumps({"results": results})


@pytest.mark.parametrize(
    "content",
    [
        t4_with(["time"], [("time", "ms", [1, 2, 6], [4.0])]),
        t4_with(["time"], [], runtimes=[[2, 4], [4]]),
        t4_with(["latency"], [("latency", "us", 3000, 4000)], runtimes=[[9], [1]]),
        t4_with(["GFLOP/s"], [("time", "", 3, 4), ("GFLOP/s", "", 400, 300)]),
    ],
    ids=["arrays", "only runtimes", "a time of another name", "a rate"],
)
def test_an_objective_that_is_a_time_or_ranks_as_one_is_read(read, content):
    assert [row.time_us for row in read(content)] == [3000, 4000]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (t4_with(["score"], [("score", "", 1, 2)], runtimes=[[3], [4]]), "objective 'score'"),
        (t4_with(["time", "energy"], [("time", "", 3, 4), ("energy", "J", 2, 1)]), "objective 'energy'"),
        (t4_with(["GB/s"], [("time", "", 3, 4), ("GB/s", "", 1, 2)]), "objective 'GB/s'"),
        (cache_text().replace("{", '{"objective": "energy", ', 1), "objective 'energy'"),
        (t4_with(["time"], []), "is correct, but has no 'time'"),
        (t4_with(["time"], [("time", "", "3,5", 4)]), "the time '3,5' .* is not a plain number"),
    ],
    ids=range(6),
)
def test_another_objective_or_an_unclear_time_is_refused_by_name(read, content, cause):
    with pytest.raises(lw.Error, match=cause):
        read(content)

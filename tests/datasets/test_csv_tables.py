"""CSV as people and spreadsheets save it gives the records of the clean file, or an error that names the cause."""

import csv
import io

import pytest

import loopwright as lw
from loopwright.datasets.records import files
from support.records import RECORD

RECORDS = [
    RECORD._replace(code_hash="a", time_us=1.234, samples_us=(1.233, 1.234, 1.25)),
    RECORD._replace(code_hash="b", time_us=1234.0, samples_us=(1233.5, 1234.0, 1240.125), shared_bytes=1000),
    RECORD._replace(code_hash="c", time_us=12.345, samples_us=(12.345,)),
]


@pytest.fixture
def read(tmp_path):
    """Save the records again, with other cells in some columns, and read them."""

    def read(separator=",", above="", between="", heading=str, records=RECORDS, **columns):
        files.write(records, path := tmp_path / "a.csv", overwrite=True)
        header, *rows = csv.reader(io.StringIO(path.read_text()))
        for name, cells in columns.items():
            for row, cell in zip(rows, cells, strict=True):
                row[header.index(name)] = cell
        quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows]
        lines = [separator.join(row) + "\n" for row in (map(heading, header), *quoted)]
        path.write_text(above + (lines[0] if between == "header" else between).join(lines), encoding="utf-8")
        return files.read([path])

    return read


@pytest.mark.parametrize(
    "form",
    [
        {"separator": ", "},
        {"separator": "; "},
        {"separator": "|"},
        {"separator": "\t"},
        {"separator": ";", "above": "sep=;\n"},
        {"above": 'Runs of May; the "time_us, card, date\n,,,\n\n'},
        {"between": ",,,\n\n"},
        {"between": "header"},
        {"heading": lambda name: name.replace("_", " ").title()},
        {"separator": ";", "time_us": ["1,234", "1234,0", "12,345"]},
        {"separator": ";", "time_us": ["1,234", "1.234,00", "12,345"], "clock_mhz": ["1.980"] * 3},
        {"time_us": ["1,234", "1\u00a0234,0", "1,2345E+01"], "format_version": ["1,0"] * 3},
        {"time_us": ["1.234", "1,234", " 12.345 "], "shared_bytes": ["128", "1,000", "128.0"]},
        {"samples_us": ["1,233 1,234 1,25", "1233,5 1234 1240,125", "12,345"]},
        {"samples_us": ["[1.233, 1.234, 1.25]", "1233.5,1234.0,1240.125", "[12.345]"]},
        {"status": ["ok "] * 3},
        {"date": ["2026-01-01 00:00:00", "2026-01-01T00:00:00Z", "2026-01-01T05:30:00+0530"]},
    ],
    ids=" and ".join,
)
def test_a_resaved_csv_gives_the_records_of_the_clean_file(read, form):
    assert read(**form) == RECORDS


def test_a_failures_empty_numbers_may_be_spelt_out(read):
    failed = RECORD._replace(status="timeout", time_us=None, samples_us=(), registers=None)
    assert read(records=[failed], time_us=["NA"], samples_us=["NaN"], registers=["NULL"]) == [failed]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"time_us": ["12,345"], "samples_us": ["12,345"]}, "record 1, samples_us .*may mean 12.345 or 12345"),
        ({"time_us": ["1,2,3"]}, "record 1, time_us cannot be '1,2,3'"),
        ({"heading": lambda name: name.replace("kind", "card")}, "two columns called card"),
        ({"heading": lambda name: f"my_{name}"}, "no line near its start is a header"),
    ],
    ids=range(4),
)
def test_an_ambiguous_csv_is_refused_with_the_cause(read, form, cause):
    with pytest.raises(lw.Error, match=cause):
        read(records=RECORDS[2:], **form)


def test_a_header_with_a_column_of_ones_own_and_no_rows_has_no_records(tmp_path):
    files.write(RECORDS, path := tmp_path / "a.csv")
    path.write_text(path.read_text().splitlines()[0] + ",remark\n")
    assert lw.dataset.load(path).empty

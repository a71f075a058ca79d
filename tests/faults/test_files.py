"""Damaged files and hostile names, through the command line."""

import csv
import json
import math
import re
from pathlib import Path

import pytest

from loopwright.cli.output import print_json
from support.tables import cache_text

DAMAGE = {
    "not (whole|valid) JSON": lambda text: text[: len(text) // 2],
    "empty|not whole JSON": lambda text: "",
    "version 99.*upgrade": lambda text: json.dumps(json.loads(text) | {"version": 99}),
}


@pytest.fixture
def tuned(run, small, card):
    assert (
        run(
            "tune", *small, "--strategy=random", "--model=analytic", "--budget=1", "--store=records", "--out", "größe 2"
        )[0]
        == 0
    )
    return Path("größe 2")


def test_each_command_names_a_damaged_or_newer_file_of_a_run(run, small, tuned):
    export = ["export", str(tuned), "--to", "cuda", "--out", "exported"]
    readers = {
        "schedule.json": [["show", str(tuned)], ["profile", str(tuned)], export],
        "run.json": [["report", str(tuned)], ["tune", *small, "--like", str(tuned)], export],
    }
    for name, commands in readers.items():
        whole = (tuned / name).read_text()
        for cause, damaged in DAMAGE.items():
            (tuned / name).write_text(damaged(whole))
            for command in commands:
                code, out, err = run(*command)
                assert (code, out, bool(re.search(f"{tuned / name}.*({cause})", err))) == (2, "", True), err
        (tuned / name).write_text(whole)


def test_a_run_that_was_saved_on_windows_reads_the_same(run, tuned):
    def exported():
        assert run("export", str(tuned), "--to", "cuda", "--out", "exported")[0] == 0
        return {path.name: path.read_bytes() for path in Path("exported").iterdir()}

    before = exported()
    for path in tuned.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert exported() == before


def test_a_spaces_name_stays_text_on_the_terminal_and_in_csv(run):
    name = "=1+1 [bold]:smile: größe"
    Path(f"{name}.json").write_text(cache_text())
    code, out, _ = run(
        "compare", f"{name}.json", "--strategies=random", "--seeds=1", "--budget=2", "--jobs=1", "--out=o"
    )
    assert (code, name in out) == (0, True)
    for table in ("results", "trials"):
        with open(f"o/{table}.csv", encoding="utf-8") as file:
            assert {row["space"] for row in csv.DictReader(file)} == {f"'{name}"}


def test_what_is_printed_as_json_is_json(capsys):
    print_json({"noise": math.inf})
    assert json.loads(capsys.readouterr().out) == {"noise": None}

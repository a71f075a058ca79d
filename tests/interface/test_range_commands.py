"""Ranges of sizes on the command line, and in reports."""

import base64
import json
import re
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.cli.parsing import parse_inputs

N, ROWS = lw.Size("n", 1, 99), lw.Size("max", 8, 4096, multiple=8)


@pytest.mark.parametrize(
    ("texts", "shapes"),
    [
        (["n=1..99x64", "nx8", "8xn", "(n, n)"], [(N, 64), (N, 8), (8, N), (N, N)]),
        (["3xmax = 8..4_096/8 x 2:f16", "maxxn=1..99"], [(3, ROWS, 2), (ROWS, N)]),
        (["1..99x4", "4×1..99", "1..99,1..99"], [(N, 4), (4, N), (N, lw.Size("n_2", 1, 99))]),
    ],
)
def test_an_input_defines_and_shares_sizes(texts, shapes):
    assert [spec.shape for spec in parse_inputs(texts)] == shapes


def test_a_stride_may_be_a_size():
    assert parse_inputs(["n=1..99x4:f32:1,n"]) == [lw.spec((N, 4), "float32", (1, N))]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1-99x4"], "Write a range as rows=1..4096"),
        (["rowsx4"], "from then on as rows"),
        (["n=0..9"], "from 1 up"),
        (["n=9..1"], "has no values"),
        (["n=1..9", "n=1..8"], "cannot be both"),
    ],
)
def test_a_range_that_cannot_be_read_says_why(texts, message):
    with pytest.raises(lw.Error, match=message):
        parse_inputs(texts)


@pytest.mark.slow
def test_a_range_is_tuned_shown_reported_and_exported(run):
    workload = ["größe 1.py:squares", "--input", "rows=1..3000x64"]
    tuning = ["tune", *workload, "--budget", "0", "--model", "analytic", "--out", "range"]
    status, output, _ = run(*tuning)
    assert status == 0
    assert re.search(r"rows from 1 to \d+: choice 1\n(.|\n)*rows = 3000: [\d.]+ µs predicted", output)
    timed = json.loads(run(*tuning, "--json")[1])["by_size"]
    assert timed == json.loads(Path("range/run.json").read_text())["by_size"]
    assert timed[-1]["sizes"] == {"rows": 3000}

    shown = json.loads(run("show", "range", "--json")[1])
    assert {case["kernel"] for case in shown["cases"]} == set(range(len(shown["kernels"])))
    assert "Steps of choice 1:" in run("show", "range")[1]

    page = lw.report("range")
    (plot,) = re.findall(r'alt="Time against rows" src="data:image/svg\+xml;base64,(.*?)"', page)
    assert "predicted µs" in base64.b64decode(plot).decode()
    assert "rows from 1 to 3000" in page

    assert run("export", "range", "--to", "cuda", "--out", "library")[0] == 0
    assert "int64_t size_rows" in Path("library/squares.h").read_text()
    for arguments, message in (
        (["profile", "range"], "choose one with --size rows=VALUE"),
        (["profile", "range", "--size", "rows=3001"], "cannot be 3001"),
        (["profile", "range", "--size", "rows"], "write NAME=VALUE"),
        (["export", "range", "--to", "halide", "--out", "other"], "has fixed shapes"),
        (["collect", *workload], "collect needs fixed shapes"),
        (["compare", *workload], "compare needs fixed shapes"),
    ):
        status, _, errors = run(*arguments)
        assert (status, message in errors) == (2, True), errors


@pytest.mark.gpu
def test_profile_runs_a_ranges_kernel_at_one_size(run):
    assert run("tune", "größe 1.py:squares", "--input", "rows=1..3000x64", "--budget", "0", "--out", "range")[0] == 0
    assert json.loads(run("profile", "range", "--size", "rows=77", "--json")[1])["status"] == "ok"

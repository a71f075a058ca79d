"""The pages, in a real browser."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.reports.tile_maps import tile_maps
from support.browser import chromium_page
from support.tables import cache_text, some_row_sums

HOSTILE = '</pre></title><script>document.title="x"</script>$\\frac$ "größe'
SMALL = lw.trace(lambda x: x.sum(axis=1), lw.spec((256, 2048)))


@pytest.fixture(scope="module")
def visit():
    with chromium_page() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.set_viewport_size({"width": 400, "height": 800})

        def visit(path):
            requests.clear()
            page.goto(address := Path(path).resolve().as_uri())
            assert ([url for url in requests if not url.startswith("data:")], errors) == ([address], [])
            assert page.evaluate("document.scripts.length == 0 && [...document.images].every(x => x.naturalWidth)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield visit


def captions(page):
    return page.locator("figcaption").all_inner_texts()


def test_a_run_with_no_gpu_is_never_called_measured(visit, tmp_path):
    result = lw.tune(replace(SMALL, name=HOSTILE), strategy="random", budget=0)
    lw.report(result, tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert page.title() == f"Tuning {HOSTILE}"
    assert "measured" not in page.locator("body").text_content()
    assert captions(page)[:3] == ["Convergence", "Which decisions mattered to the model", "The roofline"]
    assert page.locator("pre.cuda").text_content() == result.kernel.source
    assert {str(result.schedule), str(result.schedule.pipeline)} <= set(page.locator("pre").all_text_contents())
    assert page.get_by_label("The threads of warp 0").first.locator("text").count() >= 32


def test_a_measured_runs_report_shows_its_predictions_and_failed_trials(run, visit):
    run("tune", "größe 1.py:squares", "--input", "300x70", "--strategy", "random", "--budget", "0", "--out", "o")
    stored = json.loads(Path("o/run.json").read_text()) | {"measured": True, "card": "toy"}
    stored["trials"][1] |= {"status": "timeout", "time_us": None}
    Path("o/run.json").write_text(json.dumps(stored))
    assert run("report", "o")[:2] == (0, "o/report.html\n")
    page = visit("o/report.html")
    assert "Predicted against measured" in captions(page)
    page.get_by_text("Every trial").click()
    assert page.get_by_role("cell", name="timeout").is_visible()


def test_a_comparisons_report_shows_each_space_and_keeps_names_as_text(visit, tmp_path):
    (tmp_path / "toy.json").write_text(cache_text().replace('"toy"', json.dumps(HOSTILE)))
    some_row_sums().to_parquet(tmp_path / "rows.parquet")
    options = {"strategies": {HOSTILE: "bayes", "_blind": "random"}, "models": ["decisions"], "budget": 12, "seeds": 2}
    lw.report(lw.compare(tmp_path / "toy.json", tmp_path / "rows.parquet", **options), tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert page.get_by_role("cell", name=HOSTILE).count() == captions(page).count("Convergence in time") == 3
    assert (captions(page).count("The roofline"), page.locator("pre.cuda").count()) == (1, 1)


def test_a_tile_map_follows_the_loops():
    schedule = lw.Schedule(SMALL, lw.Space(SMALL, "h100").target).split("sum", "i", 2, "warp")
    schedule = schedule.split("sum", "k", 4, "vector").split("sum", "k", 32, "lane").rfactor("sum", "lane", "lane")
    ((_, _, (blocks, warps, lanes)),) = tile_maps(schedule.bind("sum", "i", "block").bind("sum", "warp", "warp"))
    assert (blocks.down, blocks.across, blocks.owners) == (
        ("i", 2, 16, 128),
        ("k", 2048, 1, 1),
        [[n] for n in range(16)],
    )
    assert (warps.down.cell, warps.owners) == (1, [[0], [1]])
    assert (lanes.across, lanes.owners) == (("k", 4, 32, 512), [list(range(32))])


@pytest.mark.parametrize("name", ["full_cumsum", "bf16_4096", "row_and_col_sum", "short_rows"])
def test_every_rule_has_a_map(name):
    first, *_ = tile_maps(lw.Space(lw.workloads.get(name), "h100").default.schedule)
    assert first.grids
    assert all(owner is None or owner < 32 for row in first.grids[-1].owners for owner in row)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no run.json"),
        ("{", "not whole JSON"),
        pytest.param("[" * 100_000, "not whole JSON", id="nested deeply"),
        ("[]", "neither a tuning run nor a comparison"),
        ('{"format": "loopwright.run", "version": 2}', "upgrade"),
        ('{"format": "loopwright.run", "version": 1}', "it is damaged"),
    ],
)
def test_what_cannot_be_shown_says_why(run, content, cause):
    if content:
        Path("run.json").write_text(content)
    code, _, err = run("report", ".")
    assert (code, cause in err, Path("report.html").exists()) == (2, True, False)

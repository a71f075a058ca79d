"""The `wgsl` export in Chromium: its page, and its module against NumPy."""

import re
from dataclasses import replace

import pytest

import loopwright as lw
from loopwright.exports.common.request import Measurement
from loopwright.ir.hardware.target import WEBGPU
from support.browser import browser as browser
from support.consumers import AWKWARD_NAMES
from support.launch_cases import awkwardly_named
from support.shader_cases import CASES

ROW_SUM = lw.Schedule(lw.trace(lambda x: (x + 1).sum(axis=1), lw.spec((5, 150))), "browser")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_page_and_the_module_give_numpys_result(browser, name):
    browser.passes(lw.Space(CASES[name], "browser").sample(0))


@pytest.mark.slow
def test_it_asks_for_subgroups_and_for_higher_limits(browser):
    target = replace(WEBGPU, subgroup_lanes=4, workgroup_bytes=32768)
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(axis=1), lw.spec((2, 4203))), target).bind("sum", "i", "block")
    schedule = schedule.split("sum", "k", 32, "lane").rfactor("sum", "lane", "lane")
    browser.passes(schedule.cache("sum", "x", "i", memory="shared"))
    needs = browser.page.evaluate("m.needs")
    assert (needs["features"], list(needs["limits"])) == (["subgroups"], ["maxComputeWorkgroupStorageSize"])
    refusal = browser.page.evaluate("""async () =>
        m.create(await (await navigator.gpu.requestAdapter()).requestDevice()).catch(error => error.message)""")
    assert "device, which lacks the feature subgroups; maxComputeWorkgroupStorageSize" in refusal


def test_what_the_adapter_lacks_is_named(browser):
    target = replace(WEBGPU, workgroup_threads=1024, subgroup_lanes=64)
    schedule = lw.Schedule(ROW_SUM.pipeline, target).split("sum", "k", 32, "lane").split("sum", "k", 32, "warp")
    files = browser.export(
        schedule.bind("sum", "i", "block").rfactor("sum", "lane", "lane").rfactor("sum", "warp", "warp")
    )
    assert "maxComputeInvocationsPerWorkgroup of 1024, where the default is 256" in files[".js"].read_text()
    state, verdict = browser.visit(files)
    assert state == "error"
    assert re.search(r"lacks maxComputeInvocationsPerWorkgroup of 1024 \(it has 256\).*at least 64 threads", verdict)


@pytest.mark.parametrize(
    ("suffix", "old", "new", "state", "cause"),
    [
        (".wgsl", "< 150u", "< 149u", "failed", "not within"),
        (".wgsl", r"@compute", "@nonsense", "error", "k.wgsl:"),
        (".js", r"pass\.dispatchWorkgroups.*", "", "failed", "never written"),
        (".js", r"pass\.setBindGroup.*", "", "error", "bind group"),
        (".html", r'"outputs": \[\[.*?\]\]\]', '"outputs": [[]]', "unchecked", "no expected values"),
        (".html", r'"blind": \[\]', '"blind": [[0, "zeros"]]', "unchecked", "zeros would pass"),
    ],
)
def test_the_page_reports_a_wrong_shader(browser, suffix, old, new, state, cause):
    files = browser.export(ROW_SUM)
    text, changes = re.subn(old, new, files[suffix].read_text())
    files[suffix].write_text(text)
    found, verdict = browser.visit(files)
    assert (changes > 0, found) == (True, state)
    assert cause in verdict
    assert browser.page.inner_text("#time") == "not measured"


def test_the_page_works_alone_as_a_file(browser):
    files = browser.export(ROW_SUM)
    files[".js"].unlink()
    assert (browser.visit(files, served=False)[0], browser.errors) == ("passed", [])
    assert "own copies" in browser.page.inner_text("#origin")


def test_with_no_timestamps_the_page_uses_its_own_clock(browser):
    files = browser.export(ROW_SUM)
    files[".html"].write_text(files[".html"].read_text().replace('"timestamp-query"', '"none"'))
    assert browser.visit(files)[0] == "passed"
    assert "by the page's clock" in browser.page.inner_text("#time")


def test_awkward_names_are_harmless(browser):
    name = "".join(AWKWARD_NAMES) + "<!--<script>\u2028{{ x }}"
    schedule = lw.Space(awkwardly_named().pipeline, replace(WEBGPU, name=name)).default.schedule
    browser.passes(schedule, name=name, measurement=Measurement(name, 1.0))
    assert browser.page.text_content("h1") == f"{name} on WebGPU"
    assert browser.page.evaluate("[document.scripts.length, m.inputs.map(x => x.name)]") == [
        2, list(schedule.pipeline.inputs),
    ]  # fmt: skip
    assert browser.visit(browser.export(schedule, name=name), served=False)[0] == "passed"


def test_the_module_encodes_on_the_callers_buffers_and_checks_them(browser):
    browser.visit(browser.export(ROW_SUM))
    browser.load_module()
    assert (
        browser.page.evaluate("""async () => {
        window.x = m.createBuffer(device, {bytes: 4096}, new Float32Array(750).fill(2));
        window.y = m.createBuffer(device, m.outputs[0]);
        const encoder = device.createCommandEncoder();
        kernel.encode(encoder, [x], [y]);
        device.queue.submit([encoder.finish()]);
        return [...await m.readBuffer(device, m.outputs[0], y)];
    }""")
        == [450] * 5
    )
    for mistake, cause in {
        "kernel.bind([y], [x])": r"x \(float32, shape \[5,150\]\) needs a buffer of 30\d\d bytes",
        "kernel.bind([x], [x])": "a buffer of its own",
        "kernel.bind([x], y)": "a list of 1 output buffers",
        "kernel.bind([new Float32Array(750)], [y])": "must be a GPUBuffer, not Float32Array",
        "kernel.bind([device.createBuffer({size: 4096, usage: GPUBufferUsage.COPY_DST})], [y])": "STORAGE",
        "kernel.run(new Float64Array(750))": "must be a Float32Array, not Float64Array",
        "kernel.run(new Float32Array(751))": "750 elements, not 751",
        "kernel.run()": "a list of 1 arrays, not 0",
    }.items():
        assert re.search(cause, browser.page.evaluate(f"(async () => {mistake})().then(() => '', e => e.message)"))


def test_the_files_of_a_large_product_stay_small(tmp_path):
    paths = lw.export(lw.Space(lw.workloads.get("sgemm_4096"), "browser").default.schedule, "wgsl", tmp_path)
    assert max(path.stat().st_size for path in paths) < 500_000

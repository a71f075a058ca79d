"""Schedules as Halide's directives: each lowers to PTX, and gives NumPy's result on the CPU."""

import re
import subprocess
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright.support.errors import ExportError
from support.consumers import AWKWARD_NAMES, need_module
from support.fused_cases import softmax
from support.halide_exports import InHalide, awkward_schedule, exportable_by_hand, exported
from support.random_pipelines import random_pipeline
from support.running import SEEDS, normal

need_module("halide")


@pytest.fixture(params=[pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)])
def halide(request):
    return InHalide(gpu=request.param)


def row_sum(rows=37, columns=1001):
    return lw.Schedule(lw.trace(lambda x: x.sum(1), lw.spec((rows, columns))), "h100")


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["halide", "li2018", "anderson2021"])
@pytest.mark.parametrize("seed", range(SEEDS // 16))
def test_random_schedules_of_each_space_match_the_reference(halide, rules, seed):
    space = lw.Space(random_pipeline(100 + seed), "h100", rules=rules)
    reducers = [stage.reducer for stage in space.pipeline.stages if stage.reducer]
    if rules == "li2018" and any(r.kind.startswith("arg") and r.identity[0].dtype.bytes == 8 for r in reducers):
        pytest.skip("Halide cannot factor an argmax of 64-bit values")
    halide.check(space.sample(seed))


@pytest.mark.parametrize("seed", range(8, 8 + SEEDS // 16))
def test_random_steps_by_hand_match_the_reference(halide, seed):
    halide.check(exportable_by_hand(random_pipeline(seed), seed))


@pytest.mark.parametrize(
    ("function", "shapes", "pin"),
    [
        (lambda x: x.sum(), [(61, 5003)], {"sum.split": 2}),
        (lambda x: x.max(0), [(1031, 132)], {"max.split": 2}),
        (lambda x: x.var(1), [(141, 203)], {"var.fuse": True}),
        (softmax, [(141, 1028)], {"divide.fuse": True}),
        (lambda a, b: a @ b, [(36, 20), (20, 76)], {}),
        (lambda a, b: a @ b.T, [(12, 1004), (21, 1004)], {"matmul.split": 4}),
    ],
)
def test_each_rule_matches_the_reference_at_ragged_sizes(halide, function, shapes, pin):
    halide.check(lw.Space(lw.trace(function, *map(lw.spec, shapes)), "h100", rules="halide", pin=pin).default.schedule)


def test_a_cached_transpose_uses_shared_memory_and_matches_the_reference(halide):
    schedule = lw.Schedule(lw.trace(lambda x: x.T + 1, lw.spec((45, 70))), "h100")
    schedule = schedule.split("add", "i", 8, "y").split("add", "j", 32, "x").reorder("add", ["i", "j", "y", "x"])
    for loop, owner in {"i": "block", "j": "block", "y": "warp", "x": "lane"}.items():
        schedule = schedule.bind("add", loop, owner)
    schedule = schedule.cache("add", "x", "j", name="tile").bind("tile", "i", "lane")
    assert "st.shared" in exported(schedule).ptx()
    halide.check(schedule)


def test_a_tuned_row_sum_is_one_kernel_of_wide_loads():
    result = lw.tune(lw.workloads.get("row_sum"), for_format="halide", target="h100", budget=0)
    ptx = exported(result.schedule).ptx()
    assert ptx.count(".entry") == 1
    assert set(re.findall(r"ld\.global\S+", ptx)) == {"ld.global.nc.v4.b32"}
    assert not re.search(r"\b(atom|red|ld\.local)\b", ptx)


def test_the_algorithm_and_the_schedule_are_printed_separately(tmp_path):
    space, parts = lw.Space(lw.workloads.get("softmax_f32"), "h100", rules="halide"), []
    for seed in range(4):
        text = lw.export(space.sample(seed), "halide", tmp_path)[0].read_text()
        parts.append((text[text.index("def algorithm") : text.index("return {")], text[text.index("def schedule") :]))
    algorithms, schedules = map(set, zip(*parts, strict=True))
    assert len(algorithms) == 1 < len(schedules)
    assert all("rfactor" in each and "gpu_blocks" in each and "gpu_threads" in each for each in schedules)


def shared_by_warps(schedule):
    return schedule.split("sum", "k", 8, "warp").rfactor("sum", "warp", "warp")


@pytest.mark.parametrize(
    "scheduled",
    [
        lambda s: s.peel("sum", "k", "x", 4),
        lambda s: s.split("sum", "k", 2, "rank").rfactor("sum", "rank", "cluster"),
        lambda s: s.bind("sum", "i", "block").persist("sum", 3),
        lambda s: s.cache("sum", "x", "i", pad=1),
        lambda s: s.split("sum", "k", 8).cache("sum", "x", "k", "register", name="c").prefetch("c"),
        lambda s: shared_by_warps(s).cache("sum", "x", "k"),
        lambda s: shared_by_warps(s).cache("sum", "x", None),
    ],
)
def test_a_step_that_halide_lacks_is_named(scheduled, tmp_path):
    schedule = scheduled(row_sum())
    with pytest.raises(ExportError, match=re.escape(str(schedule.steps[-1])) + ".*tune --for halide"):
        lw.export(schedule, "halide", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_reducer_that_halide_cannot_prove_associative_is_not_factored(tmp_path):
    pipeline = lw.trace(lambda x: np.logaddexp.reduce(x, 1), lw.spec((3, 32)))
    with pytest.raises(ExportError, match=r"rfactor.*cannot prove"):
        lw.export(lw.Schedule(pipeline).rfactor(pipeline.stages[0].name, "k", "lane"), "halide", tmp_path)


def test_shared_elements_of_mixed_widths_are_refused_and_never_offered(halide, tmp_path):
    pipeline = lw.trace(lambda x: (x - x.sum()).argmin(), lw.spec(7))
    schedule = lw.Schedule(pipeline, "h100").split("argmin", "k", 8, "lane").rfactor("argmin", "lane", "lane")
    with pytest.raises(ExportError, match=r"compute_at.*one width"):
        lw.export(schedule.compute_at("sum", "argmin", None, "shared"), "halide", tmp_path)
    space = lw.Space(pipeline, "h100", rules="halide")
    assert not any(step.kind == "compute_at" for each in space.candidates() for step in each.schedule.steps)
    halide.check(space.default.schedule)


def test_the_files_state_their_needs_and_the_hints_that_they_drop(tmp_path):
    for path in lw.export(row_sum().stream("sum", "x").occupy("sum", 2), "halide", tmp_path):
        for words in ["shape (37, 1001), strides (1001, 1)", "16 bytes", "8.6", "No measurement", "stream(sum, x)"]:
            assert words in path.read_text()


def test_wrong_arrays_are_refused():
    import halide as hl

    module = exported(row_sum(3, 8))
    for arrays in [(normal(3, 9),), (normal(3, 8, dtype=np.float64),), ()]:
        with pytest.raises((ValueError, TypeError), match=r"x must be float32 of shape \(3, 8\)|expected 1 array"):
            module.run(*arrays, gpu=False)
    x = normal(8, 3).T
    np.testing.assert_allclose(module.run(x, gpu=False), x.sum(1), atol=1e-6)
    (image,), pipeline = module.build(gpu=False)
    image.set(hl.Buffer(normal(3, 12)[:, :8]))
    with pytest.raises(hl.HalideError, match="stride"):
        pipeline.realize([3])


def test_awkward_names_are_harmless(halide, tmp_path):
    schedule = awkward_schedule()
    halide.check(schedule)
    for name in AWKWARD_NAMES:
        paths = lw.export(schedule, "halide", tmp_path, name=name)
        assert all(path.parent == tmp_path and path.read_text().isascii() for path in paths)
        exported(schedule, name).build()


def test_the_python_file_prints_its_ptx_with_no_loopwright(tmp_path):
    path = lw.export(row_sum(), "halide", tmp_path)[0]
    assert "import loopwright" not in path.read_text()
    assert ".entry" in subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout


def test_a_stage_may_have_the_name_of_one_of_halides_functions(tmp_path):
    """In a process of its own, since Halide renames any Func but the first of a name."""

    def hashed(x, y):
        mixed = (x * 1103515245 + 12345) ^ (x >> 7)
        root = lw.compute(y.shape, lambda i: np.sqrt(y[i]), name="sqrt_f32")
        return np.bitwise_xor.reduce(mixed, axis=0), mixed.sum(1), np.sqrt(root)

    pipeline = lw.trace(hashed, lw.spec((33, 65), "int32"), lw.spec(9))
    assert {"bitwise_xor", "sqrt_f32"} <= {stage.name for stage in pipeline.stages}
    path, _ = lw.export(lw.Space(pipeline, "h100", rules="halide").default.schedule, "halide", tmp_path)
    assert ".entry" in subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout

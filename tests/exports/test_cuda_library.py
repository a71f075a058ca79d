"""The format `cuda`: its function and its self-check, run on the CPU against a stand-in for the CUDA runtime."""

import ctypes
import re

import numpy as np
import pytest

import loopwright as lw
from loopwright.exports.common import samples
from loopwright.exports.common.launch_plan import launch_plan
from loopwright.exports.common.library_names import c_name
from loopwright.measure.runtime.layouts import elements_in
from loopwright.support.errors import ExportError
from support import sabotage, stand_in
from support.consumers import AWKWARD_NAMES
from support.launch_cases import LAUNCH_CASES, awkwardly_named, through_the_tma
from support.random_pipelines import random_pipeline
from support.running import SEEDS, Machine

INVALID_VALUE, NO_KERNEL_IMAGE, MISALIGNED = 1, 209, 716


def aligned(size, alignment=256):
    """Return poisoned bytes at an address that has only the least alignment that is allowed."""
    room = np.full(size + 1024, 0xFF, np.uint8)
    return room[-room.ctypes.data % 512 + alignment :][:size]


class Exported(Machine):
    def __init__(self, schedule, folder, name="exported"):
        header, source, self.check_file, _ = lw.export(schedule, "cuda", folder, name=name)
        self.library, self.plan = stand_in.built(source.read_text(), folder), launch_plan(schedule, "cuda")
        self.function = ctypes.CDLL(self.library)[header.stem]
        self.workspace_bytes = int(re.search(r"WORKSPACE_BYTES (\d+)", header.read_text())[1])
        self.alignments = list(map(int, re.findall(r"aligned to (\d+) bytes", header.read_text())))

    def __call__(self, *addresses):
        return self.function(*map(ctypes.c_void_p, addresses))

    def run(self, kernel, *arrays):
        specs = [array.spec for array in self.plan.inputs + self.plan.outputs]
        memory = [aligned(x.storage.bytes, alignment) for x, alignment in zip(specs, self.alignments, strict=True)]
        for room, spec, array in zip(memory, specs, arrays, strict=False):
            elements_in(room, spec)[...] = array
        workspace = aligned(self.workspace_bytes + 64)
        assert self(*(x.ctypes.data if x.size else None for x in memory), workspace.ctypes.data, None) == 0
        assert (workspace[self.workspace_bytes :] == 0xFF).all()
        return tuple(elements_in(memory[n], specs[n]) for n in (*range(len(arrays), len(specs)), *self.plan.written))

    def self_check(self):
        return stand_in.run_check(stand_in.compiled_check(self.check_file), self.library)


def test_the_cases_cover_every_feature_of_a_launch():
    plans = [launch_plan(case(), "cuda") for case in LAUNCH_CASES.values()]
    calls = [launch.call for plan in plans for launch in plan.launches]
    maps = [(x.place, plan) for plan in plans for launch in plan.launches for x in launch.maps]
    assert any(call.overlaps for call in calls) and any(call.cluster_blocks > 1 for call in calls)
    assert any(call.shared_bytes > 48 << 10 for call in calls) and any("words_" in plan.source for plan in plans)
    assert any(place.offset for place, _ in maps)
    assert any(place.array == len(plan.inputs + plan.outputs) for place, plan in maps)


@pytest.mark.slow
@pytest.mark.parametrize("case", LAUNCH_CASES)
def test_the_function_gives_the_reference(case, tmp_path):
    exported = Exported(schedule := LAUNCH_CASES[case](), tmp_path)
    exported.check(schedule)
    if case in ("wgmma and TMA", "every type", "empty arrays", "strides and writes", "scatter and selection"):
        result = exported.self_check()
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("samples right") == len(schedule.pipeline.outputs)


@pytest.mark.parametrize("seed", range(max(1, SEEDS // 25)))
def test_random_schedules_give_the_reference_and_pass_their_self_checks(seed, tmp_path):
    schedule = lw.Space(random_pipeline(3000 + seed), "h100").sample(seed)
    exported = Exported(schedule, tmp_path)
    exported.check(schedule)
    assert (result := exported.self_check()).returncode == 0, result.stderr


def test_a_small_tensor_map_is_corrected_on_blackwell(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in.variable("capability"), "value", 120)
    Exported(schedule := through_the_tma("rtx5090"), tmp_path).check(schedule)
    unaffected = through_the_tma("h100"), through_the_tma("rtx5090", rows=520)
    assert [launch_plan(each, "cuda").faulty_driver for each in (schedule, *unaffected)] == [13010, None, None]


def test_the_self_check_catches_a_sabotaged_kernel(tmp_path):
    schedule = lw.Schedule(sabotage.PIPELINE, "h100").bind("sum", "i", "block").split("sum", "k", 32, "lane")
    schedule = schedule.split("sum", "k", 2, "warp").rfactor("sum", "lane", "lane").rfactor("sum", "warp", "warp")
    _, source, check_file, _ = lw.export(schedule, "cuda", tmp_path)
    check = stand_in.compiled_check(check_file)
    for fault, status, message in [
        ("none", 0, "10 samples right"),
        ("dropped tail", 1, "not within"),
        ("missing write", 1, "not written"),
        ("stray write", 1, "memory beside out_sum"),
        ("divergent barrier", 2, "error 719"),
    ]:
        text, changes = re.subn(*sabotage.FAULTS[fault], source.read_text())
        result = stand_in.run_check(check, stand_in.built(text, tmp_path))
        assert changes and result.returncode == status and message in result.stdout + result.stderr, fault


def test_the_self_check_says_when_it_has_no_values_to_compare(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MOST_HOST_BYTES", 800)
    pipeline = lw.trace(lambda x: (x.sum(axis=1), x[:2, 0] + 1), lw.spec((3, 200)))
    result = Exported(lw.Space(pipeline, "h100").default.schedule, tmp_path).self_check()
    assert (result.returncode, result.stdout.count("NOT COMPARED"), result.stdout.count("samples right")) == (3, 1, 1)


def test_the_self_check_says_when_it_could_not_fail(tmp_path):
    pipeline = lw.trace(lambda x: (np.exp(x) + 1e7 - 1e7, x + 1), lw.spec((3, 20)))
    result = Exported(lw.Space(pipeline, "h100").default.schedule, tmp_path).self_check()
    assert (result.returncode, result.stdout.count("would pass too"), result.stdout.count("samples right")) == (3, 1, 1)


def test_bad_arguments_and_devices_launch_nothing_and_good_ones_take_the_stream(tmp_path):
    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((3, 20000)))
    exported = Exported(lw.Space(pipeline, "h100", pin={"sum.split": 4, "sum.vector": 4}).default.schedule, tmp_path)
    memory = [aligned(size) for size in (240_016, 12, exported.workspace_bytes + 16)]
    x, out, work = (room.ctypes.data for room in memory)
    launches, overlaps, capability = map(stand_in.variable, ("launches", "overlaps", "capability"))
    launches.value = overlaps.value = 0
    for addresses in [(None, out, work), (x, None, work), (x, out, None), (x, x + 239_984, work), (x, work, work)]:
        assert exported(*addresses, None) == INVALID_VALUE
    for addresses in [(x + 4, out, work), (x, out + 2, work), (x, out, work + 16)]:
        assert exported(*addresses, None) == MISALIGNED
    for capability.value, status in [(80, NO_KERNEL_IMAGE), (91, NO_KERNEL_IMAGE), (100, NO_KERNEL_IMAGE), (90, 0)]:
        assert launches.value == 0
        assert exported(x, x + 240_000, work, 1 << 40) == status
    assert (launches.value, overlaps.value, stand_in.variable("stream", ctypes.c_void_p).value) == (2, 1, 1 << 40)


def test_an_input_that_is_written_may_interleave_with_another_but_not_overlap_it(tmp_path):
    def add(x, y):
        y += x

    halves = lw.spec((4, 8), "int8", (-16, 1)), lw.spec((4, 8), "int8", (16, 1))
    exported = Exported(lw.Schedule(lw.trace(add, *halves), "h100"), tmp_path)
    header = (tmp_path / "exported.h").read_text()
    assert "const int8_t *in_x,\n    int8_t *in_y," in header and "strides (16, 1), changed in place" in header
    both = aligned(256).view(np.int8)
    for distance in range(-64, 65):
        both[:] = np.arange(256) % 50
        expected = both.copy()
        x, y = (expected[start : start + 64].reshape(4, 16)[:, :8] for start in (64, 64 + distance))
        overlaps = np.shares_memory(x, y)
        y += 0 if overlaps else x[::-1]
        status = exported(both.ctypes.data + 64, both.ctypes.data + 64 + distance, None, None)
        assert (status, both.tolist()) == (INVALID_VALUE if overlaps else 0, expected.tolist()), distance


def test_the_self_check_allows_atomics_their_rounding_but_not_a_missing_fill(tmp_path):
    specs = lw.spec(70, "int32"), lw.spec(70, "float64")
    pipeline = lw.trace(lambda at, x: np.bincount(at, x, minlength=9), *specs, allow="atomics")
    (stage, *_) = (stage.name for stage in pipeline.stages if stage.reducer)
    _, source, check_file, _ = lw.export(
        lw.Space(pipeline, "h100", pin={f"{stage}.method": "atomic"}).default.schedule, "cuda", tmp_path
    )
    check, whole = stand_in.compiled_check(check_file), source.read_text()
    unfilled, changes = re.subn(r"LW_TRY\(lw::launch\(\s+lw::\w*fill[^;]*;", "", whole)
    statuses = [stand_in.run_check(check, stand_in.built(text, tmp_path)).returncode for text in (whole, unfilled)]
    assert (changes, statuses) == (1, [0, 1])


def test_code_for_ampere_runs_on_later_cards_of_the_same_major_capability():
    plan = launch_plan(lw.Space(sabotage.PIPELINE, "rtx3090").default.schedule, "cuda")
    assert (plan.minors, plan.needed_gpu) == (range(6, 10), "compute capability 8.6 or a later 8.x (sm_86)")


@pytest.mark.parametrize("name", ["row_sum", "RowSum", "ROW_SUM", "softmax_f32", "matmul_t", "sum", "workspace", "x1_"])
def test_a_good_name_is_kept(name):
    assert c_name(name) == name


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        ("class", "launch_class"),
        ("norm", "launch_norm"),
        ("read", "launch_read"),
        ("features", "launch_features"),
        ("cudaMalloc", "launch_cudaMalloc"),
        ("lw_shared", "launch_lw_shared"),
        ("_Bool", "launch_bool"),
        ("../a b", "a_b"),
        ("x\n", "x"),
        ("A" * 300, "a" * 48),
    ],
)
def test_a_reserved_or_invalid_name_is_replaced(wanted, name):
    assert c_name(wanted) == name


def test_awkward_names_are_harmless(tmp_path):
    assert all(re.fullmatch(r"[a-z][a-z0-9_]*", c_name(name)) and c_name(name) != name for name in AWKWARD_NAMES)
    exported = Exported(schedule := awkwardly_named(), tmp_path, name="*/ x\n#error \\")
    exported.check(schedule)
    assert exported.self_check().returncode == 0


@pytest.mark.parametrize("to", ["cuda", "torch"])
@pytest.mark.parametrize("target", ["webgpu", "d3d11"])
def test_a_schedule_for_shaders_is_refused(to, target, tmp_path):
    with pytest.raises(ExportError, match=f"target '{target}'.*tune --for {to}"):
        lw.export(lw.Schedule(sabotage.PIPELINE, target), to, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_bad_index_reads_a_nan_and_is_reported_in_the_callers_memory(tmp_path):
    pipeline = lw.trace(lambda x, at: x[at], lw.spec(5), lw.spec(3, "int64"))
    exported, word = Exported(lw.Space(pipeline, "h100").default.schedule, tmp_path), ctypes.c_uint64()
    x = np.arange(5, dtype=np.float32)
    np.testing.assert_array_equal(exported.run(None, x, np.array([4, 5, 1]))[0], [4, np.nan, 1])
    assert ctypes.CDLL(exported.library).exported_report_bad_indices(ctypes.byref(word)) == 0
    exported.run(None, x, np.array([4, -5, 1]))
    assert word.value == 0
    exported.run(None, x, np.array([4, -6, 1]))
    assert word.value == 5

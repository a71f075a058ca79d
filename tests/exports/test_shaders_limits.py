"""What the rules offer under a shader target fits it, and what does not fit is refused by name."""

import random
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.codegen.shaders import check_schedule
from loopwright.datasets.workloads.catalogue import LAYERS, PROGRAMS, YARDSTICK
from loopwright.ir.hardware.target import D3D11, WEBGPU
from loopwright.support.errors import ExportError, FormatError, ScheduleError
from support.random_pipelines import random_function
from support.running import SEEDS, normal, quietly_traced
from support.shader_runs import TARGETS, check, printed

LARGE = (3, 5, 37, 64, 131, 300, 1000, 1024, 4099, 20_000)
languages = pytest.mark.parametrize("language", TARGETS)


def assert_all_fit(pipeline, samples, seed=0):
    for target in (WEBGPU, D3D11):
        space, generator = lw.Space(pipeline, target), random.Random(seed)
        for candidate in (space.default, *(space.draw(generator) for _ in range(samples))):
            check_schedule(candidate.schedule, target.language)
            for launch in candidate.schedule.plan.launches:
                assert launch.threads <= target.workgroup_threads
                assert launch.shared_bytes <= target.workgroup_bytes
                assert sum(buffer.memory.is_global for buffer in launch.buffers) <= target.bound_buffers


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_the_space_of_a_large_pipeline_offers_only_what_fits(seed):
    function, specs = random_function(seed, LARGE, range(20_000, 30_000_000))
    assert_all_fit(quietly_traced(function, *specs), 4, seed)


REFUSED_CASES = ("embedding_backward", "top_k", "adamw", "cache_append")


@pytest.mark.parametrize("name", [name for name in YARDSTICK | LAYERS | PROGRAMS if name not in REFUSED_CASES])
@pytest.mark.slow
def test_the_space_of_each_workload_offers_only_what_fits(name):
    assert_all_fit(lw.workloads.get(name), SEEDS // 25)


def test_reductions_merge_only_while_a_second_kernel_can_bind_their_states():
    def statistics(x):
        return x.mean(0), x.var(0), x.min(0), x.max(0), x.argmax(0)

    assert_all_fit(lw.trace(statistics, lw.spec((100_003, 33))), 2)


def test_the_shipped_model_scores_shaders():
    result = lw.tune(lw.trace(lambda x: x.sum(1), lw.spec((4096, 4096), "float32")), target="d3d11", budget=0)
    assert 10 < result.time_us < 100


def product():
    return lw.trace(lambda a, b: a @ b, *[lw.spec((512, 512), "bfloat16")] * 2)


@languages
@pytest.mark.parametrize(
    ("pipeline", "pin", "step", "symptom"),
    [
        (product(), {"matmul.instruction": "mma"}, "tensorize", "uses the instruction"),
        (lw.trace(np.cumsum, lw.spec((100_000,), "float32")), {"cumsum.across": "blocks"}, "bind", "cannot run"),
        (lw.trace(np.sum, lw.spec((100_000,), "float32")), {"sum.cluster": 2}, "rfactor", "wait for each other"),
    ],
)
def test_what_only_cuda_has_is_named(language, pipeline, pin, step, symptom):
    schedule = lw.Space(pipeline, "h100", pin=pin).default.schedule
    with pytest.raises(ExportError, match=rf"cannot express {step}\(.*tune --for {language}"):
        check_schedule(schedule, language)
    with pytest.raises(ExportError, match=symptom):
        printed(schedule, language)
    moved = lw.Schedule(pipeline, TARGETS[language])
    for each in schedule.steps:
        moved = moved.then(each)
    with pytest.raises(ScheduleError, match=TARGETS[language].name):
        lw.build(moved)


def test_a_cuda_schedule_exports_where_it_fits_and_is_otherwise_told_the_limit():
    pipeline = lw.trace(lambda x: x.sum(1), normal(3, 5001))
    schedule = lw.Space(pipeline, "h100", pin={"sum.cluster": 1, "sum.reduce_warps": 16}).default.schedule
    check_schedule(schedule, "hlsl")
    check(schedule, "hlsl")
    with pytest.raises(ExportError, match="needs 512 threads in a workgroup, and webgpu allows 256"):
        printed(schedule, "wgsl")


def test_the_limits_on_memory_and_buffers_are_named():
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(), normal(5000, dtype=np.float16)), WEBGPU)
    with pytest.raises(ScheduleError, match=r"20000 bytes of workgroup memory \(x_shared 20000\), .* allows 16384"):
        lw.build(schedule.cache("sum", "x", None))
    with pytest.raises(ScheduleError, match="needs 10 storage buffers, and webgpu allows 8"):
        lw.build(lw.Schedule(lw.trace(lambda *arrays: sum(arrays), *[normal(3)] * 9), WEBGPU))


@languages
@pytest.mark.parametrize(
    ("function", "spec", "reason"),
    [
        (np.sum, lw.spec((9,), "float64"), "has no float64"),
        (lambda x: (x / 2).astype(np.float32), lw.spec((9,), "int32"), "has no float64"),
        (np.sum, lw.spec((1 << 30,), "float32"), "under 4 GiB"),
    ],
)
def test_types_and_sizes_that_shaders_lack_are_named(language, function, spec, reason):
    with pytest.raises(ExportError, match=reason):
        printed(lw.Schedule(quietly_traced(function, spec), "h100"), language)


def test_a_targets_limits_are_stored_with_its_schedules_and_only_there():
    pipeline = lw.trace(np.sum, normal(9))
    schedule = lw.Schedule(pipeline, replace(WEBGPU, subgroup_lanes=32, has_f16=True))
    assert lw.Schedule.from_json(schedule.to_json()).target == schedule.target
    assert "workgroup" not in lw.Schedule(pipeline, "h100").to_json()
    with pytest.raises(FormatError, match="target's 'language'"):
        lw.Schedule.from_json(schedule.to_json().replace("wgsl", "glsl"))

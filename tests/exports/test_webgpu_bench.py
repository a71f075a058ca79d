"""Adapters, and the check and the timer on one, with shaders written here."""

import math
import re
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.codegen.shaders import Binding, Dispatch, ShaderBuffer, Shaders
from loopwright.ir.hardware.target import D3D11, TARGETS, WEBGPU
from loopwright.ir.plan.nodes import Memory
from loopwright.measure.binaries.shader_binary import ShaderBinary
from loopwright.measure.check import host_check
from loopwright.measure.check.expectation import Expectation
from loopwright.measure.outcome import Status
from loopwright.measure.webgpu import adapters, idling
from loopwright.measure.webgpu.bench import ShaderBench
from loopwright.measure.webgpu.device import Stage, shared_device
from loopwright.measure.webgpu.loading import unsuited
from loopwright.measure.webgpu.resources import AdapterWorker, fitted_target
from loopwright.support.errors import DeviceError
from support.adapters import CrashingCompiler, need_adapter
from support.running import normal

ADAPTER = need_adapter()
PIPELINE = lw.trace(lambda x: (x + 1).sum(axis=1), lw.spec((5, 150)))
SOURCE = """
@group(0) @binding(0) var<storage> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) {
    var sum = 0.0;
    for (var k = 0u; k < 150; k++) { sum += x[id.x * 150 + k] + 1; }
    out[id.x] = sum;
}"""


def row_sum(old="", new="", workgroups=(5, 1, 1)):
    assert old in SOURCE
    buffers = ShaderBuffer(Memory.INPUT, 3008), ShaderBuffer(Memory.OUTPUT, 32)
    dispatch = Dispatch("main", workgroups, 1, 0, (Binding(0, 0, False), Binding(1, 1, True)))
    return ShaderBinary(Shaders(SOURCE.replace(old, new), buffers, (dispatch,)))


@pytest.fixture(scope="module")
def bench():
    with closing(ShaderBench(PIPELINE, shared_device(ADAPTER))) as bench:
        yield bench


@pytest.mark.parametrize(
    ("old", "new", "status", "cause"),
    [
        ("k < 150", "k < 149", Status.WRONG, "are wrong"),
        ("out[id.x] = sum;", "if (id.x != 3) { out[id.x] = sum; }", Status.WRONG, "1 of 5"),
        ("out[id.x] = sum;", "out[id.x] += sum;", Status.WRONG, "are wrong"),
        ("out[id.x] = sum;", "out[id.x] = sum; out[id.x + 8] = sum;", Status.WRONG, "outside"),
        ("sum += x", "total += x", Status.COMPILE_ERROR, "total"),
    ],
)
def test_a_faulty_shader_gets_no_time(bench, old, new, status, cause):
    bench.compile_ahead([row_sum(), row_sum(old, new)])
    assert bench.measure(row_sum(), math.inf).status is Status.OK  # it leaves the right result behind
    outcome = bench.measure(row_sum(old, new), math.inf)
    assert (outcome.status, outcome.time_us) == (status, None)
    assert cause in outcome.message


def test_a_race_checks_again_and_tells_slow_from_fast(bench):
    fast, wrong, slow = bench.race([row_sum(), row_sum("+ 1;", "+ 2;"), row_sum(workgroups=(5, 600, 1))])
    assert (len(fast.samples_us), wrong.status) == (9, Status.WRONG)
    assert slow.time_us > fast.time_us


def test_a_slow_shader_is_not_timed_at_length(bench):
    assert [len(bench.measure(row_sum(), slow_us).samples_us) for slow_us in (1e-6, math.inf)] == [1, 3]


@pytest.mark.parametrize("on", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_devices_clock_agrees_with_the_hosts(on):
    device = shared_device(ADAPTER)
    regions = [device.upload(np.zeros(size, np.float32)) for size in (750, 5)]
    (dispatch,) = row_sum(workgroups=(5, 400 if ADAPTER.is_software else 60000, 1)).shaders.dispatches
    calls, shares = [device.compile([Stage(SOURCE, dispatch)]).bound(regions)] * 10, []
    for _ in range(4):
        began = time.perf_counter()
        shares.append(device.time_us(calls) * len(calls) / ((time.perf_counter() - began) * 1e6))
    assert 0.4 < max(shares) < 1.01


@pytest.mark.slow
@pytest.mark.skipif(not ADAPTER.is_software, reason="it would hold a real GPU for minutes")
def test_a_hang_costs_one_candidate():
    with closing(AdapterWorker(ADAPTER, WEBGPU, seconds=3)) as gpu:
        assert gpu.measure(PIPELINE, row_sum(workgroups=(5, 65535, 5000)), math.inf).status is Status.TIMEOUT
        assert gpu.measure(PIPELINE, row_sum(), math.inf).status is Status.OK


def test_the_gpu_is_kept_busy_except_while_a_shader_is_timed(monkeypatch):
    idler, device = idling.Idler(shared_device(ADAPTER)), shared_device(ADAPTER)
    monkeypatch.setattr(idling, "WARM_UP_SECONDS", 0.1)
    monkeypatch.setattr("loopwright.measure.webgpu.bench.idler_of", lambda _: idler)
    with closing(ShaderBench(PIPELINE, device)) as bench:
        assert bench.measure(row_sum(), math.inf).status is Status.OK
        with idler.paused():
            spins = idler.spins
            time.sleep(0.1)
            assert idler.spins == spins
        deadline = time.monotonic() + 10
        while idler.spins < spins + 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    spins = idler.spins
    time.sleep(0.1)
    assert idler.spins == spins


def test_a_crash_while_compiling_ahead_is_blamed_on_its_own_shader():
    binaries = [row_sum(), row_sum("sum", "crash")]
    with closing(AdapterWorker(ADAPTER, WEBGPU, CrashingCompiler)) as gpu:
        gpu.compile_ahead(PIPELINE, binaries)
        assert [gpu.measure(PIPELINE, each, 0).status for each in binaries] == [Status.OK, Status.LAUNCH_ERROR]


def test_the_threaded_check_agrees_with_the_plain_one(monkeypatch):
    monkeypatch.setattr(host_check, "PIECE", 100)
    monkeypatch.setattr("loopwright.ir.pipeline.reference.HOST_CHUNK_ELEMENTS", 500)
    arrays = normal(37, 29), normal(29, 31)
    pipeline = lw.trace(lambda a, b: (np.log(a @ b), a > 0, a.argmax(1), b[:0]), *arrays)
    flat = [array.reshape(-1) for array in arrays]
    plain, threaded = (kind(np, pipeline, flat) for kind in (Expectation, host_check.HostExpectation))
    specs = pipeline.output_specs
    right = [out.astype(s.dtype.numpy).reshape(-1) for out, s in zip(pipeline.reference(*arrays), specs, strict=True)]
    assert threaded.sharpness == pytest.approx(plain.sharpness)
    assert threaded.fault(right) is None
    for number, position in ((0, 0), (0, 99), (0, 100), (0, -1), (1, -1), (2, 5)):
        wrong = [out.copy() for out in right]
        wrong[number].view(np.uint8 if number == 1 else specs[number].dtype.numpy)[position] = 77
        assert threaded.fault(wrong) == plain.fault(wrong) is not None


def an_adapter(device="Card", backend="Vulkan", kind="DiscreteGPU", features=(), lanes=0, **limits):
    limits = {**ADAPTER.limits, **{name.replace("_", "-"): value for name, value in limits.items()}}
    return adapters.Adapter(device, backend, kind, "1.0", frozenset(features), limits, lanes, None)


def test_real_gpus_come_first_and_any_can_be_named(monkeypatch):
    best_first = [
        an_adapter("Radeon 7900"),
        an_adapter("Iris", kind="IntegratedGPU"),
        an_adapter("Radeon 7900", "OpenGL", "Unknown"),
        an_adapter("llvmpipe 5", kind="CPU"),
    ]
    assert sorted([best_first[n] for n in (3, 1, 2, 0)], key=adapters.preference) == best_first
    monkeypatch.setattr(adapters, "adapters", lambda: tuple(best_first))
    for wanted, number in (("", 0), ("1", 1), (" iris", 1), ("7900", 0), ("opengl", 2), ("software", 3)):
        monkeypatch.setenv("LOOPWRIGHT_ADAPTER", wanted)
        assert adapters.choose_adapter() is best_first[number]
    for wanted in ("5", "geforce"):
        with pytest.raises(DeviceError, match="1: Iris through wgpu on Vulkan"):
            adapters.choose_adapter(wanted)


def test_only_the_target_webgpu_uses_the_adapters_own_limits_and_features():
    limits = {"max_compute_invocations_per_workgroup": 512, "max_compute_workgroup_storage_size": 49152}
    rich, bare = an_adapter(features={"subgroups", "shader-f16"}, lanes=32, **limits), an_adapter(**limits)

    def fitted(target, adapter):
        found = fitted_target(target, adapter)
        return found.workgroup_threads, found.workgroup_bytes, found.subgroup_lanes, found.has_f16

    assert fitted("WebGPU", rich) == (512, 49152, 32, True)
    assert fitted("webgpu", bare) == (512, 49152, 0, False)
    assert fitted("d3d11", rich) == (512, D3D11.workgroup_bytes, 0, False)
    assert [fitted_target(target, rich) for target in ("browser", WEBGPU)] == [TARGETS["browser"], WEBGPU]


def test_what_an_adapter_lacks_is_named():
    shaders = replace(row_sum().shaders, features=("subgroups", "shader-f16"), subgroup_lanes=32)
    poor = an_adapter(features={"subgroups"}, lanes=8, max_storage_buffer_binding_size=1024)
    assert re.search("shader-f16; maxStorageBufferBindingSize of 3008, but has 1024; .* 32", unsuited(poor, shaders))
    with pytest.raises(DeviceError, match="timestamp-query"):
        poor.check_has_clock()

"""Each language's own rules export convolutions, quantised weights and gathers. Other schedules may be refused."""

import re

import pytest

import loopwright as lw
from loopwright.support.errors import ExportError
from support import triton_runs
from support.consumers import need_module
from support.contraction_cases import CONTRACTIONS

pytestmark = pytest.mark.slow
machine = triton_runs.machine
SAMPLE = [
    "im2col", "three colours", "a loop over the window", "depthwise", "int4 weights", "int8 by int8", "scaled factors",
    "experts", "fragments ahead",
]  # fmt: skip


def pipeline_of(name):
    return CONTRACTIONS[name].schedule().pipeline


@pytest.mark.parametrize("name", SAMPLE)
def test_tritons_rules_give_a_right_kernel(machine, name):
    need_module("triton")
    machine.check(lw.Space(pipeline_of(name), "h100", rules="triton").default.schedule)


@pytest.mark.parametrize("name", SAMPLE)
def test_triton_gives_a_right_kernel_or_names_the_step(machine, name):
    need_module("triton")
    try:
        machine.check(CONTRACTIONS[name].schedule())
    except ExportError as error:
        assert re.match(r"Triton cannot express \w+\(", str(error))


@pytest.mark.parametrize("name", [name for name in SAMPLE if name != "scaled factors"])
def test_halides_rules_offer_no_step_that_it_refuses(name, tmp_path):
    assert lw.export(lw.Space(pipeline_of(name), "h100", rules="halide").default.schedule, "halide", tmp_path)


@pytest.mark.parametrize("name", [name for name in SAMPLE if name != "depthwise"])
def test_halide_names_a_step_of_the_tensor_cores(name, tmp_path):
    with pytest.raises(ExportError, match=r"cannot express|has no"):
        lw.export(CONTRACTIONS[name].schedule(), "halide", tmp_path)


@pytest.mark.parametrize("name", ["im2col", "a loop over the window", "depthwise", "int4 weights", "experts"])
def test_a_shaders_rules_offer_no_step_that_it_refuses(name, tmp_path):
    assert lw.export(lw.Space(pipeline_of(name), "webgpu").default.schedule, "wgsl", tmp_path)


@pytest.mark.parametrize("language", ["triton", "halide", "wgsl", "hlsl"])
def test_scaled_blocks_are_refused_by_name(language, tmp_path):
    schedule = lw.Schedule(pipeline_of("scaled factors")).inline("astype").inline("astype_2").scale_blocks("matmul")
    with pytest.raises(ExportError, match=r"scale_blocks|float8"):
        lw.export(schedule, language, tmp_path)

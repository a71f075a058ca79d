"""The other languages avoid the assembler's fault as our CUDA does. `test_triton_values.py` runs Triton's kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright.codegen.common import negations
from support import shader_runs, triton_runs
from support.consumers import need_module
from support.halide_exports import exported
from support.negations import ARRAYS, NEGATIONS, can_join_maxima, extremes_of

each_negation = pytest.mark.parametrize("negated", NEGATIONS.values(), ids=NEGATIONS)


def assert_right(run, pipeline):
    for ours, right in zip(run(*ARRAYS), pipeline.reference(*ARRAYS), strict=True):
        assert_array_equal(ours.ravel(), right.ravel())


@each_negation
@pytest.mark.parametrize("gpu", [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)])
def test_halide_keeps_the_signs(negated, gpu):
    need_module("halide")
    pipeline = lw.trace(extremes_of(negated), *ARRAYS)
    module = exported(lw.Space(pipeline, "h100", rules="halide").default.schedule)
    assert_right(lambda *arrays: module.run(*arrays, gpu=gpu), pipeline)


@each_negation
@pytest.mark.parametrize("language", ["wgsl", "hlsl", pytest.param("wgsl", id="gpu", marks=pytest.mark.gpu)])
def test_shaders_keep_the_signs(negated, language):
    pipeline = lw.trace(extremes_of(negated), *ARRAYS)
    schedule = lw.Space(pipeline, shader_runs.TARGETS[language]).default.schedule
    assert_right(shader_runs.runner(schedule, language), pipeline)


@pytest.mark.parametrize("to", ["halide", "triton"])
@pytest.mark.parametrize("is_shielded", [True, False])
def test_the_assembler_can_join_two_maxima_only_without_the_workaround(monkeypatch, tmp_path, to, is_shielded):
    for name in ["halide"] if to == "halide" else ["triton", "torch"]:
        need_module(name)
    if not is_shielded:
        monkeypatch.setattr(negations, "is_at_risk", lambda pipeline: False)
    pipeline = lw.trace(lambda x, y, z: np.maximum(np.maximum(-x, y), z), *[lw.spec(4096, "int32")] * 3)
    schedule = lw.Space(pipeline, "h100", rules=to).default.schedule
    if to == "halide":
        ptx = exported(schedule).ptx()
    else:
        ptx = triton_runs.ahead_of_time(lw.export(schedule, to, tmp_path)[0], pipeline)[0].asm["ptx"]
    assert can_join_maxima(ptx) != is_shielded

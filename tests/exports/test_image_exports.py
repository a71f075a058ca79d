"""Each language's own rules export the papers' applications, and random image programs."""

import pytest

import loopwright as lw
from fuzz.image_programs import random_image_program
from support import shader_runs, triton_runs
from support.consumers import need_module
from support.halide_exports import InHalide
from support.small_applications import small

pytestmark = pytest.mark.slow
machine = triton_runs.machine
SAMPLE = ["unsharp", "histogram_equalisation", "interpolate", "warp_gradient"]


@pytest.mark.parametrize("name", SAMPLE)
def test_tritons_rules_give_a_right_kernel(machine, name):
    need_module("triton")
    machine.check(lw.Space(small(name).traced(), "h100", rules="triton").default.schedule)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_shaders_rules_give_a_right_kernel(name):
    shader_runs.check(lw.Space(small(name).traced(), "webgpu").default.schedule, "wgsl")


@pytest.mark.parametrize("seed", range(16, 20))  # Halide compiles these in seconds, and some others in minutes
def test_halides_rules_give_a_right_kernel(seed):
    need_module("halide")
    InHalide().check(lw.Space(random_image_program(seed).traced(), "h100", rules="halide").sample(seed))

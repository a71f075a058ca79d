"""Fused tiles in Halide, and the applications that need them."""

import re

import pytest

import loopwright as lw
from loopwright.datasets.workloads.applications import APPLICATIONS
from support.consumers import need_module
from support.halide_exports import InHalide, exported
from support.small_applications import small

need_module("halide")


@pytest.mark.slow
@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application_matches_the_reference(name):
    InHalide().check(lw.Space(small(name).traced(), "h100", rules="halide").sample(1))


def test_tiles_that_do_not_divide_the_image_match_the_reference():
    pipeline = APPLICATIONS["harris_corners"].traced([lw.spec((3, 83, 151))])
    InHalide().check(lw.Space(pipeline, "h100", rules="halide").default.schedule)


@pytest.mark.parametrize("name", ["harris_corners", "bilateral_grid"])
def test_a_tile_that_does_not_divide_its_image_has_buffers_of_constant_size(name, tmp_path):
    """If the size varies, a block's buffer is overestimated until the launch fails, and a thread's goes to the heap."""
    import halide as hl

    schedule = lw.Space(lw.workloads.get(name), "h100", rules="halide").default.schedule
    assert len({nest.place.depth for nest in schedule.nests if nest.place and nest.place.region}) > 1  # in both
    inputs, pipeline = exported(schedule).build()
    pipeline.compile_to_lowered_stmt(str(path := tmp_path / "stmt"), inputs, target=hl.Target("host-cuda"))
    assert not re.findall(r"shared_size|allocate \S+\.buffer", path.read_text())

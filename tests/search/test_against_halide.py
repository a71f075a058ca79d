"""Li2018's and Anderson2021's spaces: held against Halide's own plugins."""

import importlib

import numpy as np
import pytest

import loopwright as lw
from loopwright.datasets.workloads import layers
from support.consumers import need_module

need_module("halide")
halide = importlib.import_module("halide_pipelines")


def traced(function, *shapes):
    return lw.trace(function, *map(lw.spec, shapes))


def summed(shape, *axes):
    return traced(lambda x: x.sum(axis=axes), shape), lambda: halide.sums(shape, axes)


TWINS = {
    "many rows": summed((32768, 512), 1),
    "serial rows": summed((8192, 8192), 1),
    "columns": summed((8192, 8192), 0),
    "the fewest serial rows": summed((4096, 8192), 1),
    "the most rows in chunks": summed((4095, 8192), 1),
    "few long rows": summed((16, 1 << 22), 1),
    "chunks with atomics": summed((100, 1000), 1),
    "the longest chunks with atomics": summed((100, 3136), 1),
    "the shortest serial chunks": summed((100, 3137), 1),
    "everything": summed((1 << 26,), 0),
    "two reduced axes": summed((64, 256, 3136), 0, 2),
    "one reduced axis too short to cut": summed((6, 40, 10000), 0, 2),
    "short axes with atomics": summed((60, 50, 2, 500), 3),
    "short axes, serial": summed((60, 50, 10, 500), 3),
    "too short for chunks": summed((1000, 7), 1),
    "softmax": (traced(layers.softmax, (8192, 3072)), lambda: halide.softmax((8192, 3072))),
    "cumsum": (traced(lambda x: x.cumsum(axis=1), (8192, 8192)), lambda: halide.row_cumsum((8192, 8192))),
    "product": (traced(np.matmul, (1000, 300), (300, 500)), lambda: halide.product(1000, 500, 300)),
    "deep product": (traced(np.matmul, (48, 9000), (9000, 70)), lambda: halide.product(48, 70, 9000)),
}


@pytest.mark.parametrize("name", TWINS)
def test_li2018_launches_and_factors_as_halides_plugin_does(name):
    pipeline, program = TWINS[name]
    schedule = lw.Space(pipeline, "h100", rules="li2018").default.schedule
    # What Halide's blocks add atomically, ours leave to one more kernel.
    in_place_of_atomics = {step.stage for step in schedule.steps if getattr(step, "across", "") == "block"}
    ours = [
        (launch.blocks, launch.threads)
        for launch in schedule.plan.launches
        if schedule.nests[launch.stage].stage.reducer and launch.stage not in in_place_of_atomics
    ]
    theirs = [launch for launch in halide.launches(program(), "Li2018") if launch.is_update]
    assert ours == [(launch.blocks, launch.threads) for launch in theirs]
    is_factored = any(getattr(step, "across", "") == "serial" for step in schedule.steps)
    assert is_factored == any("intm" in launch.stage for launch in theirs)


def test_li2018_stores_what_a_reduction_reads():
    pipeline, program = TWINS["softmax"]
    plan = lw.Space(pipeline, "h100", rules="li2018").default.schedule.plan
    (theirs,) = (launch for launch in halide.launches(program(), "Li2018") if launch.stage.startswith("exp"))
    assert [(x.blocks, x.threads) for x in plan.launches if x.stage == "exp"] == [(theirs.blocks, theirs.threads)]


@pytest.mark.parametrize("name", ["serial rows", "columns", "many rows", "product"])
def test_anderson2021_offers_the_launch_that_halides_plugin_picks(name):
    pipeline, program = TWINS[name]
    space = lw.Space(pipeline, "h100", rules="anderson2021")
    ours = {(x.blocks, max(x.threads, 32)) for c in space.candidates() for x in c.schedule.plan.launches}
    theirs = halide.launches(program(), "Anderson2021")
    assert theirs
    assert {(launch.blocks, max(launch.threads, 32)) for launch in theirs} <= ours

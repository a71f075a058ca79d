"""Any pipeline, under any schedule, gives NumPy's result. `LOOPWRIGHT_TEST_SEEDS` sets how many are tried."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.measure.check.input_sets import expectations
from loopwright.measure.runtime.device import resolve_target
from support.random_pipelines import random_function, random_pipeline
from support.random_steps import random_schedule
from support.running import SEEDS, normal, quietly_traced


@pytest.mark.parametrize("seed", range(6 * SEEDS))
def test_the_reference_is_numpy_in_float64(seed):
    function, specs = random_function(seed)
    arrays = [
        (normal(*s.shape, seed=n) * (1 if s.dtype.is_float else 3)).astype(s.dtype.numpy) for n, s in enumerate(specs)
    ]
    wide = [
        array.astype(np.float64) if spec.dtype.is_float else array for array, spec in zip(arrays, specs, strict=True)
    ]
    pipeline = quietly_traced(function, *specs, allow={"extra_precision"})  # or it would round before comparing
    for ours, numpys in zip(pipeline.reference(*arrays), function(*wide), strict=True):
        assert ours.shape == np.shape(numpys)
        assert ours.dtype == numpys.dtype
        if ours.dtype.kind == "f" or "arg" not in str(pipeline):  # a tie may fall either way by the last bit
            np.testing.assert_allclose(ours, numpys, rtol=1e-9, atol=1e-9 * max(1, np.abs(numpys).max()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_schedules_of_the_space_match_the_reference(machine, seed):
    pipeline = random_pipeline(seed)
    space, known = lw.Space(pipeline), expectations(pipeline, seed=seed)
    for sample in range(machine.samples):
        machine.check(space.sample(100 * seed + sample), known)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_steps_are_refused_or_right(machine, seed):
    schedule = random_schedule(random_pipeline(1000 + seed), resolve_target(None), seed)
    assert lw.Schedule.from_json(schedule.to_json()) == schedule
    machine.check(schedule)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_space_offers_only_schedules_that_can_launch(seed):
    pipeline = random_pipeline(2000 + seed)
    for target in ("h100", "rtx3090"):
        space = lw.Space(pipeline, target)
        for sample in range(8):
            for launch in space.sample(sample).plan.launches:
                assert launch.threads <= 1024
                assert launch.shared_bytes <= space.target.block_shared_bytes
